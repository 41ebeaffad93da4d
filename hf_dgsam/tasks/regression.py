"""One number for each row."""

import logging
import math
from dataclasses import replace

import datasets
import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from ..common.types import Row
from ..data.tables.columns import read_labels
from ..data.tables.labels import MOST_GRADES
from ..data.tables.provenance import with_provenance
from ..errors import require
from ..metrics.details import Details, Mistake
from ..metrics.grouped import error_interval
from ..metrics.table import MSE, PEARSON
from .base import Task
from .curves import SCATTERED_ROWS, largest
from .outputs import DomainOutputs, Outputs
from .page import Page
from .sets import Intervals

logger = logging.getLogger(__name__)


class RegressionPage(Page):
    def caption(self, mistake: Mistake) -> dict[str, str]:
        return super().caption(mistake) | {"Off by": f"{mistake.confidence:.3g}"}


class Regression(Task):
    """One number for each row, with squared error as the loss."""

    name = "regression"
    metrics = (MSE, PEARSON)
    model = replace(Task.model, problem_type="regression")
    page = RegressionPage()
    sets = Intervals()

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.mse_loss(logits.reshape(labels.shape), labels.to(torch.result_type(logits, labels)))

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
            details.intervals["mse"] = error_interval(errors**2, found.group_ids)
        details.mistakes = [
            Mistake(int(found.rows[i]), f"{predictions[i]:.6g}", f"{targets[i]:.6g}", errors[i])
            for i in largest(errors, errors > 0)
        ]
        step = 1 + len(errors) // SCATTERED_ROWS
        details.scatter = list(zip(targets[::step].tolist(), predictions[::step].tolist(), strict=True))
        details.constant = {"mse": float(targets.var())}
        varies = np.ptp(predictions) > 0 and np.ptp(targets) > 0
        pearson = float(np.corrcoef(predictions, targets)[0, 1]) if varies else math.nan
        return {"mse": float(np.mean(errors**2)), "pearson": pearson}

    def describe(self, logits: Tensor, outputs: Outputs) -> Row:
        keys = [f"prediction_{name}" for name in outputs.names(len(logits))] if len(logits) > 1 else ["prediction"]
        return dict(zip(keys, logits.tolist(), strict=True))


def as_classes_if_whole(dataset: datasets.Dataset, is_source: np.ndarray) -> datasets.Dataset:
    """As it would have been read without the other rows, whose fractions made it a regression."""
    targets = np.asarray(read_labels(dataset))
    if (targets[is_source] % 1).any():
        return dataset
    require(
        len(np.unique(targets[is_source])) <= MOST_GRADES,
        "The source domains' labels are many whole numbers. Set task to regression or to classification.",
    )
    logger.warning("The source domains' labels are whole numbers, so they are read as classes. Else set task.")
    values, numbers = np.unique(targets, return_inverse=True)
    names = [np.format_float_positional(value, trim="-") for value in values]
    dataset = Regression.labels.replaced(dataset, pa.array(numbers), datasets.ClassLabel(names=names))
    return with_provenance(dataset, task=None)
