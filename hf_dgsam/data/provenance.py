"""Where a data set came from, and what was left out of it.

The notes are kept in `info.description`, which survives `select`, `map` and `save_to_disk`.
"""

import copy
import json
from typing import Any

MARK = "hf_dgsam:"


def read_notes(dataset: Any) -> dict[str, Any]:
    description = getattr(getattr(dataset, "info", None), "description", "") or ""
    _, mark, notes = description.partition(MARK)
    # Concatenating data sets joins their descriptions, with one set's notes on each line.
    return json.loads(notes.split("\n")[0]) if mark else {}


def with_notes(dataset: Any, **notes: Any) -> Any:
    merged = read_notes(dataset) | notes
    dataset = copy.copy(dataset)
    dataset._info = copy.copy(dataset.info)  # the public property has no setter
    dataset.info.description = (dataset.info.description or "").partition(MARK)[0] + MARK + json.dumps(merged)
    return dataset
