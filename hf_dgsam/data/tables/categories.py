"""Turning a column of names into a `ClassLabel`."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import datasets
import numpy as np
import pyarrow as pa
from datasets.features.features import FeatureType

from ...common.names import spelling_key, tidy
from ...errors import UsageError, first_few, require
from .columns import arrow_column
from .raw import RawData

logger = logging.getLogger(__name__)

FEWEST_OF_A_NAME, FREQUENT = 3, 0.2

Encoded = tuple[pa.Array, FeatureType]


@dataclass
class Values:
    """A column as its distinct values, written as text, and each row's place among them."""

    texts: list[str]
    ids: np.ndarray
    ordered: bool
    """True for a `ClassLabel`, whose numbering is kept."""

    def first_row(self, place: int) -> int:
        return int(np.argmax(self.ids == place))


def read_values(raw: RawData, column: str) -> Values:
    array = arrow_column(raw.dataset, column)
    require(not pa.types.is_nested(array.type), f"{raw.origin}: {column!r} holds lists. Give each row one value.")
    if names := getattr(raw.dataset.features[column], "names", None):
        ids = array.fill_null(-1).to_numpy()
        values, blank = Values(list(names), ids, True), ids < 0
    else:
        if pa.types.is_dictionary(array.type):  # which may have values that no row has
            array = array.dictionary_decode()
        encoded = array.dictionary_encode(null_encoding="encode")
        texts = ["" if value is None or value != value else str(value) for value in encoded.dictionary.to_pylist()]
        values = Values(texts, encoded.indices.to_numpy(), False)
        blank = np.isin(values.ids, [place for place, text in enumerate(texts) if not tidy(text)])
    if len(rows := np.flatnonzero(blank)):
        raise UsageError(
            f"{raw.where(rows[0])}: {column!r} is blank ({len(rows)} rows in all). Fill it in, or remove the row."
        )
    return values


def _typed_key(name: str) -> str:
    """Also blind to full-width letters, and to a full stop after a word."""
    return re.sub(r"(?<=[^\W\d]{2})\.$", "", spelling_key(unicodedata.normalize("NFKC", name)))


def _require_one_meaning(values: Values, places: list[int], sites: np.ndarray, kind: str) -> None:
    """A slip is rare, and a habit is one site's. Two spellings that every site often uses may be two names."""
    names = sorted({tidy(values.texts[place]) for place in places})
    marks = [np.isin(values.ids, [each for each in places if tidy(values.texts[each]) == name]) for name in names]
    counts = np.array([np.bincount(sites[each], minlength=sites.max() + 1) for each in marks])
    counts = counts[:, counts.any(axis=0)]
    frequent = np.array(names)[(counts >= np.maximum(FEWEST_OF_A_NAME, FREQUENT * counts.sum(axis=0))).all(axis=1)]
    require(
        len(frequent) < 2,
        f"Every site often has both {' and '.join(map(repr, frequent.tolist()))} as a {kind}. If they differ, set "
        "merge_names to false. If they are the same, spell them alike.",
    )


def encode_names(
    values: Values, kind: str, merge: bool, order: Callable[[str], str | tuple], sites: np.ndarray | None = None
) -> Encoded:
    """Number the names. With `merge`, spellings of one name become one, under the most frequent spelling.

    `sites` has a number for each of the values' ids.
    """
    counts = np.bincount(values.ids, minlength=len(values.texts))
    spellings: dict[str, list[int]] = defaultdict(list)
    for place, text in enumerate(values.texts):
        spellings[_typed_key(text) if merge else text].append(place)
    final, merged = list(values.texts), []
    for places in spellings.values():
        commonest = values.texts[max(places, key=lambda place: (counts[place], tidy(values.texts[place])))]
        name = tidy(commonest) if merge else commonest
        if len(variants := sorted({values.texts[place] for place in places})) > 1:
            merged.append(f"{variants} as {name!r}")
            if sites is not None:
                _require_one_meaning(values, places, sites, kind)
        for place in places:
            final[place] = name
    if merged:
        shown = first_few(merged, 5)
        logger.warning("Treating spellings of a %s as one: %s. Set merge_names=False to keep them apart.", kind, shown)
    names = list(dict.fromkeys(final)) if values.ordered else sorted(set(final), key=order)
    numbering = {name: number for number, name in enumerate(names)}
    numbers = np.array([numbering[name] for name in final], dtype=np.int64)
    return pa.array(numbers[values.ids]), datasets.ClassLabel(names=names)


def as_whole(name: str) -> str:
    """A spreadsheet's 1.0 is the 1 of other rows."""
    return re.sub(r"^([0-9]+)\.0$", r"\1", name)


def encode_domains(raw: RawData, column: str, merge: bool) -> Encoded:
    values = read_values(raw, column)
    known = set(values.texts)
    if merge and not values.ordered:
        values.texts = [as_whole(text) if as_whole(text) in known else text for text in values.texts]
    return encode_names(values, "domain", merge, str)
