"""Giving whole groups of rows, such as patients, to validation."""

import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

import datasets
import numpy as np

from ..common.names import find_name, match_name, spelling_key
from ..errors import UsageError, first_few
from ..tables.columns import arrow_column, group_rows
from ..tables.provenance import read_provenance, with_provenance

logger = logging.getLogger(__name__)

MOST_EXCESS = 1.5
"""The factor by which whole groups may take a stratified validation set beyond its share."""


class Groups:
    """Gives whole groups to validation. A group that spans domains keeps the side it got first."""

    def __init__(self, dataset: datasets.Dataset, column: str | None) -> None:
        """Without a `column`, each row is a group."""
        self.ids: np.ndarray
        self._names, self.ids = ([], np.arange(len(dataset))) if column is None else _read_groups(dataset, column)
        self._decided, self._validates = np.zeros((2, len(dataset)), dtype=bool)

    def take(self, rows: np.ndarray, wanted: int) -> np.ndarray:
        ids = self.ids[rows]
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

    def take_by_class(self, rows: np.ndarray, classes: np.ndarray, fraction: float) -> np.ndarray:
        """Rarest class first, groups join in the order of `rows` until it has its share."""
        ids, totals = self.ids[rows], classes.sum(axis=0)
        groups, places = np.unique(ids, return_inverse=True)
        members = group_rows(places, len(groups))
        taken = classes[self._validates[ids]].sum(axis=0)
        columns: list[Any] = [classes[:, each] for each in np.argsort(totals, kind="stable")]
        columns.append(~classes.any(axis=1))  # rows with no label at all count as a class
        sizes, room = np.bincount(places), MOST_EXCESS * fraction * len(rows) - self._validates[ids].sum()
        for column in columns if fraction else []:
            size, count = column.sum(), column[self._validates[ids]].sum()
            wanted, holders = max(1, round(fraction * size)), list(dict.fromkeys(places[column].tolist()))
            # If no group has room, the class still gets its smallest, up to half of the domain.
            for turn, place in enumerate([*holders, *sorted(holders, key=sizes.__getitem__)]):
                is_last_resort = turn >= len(holders)
                if count >= (1 if is_last_resort else wanted):
                    break
                group, own, gain = groups[place], classes[members[place]].sum(axis=0), column[members[place]].sum()
                fits = sizes[place] <= (len(rows) / 2 if is_last_resort else max(1, room))
                closer = count == 0 or 2 * count + gain <= 2 * wanted
                leaves_training_rows = count + gain < size and ((taken + own < totals) | (own == 0)).all()
                if fits and closer and leaves_training_rows and not (self._decided[group] or self._validates[group]):
                    self._validates[group], taken, count, room = True, taken + own, count + gain, room - sizes[place]
        self._decided[groups] = True
        return rows[self._validates[ids]]

    def shared(self, masks: Mapping[str, np.ndarray]) -> Iterator[str]:
        """`masks` mark the rows of `train`, `validation` and `test`."""
        sides = {
            "are in a source domain and in a held-out one, which flatters the test": (
                "test",
                masks["train"] | masks["validation"],
            ),
            "both train and validate, which flatters the validation": ("validation", masks["train"]),
        }
        for words, (split, others) in sides.items():
            if len(shared := np.intersect1d(self.ids[others], self.ids[masks[split]])):
                # Their names may be patients', so they go to the log alone, and not into the results.
                logger.warning("Groups on both sides: %s.", first_few([self._names[index] for index in shared]))
                yield f"{len(shared)} groups {words}."


def recorded_groups(dataset: object) -> np.ndarray | None:
    """Each row's group, if the data was split by a `group_column` that it still has."""
    column = read_provenance(dataset).get("group_column")
    has_column = isinstance(dataset, datasets.Dataset) and column and find_name(column, dataset.column_names)
    return Groups(dataset, column).ids if has_column else None


def with_groups(dataset: datasets.Dataset, column: str | None) -> datasets.Dataset:
    """The data, scored with intervals over the groups in this column."""
    if column is None:
        return dataset
    return with_provenance(dataset, group_column=match_name(column, dataset.column_names, "group_column"))


def _read_groups(dataset: datasets.Dataset, column: str) -> tuple[list[Any], np.ndarray]:
    column = match_name(column, dataset.column_names, "group_column")
    values = arrow_column(dataset, column)
    encoded = values.dictionary_encode(null_encoding="encode")
    names, ids = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    blank = [index for index, name in enumerate(names) if name is None or name != name or not str(name).strip()]
    if len(rows := np.flatnonzero(np.isin(ids, blank))):
        raise UsageError(f"Row {rows[0]} has no {column!r} ({len(rows)} rows in all). Give every row a group.")
    firsts: dict[str, int] = {}
    merged = [
        firsts.setdefault(re.sub(r"^([0-9]+)\.0$", r"\1", spelling_key(str(name))), place)
        for place, name in enumerate(names)
    ]
    if variants := [name for place, name in enumerate(names) if merged[place] != place]:
        logger.warning(
            "Treating %s as other spellings of groups in %r.", first_few(list(map(repr, variants)), 5), column
        )
    return names, np.array(merged)[ids]
