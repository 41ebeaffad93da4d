"""Prediction sets: the labels whose nonconformity score is at most a cut."""

import math
from typing import Protocol

import numpy as np
from torch import Tensor

from ..common.types import Row
from .outputs import Outputs


class PredictionSets(Protocol):
    def nonconformity_scores(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """How badly each row's label fits its logits."""

    def columns(self, logits: Tensor, cut: float, outputs: Outputs) -> Row:
        """Those that give one row's set."""

    def sizes(self, logits: np.ndarray, cut: float) -> np.ndarray:
        """Of each row's set: its classes, or its width."""


class Intervals:
    def nonconformity_scores(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.abs(logits[:, 0].astype(float) - labels[:, 0])

    def columns(self, logits: Tensor, cut: float, outputs: Outputs) -> Row:
        ends = {"lower": logits.item() - cut, "upper": logits.item() + cut}
        return ends if math.isfinite(cut) else dict.fromkeys(ends)

    def sizes(self, logits: np.ndarray, cut: float) -> np.ndarray:
        return np.full(len(logits), 2 * cut)


class SetsOfClasses:
    """For one class to a row."""

    def class_nonconformity(self, logits: np.ndarray) -> np.ndarray:
        """Minus the logarithm of each class's probability, which keeps apart those that would round to 0 or 1."""
        from scipy.special import log_softmax

        return np.asarray(-log_softmax(logits.astype(float), axis=1))

    def nonconformity_scores(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """No set holds a class that the model lacks, so such rows cannot help to choose a cut."""
        rows = np.flatnonzero(labels[:, 0] >= 0)
        scores = [
            self.class_nonconformity(logits[piece])[np.arange(len(piece)), labels[piece, 0].astype(int)]
            for piece in np.array_split(rows, 1 + len(rows) // 8192)
        ]
        return np.concatenate(scores)

    def columns(self, logits: Tensor, cut: float, outputs: Outputs) -> Row:
        """The likeliest class first."""
        nonconformity, names = self.class_nonconformity(logits.numpy()[None])[0], outputs.names(len(logits))
        order = nonconformity.argsort(kind="stable")
        return {"prediction_set": [names[each] for each in order if nonconformity[each] <= cut]}

    def sizes(self, logits: np.ndarray, cut: float) -> np.ndarray:
        return (self.class_nonconformity(logits) <= cut).sum(axis=1)


class SetsOfLabels(SetsOfClasses):
    """For any number of labels to a row."""

    def class_nonconformity(self, logits: np.ndarray) -> np.ndarray:
        return np.logaddexp(0, -logits.astype(float))

    def nonconformity_scores(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Of the least likely of a row's labels, since a set must hold them all."""
        return self.class_nonconformity(logits.min(axis=1, where=labels > 0.5, initial=np.inf))
