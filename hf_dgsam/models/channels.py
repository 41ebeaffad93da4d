"""Making an image model take arrays of another number of channels, and storing how it is to be fed."""

from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel

from ..errors import require
from .vision import BILINEAR, ImageFormat

KEY = "array_format"


def stored_array_format(model: nn.Module) -> ImageFormat | None:
    stored = getattr(getattr(model, "config", model), KEY, None)
    return stored and ImageFormat(stored["size"], tuple(stored["mean"]), tuple(stored["std"]))


def array_channels(model: nn.Module) -> int | None:
    return len(arrays.mean) if (arrays := stored_array_format(model)) else None


def store_array_format(model: PreTrainedModel, arrays: ImageFormat) -> Any:
    """In `config.json`. Returns a stock processor that does the same, where the model's family can have one."""
    config, mean, std = getattr(model, "config", model), list(arrays.mean), list(arrays.std)
    setattr(config, KEY, {"channels": len(mean), "size": arrays.size, "mean": mean, "std": std})
    if getattr(config, "model_type", None) == "timm_wrapper":
        config.pretrained_cfg |= {"input_size": [len(mean), arrays.size, arrays.size], "mean": mean, "std": std}
        return None
    size = {"height": arrays.size, "width": arrays.size}
    return transformers.ViTImageProcessor(
        size=size, resample=BILINEAR, do_rescale=False, do_convert_rgb=False, image_mean=mean, image_std=std
    )


@torch.no_grad()
def fit_to_channels(model: PreTrainedModel, channels: int) -> bool:
    """Repeat the first layer's filters over the channels, scaled to keep its output's size. True if weights changed."""
    first = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
    if first is None or first.in_channels == channels:
        return False
    from timm.models import adapt_input_conv

    require(
        first.in_channels == 3 and first.groups == 1,
        f"The model takes {first.in_channels} channels, and the arrays have {channels}. Start from an RGB model.",
    )
    # In place, because the user's optimizer may already hold the parameter.
    first.weight.data, first.in_channels = adapt_input_conv(channels, first.weight.data).contiguous(), channels
    config = getattr(model, "config", None)
    for holder in (*model.modules(), config, getattr(config, "vision_config", None)):
        if getattr(holder, "num_channels", None) == 3:
            holder.num_channels = channels  # type: ignore[union-attr]
    if getattr(config, "model_type", None) == "timm_wrapper":
        model.config.model_args = {**(model.config.model_args or {}), "in_chans": channels}
    return True
