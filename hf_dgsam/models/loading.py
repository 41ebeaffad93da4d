"""Models by id, folder or object, with the right head and label names."""

import copy
import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from ..common.names import spelling_key
from ..errors import UsageError, first_few, require

logger = logging.getLogger(__name__)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Our own checks take the place of the load report, and of the library's long errors."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except UsageError:
        raise
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Could not load the model {name!r}: {str(error).strip().splitlines()[0]} Give a Hub id or a folder "
            "written by save_pretrained, for a model that suits the data."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _auto_class(modality: str) -> Any:
    if modality == "image":
        return transformers.AutoModelForImageClassification
    return transformers.AutoModelForSequenceClassification


def label_names(model: Any) -> list[str] | None:
    """The names of a Transformers model's outputs, unless they are placeholders."""
    id2label = getattr(getattr(model, "config", model), "id2label", None) or {}
    names = [str(id2label[index]) for index in sorted(id2label)]
    return None if names == [f"LABEL_{index}" for index in range(len(names))] else names


def set_label_names(config: Any, names: list[str]) -> None:
    config.id2label = dict(enumerate(names))
    config.label2id = {name: index for index, name in enumerate(names)}
    if hasattr(config, "label_names"):  # timm's copy, which is the one that gets saved
        config.label_names = list(names)


def load_for_training(name: str, modality: str, classes: list[str] | None) -> tuple[nn.Module, list[str]]:
    """A float32 classifier for `classes` (None for regression), and the names of its newly initialised modules."""
    outputs = classes or ["target"]
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(name)
        stored_names, stored_count = label_names(config), config.num_labels
        config.num_labels = len(outputs)
        set_label_names(config, outputs)
        config.problem_type = "single_label_classification" if classes else "regression"
        model, report = _auto_class(modality).from_pretrained(
            name, config=config, ignore_mismatched_sizes=True, output_loading_info=True, dtype=torch.float32
        )
    fresh = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    heads = _head_prefixes(model)
    lost = sorted(key for key in fresh if not key.startswith(heads) and not _may_be_absent(key))
    require(
        not lost,
        f"{name!r} holds no weights for {first_few(lost, 5)}, which would train from random values. "
        "Use a complete checkpoint, or pass a model object if that is what you want.",
    )
    if stored_names and stored_count == len(outputs):
        _adapt_stored_head(model, heads, stored_names, outputs, fresh)
    return model, sorted({key.rpartition(".")[0] for key in fresh if not key.endswith("num_batches_tracked")})


def _may_be_absent(key: str) -> bool:
    return ".pooler." in key or key.endswith("num_batches_tracked")


def _head_prefixes(model: Any) -> tuple[str, ...]:
    if hasattr(model, "timm_model"):
        found = model.timm_model.get_classifier()
        heads = found if isinstance(found, tuple) else (found,)
        return tuple(f"{name}." for name, module in model.named_modules() if any(module is head for head in heads))
    return tuple(f"{name}." for name, child in model.named_children() if child is not model.base_model)


def _adapt_stored_head(
    model: nn.Module, heads: tuple[str, ...], stored: list[str], wanted: list[str], fresh: set[str]
) -> None:
    """A head of the right size is loaded whatever its outputs mean: reorder it by name, or start it afresh."""
    layers = {
        name: module
        for name, module in model.named_modules()
        if f"{name}.".startswith(heads) and isinstance(module, nn.Linear) and module.out_features == len(wanted)
    }
    if not layers:
        return
    name, head = layers.popitem()
    stored, wanted = [spelling_key(each) for each in stored], [spelling_key(each) for each in wanted]
    if sorted(stored) != sorted(wanted):
        head.reset_parameters()
        fresh.add(f"{name}.weight")
    elif stored != wanted:
        for parameter in head.parameters():
            parameter.data = parameter.data[[stored.index(each) for each in wanted]]


def name_outputs(model: Any, classes: list[str]) -> None:
    """Give a user's model object the data's class names, refusing one whose outputs mean something else."""
    config = getattr(model, "config", None)
    if not isinstance(config, transformers.PreTrainedConfig) or "Classification" not in type(_base(model)).__name__:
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


def require_same_numbering(outputs: list[str] | None, classes: list[str] | None) -> None:
    """Refuse data whose label numbers mean other classes than a model's outputs. Unrelated names prove nothing."""
    known, given = ([spelling_key(name) for name in names or []] for names in (outputs, classes))
    require(
        known[: len(given)] == given or not set(known) & set(given),
        f"The model numbers its classes ({first_few(outputs or [])}) in another order than the data "
        f"({first_few(classes or [])}). Renumber the data with Dataset.align_labels_with_mapping, or use the "
        "command line, which matches them by name.",
    )


def weights_digest(model: nn.Module, new_modules: list[str]) -> str:
    """Tells pretrained models of one architecture apart, wherever their files lie, from a sample of each tensor."""
    digest = hashlib.sha256()
    for name, parameter in model.named_parameters():
        if name.rpartition(".")[0] not in new_modules:
            digest.update(parameter.detach().flatten()[:: max(1, parameter.numel() // 64)].cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def _base(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def load_trained(name: str, modality: str) -> nn.Module:
    """A saved classifier or LoRA adapter, whole: a tensor that the files lack is an error."""
    with _loading(name):
        if transformers.utils.find_adapter_config_file(name) is not None:
            return _load_adapter(name, modality)
        model, report = _auto_class(modality).from_pretrained(name, output_loading_info=True, dtype=torch.float32)
    lost = sorted(key for key in report["missing_keys"] if not key.endswith("num_batches_tracked"))
    require(
        not lost, f"{name!r} holds no weights for {first_few(lost, 5)}. Give a model that was trained for this task."
    )
    return model


def _load_adapter(name: str, modality: str) -> nn.Module:
    from peft import PeftConfig, PeftModel

    base = _auto_class(modality).from_pretrained(
        PeftConfig.from_pretrained(name).base_model_name_or_path,
        config=transformers.AutoConfig.from_pretrained(name),
        ignore_mismatched_sizes=True,
        dtype=torch.float32,
    )
    return PeftModel.from_pretrained(base, name).merge_and_unload().requires_grad_(True)


def load_processor(name: str | Path, modality: str) -> Any:
    with _loading(str(name)):
        auto = transformers.AutoImageProcessor if modality == "image" else transformers.AutoTokenizer
        return auto.from_pretrained(name)


def add_adapter(model: Any, peft_config: Any, new_modules: list[str]) -> nn.Module:
    """Wrap the model with PEFT. New modules such as the head have nothing to adapt, so they train in full."""
    from peft import get_peft_model

    is_classifier = "Classification" in type(model).__name__
    heads = _head_prefixes(model) if is_classifier else ()
    trained_whole = [head[:-1] for head in heads if list(model.get_submodule(head[:-1]).parameters())]
    trained_whole += [name for name in new_modules if not f"{name}.".startswith(heads)]
    peft_config = copy.deepcopy(peft_config)
    peft_config.modules_to_save = sorted({*(peft_config.modules_to_save or []), *trained_whole})
    try:
        return get_peft_model(model, peft_config)
    except ValueError as error:
        layers = sorted({name.rpartition(".")[2] for name, m in model.named_modules() if isinstance(m, nn.Linear)})
        raise UsageError(
            f"PEFT refused the adapter: {error} The model's linear layers: {first_few(layers)}."
        ) from error
