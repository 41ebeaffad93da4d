"""Fitting a model to inputs of another size, length or number of channels, in a way that survives saving."""

import copy
import inspect
import math

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, SequenceFeatureExtractor

from ..common.randomness import forked_random
from ..errors import UsageError, require
from .adapters import without_adapter
from .batchnorm import evaluation_mode
from .processors import Processor
from .vision import side_of

WHISPER_POSITIONS_PER_SECOND = 50


def fit_to_image_size(model: PreTrainedModel, size: int) -> bool:
    """Interpolate fixed position embeddings once, so that they train and are saved. True if weights changed."""
    kind = getattr(getattr(model, "config", None), "model_type", None)
    if hasattr(getattr(model, "timm_model", None), "set_input_size"):
        if tuple(model.timm_model.patch_embed.img_size or (size, size)) == (size, size):
            return False
        _resize_timm(model, size)
    elif kind in ("vit", "deit") and side_of(model.config.image_size) != size:
        embeddings = next(module for module in model.modules() if hasattr(module, "patch_embeddings"))
        patches = embeddings.patch_embeddings
        table = embeddings.position_embeddings
        patches.num_patches = _interpolate(table, patches.num_patches, patches.patch_size[0], size)
        patches.image_size = embeddings.image_size = (size, size)
        model.config.image_size = size
    elif kind in ("clip", "siglip") and model.config.vision_config.image_size != size:
        _resize_vision_tower(model, size)
    else:
        return False
    return True


@torch.no_grad()
def _interpolate(positions: Tensor, patches: int, patch_size: int, size: int) -> int:
    """In place, because the user's optimizer may already hold the parameter. Returns the new number of patches."""
    from timm.layers import resample_abs_pos_embed

    require(
        size % patch_size == 0,
        f"image_size={size} is no multiple of the model's patch size. Use {patch_size * max(1, size // patch_size)}.",
    )
    grid, old_grid, table = size // patch_size, math.isqrt(patches), positions.data.reshape(1, -1, positions.shape[-1])
    table = resample_abs_pos_embed(table, [grid, grid], [old_grid, old_grid], table.shape[1] - patches)
    positions.data = table.reshape(*positions.shape[:-2], -1, positions.shape[-1]).contiguous()
    return grid * grid


def _resize_vision_tower(model: PreTrainedModel, size: int) -> None:
    embeddings = next(module for module in model.modules() if hasattr(module, "patch_embedding"))
    table = embeddings.position_embedding
    embeddings.num_patches = _interpolate(table.weight, embeddings.num_patches, embeddings.patch_size, size)
    embeddings.num_positions = table.num_embeddings = len(table.weight)
    embeddings.position_ids = torch.arange(len(table.weight), device=table.weight.device)[None]
    embeddings.image_size = embeddings.config.image_size = model.config.vision_config.image_size = size


def _resize_timm(model: PreTrainedModel, size: int) -> None:
    """The network is changed in place, while loading builds one from `model_args`. Both must come to the same."""
    network = model.timm_model
    model.config.model_args = {**(model.config.model_args or {}), "img_size": size}
    refusal = f"{model.config.architecture} cannot be saved at image_size={size}. Leave image_size out, or try another."
    with forked_random():
        try:
            rebuilt = type(without_adapter(model))(copy.deepcopy(model.config))
            windows = {}
            if "window_size" in inspect.signature(network.set_input_size).parameters:
                # It would scale the attention windows with the image, which the constructor does not.
                block = next(each for each in rebuilt.modules() if hasattr(each, "shift_size"))
                windows["window_size"] = block.window_size
            network.set_input_size(img_size=(size, size), **windows)
            if hasattr(model, "peft_config"):
                return  # whose tensors have other names
            rebuilt.load_state_dict(model.state_dict())
            pixels = torch.randn(1, 3, size, size)
            with torch.no_grad(), evaluation_mode(model):
                ours, reloaded = model(pixels.to(model.device, model.dtype)).logits, rebuilt.eval()(pixels).logits
        except (AssertionError, RuntimeError) as error:
            raise UsageError(f"{refusal} ({str(error).strip().splitlines()[0]})") from error
    require(torch.allclose(ours.float().cpu(), reloaded, rtol=1e-2, atol=1e-2), refusal)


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


def shorten_whisper(model: PreTrainedModel, extractor: SequenceFeatureExtractor, seconds: int) -> Processor:
    """It pads every recording to 30 s, which for one of 1 s costs fifty times the work. Returns its new extractor."""
    positions, encoder = WHISPER_POSITIONS_PER_SECOND * seconds, model.encoder
    encoder.embed_positions = nn.Embedding.from_pretrained(encoder.embed_positions.weight[:positions].clone())
    model.config.max_source_positions = encoder.max_source_positions = positions
    derived = ("n_samples", "nb_max_frames")
    settings = {key: value for key, value in extractor.to_dict().items() if key not in derived}
    return type(extractor).from_dict(settings | {"chunk_length": seconds})
