"""Making a model take images of another size, in a way that survives saving."""

import copy
import inspect
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..common.randomness import forked_random
from ..errors import UsageError, require
from .adapters import without_adapter
from .batchnorm import evaluation_mode


def fit_to_image_size(model: PreTrainedModel, size: int) -> bool:
    """Interpolate fixed position embeddings once, so that they train and are saved. True if weights changed."""
    config = getattr(model, "config", None)
    network = getattr(model, "timm_model", None)
    if network is not None and hasattr(network, "set_input_size"):
        if tuple(network.patch_embed.img_size or (size, size)) == (size, size):
            return False
        _resize_timm(model, size)
    elif getattr(config, "model_type", None) in ("vit", "deit") and _side(model.config.image_size) != size:
        embeddings = next(module for module in model.modules() if hasattr(module, "patch_embeddings"))
        patches = embeddings.patch_embeddings
        patches.num_patches = _interpolate(
            embeddings.position_embeddings, patches.num_patches, patches.patch_size[0], size
        )
        patches.image_size = embeddings.image_size = (size, size)
        model.config.image_size = size
    elif getattr(config, "model_type", None) in ("clip", "siglip") and model.config.vision_config.image_size != size:
        _resize_vision_tower(model, size)
    else:
        return False
    return True


def _side(size: int | Sequence[int]) -> int:
    return size if isinstance(size, int) else size[-1]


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
    network, arguments = model.timm_model, {**(model.config.model_args or {}), "img_size": size}
    model.config.model_args = arguments
    refusal = f"{model.config.architecture} cannot be saved at image_size={size}. Leave image_size out, or try another."
    with forked_random():
        try:
            rebuilt = type(without_adapter(model))(copy.deepcopy(model.config))
            windows = {}
            if "window_size" in inspect.signature(network.set_input_size).parameters:
                # It would scale the attention windows with the image, which the constructor does not.
                windows["window_size"] = next(
                    each for each in rebuilt.modules() if hasattr(each, "shift_size")
                ).window_size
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
