"""Nested state as a pair of files, `<stem>.json` and `<stem>.safetensors`. Nothing is pickled."""

import json
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from .files import read_json, replacing, write_text
from .types import Json

FORMAT_VERSION = 1
TENSOR = "__tensor__"


def save_state(stem: Path, state: Json) -> None:
    tensors: dict[str, Tensor] = {}
    addresses: set[int] = set()

    def set_aside(value: object) -> dict[str, str]:
        if not isinstance(value, Tensor):
            raise TypeError(f"A checkpoint holds tensors and JSON values, and no {type(value).__name__}.")
        tensor = value.detach().cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        key = str(len(tensors))
        tensors[key] = tensor.clone() if address in addresses else tensor  # safetensors refuses shared memory
        addresses.add(address)
        return {TENSOR: key}

    text = json.dumps({"format_version": FORMAT_VERSION, "state": state}, default=set_aside)
    with replacing(stem.with_suffix(".safetensors")) as temporary:
        save_file(tensors, temporary)
    write_text(stem.with_suffix(".json"), text)


def read_outline(stem: Path) -> Json:
    """The state without its tensors."""
    return read_json(stem.with_suffix(".json"), "Resume from an earlier checkpoint.", ["state"], FORMAT_VERSION)[
        "state"
    ]


def load_state(stem: Path) -> Json:
    outline = json.dumps(read_outline(stem))
    tensors = load_file(stem.with_suffix(".safetensors"))
    return json.loads(outline, object_hook=lambda each: tensors[each[TENSOR]].clone() if TENSOR in each else each)
