"""A fit's arguments as the words of a command, for the report's next steps. They hold no token or absolute path."""

import json
import os
from pathlib import Path
from typing import Any

from ..common.options import has_trait
from ..common.settings import VERBATIM
from ..common.types import Fields


def describe_call(source: object, output_dir: Path, fields: Fields) -> dict[str, Any]:
    """`data` is None if it was an object, which no command can give."""
    given = {key: _without_paths(key, value) for key, value in fields.items() if value not in (None, [])}
    return {
        "data": _from_here(os.fspath(source), "YOUR_DATA") if isinstance(source, str | os.PathLike) else None,
        "model": _from_here(str(output_dir), "MODEL"),
        "flags": {key: _words(value) for key, value in given.items()},
        "arguments": given,
    }


def _words(value: object) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [json.dumps(each) if isinstance(each, dict | bool) else str(each) for each in values]


def _without_paths(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_without_paths(key, each) for each in value]
    value = getattr(value, "name", value)  # of a task
    return _from_here(value, key.upper()) if isinstance(value, str) and not has_trait(key, VERBATIM) else value


def _from_here(text: str, placeholder: str) -> str:
    path = Path(text)
    if not path.is_absolute():
        return text
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else placeholder
