"""Dropping a ResNet's last stage. It holds most of the weights, and sees 2 × 2 places of a 64-pixel image."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..errors import require


def is_timm_resnet(model: PreTrainedModel) -> bool:
    from timm.models import ResNet  # slow to import

    return isinstance(getattr(model, "timm_model", None), ResNet)


def drop_last_stage(model: PreTrainedModel) -> list[str]:
    """The configuration records it, so stock loading builds the same model. Returns the names of the new modules."""
    require(is_timm_resnet(model), "drop_last_stage needs a timm ResNet, such as timm/resnet18.a1_in1k.")
    network: Any = model.timm_model
    if not len(network.layer4):
        return []
    stages, widths = (
        [network.layer1, network.layer2, network.layer3],
        [each["num_chs"] for each in network.feature_info],
    )
    channels = [width // network.layer1[0].expansion for width in widths[1:4]]
    network.layer4, network.fc = nn.Sequential(), nn.Linear(widths[3], network.fc.out_features)
    network.num_features = network.head_hidden_size = widths[3]
    shape = {"layers": [*map(len, stages), 0], "channels": [*channels, channels[-1]]}
    model.config.model_args = (model.config.model_args or {}) | shape
    return ["timm_model.fc"]
