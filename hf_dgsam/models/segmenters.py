"""A model for masks, from a checkpoint that holds only a backbone."""

import copy

import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from ..errors import require

LEVELS = 4
HEAD = {"hidden_size": 64, "use_auxiliary_head": False, "pool_scales": [2, 3, 6]}
"""A narrow head costs less than a small backbone. With a scale of 1, BatchNorm could not train on a single row."""


def upernet_on(base: PreTrainedModel, name: str, classes: int) -> tuple[PreTrainedModel, list[str]]:
    """UperNet with the weights of `base` as its backbone, and the names of its new modules."""
    is_timm = hasattr(base, "timm_model")
    require(
        not (is_timm and base.config.model_args)
        and (is_timm or base.config.model_type in modeling_auto.MODEL_FOR_BACKBONE_MAPPING_NAMES),
        f"{name!r} cannot be the backbone of a model for masks. Give a ResNet, a ConvNeXt, DINOv2 or a SegFormer.",
    )
    config = transformers.UperNetConfig(backbone_config=_backbone_config(base), num_labels=classes, **HEAD)
    model = transformers.UperNetForSemanticSegmentation(config)
    _copy_weights(base.timm_model if is_timm else base, model.backbone, name)
    model.config.name_or_path = name
    new = [path for path, module in model.named_modules() if list(module.parameters(recurse=False))]
    return model, [path for path in new if not path.startswith("backbone.")]


def _backbone_config(base: PreTrainedModel) -> PreTrainedConfig:
    if hasattr(base, "timm_model"):
        levels = _spread(len(base.timm_model.feature_info), 5)
        return transformers.TimmBackboneConfig(backbone=base.config.architecture, out_indices=levels)
    config = copy.deepcopy(base.config)
    stages = config.stage_names[1:]
    config.out_features = [stages[level] for level in _spread(len(stages), LEVELS)]
    config.architectures, config.name_or_path = None, ""
    return config


def _spread(stages: int, most_of_a_pyramid: int) -> list[int]:
    """The last stages of a convolutional network, or evenly spaced blocks of a transformer."""
    step = 1 if stages <= most_of_a_pyramid else stages // LEVELS
    return sorted(range(stages)[::-step][:LEVELS])


def _copy_weights(source: nn.Module, backbone: nn.Module, name: str) -> None:
    """Transformers leaves a backbone random, whatever its configuration asks for."""

    def key(path: str) -> str:  # timm flattens `stages.0` into `stages_0`
        return path.removeprefix("_backbone.").removeprefix("model.").replace("_", ".")

    stored = {key(path): tensor for path, tensor in source.state_dict().items()}
    wanted = {path: key(path) for path in backbone.state_dict()}
    prefix = f"{key(getattr(source, 'base_model_prefix', ''))}."
    found = {path: stored.get(own, stored.get(own.removeprefix(prefix))) for path, own in wanted.items()}
    lost = [path for path, tensor in found.items() if tensor is None and "hidden_states_norms" not in path]
    require(not lost, f"{name!r} holds no weights for {lost[:5]} of a backbone. Give another model.")
    backbone.load_state_dict({path: tensor for path, tensor in found.items() if tensor is not None}, strict=False)
