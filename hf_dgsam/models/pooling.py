"""Making a stock text classifier read the mean of its tokens, or its first token, as embedding models are trained.

The result needs no code of ours to be served: the mean is one more frozen layer, and a prefix is part of the tokenizer.
"""

import copy
import json
import re
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ..common.types import Json
from .adapters import without_adapter

KEY = "text_pooling"
"""In `config.json`: `mean` or `first`, if the weights have been set for it."""
WITH_BERT_LAYERS = ("bert", "roberta", "xlm-roberta", "camembert")
WITH_OWN_OPTION = ("modernbert",)
E5 = re.compile(r"(^|-)e5-(small|base|large)(-v2|-unsupervised)?$")
"""These want a prefix, which only their cards state."""
MEAN_OVER_RESIDUAL = 100.0
NEARLY_LINEAR_TANH = 0.1


class Pooling(NamedTuple):
    """How a model's tokens become one vector. Without a `mode`, in the architecture's own way."""

    mode: str | None = None
    prefix: str = ""


def _read_json(name: str, file: str) -> Json:
    try:
        return json.loads(Path(transformers.utils.cached_file(name, file)).read_bytes())
    except (OSError, TypeError, ValueError):
        return {}


def trained_pooling(name: str) -> Pooling:
    """From the files that sentence-transformers saves with a model."""
    stored = _read_json(name, "1_Pooling/config.json")
    is_mean = stored.get("pooling_mode_mean_tokens") or stored.get("pooling_mode") == "mean"
    if not (is_mean or stored.get("pooling_mode_cls_token") or stored.get("pooling_mode") == "cls"):
        return Pooling()
    settings = _read_json(name, "config_sentence_transformers.json")
    prefix = (settings.get("prompts") or {}).get(settings.get("default_prompt_name"))
    return Pooling("mean" if is_mean else "first", prefix or ("query: " if E5.search(Path(name).name.lower()) else ""))


def stored_pooling(model: nn.Module) -> str | None:
    return getattr(getattr(model, "config", None), KEY, None)


def can_pool(model: nn.Module) -> bool:
    kind = getattr(getattr(model, "config", None), "model_type", None)
    return type(model).__name__.endswith("ForSequenceClassification") and kind in (*WITH_BERT_LAYERS, *WITH_OWN_OPTION)


def fixed_modules(model: nn.Module) -> list[nn.Module]:
    """Those that do the pooling, and must never train."""
    inner = without_adapter(model)
    if not (mode := stored_pooling(inner)) or inner.config.model_type not in WITH_BERT_LAYERS:
        return []
    dense = (inner.base_model.pooler or inner.classifier).dense
    return [dense, inner.base_model.encoder.layer[-1]] if mode == "mean" else [dense]


@torch.no_grad()
def set_pooling(model: PreTrainedModel, mode: str) -> None:
    setattr(model.config, KEY, mode)
    if model.config.model_type in WITH_OWN_OPTION:
        model.config.classifier_pooling = "mean" if mode == "mean" else "cls"
        return
    identity, layers = torch.eye(model.config.hidden_size), model.base_model.encoder.layer
    if mode == "mean":
        layers.append(copy.deepcopy(layers[-1], {id(model.config): model.config}))
        model.config.num_hidden_layers = len(layers)
    for module in fixed_modules(model):
        for parameter in module.parameters():
            parameter.zero_()
    fixed_modules(model)[0].get_parameter("weight").copy_(NEARLY_LINEAR_TANH * identity)
    if mode == "mean":
        # With no queries or keys, attention weights all tokens alike, and leaves out the padding.
        attention = layers[-1].attention
        attention.self.value.weight.copy_(identity)
        attention.output.dense.weight.copy_(MEAN_OVER_RESIDUAL * identity)
        for norm in (attention.output.LayerNorm, layers[-1].output.LayerNorm):
            norm.weight.fill_(1)


def freeze_pooling(model: nn.Module) -> None:
    """And take the dropout from it and the head: embeddings differ so little that dropout would drown that."""
    inner = without_adapter(model)
    for module in fixed_modules(model):
        module.requires_grad_(False)
        for each in (*module.modules(), *inner.children(), *inner.classifier.modules()):
            if isinstance(each, nn.Dropout):
                each.p = 0.0


def with_prefix(tokenizer: PreTrainedTokenizerBase, prefix: str) -> PreTrainedTokenizerBase | None:
    """A tokenizer that puts `prefix` after its first special token. None if this one has no such template."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    described = json.loads(backend.to_str()) if backend else {}
    template = described.get("post_processor") or {}
    if backend is None or "SpecialToken" not in template.get("single", [{}])[0]:
        return None
    first = template["special_tokens"][template["single"][0]["SpecialToken"]["id"]]
    tokens = tokenizer.tokenize(prefix.strip())
    first["tokens"][1:], first["ids"][1:] = tokens, tokenizer.convert_tokens_to_ids(tokens)
    # The model's own class would build its usual template again on loading.
    return PreTrainedTokenizerFast(
        tokenizer_object=type(backend).from_str(json.dumps(described)),
        model_input_names=tokenizer.model_input_names,
        model_max_length=tokenizer.model_max_length,
        **tokenizer.special_tokens_map,
    )
