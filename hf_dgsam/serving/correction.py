"""A linear correction of a model's logits, fitted to a few local labels and tested by cross-validation."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..metrics.distance import steady_scale
from ..tasks.base import Task
from ..tasks.classes import RowClasses
from ..tasks.classification import Classification

PENALTIES = (3.0, 1.0, 0.1)
"""Each is the factor of half the squared weights, beside the sum of the rows' losses. The last needs many rows."""
FOLDS, MOST_ITERATIONS = 5, 100
FEW_ROWS = 5
"""A class with fewer cannot hold its ground in the loss, so it is protected. At twice as many, that has faded out."""
LIKELIEST_ROWS = 3
"""They stand in for a class that has none."""


class Correction(NamedTuple):
    weights: np.ndarray
    """For the rows' coordinates."""
    biases: np.ndarray


@dataclass(frozen=True)
class LocalRows:
    task: Task
    logits: np.ndarray
    features: np.ndarray
    labels: np.ndarray
    """With two axes."""
    groups: np.ndarray
    weights: np.ndarray
    """How many of the site's rows each stands for."""
    offsets: np.ndarray
    """With these added, the largest logit is the decision."""
    has_bias: bool

    @cached_property
    def _standardizing(self) -> tuple[np.ndarray, np.ndarray]:
        """A head without a bias cannot take up a shift."""
        scale = steady_scale(self.features) * np.sqrt(self.features.shape[1])
        return self.features.mean(axis=0) * self.has_bias, scale

    @cached_property
    def _reduced(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's coordinates, and their basis. The best weights lie in the span of the rows, which is small."""
        mean, scale = self._standardizing
        design = np.column_stack([(self.features - mean) / scale, np.full(len(self.features), float(self.has_bias))])
        left, sizes, basis = np.linalg.svd(design, full_matrices=False)
        return left * sizes, basis

    def _known_outputs(self, rows: np.ndarray) -> np.ndarray:
        """Those that these rows can correct. That a class is missing from a few rows says nothing about it."""
        if isinstance(self.task, Classification):
            return np.unique(self.labels[rows]).astype(int)
        return np.flatnonzero(self.labels[rows].any(axis=0) | (not isinstance(self.task, RowClasses)))

    def class_sizes(self, rows: np.ndarray) -> np.ndarray:
        if isinstance(self.task, Classification):
            return np.bincount(self.labels[rows, 0].astype(int), minlength=self.logits.shape[1])
        return self.labels[rows].sum(axis=0)

    def _losses(self, logits: np.ndarray, rows: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's, and its gradient. `logits` are those of the `known` outputs. Classes count alike."""
        labels, weights = self.labels[rows], np.ones(len(rows))
        if isinstance(self.task, Classification):
            labels, logits = np.searchsorted(known, labels[:, 0]), logits + self.offsets[known]
            weights = len(rows) / len(known) / np.bincount(labels)[labels]
        elif isinstance(self.task, RowClasses):
            labels, weights = labels[:, known], weights * len(known)  # a row's loss is a mean over its labels
        else:
            labels = labels[:, 0]
        assert self.task.row_losses
        losses, gradients = map(Tensor.numpy, self.task.row_losses(torch.from_numpy(logits), torch.from_numpy(labels)))
        return weights * losses, weights[:, None] * gradients

    def fit(self, rows: np.ndarray, penalty: float | None) -> Correction:
        """Without a penalty, no change."""
        from scipy.optimize import minimize

        known, given = self._known_outputs(rows), self._reduced[0][rows]
        found, logits = np.zeros((given.shape[1], self.logits.shape[1])), self.logits[rows][:, known]
        unchanged = Correction(0 * found, np.zeros(self.logits.shape[1]))
        if penalty is None or not len(known):
            return unchanged
        # Targets may have any unit, and the optimizer's tolerances have none.
        unit = 1.0 if isinstance(self.task, RowClasses) else float(np.abs(logits - self.labels[rows]).mean()) or 1.0

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            weights = flat.reshape(-1, len(known))
            losses, gradients = self._losses(logits + unit * given @ weights, rows, known)
            loss = losses.sum() / unit**2 + penalty / 2 * flat @ flat
            return loss, (given.T @ gradients / unit + penalty * weights).ravel()

        start, options = found[:, known].ravel(), {"maxiter": MOST_ITERATIONS}
        best = minimize(objective, start, jac=True, method="L-BFGS-B", options=options).x
        found[:, known] = unit * best.reshape(-1, len(known))
        biases = self._protecting_biases(rows, given @ found)
        return Correction(found, biases) if self.has_bias or not biases.any() else unchanged

    def _protecting_biases(self, rows: np.ndarray, changes: np.ndarray) -> np.ndarray:
        """They give a class with few rows, or with a threshold, back the mean margin that its rows have lost."""
        before, biases = self.logits[rows] + self.offsets, np.zeros(self.logits.shape[1])
        shares = np.maximum((2 - self.class_sizes(rows) / FEW_ROWS).clip(0, 1), self.offsets != 0)
        for each in np.flatnonzero(shares * isinstance(self.task, Classification)):
            old, new = (own[:, each] - np.delete(own, each, axis=1).max(axis=1) for own in (before, before + changes))
            own = np.flatnonzero(self.labels[rows, 0] == each)
            biases[each] = max(0.0, (old - new)[own if len(own) else np.argsort(-old)[:LIKELIEST_ROWS]].mean())
        return shares * biases

    def corrected(self, rows: np.ndarray, correction: Correction) -> np.ndarray:
        return self.logits[rows] + self._reduced[0][rows] @ correction.weights + correction.biases

    def _folds(self, rows: np.ndarray) -> list[np.ndarray]:
        """Masks of `rows`. Groups stay whole, and are dealt out in the order of their mean label."""
        ids = np.unique(self.groups[rows], return_inverse=True)[1]
        means = np.bincount(ids, self.labels[rows].sum(axis=1)) / np.bincount(ids)
        order = np.lexsort((np.random.default_rng(0).permutation(len(means)), means))
        fold = order.argsort()[ids] % FOLDS
        return [fold == each for each in np.unique(fold)]

    def choose_penalty(self, rows: np.ndarray) -> float | None:
        """By the cross-validated loss, which varies less than a score. None unless that falls by its standard error."""
        if not len(known := self._known_outputs(rows)):
            return None

        def losses(penalty: float | None) -> np.ndarray:
            logits = self.logits[rows]
            for fold in self._folds(rows):
                logits[fold] = self.corrected(rows[fold], self.fit(rows[~fold], penalty))
            return self._losses(logits[:, known], rows, known)[0]

        has_few = isinstance(self.task, Classification) and self.class_sizes(rows).min() < 2 * FEW_ROWS
        found = {penalty: losses(penalty) for penalty in PENALTIES[: -1 if has_few else None]}
        best = min(found, key=lambda penalty: found[penalty].sum())
        gains = np.bincount(np.unique(self.groups[rows], return_inverse=True)[1], losses(None) - found[best])
        return best if gains.mean() > gains.std() / np.sqrt(max(1, len(gains) - 1)) else None

    def cross_validated(self) -> np.ndarray:
        """Each row's logits, from a correction whose weights and penalty were chosen without it."""
        rows, logits = np.arange(len(self.logits)), self.logits.copy()
        for fold in self._folds(rows):
            logits[fold] = self.corrected(rows[fold], self.fit(rows[~fold], self.choose_penalty(rows[~fold])))
        return logits

    @torch.no_grad()
    def add_to_head(self, head: nn.Linear, correction: Correction) -> None:
        (mean, scale), full = self._standardizing, self._reduced[1].T @ correction.weights
        slopes = full[:-1] / scale[:, None]
        head.weight.add_(torch.from_numpy(slopes.T).to(head.weight))
        if self.has_bias:
            head.bias.add_(torch.from_numpy(full[-1] - mean @ slopes + correction.biases).to(head.bias))
