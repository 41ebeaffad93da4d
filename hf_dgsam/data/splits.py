"""Holding domains out, and splitting the rest as DomainBed does."""

import hashlib
import logging
import re
from collections.abc import Iterator, Sequence

import datasets
import numpy as np

from ..common.names import match_name, spelling_key
from ..errors import UsageError, first_few, require, unknown
from .columns import arrow_column, read_domains
from .leaks import find_leaks
from .provenance import with_provenance

logger = logging.getLogger(__name__)

DOMAINBED_FRACTION = 0.2


def leave_one_domain_out(
    dataset: datasets.Dataset,
    test_domain: str | int | Sequence[str] | None,
    *,
    seed: int = 0,
    validation_fraction: float = 0.2,
    domain_column: str = "domain",
    group_column: str | None = None,
    held_out_rows: str = "all",
) -> datasets.DatasetDict:
    """Split into `train` and `validation` (both from the source domains) and `test`.

    Args:
        test_domain: One name, several, or None to hold nothing out.
        seed: DomainBed's trial seed: the same seed gives the same validation rows as there.
        group_column: Rows that share this value, such as a patient, stay on one side of the validation split.
        held_out_rows: "all"; "in" for the 80% that DomainBed scores; or "out" for the other 20%.
    """
    require(
        0 <= validation_fraction < 1, f"validation_fraction must be at least 0 and below 1, not {validation_fraction}."
    )
    require(seed >= 0, f"seed must be 0 or more, not {seed}.")
    if held_out_rows not in ("all", "in", "out"):
        raise unknown("held_out_rows", held_out_rows, ["all", "in", "out"])
    rows_of = read_domains(dataset, domain_column).rows()
    names = sorted(rows_of)
    asked = [] if test_domain is None else [test_domain] if isinstance(test_domain, str | int) else test_domain
    held_out = {match_name(name, names, "domain") for name in asked}
    require(len(held_out) < len(names), f"No domain is left to train on: the data has only {names}. Hold out fewer.")

    in_test, in_validation = np.zeros(len(dataset), dtype=bool), np.zeros(len(dataset), dtype=bool)
    in_source = np.ones(len(dataset), dtype=bool)
    groups = None if group_column is None else _Groups(dataset, group_column)
    for index, name in enumerate(names):
        rows = rows_of[name][_domainbed_order(len(rows_of[name]), seed, index)]
        if name in held_out:
            cut = int(len(rows) * DOMAINBED_FRACTION)
            in_source[rows] = False
            in_test[{"all": rows, "in": rows[cut:], "out": rows[:cut]}[held_out_rows]] = True
            continue
        wanted = int(len(rows) * validation_fraction)
        in_validation[rows[:wanted] if groups is None else groups.take(rows, wanted)] = True
        require(
            not in_validation[rows].all(),
            f"All rows of {name!r} belong to groups that validate in other domains. Try another seed or a lower "
            "validation_fraction.",
        )
        if validation_fraction and not in_validation[rows].any():
            logger.warning("%r has too few rows or groups to give any to validation.", name)

    masks = {"train": in_source & ~in_validation, "validation": in_validation, "test": in_test}
    warnings = (
        []
        if held_out_rows == "out"
        else [*find_leaks(dataset, masks), *(groups.shared(in_source, in_test) if groups else [])]
    )
    for warning in warnings:
        logger.warning(warning)
    return datasets.DatasetDict(
        {
            split: with_provenance(
                _select(dataset, mask), held_out=sorted(held_out), is_held_out=split == "test", warnings=warnings
            )
            for split, mask in masks.items()
        }
    )


def _select(dataset: datasets.Dataset, mask: np.ndarray) -> datasets.Dataset:
    return dataset.select(np.flatnonzero(mask), keep_in_memory=True)


def _domainbed_order(rows: int, seed: int, domain_index: int) -> np.ndarray:
    digest = hashlib.md5(f"({int(seed)}, {domain_index})".encode(), usedforsecurity=False).hexdigest()
    return np.random.RandomState(int(digest, 16) % 2**31).permutation(rows)


class _Groups:
    """Gives whole groups to validation. A group that spans domains keeps the side it got first."""

    def __init__(self, dataset: datasets.Dataset, column: str) -> None:
        column = match_name(column, dataset.column_names, "group_column")
        values = arrow_column(dataset, column)
        encoded = values.dictionary_encode(null_encoding="encode")
        self._names, self._ids = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
        blank = [
            index for index, name in enumerate(self._names) if name is None or name != name or not str(name).strip()
        ]
        if len(rows := np.flatnonzero(np.isin(self._ids, blank))):
            raise UsageError(f"Row {rows[0]} has no {column!r} ({len(rows)} rows in all). Give every row a group.")
        firsts: dict[str, int] = {}
        merged = [
            firsts.setdefault(re.sub(r"^([0-9]+)\.0$", r"\1", spelling_key(str(name))), place)
            for place, name in enumerate(self._names)
        ]
        if variants := [name for place, name in enumerate(self._names) if merged[place] != place]:
            logger.warning(
                "Treating %s as other spellings of groups in %r.", first_few(list(map(repr, variants)), 5), column
            )
        self._ids = np.array(merged)[self._ids]
        self._decided = np.zeros(len(self._names), dtype=bool)
        self._validates = np.zeros(len(self._names), dtype=bool)

    def take(self, rows: np.ndarray, wanted: int) -> np.ndarray:
        ids = self._ids[rows]
        groups, first_seen, sizes = np.unique(ids, return_index=True, return_counts=True)
        taken = int(self._validates[ids].sum())
        for index in np.argsort(first_seen):
            # Only a group that brings the count closer, or the first, so that validation is not empty.
            closer = 2 * taken + sizes[index] <= 2 * wanted or (taken == 0 < wanted and 2 * sizes[index] <= len(rows))
            if closer and not self._decided[groups[index]] and taken + sizes[index] < len(rows):
                self._validates[groups[index]] = True
                taken += sizes[index]
        self._decided[groups] = True
        return rows[self._validates[ids]]

    def shared(self, in_source: np.ndarray, in_test: np.ndarray) -> Iterator[str]:
        if len(shared := np.intersect1d(self._ids[in_source], self._ids[in_test])):
            # Their names may be patients', so they go to the log alone, and not into the results.
            logger.warning("Groups on both sides: %s.", first_few([self._names[index] for index in shared]))
            yield f"{len(shared)} groups are in a source domain and in a held-out one, which flatters the test."
