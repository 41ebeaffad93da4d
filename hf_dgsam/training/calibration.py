"""After training: a temperature that is folded into the head, and decision thresholds, both from source validation."""

import logging
import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..errors import not_finite_outputs
from ..evaluation.loop import Evaluator
from ..evaluation.outputs import Outputs
from ..models.labels import store_thresholds
from .plan import RunPlan

logger = logging.getLogger(__name__)

LOWEST_TEMPERATURE, HIGHEST_TEMPERATURE = 0.05, 20.0


def calibrate(run: RunPlan, evaluator: Evaluator) -> dict[str, float]:
    """Domains count alike. Every rank has all the logits, so they all end with the same weights."""
    args, task, chosen = run.args, run.task, {}
    domains = list(evaluator.run(run.eval_dataset or {}))
    logits, labels = (
        torch.from_numpy(np.concatenate(each)) for each in zip(*((d.logits, d.labels) for d in domains), strict=True)
    )
    if not logits.isfinite().all():
        raise not_finite_outputs("some validation rows")
    weights = np.concatenate([np.full(len(each.rows), 1 / len(each.rows) / len(domains)) for each in domains])
    if args.calibrate:
        chosen["temperature"] = temperature = _fit_temperature(logits, labels, weights, task.multi_label)
        with torch.no_grad():
            for parameter in task.head.parameters():
                parameter /= temperature
        logits /= temperature
    if args.choose_thresholds:
        store_thresholds(task.model, _choose_thresholds(logits, labels.numpy(), weights, evaluator.outputs))
    return chosen


def _fit_temperature(logits: Tensor, labels: Tensor, weights: np.ndarray, multi_label: bool) -> float:
    from scipy.optimize import minimize_scalar

    def loss(log_temperature: float) -> float:
        scaled = logits / math.exp(log_temperature)
        if multi_label:
            return (
                weights @ functional.binary_cross_entropy_with_logits(scaled, labels, reduction="none").mean(1).numpy()
            )
        return weights @ functional.cross_entropy(scaled, labels[:, 0].long(), reduction="none").numpy()

    right = (logits > 0) == (labels > 0.5) if multi_label else logits.argmax(dim=1) == labels[:, 0]
    if right.all():
        logger.warning(
            "The model makes no mistake on the validation rows, so they say nothing of its temperature. It stays 1."
        )
        return 1.0
    return math.exp(minimize_scalar(loss, bounds=np.log([LOWEST_TEMPERATURE, HIGHEST_TEMPERATURE]), method="bounded").x)


def _choose_thresholds(logits: Tensor, labels: np.ndarray, weights: np.ndarray, outputs: Outputs) -> dict[str, float]:
    """For two classes by balanced accuracy, and for each of several labels by its F1."""
    names = outputs.names(logits.shape[1])
    if outputs.multi_label:
        columns = zip(names, logits.sigmoid().numpy().T, labels.T > 0.5, strict=True)
        return {name: _best_threshold(scores, truth, weights, by_f1=True) for name, scores, truth in columns}
    scores, truth = logits.softmax(dim=1)[:, outputs.positive].numpy(), labels[:, 0] == outputs.positive
    return {names[outputs.positive]: _best_threshold(scores, truth, weights, by_f1=False)}


def _best_threshold(scores: np.ndarray, truth: np.ndarray, weights: np.ndarray, by_f1: bool) -> float:
    from sklearn.metrics import roc_curve

    if truth.all() or not truth.any():
        return 0.5
    false, true, cuts = (each[1:] for each in roc_curve(truth, scores, sample_weight=weights, drop_intermediate=False))
    positives, negatives = weights[truth].sum(), weights[~truth].sum()
    merits = 2 * true * positives / (true * positives + false * negatives + positives) if by_f1 else true - false
    best = int(merits.argmax())
    return float(cuts[best] + (cuts[best + 1] if best + 1 < len(cuts) else 0)) / 2  # midway to the next row below
