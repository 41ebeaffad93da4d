"""Where a data set came from, and what was left out of it.

This is kept in `info.description`, which survives `select`, `map` and `save_to_disk`.
"""

import json

import datasets

from ...common.compat import with_description
from ...common.types import Json

MARK = "hf_dgsam:"


def read_provenance(dataset: object) -> Json:
    """Concatenating data sets joins their descriptions. The first one counts, but what any held out stays held out."""
    description = getattr(getattr(dataset, "info", None), "description", "") or ""
    each = [json.loads(facts.split("\n")[0]) for facts in description.split(MARK)[1:]]
    if len(each) < 2:
        return each[0] if each else {}
    held_out = sorted({name for facts in each for name in facts.get("held_out", [])})
    return each[0] | {"held_out": held_out, "is_held_out": any(facts.get("is_held_out") for facts in each)}


def with_provenance(dataset: datasets.Dataset, **facts: object) -> datasets.Dataset:
    own_description = (dataset.info.description or "").partition(MARK)[0]
    return with_description(dataset, own_description + MARK + json.dumps(read_provenance(dataset) | facts))
