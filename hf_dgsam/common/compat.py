"""Every private name of another library that this package relies on. Each has a test that shows when it changes."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import datasets
import pyarrow as pa
import torch
from accelerate import PartialState
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from .types import Inputs

if TYPE_CHECKING:
    from transformers import PreTrainedModel

BatchNorm = _BatchNorm

foreach_add, foreach_add_ = torch._foreach_add, torch._foreach_add_
foreach_mul, foreach_mul_ = torch._foreach_mul, torch._foreach_mul_
foreach_sub, foreach_sign = torch._foreach_sub, torch._foreach_sign
foreach_addcmul_, foreach_zero_ = torch._foreach_addcmul_, torch._foreach_zero_
foreach_copy_, foreach_lerp_ = torch._foreach_copy_, torch._foreach_lerp_


def selected_rows(dataset: datasets.Dataset) -> pa.Array | None:
    """The rows of `dataset.data` that `select` has kept. The public way round takes seconds on a large data set."""
    return None if dataset._indices is None else dataset._indices.column(0).combine_chunks()


def with_description(dataset: datasets.Dataset, description: str) -> datasets.Dataset:
    """A copy that shares the rows. `Dataset.info` has no setter."""
    dataset = copy.copy(dataset)
    dataset._info = copy.copy(dataset.info)
    dataset.info.description = description
    return dataset


def with_feature(dataset: datasets.Dataset, column: str, feature: object) -> datasets.Dataset:
    """A copy whose column is decoded by another feature of the same storage. `cast_column` would lose a subclass."""
    dataset = with_description(dataset, dataset.info.description)
    dataset.info.features = datasets.Features({**dataset.features, column: feature})
    return dataset


def cpu_has_bf16() -> bool:
    """Without instructions for it, bf16 is several times slower than float32."""
    return bool(torch.cpu._is_avx512_bf16_supported())


def is_compiled(model: object) -> bool:
    return hasattr(model, "_orig_mod")


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def keys_left_unsaved(model: nn.Module) -> list[str]:
    """The tensors that `save_pretrained` leaves out on purpose."""
    return list(getattr(model, "_keys_to_ignore_on_save", None) or ())


@contextmanager
def without_tied_keys(model: "PreTrainedModel") -> Iterator[None]:
    """PEFT asks a model that lists tied weights for its token embeddings, which a detector lacks."""
    keys, model._tied_weights_keys = model._tied_weights_keys, None
    try:
        yield
    finally:
        model._tied_weights_keys = keys


def forget_injected_adapter(model: "PreTrainedModel") -> None:
    """After its layers are merged. Otherwise `save_pretrained` would still write the adapter alone."""
    model._hf_peft_config_loaded = False
    del model.peft_config


@contextmanager
def without_accelerates_autocast(model: nn.Module) -> Iterator[None]:
    """After mixed-precision training, Accelerate's autocast is still wrapped round `forward`."""
    attributes = vars(model)
    wrapped = attributes.get("forward") if "_original_forward" in attributes else None
    if wrapped:
        attributes["forward"] = attributes["_original_forward"]
    try:
        yield
    finally:
        if wrapped:
            attributes["forward"] = wrapped


@contextmanager
def without_accelerates_state() -> Iterator[None]:
    """Code inside that asks whether it runs under Accelerate hears that it does not."""
    state, PartialState._shared_state = PartialState._shared_state, {}
    try:
        yield
    finally:
        PartialState._shared_state = state


class CountsTokensOfBlocks:
    """Makes `include_num_input_tokens_seen` look inside the blocks of a grouped batch. `Trainer` has no public hook."""

    def _track_num_input_tokens(self, inputs: Inputs) -> None:
        for domain in inputs["domains"]:
            super()._track_num_input_tokens(inputs["blocks"][domain])  # type: ignore[misc]
