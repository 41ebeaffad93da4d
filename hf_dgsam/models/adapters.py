"""PEFT adapters."""

import copy
from collections import Counter
from contextlib import nullcontext
from typing import TYPE_CHECKING

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..common.compat import forget_injected_adapter, without_tied_keys
from ..errors import UsageError, first_few
from .families import head_prefixes, is_detector

if TYPE_CHECKING:
    from peft import PeftConfig


def is_peft_model(model: PreTrainedModel) -> bool:
    return hasattr(model, "peft_config") and hasattr(model, "get_base_model")


def without_adapter(model: PreTrainedModel) -> PreTrainedModel:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def add_adapter(model: PreTrainedModel, peft_config: "PeftConfig", new_modules: list[str]) -> nn.Module:
    """Wrap the model with PEFT. New modules such as the head have nothing to adapt, so they train in full."""
    from peft import get_peft_model

    is_classifier = "Classification" in type(model).__name__
    heads = head_prefixes(model) if is_classifier else ()
    trained_whole = [head[:-1] for head in heads if list(model.get_submodule(head[:-1]).parameters())]
    trained_whole += [name for name in new_modules if not f"{name}.".startswith(heads)]
    trained_whole += _shared_layers(model) if is_detector(model) else []
    peft_config = copy.deepcopy(peft_config)
    peft_config.modules_to_save = sorted({*(peft_config.modules_to_save or []), *trained_whole})
    backbone = {name: layer for name, layer in model.named_modules() if not f"{name}.".startswith(heads)}
    has_matrices = any(isinstance(layer, nn.Linear | Conv1D) for layer in backbone.values())
    if getattr(peft_config, "target_modules", None) == "all-linear" and not has_matrices:  # such as a ResNet
        peft_config.target_modules = {
            name for name, layer in backbone.items() if isinstance(layer, nn.Conv2d) and layer.groups == 1
        }
    try:
        with without_tied_keys(model) if is_detector(model) else nullcontext():
            adapted = get_peft_model(model, peft_config)
    except ValueError as error:
        layers = sorted({name.rpartition(".")[2] for name, m in model.named_modules() if isinstance(m, nn.Linear)})
        raise UsageError(
            f"PEFT refused the adapter: {error} The model's linear layers: {first_few(layers)}. Name the layers "
            "to adapt, linear or convolutional, in lora_target_modules."
        ) from error
    if is_detector(model):
        _tie_copies(adapted)
    return adapted


def _shared_layers(model: nn.Module) -> list[str]:
    """Such as a head that serves each layer of a decoder. Merging would add all their adapters to the one weight."""
    layers = {name: each for name, each in model.named_modules(remove_duplicate=False) if isinstance(each, nn.Linear)}
    uses = Counter(id(layer.weight) for layer in layers.values())
    return [name for name, layer in layers.items() if uses[id(layer.weight)] > 1]


def _tie_copies(model: nn.Module) -> None:
    """PEFT trains a copy of each whole layer, and so unties those that were one."""
    from peft.utils import ModulesToSaveWrapper

    first: dict[int, nn.Parameter] = {}
    for wrapper in (each for each in model.modules() if isinstance(each, ModulesToSaveWrapper)):
        for copied in wrapper.modules_to_save.values():
            for name, parameter in wrapper.original_module.named_parameters(recurse=False):
                setattr(copied, name, first.setdefault(id(parameter), getattr(copied, name)))


def has_injected_adapter(model: nn.Module) -> bool:
    """As `PreTrainedModel.add_adapter` leaves it: the model's own class, with PEFT's layers inside."""
    return bool(getattr(model, "peft_config", None)) and not is_peft_model(model)


def merged_copy(model: PreTrainedModel) -> PreTrainedModel:
    """A plain model that computes what the adapted one does."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    model = copy.deepcopy(model)
    if is_peft_model(model):
        return model.merge_and_unload()
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if isinstance(layer, ModulesToSaveWrapper):
                setattr(parent, name, layer.modules_to_save[layer.active_adapters[0]])
            elif isinstance(layer, BaseTunerLayer):
                layer.merge()
                setattr(parent, name, layer.get_base_layer())
    forget_injected_adapter(model)
    return model
