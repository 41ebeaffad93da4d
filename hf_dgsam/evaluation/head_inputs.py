"""A model's outputs together with the features that its head got."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from ..models.facts import HeadCall, watching_for_head
from ..models.forward import find_logits
from ..tables.rows import Rows
from .loop import Evaluator


class Seen(NamedTuple):
    """Of one batch."""

    rows: list[int]
    logits: Any
    head: HeadCall | None
    features: np.ndarray | None
    """One vector for each row. None if the head gets several, as for words or boxes."""
    classes: np.ndarray
    """The likeliest of each row or, without one class for each row, zeros."""


def with_head_inputs(evaluator: Evaluator, model: nn.Module, dataset: Rows) -> Iterator[Seen]:
    with watching_for_head(model, of_pixels=True) as last_call:
        for rows, logits in evaluator.logits_of(dataset):
            head, main = last_call(), find_logits(logits)
            if main is None or head is None:
                yield Seen(rows, logits, head, None, np.zeros(len(rows), int))
                continue
            classes = main.argmax(dim=1).numpy() if evaluator.task.has_one_class_per_row else np.zeros(len(rows), int)
            yield Seen(rows, logits, head, _by_row(head, main, len(rows)), classes)


def _by_row(head: HeadCall, logits: Tensor, rows: int) -> np.ndarray | None:
    features = head.features.detach()
    if isinstance(head.layer, nn.Conv2d):
        features = features.mean(dim=(2, 3))
    elif features.ndim == 3 and logits.ndim == 2:  # a decoder applies its head to every token, and keeps one
        kept = (head.output.cpu() - logits[:, None]).abs().sum(dim=2).argmin(dim=1)
        features = features[range(len(features)), kept]
    return features.cpu().double().numpy() if features.ndim == 2 and len(features) == rows else None
