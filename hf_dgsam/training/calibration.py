"""After training: a temperature that is folded into the head, and decision thresholds, both from source validation."""

import logging
import math
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import not_finite_outputs
from ..evaluation.loop import Evaluator
from ..models.labels import store_thresholds
from ..tables.rows import RowsByDomain
from ..tasks.base import Task
from ..tasks.classes import RowClasses

logger = logging.getLogger(__name__)

LOWEST_TEMPERATURE, HIGHEST_TEMPERATURE = 0.05, 20.0


def calibrate(
    model: nn.Module,
    head: nn.Module,
    of_classes: Task,
    evaluator: Evaluator,
    rows: RowsByDomain,
    with_temperature: bool,
    with_thresholds: bool,
) -> dict[str, float]:
    """Domains count alike. Every rank has all the logits, so they all end with the same weights."""
    task, domains, chosen = cast(RowClasses, of_classes), [each.found for each in evaluator.run(rows)], {}
    logits, labels = (
        torch.from_numpy(np.concatenate(each)) for each in zip(*((d.logits, d.labels) for d in domains), strict=True)
    )
    if not logits.isfinite().all():
        raise not_finite_outputs("some validation rows")
    weights = np.concatenate([np.full(len(each.rows), 1 / len(each.rows) / len(domains)) for each in domains])
    if with_temperature:
        chosen["temperature"] = temperature = _fit_temperature(logits, labels, weights, task)
        with torch.no_grad():
            for parameter in head.parameters():
                parameter.div_(temperature)
        logits /= temperature
    if with_thresholds:
        store_thresholds(model, task.choose_thresholds(logits, labels.numpy(), weights, evaluator.outputs))
    return chosen


def _fit_temperature(logits: Tensor, labels: Tensor, weights: np.ndarray, task: RowClasses) -> float:
    from scipy.optimize import minimize_scalar

    def loss(log_temperature: float) -> float:
        return weights @ task.row_losses(logits / math.exp(log_temperature), labels)[0].numpy()

    if task.is_right(logits, labels).all():
        logger.warning(
            "The model makes no mistake on the validation rows, so they say nothing of its temperature. It stays 1."
        )
        return 1.0
    return math.exp(minimize_scalar(loss, bounds=np.log([LOWEST_TEMPERATURE, HIGHEST_TEMPERATURE]), method="bounded").x)
