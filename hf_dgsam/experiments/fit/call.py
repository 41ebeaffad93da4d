"""A fit's arguments as the words of a command, for the report's next steps. They hold no token or absolute path."""

import json
import os
from pathlib import Path
from typing import Any

from ...common.options import has_trait
from ...common.recipe_files import Fields
from ...common.settings import VERBATIM

READ_BY_SAVED_MODELS = ("label_column", "text_column", "text_pair_column", "image_column", "audio_column")


def describe_call(source: object, output_dir: Path, fields: Fields) -> dict[str, Any]:
    """`data` is None if it was an object, which no command can give."""
    flags = {key: _words(key, value) for key, value in fields.items() if value not in (None, [])}
    return {
        "data": _from_here(os.fspath(source), "YOUR_DATA") if isinstance(source, str | os.PathLike) else None,
        "model": _from_here(str(output_dir), "MODEL"),
        "flags": flags,
        "reading": [key for key in flags if key in READ_BY_SAVED_MODELS],
    }


def _words(key: str, value: object) -> list[str]:
    values = value if isinstance(value, list) else [value]
    words = [json.dumps(each) if isinstance(each, dict | bool) else str(getattr(each, "name", each)) for each in values]
    return words if has_trait(key, VERBATIM) else [_from_here(each, key.upper()) for each in words]


def _from_here(text: str, placeholder: str) -> str:
    path = Path(text)
    if not path.is_absolute():
        return text
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else placeholder
