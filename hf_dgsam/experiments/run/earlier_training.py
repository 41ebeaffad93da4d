"""Refusing a run that starts from a model which has already trained on the rows that will score it."""

from pathlib import Path

import datasets
from transformers import TrainingArguments

from ...data.contents import fingerprint
from ...errors import UsageError, require
from ...results import store
from ...tables.columns import read_domains
from ...training.held_out import require_new_to


def require_unseen_by(base: str, data: datasets.Dataset, splits: datasets.DatasetDict, seed: int) -> None:
    require_new_to(base, read_domains(splits["test"], "domain").names)
    try:
        earlier = store.read_result(Path(base, store.FILE_NAME))
    except UsageError:  # there is none, or it is another program's
        return
    sizes = read_domains(splits["validation"], "domain").counts()
    is_same_seed = earlier["recipe"].get("seed", TrainingArguments.seed) == seed
    is_same_split = is_same_seed and sizes.items() <= earlier["rows"]["validation"].items()
    require(
        not sizes or is_same_split or earlier["data"] != fingerprint(data, read_domains(data, "domain")),
        "The base model trained on rows that would now validate. Give this run the same seed and split as that one, "
        "or set validation_fraction to 0.",
    )
