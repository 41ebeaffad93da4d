"""Logistic and ridge regression on fixed features, in chunks, so that the features are held only once.

It minimises the weighted mean loss plus penalty / 2 times the squared norm of the weights on standardised features.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor
from torch.nn import functional

logger = logging.getLogger(__name__)

PENALTIES = (10.0, 1.0, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 1e-4, 1e-5)
CHUNK_ROWS = 8192
MAX_ITERATIONS = 2000
FLOAT64_UP_TO = 5 * 10**6
"""Of rows × features × outputs. Larger problems are solved in float32, in fewer and faster iterations."""
COPY_UP_TO = 2**25
"""Of rows × features. So few are converted once, and not in each iteration."""
LEAST_RELATIVE_SCALE = 1e-4
BIAS_PENALTY = 1e-8
"""Keeps finite the bias of a class that has no row."""

RowLosses = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From logits and labels to each row's loss and its gradient in the logits."""


@dataclass(frozen=True)
class Examples:
    features: Tensor
    labels: Tensor
    weights: Tensor
    """Each row's share of the loss. They sum to 1, and a row with 0 takes no part."""


class Head(NamedTuple):
    """On the features as they are, with the standardisation folded in."""

    weight: Tensor
    bias: Tensor


class LinearProbe:
    def __init__(
        self, examples: Examples, outputs: int, row_losses: RowLosses, *, has_classes: bool, has_bias: bool
    ) -> None:
        self._examples, self._row_losses, self._has_bias = examples, row_losses, has_bias
        self._bias_penalty = BIAS_PENALTY if has_classes else 0
        self._dtype = torch.float64 if examples.features.numel() * outputs <= FLOAT64_UP_TO else torch.float32
        if examples.features.numel() <= COPY_UP_TO:
            self._examples = replace(examples, features=examples.features.to(self._dtype))
        width = examples.features.shape[1]
        self._mean = torch.zeros(width, dtype=torch.float64)
        if has_bias:
            self._mean += sum((weights @ features).cpu() for features, _, weights in self._chunks(examples))
        variance = sum(
            (weights @ (features - self._mean.to(features)).square()).cpu()
            for features, _, weights in self._chunks(examples)
        )
        variance = torch.as_tensor(variance, dtype=torch.float64)
        # A constant feature gets no weight. Nor may one get so much that float32's rounding of it moves the logits.
        least = (LEAST_RELATIVE_SCALE * self._mean).square().clamp(min=1e-6 * float(variance.mean()) + 1e-30)
        self._scale = variance.maximum(least).sqrt()
        self._solution = np.zeros((outputs, width + 1))
        # L-BFGS has absolute tolerances and steps, so extreme targets are solved for in another unit.
        size = abs(self.loss(examples, self._head(self._solution))) ** 0.5
        self._unit = size if 0 < size < 1e-3 else max(1.0, size / 1e9)

    def _chunks(self, examples: Examples) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        chunks = (each.split(CHUNK_ROWS) for each in vars(examples).values())
        for features, labels, weights in zip(*chunks, strict=True):
            yield features.to(self._dtype), labels.to(features.device), weights.to(features.device, self._dtype)

    def _head(self, solution: np.ndarray) -> Head:
        weight = torch.from_numpy(solution[:, :-1]) / self._scale
        return Head(weight, torch.from_numpy(solution[:, -1]) - weight @ self._mean)

    def _losses(self, features: Tensor, labels: Tensor, head: Head) -> tuple[Tensor, Tensor]:
        """Each row's loss, and its gradient in the logits."""
        logits = functional.linear(features, head.weight.to(features), head.bias.to(features))
        return self._row_losses(logits, labels)

    def loss(self, examples: Examples, head: Head) -> float:
        return sum(
            float(weights @ self._losses(features, labels, head)[0])
            for features, labels, weights in self._chunks(examples)
        )

    def _objective(self, flat: np.ndarray, penalty: float) -> tuple[float, np.ndarray]:
        solution = self._unit * flat.reshape(self._solution.shape)
        head, loss = self._head(solution), 0.0
        of_weight, of_bias = torch.zeros_like(head.weight), torch.zeros_like(head.bias)
        for features, labels, weights in self._chunks(self._examples):
            losses, slopes = self._losses(features, labels, head)
            slopes *= weights[:, None]
            loss += float(weights @ losses)
            of_weight += (slopes.T @ features).cpu()
            of_bias += slopes.sum(dim=0).cpu()
        of_weight = (of_weight - of_bias[:, None] * self._mean) / self._scale
        gradient = torch.cat([of_weight, of_bias[:, None] * self._has_bias], dim=1).numpy()
        penalties = np.append(np.full(len(self._scale), penalty), self._bias_penalty)
        loss += float((penalties * solution**2).sum()) / 2
        return loss / self._unit**2, (gradient + penalties * solution).ravel() / self._unit

    def fit(self, penalty: float) -> Head:
        """By L-BFGS, from the last solution."""
        from scipy.optimize import minimize

        tolerance = 1e-13 if self._dtype == torch.float64 else 1e-7
        options = {"maxiter": MAX_ITERATIONS, "ftol": tolerance, "gtol": 1e-7}
        # SciPy's threads would spin on the cores that torch needs.
        with ThreadpoolController().select(internal_api="openblas").limit(limits=1):
            start = self._solution.ravel() / self._unit
            found = minimize(self._objective, start, (penalty,), "L-BFGS-B", jac=True, options=options)
        if found.nit >= MAX_ITERATIONS:
            logger.info("At a penalty of %g the probe was stopped after %d iterations.", penalty, found.nit)
        self._solution = self._unit * found.x.reshape(self._solution.shape)
        return self._head(self._solution)

    def fit_best(self, validation: Examples) -> tuple[float, Head]:
        """The penalty with the lowest validation loss, and its head. The search ends when two in a row are worse."""
        tried: list[tuple[float, float, Head]] = []
        for penalty in PENALTIES:
            head = self.fit(penalty)
            tried.append((self.loss(validation, head), penalty, head))
            best = min(tried, key=lambda each: each[0])
            if len(tried) > 2 and all(each is not best for each in tried[-2:]):
                break
        return best[1:]
