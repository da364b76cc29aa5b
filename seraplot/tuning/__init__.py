"""Cross-validation of the regularisation, on data that is read once."""
