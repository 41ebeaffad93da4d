"""Telling when a model is no better than a constant prediction."""

from statistics import fmean

import numpy as np

GUESSING_MARGIN = 0.05
"""A score within this share of a constant prediction's is no better than it."""


class GuessingCheck:
    """Compares the predictions for all domains' rows with the best constant one."""

    def __init__(self) -> None:
        self._task: str | None = None
        self._predictions: list[np.ndarray] = []
        self._labels: list[np.ndarray] = []

    def add(self, task: str, logits: np.ndarray, labels: np.ndarray) -> None:
        self._task = task
        predictions = {"classification": logits.argmax(axis=1)[:, None], "multi_label": logits > 0}.get(task)
        self._predictions.append(logits.copy() if predictions is None else predictions)
        self._labels.append(labels > 0.5 if task == "multi_label" else labels.copy())

    def verdict(self) -> bool:
        if self._task is None:
            return False
        predictions, labels = np.concatenate(self._predictions), np.concatenate(self._labels)
        if self._task == "regression":
            return bool(labels.var() and np.mean((predictions - labels) ** 2) >= (1 - GUESSING_MARGIN) * labels.var())
        over_chance = []  # balanced accuracy as a multiple of chance, for the class or for each label
        for predicted, true in zip(predictions.T, labels.T, strict=True):
            classes, places = np.unique(true, return_inverse=True)
            if len(classes) > 1:
                over_chance.append((np.bincount(places, predicted == true) / np.bincount(places)).sum())
        return bool(over_chance) and fmean(over_chance) <= 1 + GUESSING_MARGIN
