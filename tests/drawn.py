"""Problems drawn from a seed, with the faults of real tables.

`python tests/drawn.py 0 1000` judges a thousand. A third argument of 1 gives them many outputs.
"""

import sys
import time
import warnings
from dataclasses import dataclass

import numpy as np
import scipy.sparse
from conic import distances
from sklearn.exceptions import ConvergenceWarning
from support import CLASSIFIERS, SGD_LOSSES, SVM_LOSSES


@dataclass
class Drawn:
    model: object
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    is_sparse: bool
    traits: list[str]

    def fit(self):
        """Whether the fit warned."""
        X = scipy.sparse.csr_array(self.X) if self.is_sparse else self.X
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ConvergenceWarning)
            self.model.fit(X, self.y, sample_weight=self.weights)
        return bool(caught)

    def distance(self):
        """How far the fit is above the best model that the judge finds, on the scale of `dual_gap_`."""
        return distances(self.model, self.X, self.y, self.weights).max()

    def __str__(self):
        form = f"{self.X.shape} {self.X.dtype}{' csr' * self.is_sparse}"
        return " ".join([*repr(self.model).split(), form, *self.traits])


def draw(seed, most_rows=150_000, has_many=False):
    """With `has_many`: many classes, a softmax, or several labels or targets."""
    rng, traits = np.random.default_rng(seed), []

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def has(trait, chance):
        traits.extend([trait] * (is_drawn := rng.random() < chance))
        return is_drawn

    n = int(np.exp(rng.uniform(np.log(4), np.log(most_rows))))
    p = int(np.exp(rng.uniform(0, np.log(81 if n > 1000 else 400))))
    X = rng.standard_normal((n, p))
    if has("heavy-tails", 0.3):
        X = pick(rng.standard_t(2, (n, p)), np.exp(2.5 * X))
    if has("correlated", 0.3):
        X += 3 * X[:, :1]
    if has("mostly-zero", 0.25):
        X *= rng.random((n, p)) < pick(0.3, 0.03)
    if has("one-hot", 0.2):
        X[:, p // 2 :] = rng.zipf(1.5, (n, 1)) % (p - p // 2) == np.arange(p - p // 2)
    kind, loss = pick(*SGD_LOSSES, *SGD_LOSSES, *SVM_LOSSES)
    outputs = pick(1, 1, 3, 5) if kind in CLASSIFIERS and n > 10 else 1
    if has_many:
        is_softmax = has("softmax", 0.3)
        kind, loss = (CLASSIFIERS[0], "log_loss") if is_softmax else (kind, loss)
        outputs = min(n - 1, pick(3, 5, 12) if is_softmax or kind not in CLASSIFIERS else pick(4, 12, 30))
    signal = X @ rng.normal(size=(p, outputs))
    noise = pick(0, 0.05, 0.5, 0.5, 5)
    signal = signal / (signal.std(axis=0) + 1e-9) + noise * rng.normal(size=signal.shape)
    traits += [f"noise={noise}", f"outputs={outputs}"]

    if has("rare-amounts", 0.15):
        X[:, -1] = 1e4 * rng.lognormal(size=n) * (rng.random(n) < 20 / max(n, 100))
    if has("units", 0.5):
        X *= 10 ** pick(rng.uniform(-4, 4), rng.uniform(-5, 5, p), rng.uniform(-2, 3, p))
    if has("offsets", 0.3):
        X += pick(10, 1e4) * np.median(abs(X), axis=0) * (rng.random(p) < 0.5)
    if has("missing-codes", 0.15):
        X[rng.integers(n, size=pick(1, 10)), rng.integers(p)] = pick(999_999, -9999)

    if kind not in CLASSIFIERS:
        y = (signal[:, 0] + pick(0, 1e3)) * pick(1, 10 ** rng.uniform(-3, 5))
        if has_many:
            y = (signal + rng.choice([0, 1e3], outputs)) * 10 ** rng.uniform(-3, 5, outputs) ** pick(0, 1)
    elif has_many and not is_softmax and has("labels", 0.3):
        y = (signal > 3 * rng.random(outputs)).astype(int)
    else:
        y = signal.argmax(axis=1)
        if outputs == 1:
            y = (signal[:, 0] > np.quantile(signal, pick(0.5, 0.5, 0.9, 0.998))).astype(int)
        y[: max(2, outputs)] = range(max(2, outputs))
    weights = None
    if has("weights", 0.4):
        weights = pick(1.0 * rng.integers(0, 4, n), 10 ** rng.uniform(-4, 4, n))
        weights[: max(5, outputs)] = 1
    if has("sorted", 0.15):
        order = np.argsort(y.reshape(n, -1)[:, 0])
        X, y, weights = X[order], y[order], None if weights is None else weights[order]

    model = kind(loss=loss, fit_intercept=pick(True, True, True, False))
    if "softmax" in traits:
        model.set_params(multi_class="multinomial")
    if hasattr(model, "c"):
        model.set_params(c=pick(1.0, 10 ** rng.uniform(-3, 3)))
    else:
        model.set_params(
            penalty=pick("l2", "l2", "l2", "l1", "l1", "elasticnet", None),
            alpha=pick(1e-4, 10 ** rng.uniform(-7, 0)),
            eta0=pick(model.eta0, 10 ** rng.uniform(-4, 4)),
        )
    X, is_sparse = X.astype(pick(np.float64, np.float32)), pick(False, False, True)
    if hasattr(model, "c"):
        model.set_params(penalty=pick("l2", "l2", "l2", "l1", "elasticnet"))
    if kind not in CLASSIFIERS and rng.random() < 0.2:
        model.set_params(loss="quantile", quantile=pick(0.5, 0.9, 0.01))
    return Drawn(model, X, y, weights, is_sparse, traits)


def main(first, stop, has_many=False):
    wrong, warned, slowest = 0, 0, 0.0
    for seed in range(first, stop):
        drawn, began = draw(seed, 20_000 if has_many else 150_000, has_many), time.perf_counter()
        has_warned, seconds = drawn.fit(), time.perf_counter() - began
        distance, gap = drawn.distance(), drawn.model.dual_gap_
        wrong, warned, slowest = wrong + (distance > gap), warned + has_warned, max(slowest, seconds)
        if has_warned or distance > gap or seconds > 2:
            print(f"{seed}: {seconds:.1f} s, gap {gap:.1e}, distance {distance:.1e}, {drawn}", flush=True)
    print(f"{wrong} beyond their gap, {warned} warned, the slowest took {slowest:.1f} s")
    return wrong


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
