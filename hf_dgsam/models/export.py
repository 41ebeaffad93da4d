"""Writing a model to a folder."""

import copy
from contextlib import nullcontext
from pathlib import Path

from safetensors.torch import save_file
from transformers import PreTrainedModel

from .adapters import has_injected_adapter, is_peft_model, merged_copy, without_adapter
from .loading import BASE_KEY, identity_of_base
from .processors import Processor
from .thresholds import thresholds_in_bias


def export_model(
    model: PreTrainedModel, processor: Processor | None, folder: Path, *, checkpoint: bool, merge_adapter: bool
) -> None:
    """Save a model and its processor. A checkpoint keeps the live tensor names, since `Trainer` does not rename."""
    folder.mkdir(parents=True, exist_ok=True)
    adapts_weights = is_peft_model(model) and not model.active_peft_config.is_prompt_learning
    if (adapts_weights or has_injected_adapter(model)) and merge_adapter and not checkpoint:
        model = merged_copy(model)
    with nullcontext() if checkpoint else thresholds_in_bias(model):
        if is_peft_model(model):
            model.save_pretrained(folder, save_embedding_layers=False if checkpoint else "auto")
            if hasattr(config := getattr(model.get_base_model(), "config", None), "save_pretrained"):
                config = copy.deepcopy(config)
                vars(config)[BASE_KEY] = None if checkpoint else identity_of_base(model)
                config.save_pretrained(folder)  # type: ignore[union-attr]
        elif isinstance(model, PreTrainedModel) and not has_injected_adapter(model):
            model.save_pretrained(folder, save_original_format=not checkpoint)
        else:
            # Copies, because safetensors refuses tied weights and `load_state_dict` wants every name.
            tensors = {key: each.detach().to("cpu", copy=True).contiguous() for key, each in model.state_dict().items()}
            save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    save_processor(processor, folder)


def export_small_files(model: PreTrainedModel, processor: Processor | None, folder: Path) -> None:
    """What `export_model` writes beside the weights, to learn the names before training."""
    if isinstance(whole := without_adapter(model), PreTrainedModel):
        whole.config.save_pretrained(folder)
        if whole.can_generate():
            (folder / "generation_config.json").touch()
    save_processor(processor, folder)


def save_processor(processor: Processor | None, folder: Path) -> None:
    # timm's is part of the model's configuration.
    if processor is not None and type(processor).__name__ != "TimmWrapperImageProcessor":
        processor.save_pretrained(folder)
