"""Turning a column of names into a `ClassLabel`."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from ..common.names import spelling_key, tidy
from ..errors import UsageError, first_few, require
from .columns import arrow_column
from .raw import RawData

logger = logging.getLogger(__name__)

Encoded = tuple[pa.Array, Any]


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
        if pa.types.is_dictionary(array.type):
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


def encode_names(values: Values, kind: str, merge: bool, order: Callable[[str], Any]) -> Encoded:
    """Number the names. With `merge`, spellings of one name become one, under the most frequent spelling."""
    counts = np.bincount(values.ids, minlength=len(values.texts))
    spellings: dict[str, list[int]] = defaultdict(list)
    for place, text in enumerate(values.texts):
        spellings[spelling_key(text) if merge else text].append(place)
    final, merged = list(values.texts), []
    for places in spellings.values():
        commonest = values.texts[max(places, key=lambda place: (counts[place], tidy(values.texts[place])))]
        name = tidy(commonest) if merge else commonest
        if len(variants := sorted({values.texts[place] for place in places})) > 1:
            merged.append(f"{variants} as {name!r}")
        for place in places:
            final[place] = name
    if merged:
        logger.warning(
            "Treating spellings of a %s as one: %s. Set merge_names=False to keep them apart.",
            kind,
            first_few(merged, 5),
        )
    names = list(dict.fromkeys(final)) if values.ordered else sorted(set(final), key=order)
    numbering = {name: number for number, name in enumerate(names)}
    return pa.array(np.array([numbering[name] for name in final], dtype=np.int64)[values.ids]), datasets.ClassLabel(
        names=names
    )


def encode_domains(raw: RawData, column: str, merge: bool) -> Encoded:
    values = read_values(raw, column)
    known = set(values.texts)
    if merge and not values.ordered:  # a spreadsheet's 1.0 is the 1 of other rows
        values.texts = [
            whole if (whole := re.sub(r"^([0-9]+)\.0$", r"\1", text)) in known else text for text in values.texts
        ]
    return encode_names(values, "domain", merge, str)
