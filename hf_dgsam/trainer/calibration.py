"""After training: a temperature that is folded into the head, and decision thresholds."""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from ..data.tables.rows import RowsByDomain
from ..engine.evaluation.loop import Evaluator
from ..errors import not_finite_outputs, require
from ..metrics.coverage import covering_cuts
from ..models.labels import store_thresholds
from ..tasks.base import Task
from ..tasks.classes import RowClasses
from ..tasks.outputs import Outputs

logger = logging.getLogger(__name__)

LOWEST_TEMPERATURE, HIGHEST_TEMPERATURE = 0.05, 20.0


class PooledOutputs(NamedTuple):
    """The rows of several domains, with weights by which the domains count alike."""

    logits: Tensor
    labels: Tensor
    weights: np.ndarray
    sizes: list[int]

    @classmethod
    def of(cls, domains: Sequence[tuple[np.ndarray, np.ndarray]]) -> "PooledOutputs":
        """From each domain's logits and labels."""
        logits, labels = (torch.from_numpy(np.concatenate(each)) for each in zip(*domains, strict=True))
        if not logits.isfinite().all():
            raise not_finite_outputs("some validation rows")
        weights = [np.full(len(own), 1 / len(own) / len(domains)) for own, _ in domains]
        return cls(logits, labels, np.concatenate(weights), [len(own) for own, _ in domains])


@torch.no_grad()
def apply_calibration(model: nn.Module, head: nn.Module, temperature: float | None, thresholds: Any) -> None:
    for parameter in head.parameters():
        parameter.div_(temperature or 1.0)
    if thresholds:
        store_thresholds(model, dict(thresholds))


def calibrate(
    model: nn.Module,
    head: nn.Module,
    of_classes: Task,
    evaluator: Evaluator,
    rows: RowsByDomain,
    with_temperature: bool,
    with_thresholds: bool,
    min_sensitivity: float | None = None,
) -> dict[str, float]:
    """On validation rows. Every rank has all the logits, so they all end with the same weights."""
    task = cast(RowClasses, of_classes)
    pooled = PooledOutputs.of([(each.found.logits, each.found.labels) for each in evaluator.run(rows)])
    temperature = fit_temperature(pooled, task) if with_temperature else 1.0
    is_wanted = with_thresholds or min_sensitivity
    thresholds = choose_thresholds(pooled, task, temperature, evaluator.outputs, min_sensitivity) if is_wanted else None
    apply_calibration(model, head, temperature, thresholds)
    return {"temperature": temperature} if with_temperature else {}


def choose_thresholds(
    pooled: PooledOutputs, task: RowClasses, temperature: float, outputs: Outputs, min_sensitivity: float | None
) -> dict[str, float]:
    if min_sensitivity:
        scores = (pooled.logits / temperature).softmax(dim=1)[:, outputs.positive].numpy()
        return {outputs.names(2)[outputs.positive]: _sensitive_threshold(pooled, scores, outputs, min_sensitivity)}
    return task.choose_thresholds(pooled.logits / temperature, pooled.labels.numpy(), pooled.weights, outputs)


def _sensitive_threshold(pooled: PooledOutputs, scores: np.ndarray, outputs: Outputs, wanted: float) -> float:
    """The highest at which the mean of the domains' sensitivities can be expected to be the `wanted` one."""
    name, is_positive = outputs.names(2)[outputs.positive], pooled.labels[:, 0].numpy() == outputs.positive
    require(is_positive.any(), f"min_sensitivity needs rows of {name!r} to choose by. Raise validation_fraction.")
    domains = np.repeat(np.arange(len(pooled.sizes)), pooled.sizes)
    (cut,) = covering_cuts([-scores[is_positive & (domains == each)] for each in np.unique(domains)], [wanted])
    if math.isinf(cut):
        logger.warning(
            "%d rows of %r are too few to promise a sensitivity of %g. The threshold finds them all.",
            *(is_positive.sum(), name, wanted),
        )
    lowest = max(-cut, scores[is_positive].min())
    return (float(lowest) + float(scores[scores < lowest].max(initial=0))) / 2  # midway to the next row below


def fit_temperature(pooled: PooledOutputs, task: RowClasses) -> float:
    from scipy.optimize import minimize_scalar

    logits, labels, weights, _ = pooled

    def loss(log_temperature: float) -> float:
        return weights @ task.row_losses(logits / math.exp(log_temperature), labels)[0].numpy()

    if task.is_right(logits, labels).all():
        logger.warning(
            "The model makes no mistake on the validation rows, so they say nothing of its temperature. It stays 1."
        )
        return 1.0
    return math.exp(minimize_scalar(loss, bounds=np.log([LOWEST_TEMPERATURE, HIGHEST_TEMPERATURE]), method="bounded").x)
