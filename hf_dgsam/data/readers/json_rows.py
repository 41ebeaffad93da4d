"""JSON Lines, COCO, and the shapes of JSON that pandas writes, as numbered records."""

import json
import re
from pathlib import Path
from typing import Any

from ...common.types import Row
from ...errors import UsageError, require
from .boxes import coco_records, is_coco


def read_records(path: Path, text: str, data_dir: Path | None) -> tuple[dict[int, Row], bool]:
    """And whether the file is in COCO's format."""
    is_of_boxes = False
    try:
        content = json.loads(text)
        is_of_boxes = is_coco(content)
        records = dict(enumerate(coco_records(path, content, data_dir) if is_of_boxes else _records_of(content), 1))
    except UsageError:
        raise
    except (ValueError, RecursionError) as error:
        is_one_value = text.lstrip().startswith("[") or text.lstrip().partition("\n")[0].strip() == "{"
        require(not is_one_value, f"{path} is not a valid JSON table ({error}).")
        records = {
            number: _parse_line(path, number, line)
            for number, line in enumerate(re.split(r"\r\n|\n|\r", text), start=1)
            if line.strip()
        }
    require(records, f"{path} is empty.")
    for number, record in records.items():
        require(isinstance(record, dict), f"{path}, row {number}: expected a JSON object, with a key for each column.")
    require(
        not {"annotations", "data", "project"} <= record.keys(),
        f"{path} is in Label Studio's own format, which is not read. Export it as CSV, JSON-MIN, COCO, YOLO or CoNLL.",
    )
    return records, is_of_boxes


def _parse_line(path: Path, number: int, line: str) -> Row:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}, row {number}: not valid JSON ({error}). Write one object per line.") from None


def _records_of(content: object) -> list[Any]:
    if not isinstance(content, dict) or not content:
        return content if isinstance(content, list) else [content]
    data, values = content.get("data"), list(content.values())
    if isinstance(data, list) and all(isinstance(row, dict) for row in data):  # orient="table"
        return data
    if isinstance(data, list) and isinstance(content.get("columns"), list) and all(isinstance(r, list) for r in data):
        return [dict(zip(map(str, content["columns"]), row, strict=True)) for row in data]  # orient="split"
    if all(isinstance(value, list) for value in values):
        return [dict(zip(content, row, strict=True)) for row in zip(*values, strict=True)]
    if not all(isinstance(value, dict) for value in values):
        return [content]
    if all(key.isdigit() for key in content):  # orient="index"
        return values
    rows = dict.fromkeys(row for column in values for row in column)  # orient="columns", the default
    return [{name: column.get(row) for name, column in content.items()} for row in rows]
