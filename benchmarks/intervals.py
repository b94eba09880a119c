"""How often the AUC's 95% interval covers the truth, with three correlated slides a patient."""

import numpy as np
from scipy.stats import norm

from pgcidl.evaluation.intervals import estimate
from pgcidl.evaluation.metrics import class_auc

STUDIES, CORRELATION = 300, 0.64


def coverage(patients: int, auc: float) -> float:
    rng, whose, hits = np.random.default_rng(0), np.arange(patients).repeat(3), 0
    for _ in range(STUDIES):
        shared, own = rng.normal(size=patients)[whose], rng.normal(size=len(whose))
        noise = CORRELATION**0.5 * shared + (1 - CORRELATION) ** 0.5 * own
        scores = whose % 2 * 2**0.5 * norm.ppf(auc) + noise
        found = estimate({"auc": class_auc(0)}, 1 - whose % 2, scores[:, None], whose)["auc"]
        hits += found["ci"][0] <= auc <= found["ci"][1]
    return hits / STUDIES


if __name__ == "__main__":
    for patients, auc in ((20, 0.8), (40, 0.7), (40, 0.9), (100, 0.8)):
        print(f"{patients} patients, AUC {auc}: {coverage(patients, auc):.1%}", flush=True)
