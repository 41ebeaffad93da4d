"""Writing a model to a folder."""

import copy
from pathlib import Path

from safetensors.torch import save_file
from transformers import PreTrainedModel

from .adapters import is_peft_model
from .processors import Processor


def export_model(
    model: PreTrainedModel, processor: Processor | None, folder: Path, *, checkpoint: bool, merge_adapter: bool
) -> None:
    """Save a model and its processor. A checkpoint keeps the live tensor names, since `Trainer` does not rename."""
    folder.mkdir(parents=True, exist_ok=True)
    if is_peft_model(model) and merge_adapter and not checkpoint and not model.active_peft_config.is_prompt_learning:
        model = copy.deepcopy(model).merge_and_unload()
    if is_peft_model(model):
        model.save_pretrained(folder, save_embedding_layers=False if checkpoint else "auto")
        if hasattr(config := getattr(model.get_base_model(), "config", None), "save_pretrained"):
            config.save_pretrained(folder)  # type: ignore[union-attr]
    elif isinstance(model, PreTrainedModel):
        model.save_pretrained(folder, save_original_format=not checkpoint)
    else:
        # Copies, because safetensors refuses tied weights and `load_state_dict` wants every name.
        tensors = {
            name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in model.state_dict().items()
        }
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    if processor is not None and type(processor).__name__ != "TimmWrapperImageProcessor":
        processor.save_pretrained(folder)
