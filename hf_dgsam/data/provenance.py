"""Where a data set came from, and what was left out of it.

This is kept in `info.description`, which survives `select`, `map` and `save_to_disk`.
"""

import json
from typing import Any

import datasets

from ..common.compat import with_description

MARK = "hf_dgsam:"


def read_provenance(dataset: object) -> dict[str, Any]:
    description = getattr(getattr(dataset, "info", None), "description", "") or ""
    _, mark, facts = description.partition(MARK)
    # Concatenating data sets joins their descriptions, with one set's facts on each line.
    return json.loads(facts.split("\n")[0]) if mark else {}


def with_provenance(dataset: datasets.Dataset, **facts: Any) -> datasets.Dataset:
    own_description = (dataset.info.description or "").partition(MARK)[0]
    return with_description(dataset, own_description + MARK + json.dumps(read_provenance(dataset) | facts))
