"""One number for each row."""

import math
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional

from ..metrics.details import Details, Mistake, mean_interval
from ..metrics.table import MSE, PEARSON
from .base import Task
from .classes import GUESSING_MARGIN
from .curves import largest
from .outputs import DomainOutputs, Outputs


class Regression(Task):
    """One number for each row, with squared error as the loss."""

    name = "regression"
    metrics = (MSE, PEARSON)
    problem_type = "regression"

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.mse_loss(logits.reshape(labels.shape), labels)

    @staticmethod
    def row_losses(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        errors = logits - labels[:, None]
        return errors[:, 0].square(), 2 * errors

    def suits(self, logits: Tensor, labels: Tensor) -> bool:
        has_numbers = labels.is_floating_point() and labels.numel() == logits.numel() == len(labels)
        return has_numbers and super().suits(logits, labels)

    def score(self, found: DomainOutputs, outputs: Outputs, details: Details) -> dict[str, float]:
        predictions, targets = found.logits[:, 0].astype(float), found.labels[:, 0].astype(float)
        errors = np.abs(predictions - targets)
        if len(errors) > 1:
            details.intervals["mse"] = mean_interval(errors**2)
        details.mistakes = [
            Mistake(int(found.rows[i]), f"{predictions[i]:.4g}", f"{targets[i]:.4g}", errors[i])
            for i in largest(errors, errors > 0)
        ]
        varies = np.ptp(predictions) > 0 and np.ptp(targets) > 0
        pearson = float(np.corrcoef(predictions, targets)[0, 1]) if varies else math.nan
        return {"mse": float(np.mean(errors**2)), "pearson": pearson}

    def describe(self, logits: Tensor, outputs: Outputs) -> dict[str, Any]:
        keys = [f"prediction_{name}" for name in outputs.names(len(logits))] if len(logits) > 1 else ["prediction"]
        return dict(zip(keys, logits.tolist(), strict=True))

    def for_baseline(self, found: DomainOutputs) -> tuple[np.ndarray, np.ndarray]:
        return found.logits, found.labels

    def is_guessing(self, predictions: np.ndarray, labels: np.ndarray) -> bool:
        return bool(labels.var() and np.mean((predictions - labels) ** 2) >= (1 - GUESSING_MARGIN) * labels.var())
