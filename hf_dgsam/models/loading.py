"""Models by id, folder or object, with the right head and label names."""

import copy
import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError
from torch import nn
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES as SEGMENTERS

from ..common.compat import without_tied_keys
from ..common.files import file_digest, read_json
from ..common.names import find_name, spelling_key
from ..common.recipe_files import read_mapping
from ..errors import UsageError, first_few, require
from . import zero_shot
from .as_timm import timm_classifier
from .families import class_layers, head_prefixes, is_detector
from .labels import TRAINED_KEY, label_names, set_label_names
from .segmenters import upernet_on
from .thresholds import FOLDED_KEY, logit_offsets, unfold_thresholds
from .zero_shot import ZeroShotHead

logger = logging.getLogger(__name__)

BASE_KEY = "base_model_digest"
"""In the `config.json` of an unmerged adapter."""
Configure = Callable[[PreTrainedConfig], None]


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Silence the load report, which our own checks replace, and shorten the library's errors."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except UsageError:
        raise
    except ImportError as error:
        raise UsageError(f"The model {name!r} needs a further package. {' '.join(str(error).split())}") from error
    except SafetensorError as error:
        raise UsageError(f"The weights of {name!r} are damaged ({error}). Copy, download or train it again.") from error
    except (OSError, ValueError, KeyError) as error:
        raise UsageError(
            f"Could not load the model {name!r}: {str(error).strip().splitlines()[0]} Give a Hub id or a folder "
            "written by save_pretrained, for a model that suits the data."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def load_for_training(
    name: str, auto: type[AutoModel], outputs: list[str], configure: Configure, keeps_head: bool = False
) -> tuple[nn.Module, list[str]]:
    """A float32 model of the `auto` class with these outputs, and the names of its newly initialised modules.

    With `keeps_head`, a model that we trained also keeps the classes that these outputs lack.
    """
    outputs = _with_learnt_classes(name, outputs) if keeps_head else outputs
    with _loading(name):
        config = load_config(name)
        if config.model_type == "dinov3_vit":
            return _as_classifier(load_whole(name), name, outputs, configure)
        if auto is transformers.AutoModelForSemanticSegmentation and config.model_type not in SEGMENTERS:
            model, new_modules = upernet_on(load_whole(name), name, len(outputs))
            set_label_names(model.config, outputs)
            return model, new_modules
        stored_names, stored_count = label_names(config), config.num_labels
        folded = logit_offsets(stored_names or [], vars(config).pop(FOLDED_KEY, None))
        # A distilled DeiT or LeViT would load as a class that only predicts, and computes no loss.
        config.architectures = [each.removesuffix("WithTeacher") for each in config.architectures or []] or None
        config.num_labels = len(outputs)
        set_label_names(config, outputs)
        configure(config)
        model, fresh = _from_pretrained(auto, name, config, ignore_mismatched_sizes=True)
    heads = head_prefixes(model)
    lost = sorted(key for key in fresh if not key.startswith(heads))
    # Pretraining by masking has no pooler. But one that is there in part has been damaged.
    if all(key in fresh for key, _ in model.named_parameters() if ".pooler." in key):
        lost = [key for key in lost if ".pooler." not in key]
    require(
        not lost,
        f"{name!r} holds no weights for {first_few(lost, 5)}, which would train from random values. "
        "Use a complete checkpoint, or pass a model object if that is what you want.",
    )
    if stored_names and stored_count == len(outputs):
        if any(folded) and (layers := class_layers(model, len(outputs))):
            bias = model.get_submodule(layers[-1]).bias.data
            bias -= bias.new_tensor(folded)
        fresh |= _adapt_stored_head(model, stored_names, outputs)
    return model, sorted({key.rpartition(".")[0] for key in fresh})


def load_for_zero_shot(
    name: str, classes: list[str], prompt: str, configure: Configure
) -> tuple[nn.Module, list[str], ZeroShotHead]:
    """As `load_for_training`, and what the head's weights will be made from."""
    with _loading(name):
        if load_config(name).model_type not in ("clip", "siglip"):
            raise zero_shot.refusal(repr(name))
        whole = load_whole(name)
        head = zero_shot.head_from_names(whole, load_processor(name, transformers.AutoTokenizer), classes, prompt)
        return *_as_classifier(whole.vision_model, name, classes, configure), head


def load_whole(name: str, auto: type[AutoModel] = AutoModel) -> PreTrainedModel:
    with _loading(name):
        model, lost = _from_pretrained(auto, name)
    require(not lost, f"{name!r} holds no weights for {first_few(sorted(lost), 5)}. Use a complete checkpoint.")
    return model


def _as_classifier(
    tower: PreTrainedModel, name: str, outputs: list[str], configure: Configure
) -> tuple[nn.Module, list[str]]:
    model = timm_classifier(tower, len(outputs), name)
    set_label_names(model.config, outputs)
    configure(model.config)
    return model, ["timm_model.head"]


def _adapt_stored_head(model: PreTrainedModel, stored: list[str], wanted: list[str]) -> set[str]:
    """Reorder the loaded layers by class name or, if their classes are others, initialise them again and name them."""
    layers = {name: model.get_submodule(name) for name in class_layers(model, len(wanted))}
    stored, wanted = [spelling_key(each) for each in stored], [spelling_key(each) for each in wanted]
    if sorted(stored) == sorted(wanted):
        # A set, since a detector's layers may share one weight, which must be reordered only once.
        for parameter in {each for layer in layers.values() for each in layer.parameters()}:
            # A detector's last row stands for no object.
            parameter.data[: len(wanted)] = parameter.data[[stored.index(each) for each in wanted]]
        return set()
    # Only its own class knows that a detector's head starts at the prior.
    new = type(model)(copy.deepcopy(model.config)) if is_detector(model) else None
    for name, layer in layers.items():
        layer.load_state_dict(new.get_submodule(name).state_dict()) if new else layer.reset_parameters()
    return {f"{name}.weight" for name in layers}


def learnt_classes(name: str) -> list[str]:
    """Those of a model that we trained. Any other model's head was made for another purpose."""
    config = load_config(name)
    return (label_names(config) or []) if is_ours(config) else []


def is_ours(config: PreTrainedConfig) -> bool:
    return hasattr(config, TRAINED_KEY) or Path(config.name_or_path, ".hf_dgsam.json").is_file()


def _with_learnt_classes(name: str, outputs: list[str]) -> list[str]:
    learnt = learnt_classes(name)
    lacking = [each for each in learnt if not find_name(each, outputs)]
    if learnt and len(outputs) + len(lacking) > len(learnt):
        logger.warning("The data has classes that %s does not know, so its head starts afresh.", name)
        return outputs
    if lacking:
        logger.warning("The data has no %s. The model keeps that output, but may unlearn it.", first_few(lacking, 5))
    return [*outputs, *lacking]


def _from_pretrained(
    auto: type[AutoModel], name: str, config: PreTrainedConfig | None = None, **options: object
) -> tuple[PreTrainedModel, set[str]]:
    """The model, and the names of the tensors that its files did not fill."""
    # On a GPU, Transformers would by default fetch kernels from the Hub, and fail without a network.
    options |= {"output_loading_info": True, "dtype": torch.float32, "use_kernels": False}
    model, report = auto.from_pretrained(name, config=config or load_config(name), **options)
    keys = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    return model, {key for key in keys if not key.endswith("num_batches_tracked")}


def weights_digest(model: nn.Module, new_modules: list[str]) -> str:
    """A hash of a sample of each pretrained tensor, to tell checkpoints of one architecture apart."""
    digest = hashlib.sha256()
    for name, parameter in model.named_parameters():
        if name.rpartition(".")[0] not in new_modules:
            digest.update(parameter.detach().flatten()[:: max(1, parameter.numel() // 64)].cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def settings_digest(name: str) -> str | None:
    """Of what a model's folder says beside its weights: its configuration, processor and vocabulary."""
    patterns = ("*config.json", "tokenizer*", "vocab*", "merges.txt", "*.model", "special_tokens_map.json")
    files = sorted({path for each in patterns for path in Path(name).glob(each) if path.is_file()})
    return hashlib.sha256("".join(map(file_digest, files)).encode()).hexdigest()[:16] if files else None


def load_trained(name: str, auto: type[AutoModel]) -> nn.Module:
    """A saved classifier or LoRA adapter, whole: a tensor that the files lack is an error."""
    with _loading(name):
        if transformers.utils.find_adapter_config_file(name) is not None:
            unfold_thresholds(merged := _load_adapter(name, auto))
            return merged
        model, fresh = _from_pretrained(auto, name, ignore_mismatched_sizes=True)
    lost = first_few(sorted(fresh), 5)
    require(not fresh, f"{name!r} holds no weights for {lost}. Give a model that was trained for this task.")
    unfold_thresholds(model)
    return model


def _load_adapter(name: str, auto: type[AutoModel]) -> nn.Module:
    from peft import PeftConfig, PeftModel, load_peft_weights

    base_name = str(PeftConfig.from_pretrained(name).base_model_name_or_path)
    base, fresh = _from_pretrained(auto, base_name, load_config(name), ignore_mismatched_sizes=True)
    require(
        _is_same_base(name, base_name, base, fresh),
        f"{name!r} is an adapter for other weights than {base_name!r} now holds. Restore that model, or train again.",
    )
    stored = list(load_peft_weights(name, "cpu"))
    lost = sorted(key for key in fresh if not any(each.endswith(key) for each in stored))
    require(
        not lost,
        f"Neither {name!r} nor its base {base_name!r} holds weights for {first_few(lost, 5)}. Give a whole model.",
    )
    with without_tied_keys(base) if is_detector(base) else nullcontext():
        return PeftModel.from_pretrained(base, name).merge_and_unload().requires_grad_(True)


def _is_same_base(name: str, base_name: str, base: PreTrainedModel, fresh: set[str]) -> bool:
    if stored := vars(base.config).pop(BASE_KEY, None):
        return stored == _digest_of_weight_files(base_name)
    if (results := Path(name, "results.json")).is_file() and (start := read_json(results, "Delete it.").get("start")):
        # An earlier release kept only the digest of what the run started from, with or without the head.
        new = [key.rpartition(".")[0] for key in fresh]
        head = class_layers(base, base.config.num_labels)
        return start in (weights_digest(base, new), weights_digest(base, [*new, *head]))
    return True


def identity_of_base(adapter: PreTrainedModel) -> str | None:
    return _digest_of_weight_files(str(adapter.active_peft_config.base_model_name_or_path))


def _digest_of_weight_files(name: str) -> str | None:
    """Of a folder, or of a Hub model that has been fetched."""
    config = name if Path(name).is_dir() else None
    with suppress(HFValidationError):
        config = config or try_to_load_from_cache(name, "config.json")
    if not isinstance(config, str):
        return None
    folder = Path(config) if Path(config).is_dir() else Path(config).parent
    files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    return hashlib.sha256("".join(map(file_digest, files)).encode()).hexdigest()[:32]


def load_processor(name: str | Path, auto: "type[transformers.AutoProcessor]") -> Any:
    with _loading(str(name)):
        processor = auto.from_pretrained(name)
    # Without its files, Transformers makes a tokenizer to which every word is unknown.
    require(
        not hasattr(processor, "all_special_ids") or len(processor) > len(set(processor.all_special_ids)),
        f"The tokenizer of {str(name)!r} knows no word. Restore its tokenizer.json or vocabulary file.",
    )
    return processor


def load_config(name: str) -> PreTrainedConfig:
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(name)
    # Earlier releases kept the positive class in the recipe alone.
    recipe = Path(name, "recipe.yaml")
    if not hasattr(config, TRAINED_KEY) and Path(name, "results.json").is_file() and recipe.is_file():
        config.positive_class = read_mapping(recipe).get("positive_class")
    return config
