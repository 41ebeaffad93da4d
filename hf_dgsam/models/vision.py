"""The size, channel order and normalisation of a model's images, and stock processors that give them."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from transformers import BaseImageProcessor, PreTrainedModel
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from ..errors import UsageError, require

BILINEAR = 2
TEST_COLOURS = ((0, 0, 0), (255, 255, 255), (250, 120, 10), (30, 200, 90))


@dataclass(frozen=True)
class ImageFormat:
    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool = False
    patcher: BaseImageProcessor | None = field(default=None, compare=False)
    """The model's own processor, if it keeps the aspect ratio and cuts the patches. It then does all but augment."""
    center_crop: float = 1.0

    @property
    def uncropped_size(self) -> int:
        """The side to which an image is resized before its centre is cut out. The margins are equal."""
        return self.size + 2 * round(self.size * (1 / self.center_crop - 1) / 2)


def side_of(size: int | list[int] | tuple[int, ...] | Mapping[str, int] | None) -> int | None:
    if size is None or isinstance(size, int):
        return size
    if isinstance(size, list | tuple):
        return size[-1]
    return size.get("height") or size.get("shortest_edge")


def declared_format(model: PreTrainedModel, processor: BaseImageProcessor | None, size: int | None) -> ImageFormat:
    """From the processor, else the model, else ImageNet's custom. `size` overrides the side."""
    config = getattr(model, "config", None)
    timm = getattr(processor, "data_config", None) or getattr(config or model, "pretrained_cfg", None) or {}
    crop = getattr(processor, "crop_size", None) if getattr(processor, "do_center_crop", False) else None
    sides = (size, crop, getattr(processor, "size", None), timm.get("input_size"), getattr(config, "image_size", None))
    side = next((side for side in map(side_of, sides) if side), 224)
    if getattr(processor, "do_normalize", None) is False:
        return ImageFormat(side, (0.0,) * 3, (1.0,) * 3)
    mean = getattr(processor, "image_mean", None) or timm.get("mean") or IMAGENET_DEFAULT_MEAN
    std = getattr(processor, "image_std", None) or timm.get("std") or IMAGENET_DEFAULT_STD
    return ImageFormat(side, _per_channel(mean), _per_channel(std))


def image_format(model: PreTrainedModel, processor: BaseImageProcessor | None, size: int | None) -> ImageFormat:
    """What the processor really does to a pixel, which its attributes do not always tell."""
    declared = declared_format(model, processor, size)
    if not isinstance(processor, BaseImageProcessor):
        return declared
    if hasattr(processor, "max_num_patches"):
        patcher = copy.deepcopy(processor)
        patcher.max_num_patches = max(1, size // patcher.patch_size) ** 2 if size else patcher.max_num_patches
        return replace(declared, size=size or 0, patcher=patcher)
    name = type(processor).__name__
    swatches = [Image.new("RGB", (64, 64), colour) for colour in TEST_COLOURS]
    pixels = processor(swatches, return_tensors="pt")["pixel_values"]
    require(
        pixels.ndim == 4 and pixels.shape[1] == 3,
        f"{name} gives no plain images of three channels. Prepare the rows with it in your own transform.",
    )
    seen = pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2].float()
    black, white = seen[0], seen[1]
    std, mean = 1 / (white - black), black / (black - white)
    measured = ImageFormat(declared.size, _rounded(mean), _rounded(std))
    colours = torch.tensor(TEST_COLOURS) / 255
    for candidate in (declared, measured, replace(measured, bgr=True)):
        in_its_order = colours.flip(1) if candidate.bgr else colours
        ours = (in_its_order - torch.tensor(candidate.mean)) / torch.tensor(candidate.std)
        can_be_saved = not candidate.bgr or (candidate.mean, candidate.std) == ((0.0,) * 3, (1.0,) * 3)
        if can_be_saved and torch.allclose(ours, seen, rtol=1e-4, atol=1e-4):
            return candidate
    raise UsageError(f"{name} changes colours in a way that we cannot repeat. Apply it in your own transform.")


def _rounded(values: Tensor) -> tuple[float, ...]:
    return tuple(round(value, 7) + 0.0 for value in values.tolist())  # adding turns -0.0 into 0.0


def _per_channel(value: float | list[float] | tuple[float, ...]) -> tuple[float, ...]:
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    return values * 3 if len(values) == 1 else values


def matching_processor(model: PreTrainedModel, images: ImageFormat) -> BaseImageProcessor:
    """A stock processor that does what the evaluation transform does: a bilinear resize, and any central crop."""
    config: transformers.PreTrainedConfig = getattr(model, "config", None)
    whole, seen = ({"height": side, "width": side} for side in (images.uncropped_size, images.size))
    resizing = {"size": whole, "resample": BILINEAR, "do_convert_rgb": True}
    cropping = {"do_center_crop": True, "crop_size": seen} if whole != seen else {}
    if images.patcher is not None:
        return images.patcher
    if images.bgr:
        cropping = cropping or {"do_center_crop": False}
        return transformers.MobileViTImageProcessor(**resizing, **cropping, do_flip_channel_order=True)
    if getattr(config, "model_type", None) != "timm_wrapper":
        return transformers.ViTImageProcessor(
            **resizing, **cropping, image_mean=list(images.mean), image_std=list(images.std)
        )
    # A timm model's processor is stored in the model's own configuration.
    stored = {key: value for key, value in getattr(config, "pretrained_cfg", {}).items() if not key.startswith("test_")}
    config.pretrained_cfg = stored | {
        "input_size": [3, images.size, images.size],
        "crop_pct": images.size / (images.uncropped_size + 0.5) if cropping else 1.0,  # timm rounds down
        "crop_mode": "squash",
        "interpolation": "bilinear",
        "mean": list(images.mean),
        "std": list(images.std),
    }
    return transformers.TimmWrapperImageProcessor(config.pretrained_cfg, architecture=config.architecture)


def detector_processor(own: BaseImageProcessor, images: ImageFormat) -> BaseImageProcessor:
    """A detector's own, which `pipeline` needs for its boxes, set to resize as the evaluation does."""
    settings = {"size": {"height": images.size, "width": images.size}, "resample": BILINEAR, "do_pad": False}
    return type(own).from_dict(copy.deepcopy(own.to_dict()) | settings)


def segmenter_processor(images: ImageFormat) -> BaseImageProcessor:
    """One that `pipeline` can turn logits into masks with, and that resizes as the evaluation does."""
    size = {"height": images.size, "width": images.size}
    if images.bgr:
        return transformers.MobileViTImageProcessor(
            size=size, resample=BILINEAR, do_center_crop=False, do_flip_channel_order=True
        )
    return transformers.SegformerImageProcessor(
        size=size, resample=BILINEAR, image_mean=list(images.mean), image_std=list(images.std), do_convert_rgb=True
    )


def stored_array_format(model: nn.Module) -> ImageFormat | None:
    stored = getattr(getattr(model, "config", model), "array_format", None)
    return stored and ImageFormat(stored["size"], tuple(stored["mean"]), tuple(stored["std"]))


def array_channels(model: nn.Module) -> int | None:
    return len(arrays.mean) if (arrays := stored_array_format(model)) else None


def store_array_format(model: PreTrainedModel, arrays: ImageFormat) -> BaseImageProcessor | None:
    """In `config.json`. Returns a stock processor that does the same, where the model's family can have one."""
    config, mean, std = getattr(model, "config", model), list(arrays.mean), list(arrays.std)
    config.array_format = {"channels": len(mean), "size": arrays.size, "mean": mean, "std": std}
    if getattr(config, "model_type", None) == "timm_wrapper":
        config.pretrained_cfg |= {"input_size": [len(mean), arrays.size, arrays.size], "mean": mean, "std": std}
        return None
    size = {"height": arrays.size, "width": arrays.size}
    return transformers.ViTImageProcessor(
        size=size, resample=BILINEAR, do_rescale=False, do_convert_rgb=False, image_mean=mean, image_std=std
    )
