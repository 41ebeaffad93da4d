"""Moving a head's classes to the clusters that a site's unlabelled rows form."""

import numpy as np

ROWS_PER_CLASS, FEWEST_PREDICTED, DIMENSIONS_PER_CLASS = 30, 5, 4
ROUNDS, SHRINKAGE = 3, 0.05


def site_discriminant(features: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The weights and biases of a linear discriminant, fitted by EM to the model's own soft predictions.

    None where the rows are too few, or a class is hardly predicted, so that its mean would be of other classes' rows.
    """
    from scipy.special import softmax

    classes, centre, shares = logits.shape[1], features.mean(axis=0), softmax(logits, axis=1)
    predicted = np.bincount(logits.argmax(axis=1), minlength=classes)
    if len(logits) < ROWS_PER_CLASS * classes or predicted.min() < FEWEST_PREDICTED:
        return None
    basis = np.linalg.svd(features - centre, full_matrices=False)[2][: DIMENSIONS_PER_CLASS * classes]
    points = (features - centre) @ basis.T
    for _ in range(ROUNDS):
        sizes = shares.sum(axis=0)
        means = shares.T @ points / sizes[:, None]
        within = (points.T @ points - (means.T * sizes) @ means) / len(points)
        slopes = means @ np.linalg.pinv(within + SHRINKAGE * within.diagonal().mean() * np.eye(len(basis)))
        offsets = -(slopes * means).sum(axis=1) / 2
        shares = softmax(logits + points @ slopes.T + offsets, axis=1)
    return slopes @ basis, offsets - slopes @ basis @ centre
