"""The file `results.json` that each run leaves, and from which reports are made. docs/sweeps.md has its format."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..common.files import check_format
from ..errors import UsageError, require

Result = dict[str, Any]
"""The content of one `results.json`."""

FORMAT_VERSION = 1
FILE_NAME = "results.json"


def selection_score(validation: Mapping[str, Any]) -> float:
    """Higher is better: accuracy or, without classes, the negated error."""
    value = validation["accuracy"] if "accuracy" in validation else validation.get("mse", validation.get("loss"))
    if value is None or math.isnan(value):
        return -math.inf
    return value if "accuracy" in validation else -value


def read_result(path: Path) -> Result:
    try:
        result = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {error}. Delete it, and run that job again.") from error
    require(
        isinstance(result, dict) and "format_version" in result, f"{path} is not a result of hf-dgsam. Move it away."
    )
    check_format(result, FORMAT_VERSION, path)
    return result


def read_results(sources: Iterable[Path]) -> list[Result]:
    paths: dict[Path, None] = {}
    for source in sources:
        found = [source] if source.is_file() else sorted(source.rglob(FILE_NAME))
        require(found, f"There is no {FILE_NAME} in {source}. Give the folder of a finished run or of a sweep.")
        paths |= dict.fromkeys(path.resolve() for path in found)
    return [read_result(path) for path in paths]
