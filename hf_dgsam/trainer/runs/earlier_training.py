"""Refusing a run that starts from a model which has already trained on the rows that will score it."""

from pathlib import Path

import datasets
from transformers import TrainingArguments

from ...common.files import read_json
from ...common.names import find_name
from ...common.options import RunOptions
from ...common.types import Fields
from ...data.contents import fingerprint
from ...data.groups import linked_rows
from ...data.tables.columns import read_domains
from ...errors import UsageError, first_few, require
from ...reports import store
from ...reports.description import domains_trained_on
from ..held_out import require_new_to
from .recipe import SPLIT_FIELDS

SOURCE_SPLIT_FIELDS = sorted({"seed", *SPLIT_FIELDS} - {"held_out_rows", "max_held_out_rows", "skip_domain"})


def require_unseen_by(options: RunOptions, data: datasets.Dataset, splits: datasets.DatasetDict, seed: int) -> None:
    base = str(options.model_name_or_path)
    require_new_to(base, read_domains(splits["test"], "domain").names)
    known = domains_trained_on(base)
    shared = [name for name in read_domains(splits["validation"], "domain").counts() if find_name(name, known)]
    require(
        not shared or _repeats_the_split(options, data, seed),
        f"The base model trained on {first_few(shared)}, perhaps on rows that would now validate. Give this run the "
        "same data, seed and split as that one, or set validation_fraction to 0.",
    )


def split_of(result: store.Result) -> Fields:
    """What decides a run's validation rows."""
    recipe = vars(RunOptions()) | {"seed": TrainingArguments.seed} | result["recipe"]
    return {"data": result["data"], **{key: recipe[key] or None for key in SOURCE_SPLIT_FIELDS}}


def _repeats_the_split(options: RunOptions, data: datasets.Dataset, seed: int) -> bool:
    base = Path(str(options.model_name_or_path))
    try:
        is_soup = not (base / store.FILE_NAME).exists()
        earlier = (
            read_json(base / "all_results.json", "", ["split"])["split"]
            if is_soup
            else split_of(store.read_result(base / store.FILE_NAME))
        )
    except UsageError:  # there is none, or it is another program's
        return False
    now = split_of({"data": fingerprint(data, read_domains(data, "domain")), "recipe": vars(options) | {"seed": seed}})
    differing = {key for key in now if earlier.get(key) != now[key]}
    return not differing or (differing == {"independent_rows"} and linked_rows(data).max() == len(data) - 1)
