"""The names of a model's outputs."""

import logging

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..common.names import find_name, spelling_key
from ..errors import first_few, require
from .adapters import without_adapter

logger = logging.getLogger(__name__)

TRAINED_KEY = "trained_with"


def label_names(model: PreTrainedModel) -> list[str] | None:
    """The names of a Transformers model's outputs, unless they are placeholders."""
    id2label = getattr(getattr(model, "config", model), "id2label", None) or {}
    names = [str(id2label[index]) for index in sorted(id2label)]
    return None if names == [f"LABEL_{index}" for index in range(len(names))] else names


def set_label_names(config: PreTrainedConfig, names: list[str]) -> None:
    config.id2label = dict(enumerate(names))
    config.label2id = {name: index for index, name in enumerate(names)}
    if hasattr(config, "label_names"):  # timm's copy, which is the one that gets saved
        config.label_names = list(names)


def name_outputs(model: PreTrainedModel, classes: list[str]) -> None:
    """Give a user's model object the data's class names, refusing one whose outputs mean something else."""
    config = getattr(model, "config", None)
    if not isinstance(config, PreTrainedConfig) or "Classification" not in type(without_adapter(model)).__name__:
        return
    fix = f"Pass the model's id instead of the object, or load it with num_labels={len(classes)} and matching id2label."
    require(
        config.num_labels >= len(classes),
        f"The model has {config.num_labels} outputs for {len(classes)} classes. {fix}",
    )
    stored = label_names(model) or []
    if config.num_labels == len(classes) and set(map(spelling_key, stored)) != set(map(spelling_key, classes)):
        numbers_only = classes == [str(index) for index in range(len(classes))]
        if not (stored and numbers_only):
            set_label_names(config, classes)
    if config.num_labels > len(classes):
        logger.warning("The model has %d outputs for %d classes. %s", config.num_labels, len(classes), fix)
    if set(map(spelling_key, classes)) <= set(map(spelling_key, stored)):
        require_same_numbering(stored, classes)


def require_outputs_for(model: PreTrainedModel, classes: list[str]) -> None:
    """Like `name_outputs`, for a model of boxes, masks or tags."""
    config = model.config
    require(
        config.num_labels == len(classes),
        f"The model has {config.num_labels} classes, and the data {len(classes)}. Pass its id instead of the object.",
    )
    require_same_numbering(label_names(model), classes)
    set_label_names(config, classes)


def require_same_numbering(outputs: list[str] | None, classes: list[str] | None) -> None:
    """Refuse data that numbers the model's classes differently. Data with no class name in common passes."""
    known, given = ([spelling_key(name) for name in names or []] for names in (outputs, classes))
    require(
        known[: len(given)] == given or not set(known) & set(given),
        f"The model numbers its classes ({first_few(outputs or [])}) in another order than the data "
        f"({first_few(classes or [])}). Renumber the data with Dataset.align_labels_with_mapping, or use the "
        "command line, which matches them by name.",
    )


def stored_thresholds(model: nn.Module) -> dict[str, float] | None:
    """By class name, the probability above which it is predicted. For two classes, that of the positive one."""
    stored, classes = getattr(getattr(model, "config", None), "decision_thresholds", None), label_names(model)
    if stored is not None:
        is_binary = getattr(model.config, "problem_type", None) == "single_label_classification"
        require(
            isinstance(stored, dict)
            and stored.keys() <= set(classes or stored)
            and not (is_binary and len(stored) > 1),
            f"The decision_thresholds in the model's config.json, {stored}, must go by the names in id2label, "
            "and of two classes by the positive one alone. Correct or remove them.",
        )
    return stored


def store_thresholds(model: PreTrainedModel, thresholds: dict[str, float] | None) -> None:
    model.config.decision_thresholds = thresholds


def stored_positive_class(model: nn.Module) -> str | None:
    """Only while it is one of the model's two classes."""
    name, classes = getattr(getattr(model, "config", None), "positive_class", None), label_names(model) or ["0", "1"]
    return find_name(str(name), classes) if name is not None and len(classes) == 2 else None


def mark_as_trained(model: PreTrainedModel, positive_class: str | None) -> None:
    """Before its weights change. What was fitted to the earlier ones goes."""
    if not isinstance(config := getattr(model, "config", None), PreTrainedConfig):
        return
    if vars(config).pop("decision_thresholds", None):
        logger.warning("The stored decision thresholds are dropped. Set choose_thresholds to choose them again.")
    vars(config).pop("positive_class", None)
    vars(config).update({TRAINED_KEY: "hf_dgsam"} | ({"positive_class": positive_class} if positive_class else {}))
