"""Whether a constant prediction would do as well as a model."""

from statistics import fmean

import numpy as np

from .base import Task
from .classes import RowClasses
from .outputs import DomainOutputs, Outputs
from .regression import Regression

MARGIN = 0.05
"""A score within this share of a constant prediction's is no better than it."""


class GuessingCheck:
    """It pools the domains, since one alone may have a single class. It keeps no logits of classes."""

    def __init__(self) -> None:
        self._pairs: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, task: Task, found: DomainOutputs, outputs: Outputs) -> None:
        if isinstance(task, RowClasses):
            decisions = task.decisions(found.logits, outputs)
            self._pairs.append((decisions, found.labels > 0.5 if decisions.dtype == bool else found.labels.copy()))
        elif isinstance(task, Regression):
            self._pairs.append((found.logits, found.labels))

    def is_guessing(self) -> bool:
        if not self._pairs:
            return False
        predictions, labels = map(np.concatenate, zip(*self._pairs, strict=True))
        if predictions.dtype.kind == "f":
            return bool(labels.var() and np.mean((predictions - labels) ** 2) >= (1 - MARGIN) * labels.var())
        over_chance = []  # balanced accuracy as a multiple of chance, for the class or for each label
        for predicted, true in zip(predictions.T, labels.T, strict=True):
            classes, places = np.unique(true, return_inverse=True)
            if len(classes) > 1:
                over_chance.append((np.bincount(places, predicted == true) / np.bincount(places)).sum())
        return bool(over_chance) and fmean(over_chance) <= 1 + MARGIN
