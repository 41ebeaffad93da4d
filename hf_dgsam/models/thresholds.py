"""A saved model carries its decision thresholds in its head's bias, so that any program decides as ours does.

In memory the bias is the calibrated one, and the thresholds are applied to the probabilities.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .adapters import without_adapter
from .families import class_layers
from .labels import label_names, store_thresholds, stored_thresholds

FOLDED_KEY = "thresholds_in_bias"
"""In `config.json`: the thresholds that the bias carries. `decision_thresholds` are then 0.5."""
LEAST_THRESHOLD = 1e-12


def logit_offsets(classes: list[str], thresholds: Mapping[str, float] | None) -> list[float]:
    """With these added to the logits, each threshold becomes 0.5."""
    own = (min(max((thresholds or {}).get(name, 0.5), LEAST_THRESHOLD), 1 - LEAST_THRESHOLD) for name in classes)
    return [math.log((1 - each) / each) for each in own]


def _head_bias(model: PreTrainedModel) -> Tensor | None:
    whole, classes = without_adapter(model), label_names(model) or []
    layers = class_layers(whole, len(classes))
    return whole.get_submodule(layers[-1]).bias if layers else None


@contextmanager
def thresholds_in_bias(model: PreTrainedModel) -> Iterator[list[float] | None]:
    """Yields what was added to the logits. None if there is no threshold, or no bias to carry it."""
    if not (thresholds := stored_thresholds(model)) or (bias := _head_bias(model)) is None:
        yield None
        return
    calibrated, offsets = bias.detach().clone(), logit_offsets(label_names(model) or [], thresholds)
    bias.data += calibrated.new_tensor(offsets)
    vars(model.config).update({FOLDED_KEY: thresholds, "decision_thresholds": dict.fromkeys(thresholds, 0.5)})
    try:
        yield offsets
    finally:
        bias.data.copy_(calibrated)
        del vars(model.config)[FOLDED_KEY]
        store_thresholds(model, thresholds)


@torch.no_grad()
def unfold_thresholds(model: PreTrainedModel) -> None:
    """Of a model that has just been loaded. A threshold that its user has edited moves the stored one alike."""
    if not (folded := getattr(getattr(model, "config", None), FOLDED_KEY, None)):
        return
    del vars(model.config)[FOLDED_KEY]
    classes, edited, bias = label_names(model) or [], stored_thresholds(model) or {}, _head_bias(model)
    offsets = logit_offsets(classes, folded)
    if bias is not None:
        bias -= bias.new_tensor(offsets)
    for name, own, further in zip(classes, offsets, logit_offsets(classes, edited), strict=True):
        folded |= {name: 1 / (1 + math.exp(own + further))} if further else {}
    store_thresholds(model, folded)
