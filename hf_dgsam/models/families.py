"""What differs between families of models: the class that loads them, and where their head is."""

import re

from torch import nn
from transformers import PreTrainedModel
from transformers.models.auto import modeling_auto

DETECTOR_HEADS = re.compile(r"(class_labels_classifier|class_embed|score_head|bbox_predictor|bbox_embed|bbox_head)$")
OTHER_PIPELINES = {
    "audio-classification": "AUDIO_CLASSIFICATION",
    "video-classification": "VIDEO_CLASSIFICATION",
    "token-classification": "TOKEN_CLASSIFICATION",
    "image-segmentation": "SEMANTIC_SEGMENTATION",
    "depth-estimation": "DEPTH_ESTIMATION",
    "automatic-speech-recognition": "CTC",
}


def is_detector(model: nn.Module) -> bool:
    return type(model).__name__.endswith("ForObjectDetection")


def pipeline_tag_of(model: nn.Module) -> str | None:
    """Of a model whose class alone shows it."""
    mappings = {tag: getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES") for tag, kind in OTHER_PIPELINES.items()}
    return next((tag for tag, names in mappings.items() if type(model).__name__ in names.values()), None)


def head_prefixes(model: PreTrainedModel) -> tuple[str, ...]:
    """The beginnings of the names of all that lies outside the backbone."""
    if hasattr(model, "timm_model"):
        found = model.timm_model.get_classifier()
        heads = found if isinstance(found, tuple) else (found,)
        return tuple(f"{name}." for name, module in model.named_modules() if any(module is head for head in heads))
    if is_detector(model):  # some keep their class layers inside the backbone
        return tuple(f"{name}." for name, _ in model.named_modules() if DETECTOR_HEADS.search(name))
    # CLIP and SigLIP are their own `base_model`, and hold the backbone as a model under another name.
    return tuple(
        f"{name}."
        for name, child in model.named_children()
        if name == "decode_head" or (child is not model.base_model and not isinstance(child, PreTrainedModel))
    )


def class_layers(model: PreTrainedModel, classes: int) -> list[str]:
    """The layers with a row for each class: a classifier's last, or all of a detector's."""
    heads = head_prefixes(model)
    layers = {name: module for name, module in model.named_modules() if f"{name}.".startswith(heads)}
    if is_detector(model):
        weighted = (name for name, each in layers.items() if isinstance(each, nn.Linear | nn.Embedding))
        return [name for name in weighted if "bbox" not in name]
    final = {name: each for name, each in layers.items() if isinstance(each, nn.Linear | nn.Conv2d)}
    fitting = [name for name, each in final.items() if len(each.weight) == classes]
    return [name for name in fitting if name.endswith("decode_head.classifier")] or fitting[-1:]


def position_limit(model: PreTrainedModel) -> tuple[int | None, bool]:
    """The most tokens that the model is made for, and whether more would fail, as with a table of positions."""
    for name, table in model.named_modules():
        if isinstance(table, nn.Embedding) and name.endswith(("position_embeddings", "embed_positions", "wpe")):
            # RoBERTa counts positions from behind its padding index, and BART and OPT from an offset.
            unused = getattr(table, "offset", 0) if table.padding_idx is None else table.padding_idx + 1
            stated = getattr(model.config, "max_position_embeddings", None) or table.num_embeddings
            return min(stated, table.num_embeddings - unused), True
    positions = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    return positions if positions and positions > 0 else None, False
