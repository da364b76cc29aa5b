"""The tests of scikit-learn 1.9 that `seraplot.sklearn` fails, as patterns of their names less `test_`."""

FAILURES = {
    "follows the steps of scikit-learn's solver": [
        "adaptive_longer_than_constant",
        "average_binary_computed_correctly",
        "average_sparse",
        "l1_ratio",
        "late_onset_averaging_reached",
        "liblinear_dual_random_state",
        "linear_svm_convergence_warnings",
        r"logistic_regression_callback_support\w*",
        "max_iter",
        "multi_thread_multi_class_and_early_stopping",
        "newton_cholesky_fallback_to_lbfgs",
        r"partial_fit_equal_fit\w*",
        r"sgd_averaged_\w+",
        "sgd_multiclass_average",
        "sgd_random_state",
        "sgd_reg",  # equal columns get equal bits
        "tol_parameter",
        "underflow_or_overflow",
        "validation_set_not_used_for_training",
        r"warm_start\[\d+-\w+-False-.*",
        r"warm_start_newton_solver\[inf.*",
        "zero_max_iter",
    ],
    "holds where scikit-learn's solver stops, and not at the optimum": [
        "class_weights",  # the row to predict lies on the optimum's boundary
        "sample_weights",
        r"large_regularization\[l2\]",
        r"sgd_proba\[SparseSGDClassifier\]",  # two classes tie at zero
    ],
    "wants two runs of one solver to agree beyond its tol": [
        "logistic_cv",
        "logistic_regression_cv_refit",
        "logreg_l1",
    ],
    "wants a refusal of what scikit-learn's solver cannot do": [
        "check_solver_option",
        r"large_sparse_matrix\[\w+-(liblinear|saga?)\]",
        "learning_rate_PA_raises",
        "liblinear_multiclass_raises",
        "liblinear_with_large_values",
        r"linearsvc_parameters\[\d+-(True-l1-.*|False-l\d-hinge\])",
    ],
    "uses private names": [
        "logistic_cv_multinomial_score",
        "plain_has_no_average_attr",
        "validation_mask_correctly_subsets",
    ],
    "matches the words of a message or a deprecation": [
        "inconsistent_input",
        "l1_ratio_None_deprecated",
        "l1_ratio_non_elasticnet",
        "logisticregression_warns_with_n_jobs",
        "nan",
        "partial_fit_weight_class_balanced",
        "penalty_deprecated",
        "power_t_limits",
        "sgd_early_stopping_with_partial_fit",
        "sgd_error_on_zero_validation_weight",
        "sgd_predict_proba_method_access",
    ],
    "wants a penalised intercept": [r"\w+_liblinear_intercept_handling"],
    "needs Crammer-Singer": ["crammer_singer_binary", "linearsvc_crammer_singer"],
}
