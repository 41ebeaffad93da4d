"""The size and normalisation of a model's images, and keeping model and processor in step with them."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from ..errors import require

BILINEAR = 2


@dataclass(frozen=True)
class ImageFormat:
    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]


def _side(size: Any) -> int | None:
    if size is None or isinstance(size, int):
        return size
    if isinstance(size, list | tuple):
        return size[-1]
    return size.get("height") or size.get("shortest_edge")


def image_format(
    model: PreTrainedModel, processor: transformers.BaseImageProcessor | None, size: int | None
) -> ImageFormat:
    """From the processor, else the model, else ImageNet's custom. `size` overrides the side."""
    config = getattr(model, "config", None)
    timm = getattr(processor, "data_config", None) or getattr(config or model, "pretrained_cfg", None) or {}
    crop = getattr(processor, "crop_size", None) if getattr(processor, "do_center_crop", False) else None
    sides = (size, crop, getattr(processor, "size", None), timm.get("input_size"), getattr(config, "image_size", None))
    side = next((side for side in map(_side, sides) if side), 224)
    if getattr(processor, "do_normalize", None) is False:
        return ImageFormat(side, (0.0,) * 3, (1.0,) * 3)
    mean = getattr(processor, "image_mean", None) or timm.get("mean") or IMAGENET_DEFAULT_MEAN
    std = getattr(processor, "image_std", None) or timm.get("std") or IMAGENET_DEFAULT_STD
    return ImageFormat(side, _per_channel(mean), _per_channel(std))


def _per_channel(value: Any) -> tuple[float, ...]:
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    return values * 3 if len(values) == 1 else values


def matching_processor(model: PreTrainedModel, images: ImageFormat) -> Any:
    """A stock processor that does what the evaluation transform does: a plain bilinear resize, and no crop."""
    config: transformers.PreTrainedConfig = getattr(model, "config", None)
    if getattr(config, "model_type", None) != "timm_wrapper":
        return transformers.ViTImageProcessor(
            size={"height": images.size, "width": images.size},
            resample=BILINEAR,
            image_mean=list(images.mean),
            image_std=list(images.std),
            do_convert_rgb=True,
        )
    # A timm model's processor is stored in the model's own configuration.
    stored = {key: value for key, value in getattr(config, "pretrained_cfg", {}).items() if not key.startswith("test_")}
    config.pretrained_cfg = stored | {
        "input_size": [3, images.size, images.size],
        "crop_pct": 1.0,
        "crop_mode": "squash",
        "interpolation": "bilinear",
        "mean": list(images.mean),
        "std": list(images.std),
    }
    return transformers.TimmWrapperImageProcessor(config.pretrained_cfg, architecture=config.architecture)


def fit_to_image_size(model: PreTrainedModel, size: int) -> bool:
    """Interpolate fixed position embeddings once, so that they train and are saved. True if weights changed."""
    config: transformers.PreTrainedConfig = getattr(model, "config", None)
    network = getattr(model, "timm_model", None)
    if network is not None and hasattr(network, "set_input_size"):
        if tuple(network.patch_embed.img_size or (size, size)) == (size, size):
            return False
        network.set_input_size(img_size=(size, size))
        config.model_args = {**(config.model_args or {}), "img_size": size}
        return True
    if getattr(config, "model_type", None) not in ("vit", "deit") or _side(config.image_size) == size:
        return False

    from timm.layers import resample_abs_pos_embed

    embeddings = next(module for module in model.modules() if hasattr(module, "patch_embeddings"))
    patches = embeddings.patch_embeddings
    patch = patches.patch_size[0]
    require(
        size % patch == 0,
        f"image_size={size} is no multiple of the model's patch size. Use {patch * max(1, size // patch)}.",
    )
    grid, old_grid = size // patch, math.isqrt(patches.num_patches)
    positions = embeddings.position_embeddings
    with torch.no_grad():
        # In place, because the user's optimizer may already hold this parameter.
        positions.data = resample_abs_pos_embed(
            positions.data, [grid, grid], [old_grid, old_grid], positions.shape[1] - patches.num_patches
        ).contiguous()
    patches.image_size = embeddings.image_size = (size, size)
    patches.num_patches, config.image_size = grid * grid, size
    return True
