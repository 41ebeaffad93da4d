"""Leaving out the last quarter of a network, in a way that stock code loads."""

from torch import nn
from transformers import PreTrainedModel

from ..errors import require
from .families import class_layers
from .pooling import WITH_BERT_LAYERS, can_pool, stored_pooling

DROPPED_KEY = "dropped_layers"
"""In `config.json`, so that a model that trains again is not shortened again."""


def is_timm_resnet(model: PreTrainedModel) -> bool:
    from timm.models import ResNet  # slow to import

    return isinstance(getattr(model, "timm_model", None), ResNet)


def drop_last_stage(model: PreTrainedModel) -> list[str]:
    """Returns the names of the new modules."""
    if can_pool(model) and model.config.model_type in WITH_BERT_LAYERS:  # first, so that text does not import timm
        return _shorten_bert(model)
    require(
        is_timm_resnet(model),
        "drop_last_stage needs a timm ResNet, or a text classifier with the layers of BERT or RoBERTa. Leave it out.",
    )
    return _shorten_resnet(model)


def _shorten_resnet(model: PreTrainedModel) -> list[str]:
    """The stage holds most of the weights, and sees 2 × 2 places of a 64-pixel image."""
    network = model.timm_model
    if not len(network.layer4):
        return []
    stages = [network.layer1, network.layer2, network.layer3]
    widths = [each["num_chs"] for each in network.feature_info]
    channels = [width // network.layer1[0].expansion for width in widths[1:4]]
    network.layer4, network.fc = nn.Sequential(), nn.Linear(widths[3], network.fc.out_features)
    network.num_features = network.head_hidden_size = widths[3]
    shape = {"layers": [*map(len, stages), 0], "channels": [*channels, channels[-1]]}
    model.config.model_args = (model.config.model_args or {}) | shape  # so that stock loading builds the same model
    return ["timm_model.fc"]


def _shorten_bert(model: PreTrainedModel) -> list[str]:
    layers, config = model.base_model.encoder.layer, model.config
    depth = len(layers) - (stored_pooling(model) == "mean")  # the layer that takes the mean stays
    if hasattr(config, DROPPED_KEY) or not (dropped := depth // 4):
        return []
    del layers[depth - dropped : depth]
    config.update({"num_hidden_layers": len(layers), DROPPED_KEY: dropped})
    head = class_layers(model, config.num_labels)
    for name in head:
        model.get_submodule(name).reset_parameters()
    return head
