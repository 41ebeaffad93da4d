"""What differs between families of models: the class that loads them, and where their head is."""

from typing import Any

import transformers
from transformers import PreTrainedModel


def auto_class(modality: str) -> Any:
    if modality == "image":
        return transformers.AutoModelForImageClassification
    return transformers.AutoModelForSequenceClassification


def head_prefixes(model: PreTrainedModel) -> tuple[str, ...]:
    if hasattr(model, "timm_model"):
        found = model.timm_model.get_classifier()
        heads = found if isinstance(found, tuple) else (found,)
        return tuple(f"{name}." for name, module in model.named_modules() if any(module is head for head in heads))
    return tuple(f"{name}." for name, child in model.named_children() if child is not model.base_model)


def may_be_absent(key: str) -> bool:
    return ".pooler." in key or key.endswith("num_batches_tracked")
