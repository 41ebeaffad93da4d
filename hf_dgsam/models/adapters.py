"""PEFT adapters."""

import copy
from typing import TYPE_CHECKING

from torch import nn
from transformers import PreTrainedModel

from ..errors import UsageError, first_few
from .families import head_prefixes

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
    peft_config = copy.deepcopy(peft_config)
    peft_config.modules_to_save = sorted({*(peft_config.modules_to_save or []), *trained_whole})
    try:
        return get_peft_model(model, peft_config)
    except ValueError as error:
        layers = sorted({name.rpartition(".")[2] for name, m in model.named_modules() if isinstance(m, nn.Linear)})
        raise UsageError(
            f"PEFT refused the adapter: {error} The model's linear layers: {first_few(layers)}."
        ) from error
