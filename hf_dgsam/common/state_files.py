"""Nested state as a pair of files, `<stem>.json` and `<stem>.safetensors`. Nothing is pickled."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from .files import read_json, replacing, write_text

FORMAT_VERSION = 1
TENSOR = "__tensor__"


def save_state(stem: Path, state: Any) -> None:
    tensors: dict[str, Tensor] = {}
    addresses: set[int] = set()

    def outline(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensor = value.detach().cpu().contiguous()
            address = tensor.untyped_storage().data_ptr()
            key = str(len(tensors))
            tensors[key] = tensor.clone() if address in addresses else tensor  # safetensors refuses shared memory
            addresses.add(address)
            return {TENSOR: key}
        if isinstance(value, dict):
            return {key: outline(item) for key, item in value.items()}
        return [outline(item) for item in value] if isinstance(value, list | tuple) else value

    text = json.dumps({"format_version": FORMAT_VERSION, "state": outline(state)})
    with replacing(stem.with_suffix(".safetensors")) as temporary:
        save_file(tensors, temporary)
    write_text(stem.with_suffix(".json"), text)


def read_outline(stem: Path) -> Any:
    """The state without its tensors."""
    path = stem.with_suffix(".json")
    record = read_json(path, "Resume from an earlier checkpoint.", ["state"], FORMAT_VERSION)
    return record["state"]


def load_state(stem: Path) -> Any:
    outline = read_outline(stem)
    tensors = load_file(stem.with_suffix(".safetensors"))

    def fill(value: Any) -> Any:
        if isinstance(value, dict):
            return tensors[value[TENSOR]].clone() if TENSOR in value else {k: fill(item) for k, item in value.items()}
        return [fill(item) for item in value] if isinstance(value, list) else value

    return fill(outline)
