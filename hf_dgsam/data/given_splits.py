"""Splits that the user or the data gives: by the names of domains, or in a column, as WILDS's benchmarks do."""

import logging
from collections.abc import Sequence
from functools import cache

import datasets
import numpy as np

from ..common.names import find_name, match_name
from ..errors import first_few, require
from .readers.layout import is_test_name
from .tables.columns import Domains, named_values, read_domains
from .tables.raw import GIVEN_SPLIT

WORDS = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}

logger = logging.getLogger(__name__)


def given_masks(dataset: datasets.Dataset, column: str, quiet: bool = False) -> dict[str, np.ndarray]:
    """The rows of `train`, `validation` and `test`. Those of any other split, such as `id_val`, are in none."""
    splits = read_domains(dataset, match_name(column, dataset.column_names, "split_column"))
    values = np.array([name.strip().lower() for name in splits.names])
    masks = {split: np.isin(values, words)[splits.ids] for split, words in WORDS.items()}
    require(
        masks["train"].any(), f"No row has 'train' in {column!r}, only {first_few(splits.names)}. Give another column."
    )
    known = {word for words in WORDS.values() for word in words}
    others = [f"{name!r} ({count})" for name, count in splits.counts().items() if name.strip().lower() not in known]
    if others and not quiet:
        logger.warning(
            "Rows with %s in %r are left out, since only train, val and test count.", first_few(others), column
        )
    return masks


def without_given_test_rows(dataset: datasets.Dataset, sources: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Each domain's rows, less those that came in a test folder, file or split."""
    if (column := find_name(GIVEN_SPLIT, dataset.column_names) or find_name("split", dataset.column_names)) is None:
        return sources
    is_test = np.array(list(map(cache(is_test_name), map(str, named_values(dataset, column)))))
    if is_test.all() or not is_test.any():  # if all did, the user has chosen them
        return sources
    kept = {name: rows[~is_test[rows]] for name, rows in sources.items() if not is_test[rows].all()}
    require(kept, "All rows of the source domains came as test rows. To train on them, set independent_rows.")
    if count := sum(map(len, sources.values())) - sum(map(len, kept.values())):
        logger.info("%d rows of the source domains came as test rows, so they neither train nor validate.", count)
    return kept


def match_domains(asked: str | int | Sequence[str] | None, names: list[str]) -> set[str]:
    listed = [] if asked is None else [asked] if isinstance(asked, str | int) else asked
    return {match_name(name, names, "domain") for name in listed}


def held_out_by(masks: dict[str, np.ndarray], domains: Domains, column: str) -> set[str]:
    tested, used = (set(domains.ids[mask].tolist()) for mask in (masks["test"], masks["train"] | masks["validation"]))
    require(
        not tested & used,
        f"By {column!r}, {first_few([domains.names[each] for each in sorted(tested & used)], 5)} would be tested and "
        "also train or validate, so the score would not be a held-out one. Use test_domain instead.",
    )
    return {domains.names[each] for each in tested}
