"""A model's outputs together with the features that its head got."""

from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from ...data.tables.rows import Rows
from ...models.facts import HeadCall, watching_for_head
from ...models.forward import find_logits
from ...tasks.classification import Classification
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
            features, classes = None, np.zeros(len(rows), int)
            if main is not None and head is not None:
                features = _by_row(head, main, len(rows))
                classes = main.argmax(dim=1).numpy() if isinstance(evaluator.task, Classification) else classes
            yield Seen(rows, logits, head, features, classes)


def _by_row(head: HeadCall, logits: Tensor, rows: int) -> np.ndarray | None:
    features = head.features.detach()
    if isinstance(head.layer, nn.Conv2d):
        features = features.mean(dim=(2, 3))
    elif features.ndim == 3 and logits.ndim == 2:  # a decoder applies its head to every token, and keeps one
        kept = (head.output.cpu() - logits[:, None]).abs().sum(dim=2).argmin(dim=1)
        features = features[range(len(features)), kept]
    return features.cpu().double().numpy() if features.ndim == 2 and len(features) == rows else None


class LinearHead(NamedTuple):
    layer: nn.Linear
    features: np.ndarray
    logits: np.ndarray


@torch.no_grad()
def linear_head_of(evaluator: Evaluator, model: nn.Module, dataset: Rows) -> LinearHead | None:
    """With what it takes and gives for each row. None unless the model's logits are its output."""
    features, logits = [], []
    for seen in list(with_head_inputs(evaluator, model, dataset)):
        own, layer = find_logits(seen.logits), seen.head.layer if seen.head else None
        if own is None or seen.features is None or not isinstance(layer, nn.Linear):
            return None
        given = layer(torch.from_numpy(seen.features).to(layer.weight)).to(own)
        if given.shape != own.shape or not torch.allclose(given, own, rtol=0.05, atol=0.05):
            return None
        features.append(seen.features)
        logits.append(own.double().numpy())
    return LinearHead(cast(nn.Linear, layer), np.concatenate(features), np.concatenate(logits))
