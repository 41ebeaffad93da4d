"""What a model must be like to train."""

import torch
from torch import nn
from transformers import PreTrainedModel, TrainingArguments

from ..errors import first_few, require


def require_trainable(model: PreTrainedModel) -> None:
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    require(trainable, "The model has nothing to train: no parameter requires a gradient. Unfreeze at least its head.")
    half = [name for name, parameter in trainable.items() if parameter.dtype not in (torch.float32, torch.float64)]
    require(
        not half,
        f"Trainable weights are stored in half precision ({first_few(half, 3)}), which rounds perturbations and small "
        "updates away. Load the model with dtype=torch.float32, and set bf16=True for speed.",
    )
    require(
        len({parameter.device for parameter in trainable.values()}) == 1,
        "The trainable weights lie on several devices. Load the model without device_map, and use `accelerate launch`.",
    )


CHECKPOINTING = (
    "activation_checkpointing" if hasattr(TrainingArguments, "activation_checkpointing") else "gradient_checkpointing"
)
"""What the installed Transformers calls it."""


def require_sound_checkpointing(model: nn.Module, args: TrainingArguments) -> None:
    options = getattr(args, CHECKPOINTING) and getattr(args, f"{CHECKPOINTING}_kwargs")
    require(
        not (options and options.get("use_reentrant")) or next(model.parameters()).requires_grad,
        "Reentrant checkpointing gives no gradient to the layers behind a frozen one, such as LoRA's. "
        "Set use_reentrant to false.",
    )
