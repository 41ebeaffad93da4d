"""IoU and Dice, from counts of pixels. No mask is kept."""

from collections.abc import Sequence

import numpy as np

from ...metrics.details import Details, resampled_interval
from ..curves import recall_of_labels
from ..outputs import DomainOutputs
from ..structured import worst_rows
from .masks import IGNORED


def count_pixels(predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
    """For each class in either mask: its number, and its pixels in both, in the true one and in the predicted one."""
    predicted, true = predicted[true != IGNORED], true[true != IGNORED]
    counts = np.stack([np.bincount(each, minlength=IGNORED) for each in (true[predicted == true], true, predicted)], 1)
    present = np.flatnonzero(counts.any(axis=1))
    return np.column_stack([present, counts[present]])


def _means(totals: np.ndarray) -> tuple[float, float]:
    """IoU and Dice, over the classes that are true or predicted somewhere."""
    both, true, predicted = totals[totals.any(axis=1)].T
    return float(np.mean(both / (true + predicted - both))), float(np.mean(2 * both / (true + predicted)))


def score_masks(found: DomainOutputs, names: list[str], details: Details) -> dict[str, float]:
    images: Sequence[np.ndarray] = found.items
    counts, owners = np.concatenate(images), np.repeat(np.arange(len(images)), list(map(len, images)))

    def totals(weights: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(counts[:, 0], weights[owners] * each, len(names)) for each in counts.T[1:]], 1)

    pooled = totals(np.ones(len(images))).astype(np.int64)
    pixels = int(pooled[:, 1].sum())
    details.label_counts = {
        name: (pixels - true - predicted + both, predicted - both, true - both, both)
        for name, (both, true, predicted) in zip(names, pooled.tolist(), strict=True)
        if true or predicted
    }
    details.recall = recall_of_labels(details)
    share, present = float(pooled[:, 1].max() / pixels), int((pooled[:, 1] > 0).sum())
    details.constant = {"iou": share / present, "dice": 2 * share / (1 + share) / present}
    if len(images) > 1:
        details.intervals["iou"] = resampled_interval(
            lambda weights: _means(totals(weights))[0], len(images), found.group_ids
        )
    details.mistakes = worst_rows(found, np.array([1 - _means(each[:, 1:])[0] for each in images]))
    return dict(zip(("iou", "dice"), _means(pooled), strict=True))
