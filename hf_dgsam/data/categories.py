"""Turning a column of names or numbers into a `ClassLabel` or into targets."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from ..common.names import natural_key, spelling_key, tidy
from ..errors import UsageError
from .columns import arrow_column
from .raw import RawData
from .readers.numbers import ambiguity_message, ambiguous_number, parse_number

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
    final = list(values.texts)
    for places in spellings.values():
        commonest = values.texts[max(places, key=lambda place: (counts[place], tidy(values.texts[place])))]
        name = tidy(commonest) if merge else commonest
        if len(variants := sorted({values.texts[place] for place in places})) > 1:
            logger.warning("Treating %s as one %s, %r. Set merge_names=False to keep them apart.", variants, kind, name)
        for place in places:
            final[place] = name
    names = list(dict.fromkeys(final)) if values.ordered else sorted(set(final), key=order)
    numbering = {name: number for number, name in enumerate(names)}
    return pa.array(np.array([numbering[name] for name in final], dtype=np.int64)[values.ids]), datasets.ClassLabel(
        names=names
    )


def encode_labels(raw: RawData, column: str, task: str | None, merge: bool) -> Encoded:
    values = read_values(raw, column)
    numbers = [parse_number(text) for text in values.texts]
    if task is None:
        fractional = sum(number is not None and not number.is_integer() for number in numbers)
        # A stray word among measurements is an error to report, not a reason to make hundreds of classes.
        is_measure = fractional > 0 and 2 * numbers.count(None) < len(numbers) and not values.ordered
        task = "regression" if is_measure else "classification"
        reason = "has fractional values" if is_measure else "holds names or whole numbers"
        logger.info("%r %s, so the task is %s. Set task to choose otherwise.", column, reason, task)
    if None not in numbers and (place := ambiguous_number(values.texts, raw.decimal_comma)) is not None:
        raise UsageError(f"{raw.where(values.first_row(place))}: {ambiguity_message(values.texts[place])}")

    if task == "classification":
        if not values.ordered and all(number is not None and number.is_integer() for number in numbers):
            values.texts = [re.sub(r"[.,]0+$", "", text.strip()) for text in values.texts]  # as spreadsheets write 1
        return encode_names(values, "class", merge, natural_key)
    for place, number in enumerate(numbers):
        if number is None or abs(number) > np.finfo(np.float32).max:
            raise UsageError(
                f"{raw.where(values.first_row(place))}: the target {values.texts[place]!r} is not a finite number. "
                'Correct it, or set task="classification".'
            )
    return pa.array(np.array(numbers, dtype=np.float64)[values.ids]), datasets.Value("float64")
