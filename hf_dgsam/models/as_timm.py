"""Turning an image tower of Transformers into timm's, where only that can be served with the right features.

Transformers has no classifier for DINOv3, and its classifiers for CLIP and SigLIP read other features than those that
match the text tower. Each conversion is checked against the original on a random image.
"""

import re
from collections.abc import Mapping

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from ..common.types import Json
from ..errors import require

Tensors = dict[str, Tensor]
ACTIVATIONS = {"gelu": "gelu", "quick_gelu": "quick_gelu", "gelu_pytorch_tanh": "gelu_tanh"}

# From a pattern in Transformers' names to timm's. The first that matches counts.
TOWER_NAMES = {
    r"embeddings\.class_embedding": "cls_token",
    r"embeddings\.position_embedding\.weight": "pos_embed",
    r"embeddings\.patch_embedding\.": "patch_embed.proj.",
    r"pre_layrnorm\.": "norm_pre.",
    r"post_layernorm\.": "norm.",
    r"encoder\.layers\.(\d+)\.layer_norm": r"blocks.\1.norm",
    r"encoder\.layers\.(\d+)\.self_attn\.out_proj": r"blocks.\1.attn.proj",
    r"encoder\.layers\.(\d+)\.self_attn": r"blocks.\1.attn",
    r"encoder\.layers\.": "blocks.",
    r"head\.probe": "attn_pool.latent",
    r"head\.attention\.out_proj": "attn_pool.proj",
    r"head\.layernorm": "attn_pool.norm",
    r"head\.": "attn_pool.",
}
DINOV3_NAMES = {
    r"embeddings\.cls_token": "cls_token",
    r"embeddings\.register_tokens": "reg_token",
    r"embeddings\.patch_embeddings\.": "patch_embed.proj.",
    r"(?:model\.)?layer\.(\d+)\.layer_scale(\d)\.lambda1": r"blocks.\1.gamma_\2",
    r"(?:model\.)?layer\.(\d+)\.attention\.([qv])_proj\.bias": r"blocks.\1.attn.\2_bias",
    r"(?:model\.)?layer\.(\d+)\.attention\.o_proj": r"blocks.\1.attn.proj",
    r"(?:model\.)?layer\.(\d+)\.attention": r"blocks.\1.attn",
    r"(?:model\.)?layer\.": "blocks.",
}


def timm_classifier(tower: PreTrainedModel, outputs: int, name: str) -> PreTrainedModel:
    """A classifier with a new head, whose input is the tower's `pooler_output`."""
    config = tower.config
    sizes = {"img_size": config.image_size, "patch_size": config.patch_size, "embed_dim": config.hidden_size}
    sizes |= {"depth": config.num_hidden_layers, "num_heads": config.num_attention_heads}
    sizes["mlp_ratio"] = (config.intermediate_size + 0.5) / config.hidden_size  # timm rounds the width down
    convert = _from_dinov3 if config.model_type == "dinov3_vit" else _from_clip_or_siglip
    architecture, arguments, weights = convert(tower)
    wrapper = transformers.TimmWrapperConfig(
        architecture=architecture,
        model_args=sizes | arguments,
        num_labels=outputs,
        pretrained_cfg={"input_size": [3, config.image_size, config.image_size]},
    )
    wrapper.name_or_path = name
    model = transformers.TimmWrapperForImageClassification(wrapper).eval()
    network = model.timm_model
    refusal = f"{name!r} is built in a way that timm cannot repeat. Use one of timm's own copies."
    wanted = {key: tensor for key, tensor in network.state_dict().items() if not key.startswith("head.")}
    require(all(key in weights and weights[key].numel() == each.numel() for key, each in wanted.items()), refusal)
    network.load_state_dict({key: weights[key].reshape(each.shape) for key, each in wanted.items()}, strict=False)
    pixels = torch.randn(1, 3, config.image_size, config.image_size, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        ours = network.forward_head(network.forward_features(pixels), pre_logits=True)
        theirs = tower.eval()(pixels).pooler_output
    require((ours - theirs).norm() <= 1e-3 * theirs.norm(), refusal)
    return model


def _renamed(weights: Tensors, names: Mapping[str, str]) -> Tensors:
    def rename(key: str) -> str:
        key = key.removeprefix("vision_model.")
        return next((re.sub(f"^{old}", new, key) for old, new in names.items() if re.match(old, key)), key)

    renamed = {rename(key): tensor for key, tensor in weights.items()}
    for key in [key for key in renamed if ".q_proj." in key]:  # timm has one layer for the three projections
        projections = [renamed[key.replace("q_proj", f"{each}_proj")] for each in "qkv"]
        renamed[key.replace("q_proj", "qkv")] = torch.cat(projections)
    return renamed


def _from_clip_or_siglip(tower: PreTrainedModel) -> tuple[str, Json, Tensors]:
    weights = _renamed(tower.state_dict(), TOWER_NAMES)
    for kind in ("weight", "bias"):
        if (joined := weights.get(f"attn_pool.attention.in_proj_{kind}")) is not None:
            weights[f"attn_pool.q.{kind}"], weights[f"attn_pool.kv.{kind}"] = joined.tensor_split([len(joined) // 3])
    architecture = "vit_base_patch16_siglip_224" if "siglip" in tower.config.model_type else "vit_base_patch16_clip_224"
    return architecture, {"act_layer": ACTIVATIONS.get(tower.config.hidden_act, "gelu")}, weights


def _from_dinov3(tower: PreTrainedModel) -> tuple[str, Json, Tensors]:
    config = tower.config
    layers = {"gate_proj": "fc1_g", "up_proj": "fc1_x" if config.use_gated_mlp else "fc1", "down_proj": "fc2"}
    weights = {
        re.sub("|".join(layers), lambda found: layers[found[0]], key): tensor
        for key, tensor in _renamed(tower.state_dict(), DINOV3_NAMES).items()
    }
    arguments = {"global_pool": "token", "num_reg_tokens": config.num_register_tokens, "qkv_bias": config.query_bias}
    architecture = "vit_small_plus_patch16_dinov3_qkvb" if config.use_gated_mlp else "vit_small_patch16_dinov3_qkvb"
    return architecture, arguments | {"rope_temperature": config.rope_theta}, weights
