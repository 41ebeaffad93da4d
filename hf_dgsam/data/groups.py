"""Rows that belong together, such as a patient's or copies of one input, and keeping them on one side of a split."""

import logging
import re
from collections.abc import Iterator, Mapping

import datasets
import numpy as np

from ..common.names import find_name, loose_key, match_name, spelling_key
from ..errors import UsageError, first_few, require
from .contents import content_ids
from .tables.categories import as_whole
from .tables.columns import Domains, arrow_column, group_rows
from .tables.provenance import read_provenance, with_provenance
from .tables.raw import FOLDER_GROUP

logger = logging.getLogger(__name__)

PATIENT_COLUMN = re.compile(r"(patient|participant|person)(id|no|nr|number|code|name)?|(subject|case)id|mrn")
MOST_EXCESS = 1.5
"""The factor by which whole groups may take a stratified validation set beyond its share."""
SEEN_IN = {"validation": ("train",), "test": ("train", "validation")}
SPLIT_NAMES = {"validation": "validation", "test": "held-out"}
CURES = {
    "copy": "`hf-dgsam inspect` lists the copies",
    "group": "If each site numbers its own patients, put the site's name before the numbers",
}


class Groups:
    """Gives whole groups to validation. A group that spans domains keeps the side it got first."""

    def __init__(self, ids: np.ndarray) -> None:
        """`ids` are each row's group, numbered below the count of rows."""
        self.ids = ids
        self._decided, self._validates = np.zeros((2, len(ids)), dtype=bool)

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
        unlabelled = ~classes.any(axis=1)  # which count as a class
        columns = list(np.column_stack([classes[:, np.argsort(totals, kind="stable")], unlabelled]).T)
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


def group_column_of(dataset: object, given: str | None = None) -> str | None:
    """The given column; else the one that the data was split by; else a patient's column or folder, if it has one."""
    if not isinstance(dataset, datasets.Dataset):
        return None
    columns = dataset.column_names
    if given is not None:
        return match_name(given, columns, "group_column")
    if "group_column" in (facts := read_provenance(dataset)):
        return find_name(facts["group_column"], columns) if facts["group_column"] else None
    found = [name for name in columns if PATIENT_COLUMN.fullmatch(loose_key(name))]
    require(len(found) < 2, f"The rows may be grouped by any of {found}. Set group_column to one.")
    return next(iter(found), FOLDER_GROUP if FOLDER_GROUP in columns else None)


def recorded_groups(dataset: object, column: str | None = None) -> np.ndarray | None:
    """Each row's number in its `group_column_of`."""
    return _read_groups(dataset, own) if (own := group_column_of(dataset, column)) else None


def with_groups(dataset: datasets.Dataset, column: str | None) -> datasets.Dataset:
    """The data, scored with intervals over the groups in this column."""
    return dataset if column is None else with_provenance(dataset, group_column=group_column_of(dataset, column))


def links_between_rows(dataset: datasets.Dataset) -> dict[str, np.ndarray]:
    """Each row's number as a `copy` of an input and as a member of a `group`, where the data has those."""
    links = {"copy": content_ids(dataset), "group": recorded_groups(dataset)}
    return {kind: ids for kind, ids in links.items() if ids is not None}


def linked_rows(dataset: datasets.Dataset) -> np.ndarray:
    """A number for each row. Rows that are copies, or of one group, share it, and must stay on one side."""
    from scipy.sparse import coo_array, csgraph

    rows = np.arange(len(dataset))
    firsts = [np.unique(ids, True, True) for ids in links_between_rows(dataset).values()]
    ends = np.concatenate([rows, *(first[places] for _, first, places in firsts)])
    graph = coo_array((np.ones(len(ends)), (np.resize(rows, len(ends)), ends)), shape=(len(rows),) * 2)
    return np.asarray(csgraph.connected_components(graph, directed=False)[1])


def _read_groups(dataset: datasets.Dataset, column: str) -> np.ndarray:
    encoded = arrow_column(dataset, column).dictionary_encode(null_encoding="encode")
    names, ids = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    blank = [index for index, name in enumerate(names) if name is None or name != name or not str(name).strip()]
    if len(rows := np.flatnonzero(np.isin(ids, blank))):
        raise UsageError(
            f"Row {rows[0]} has no {column!r} ({len(rows)} rows in all). Fill it in, or set independent_rows."
        )
    firsts: dict[str, int] = {}
    merged = [firsts.setdefault(as_whole(spelling_key(str(name))), place) for place, name in enumerate(names)]
    if variants := [repr(name) for place, name in enumerate(names) if merged[place] != place]:
        logger.warning("Treating %s as other spellings of groups in %r.", first_few(variants, 5), column)
    return np.array(merged)[ids]


def remove_seen_rows(
    masks: dict[str, np.ndarray],
    links: Mapping[str, np.ndarray],
    domains: Domains,
    way_out: str = "set independent_rows",
) -> list[str]:
    """`links` are from `links_between_rows`. The scored side gives way, so it decides nothing."""
    remarks = []
    for split, kind, seen in _seen_rows(masks, links):
        sizes = np.bincount(domains.ids, masks[split], len(domains.names))
        shares = np.bincount(domains.ids, seen, len(sizes)) / sizes.clip(min=1)
        # So many shared groups are more likely shared numbers.
        lost = np.array(domains.names)[shares > 0.5 if kind == "group" else shares == 1].tolist()
        require(
            split != "test" or not lost,
            f"Most rows of the held-out {first_few(lost, 5)} have a {kind} in a source domain, so they cannot test "
            f"the model. {CURES[kind]}; or {way_out}.",
        )
        remarks += [f"{seen.sum()} {SPLIT_NAMES[split]} rows are not scored, since each has a {kind} in training."]
        masks[split] = masks[split] & ~seen
    return remarks


def describe_seen_rows(masks: Mapping[str, np.ndarray], links: Mapping[str, np.ndarray]) -> Iterator[str]:
    """For a protocol that keeps them."""
    for split, kind, seen in _seen_rows(masks, links):
        yield (
            f"{seen.sum()} of the {masks[split].sum()} {SPLIT_NAMES[split]} rows have a {kind} in a source domain's "
            "training. Rows are split independently, as in a benchmark's protocol, which flatters that score."
        )


def _seen_rows(
    masks: Mapping[str, np.ndarray], links: Mapping[str, np.ndarray]
) -> Iterator[tuple[str, str, np.ndarray]]:
    """Each scored split that has rows with a copy, or a group, on an earlier side; which of the two; and those rows."""
    for split, earlier in SEEN_IN.items():
        for kind, ids in links.items():
            seen = masks[split] & np.isin(ids, ids[np.any([masks[each] for each in earlier], axis=0)])
            if seen.any():
                yield split, kind, seen
