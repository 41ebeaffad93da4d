"""A linear correction of a model's logits, fitted to a few local labels and tested by cross-validation."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from ...metrics.distance import steady_scale
from ...tasks.base import Task

PENALTIES = (3.0, 1.0, 0.1)
"""Each is the factor of half the squared weights, beside the sum of the rows' losses."""
FOLDS, MOST_ITERATIONS = 5, 100


@dataclass(frozen=True)
class LocalRows:
    task: Task
    logits: np.ndarray
    features: np.ndarray
    labels: np.ndarray
    """With two axes."""
    groups: np.ndarray
    balances_classes: bool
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
        if self.task.has_one_class_per_row:
            return np.unique(self.labels[rows]).astype(int)
        return np.flatnonzero(self.labels[rows].any(axis=0) | (not self.task.has_row_classes))

    def _losses(self, logits: np.ndarray, rows: np.ndarray, known: np.ndarray) -> tuple[float, np.ndarray]:
        """Their sum, and its gradient. `logits` are those of the `known` outputs."""
        labels, weights = self.labels[rows], np.ones(len(rows))
        if self.task.has_one_class_per_row:
            labels = np.searchsorted(known, labels[:, 0])
            weights = len(rows) / len(known) / np.bincount(labels)[labels] if self.balances_classes else weights
        elif self.task.has_row_classes:
            labels, weights = labels[:, known], weights * len(known)  # a row's loss is a mean over its labels
        else:
            labels = labels[:, 0]
        losses, gradients = map(Tensor.numpy, self.task.row_losses(torch.from_numpy(logits), torch.from_numpy(labels)))
        return float(weights @ losses), weights[:, None] * gradients

    def fit(self, rows: np.ndarray, penalty: float | None) -> np.ndarray:
        """Weights for the coordinates. Without a penalty, no change."""
        from scipy.optimize import minimize

        known, given = self._known_outputs(rows), self._reduced[0][rows]
        found, logits = np.zeros((given.shape[1], self.logits.shape[1])), self.logits[rows][:, known]
        if penalty is None or not len(known):
            return found
        # Targets may have any unit, and the optimizer's tolerances have none.
        unit = 1.0 if self.task.has_row_classes else float(np.abs(logits - self.labels[rows]).mean()) or 1.0

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            weights = flat.reshape(-1, len(known))
            loss, gradients = self._losses(logits + unit * given @ weights, rows, known)
            return loss / unit**2 + penalty / 2 * flat @ flat, (given.T @ gradients / unit + penalty * weights).ravel()

        start, options = found[:, known].ravel(), {"maxiter": MOST_ITERATIONS}
        best = minimize(objective, start, jac=True, method="L-BFGS-B", options=options).x
        found[:, known] = unit * best.reshape(-1, len(known))
        return found

    def corrected(self, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return self.logits[rows] + self._reduced[0][rows] @ weights

    def _folds(self, rows: np.ndarray) -> list[np.ndarray]:
        """Masks of `rows`. Groups stay whole, and are dealt out in the order of their mean label."""
        ids = np.unique(self.groups[rows], return_inverse=True)[1]
        means = np.bincount(ids, self.labels[rows].sum(axis=1)) / np.bincount(ids)
        order = np.lexsort((np.random.default_rng(0).permutation(len(means)), means))
        fold = order.argsort()[ids] % FOLDS
        return [fold == each for each in np.unique(fold)]

    def choose_penalty(self, rows: np.ndarray) -> float | None:
        """By the cross-validated loss, which varies less than a score. None stands for no change."""
        known, folds = self._known_outputs(rows), self._folds(rows)

        def loss(penalty: float | None) -> float:
            logits = self.logits[rows]
            for fold in folds:
                logits[fold] = self.corrected(rows[fold], self.fit(rows[~fold], penalty))
            return self._losses(logits[:, known], rows, known)[0]

        return min((None, *PENALTIES), key=loss) if len(known) else None

    def cross_validated(self) -> np.ndarray:
        """Each row's logits, from a correction whose weights and penalty were chosen without it."""
        rows, logits = np.arange(len(self.logits)), self.logits.copy()
        for fold in self._folds(rows):
            logits[fold] = self.corrected(rows[fold], self.fit(rows[~fold], self.choose_penalty(rows[~fold])))
        return logits

    @torch.no_grad()
    def add_to_head(self, head: nn.Linear, weights: np.ndarray) -> None:
        (mean, scale), full = self._standardizing, self._reduced[1].T @ weights
        slopes = full[:-1] / scale[:, None]
        head.weight.add_(torch.from_numpy(slopes.T).to(head.weight))
        if self.has_bias:
            head.bias.add_(torch.from_numpy(full[-1] - mean @ slopes).to(head.bias))
