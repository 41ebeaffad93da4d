"""Models by id, folder or object, with the right head and label names."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..common.names import spelling_key
from ..errors import UsageError, first_few, require
from . import zero_shot
from .as_timm import timm_classifier
from .families import class_layers, drop_distillation_head, head_prefixes, may_be_absent
from .labels import label_names, set_label_names
from .zero_shot import ZeroShotHead


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Silence the load report, which our own checks replace, and shorten the library's errors."""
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


def load_for_training(
    name: str, auto: Any, outputs: list[str], configure: Callable[[PreTrainedConfig], None]
) -> tuple[nn.Module, list[str]]:
    """A float32 model of the `auto` class with these outputs, and the names of its newly initialised modules."""
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(name)
        if config.model_type == "dinov3_vit":
            return _as_classifier(load_whole(name), name, outputs, configure)
        stored_names, stored_count = label_names(config), config.num_labels
        drop_distillation_head(config)
        config.num_labels = len(outputs)
        set_label_names(config, outputs)
        configure(config)
        model, report = auto.from_pretrained(
            name, config=config, ignore_mismatched_sizes=True, output_loading_info=True, dtype=torch.float32
        )
    fresh = _not_loaded(report)
    heads = head_prefixes(model)
    lost = sorted(key for key in fresh if not key.startswith(heads) and not may_be_absent(key, fresh, model))
    require(
        not lost,
        f"{name!r} holds no weights for {first_few(lost, 5)}, which would train from random values. "
        "Use a complete checkpoint, or pass a model object if that is what you want.",
    )
    if stored_names and stored_count == len(outputs):
        for layer in class_layers(model, len(outputs)):
            _adapt_stored_head(model, layer, stored_names, outputs, fresh)
    return model, sorted({key.rpartition(".")[0] for key in fresh})


def load_for_zero_shot(
    name: str, classes: list[str], prompt: str, configure: Callable[[PreTrainedConfig], None]
) -> tuple[nn.Module, list[str], ZeroShotHead]:
    """As `load_for_training`, and what the head's weights will be made from."""
    with _loading(name):
        if transformers.AutoConfig.from_pretrained(name).model_type not in ("clip", "siglip"):
            raise zero_shot.refusal(repr(name))
        whole = load_whole(name)
        head = zero_shot.head_from_names(whole, load_processor(name, transformers.AutoTokenizer), classes, prompt)
        return *_as_classifier(whole.vision_model, name, classes, configure), head


def load_whole(name: str, auto: Any = transformers.AutoModel) -> PreTrainedModel:
    with _loading(name):
        model, report = auto.from_pretrained(name, output_loading_info=True, dtype=torch.float32)
    lost = sorted(_not_loaded(report))
    require(not lost, f"{name!r} holds no weights for {first_few(lost, 5)}. Use a complete checkpoint.")
    return model


def _as_classifier(
    tower: PreTrainedModel, name: str, outputs: list[str], configure: Callable[[PreTrainedConfig], None]
) -> tuple[nn.Module, list[str]]:
    model = timm_classifier(tower, len(outputs), name)
    set_label_names(model.config, outputs)
    configure(model.config)
    return model, ["timm_model.head"]


def _adapt_stored_head(model: nn.Module, name: str, stored: list[str], wanted: list[str], fresh: set[str]) -> None:
    """Reorder a loaded layer by class name or, if its classes are others, initialise it again."""
    head: Any = model.get_submodule(name)
    stored, wanted = [spelling_key(each) for each in stored], [spelling_key(each) for each in wanted]
    if sorted(stored) != sorted(wanted):
        head.reset_parameters()
        fresh.add(f"{name}.weight")
    elif stored != wanted:
        for parameter in head.parameters():  # a detector's last row stands for no object
            parameter.data[: len(wanted)] = parameter.data[[stored.index(each) for each in wanted]]


def weights_digest(model: nn.Module, new_modules: list[str]) -> str:
    """A hash of a sample of each pretrained tensor, to tell checkpoints of one architecture apart."""
    digest = hashlib.sha256()
    for name, parameter in model.named_parameters():
        if name.rpartition(".")[0] not in new_modules:
            digest.update(parameter.detach().flatten()[:: max(1, parameter.numel() // 64)].cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def load_trained(name: str, auto: Any) -> nn.Module:
    """A saved classifier or LoRA adapter, whole: a tensor that the files lack is an error."""
    with _loading(name):
        if transformers.utils.find_adapter_config_file(name) is not None:
            return _load_adapter(name, auto)
        model, report = auto.from_pretrained(name, output_loading_info=True, dtype=torch.float32)
    lost = sorted(_not_loaded(report))
    require(
        not lost, f"{name!r} holds no weights for {first_few(lost, 5)}. Give a model that was trained for this task."
    )
    return model


def _load_adapter(name: str, auto: Any) -> nn.Module:
    from peft import PeftConfig, PeftModel, load_peft_weights

    base_name = PeftConfig.from_pretrained(name).base_model_name_or_path
    base, report = auto.from_pretrained(
        base_name,
        config=transformers.AutoConfig.from_pretrained(name),
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        dtype=torch.float32,
    )
    stored = list(load_peft_weights(name, "cpu"))
    lost = sorted(key for key in _not_loaded(report) if not any(each.endswith(key) for each in stored))
    require(
        not lost,
        f"Neither {name!r} nor its base {base_name!r} holds weights for {first_few(lost, 5)}. Give a whole model.",
    )
    return PeftModel.from_pretrained(base, name).merge_and_unload().requires_grad_(True)


def _not_loaded(report: Mapping[str, Any]) -> set[str]:
    keys = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    return {key for key in keys if not key.endswith("num_batches_tracked")}


def load_processor(name: str | Path, auto: Any) -> Any:
    with _loading(str(name)):
        return auto.from_pretrained(name)


def load_config(name: str) -> PreTrainedConfig:
    with _loading(name):
        return transformers.AutoConfig.from_pretrained(name)
