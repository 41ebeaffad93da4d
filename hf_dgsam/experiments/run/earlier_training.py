"""Warnings for a run that starts from a model which has already trained on the rows that will score it."""

from collections.abc import Iterator
from pathlib import Path

import datasets
from transformers import TrainingArguments

from ...common.names import find_name
from ...data.contents import fingerprint
from ...errors import UsageError
from ...results import store
from ...tables.columns import read_domains


def seen_by_base_model(base: str, data: datasets.Dataset, splits: datasets.DatasetDict, seed: int) -> Iterator[str]:
    """They go on the card, so they name no domain."""
    try:
        earlier = store.read_result(Path(base, store.FILE_NAME))
    except UsageError:  # there is none, or it is another program's
        return
    held_out = read_domains(splits["test"], "domain").counts()
    if seen := [name for name in held_out if find_name(name, list(earlier["rows"]["train"]))]:
        yield f"The base model trained on {len(seen)} of the held-out domains, so their scores are not held-out scores."
    sizes = read_domains(splits["validation"], "domain").counts()
    is_same_seed = earlier["recipe"].get("seed", TrainingArguments.seed) == seed
    is_same_split = is_same_seed and earlier["rows"]["validation"] == sizes
    if sizes and not is_same_split and earlier["data"] == fingerprint(data, read_domains(data, "domain")):
        yield "The base model trained on rows that now validate. Give this run the same seed and split as that one."
