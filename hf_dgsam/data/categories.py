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
from ..errors import UsageError, first_few, require
from .columns import arrow_column
from .raw import RawData, ReadingOptions
from .readers.numbers import MISSING, DoubtfulNumber, is_number, parse_column

logger = logging.getLogger(__name__)

MOST_GRADES = 20
"""More distinct numbers than this are measurements, among which a word is a mistake."""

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


def encode_labels(raw: RawData, column: str, options: ReadingOptions) -> Encoded:
    values, task = read_values(raw, column), options.task
    words = [place for place, text in enumerate(values.texts) if not is_number(text)]
    gaps = [place for place in words if _is_gap(values.texts[place])]
    numbered = len(values.texts) - len(words)
    holds_numbers = not values.ordered and (numbered > len(words) or (numbered > 1 and gaps == words))
    numbers: list[float | None] = [None] * len(values.texts)
    if holds_numbers or task == "regression":
        try:
            numbers = parse_column(values.texts, options.decimal_mark, raw.comma_is_likely)
        except DoubtfulNumber as doubt:
            if task != "classification":
                raise UsageError(f"{raw.where(values.first_row(doubt.place))}: {doubt}") from None
    fractional = any(number is not None and not number.is_integer() for number in numbers)
    if task is None:
        task = "regression" if fractional else "classification"
        if holds_numbers and not fractional:
            _require_no_gap(raw, values, words)
        reason = "has fractional values" if fractional else "holds names or whole numbers"
        logger.info("%r %s, so the task is %s. Set task to choose otherwise.", column, reason, task)

    if task == "classification":
        if joined := [text for text in values.texts if "|" in text]:
            logger.warning("%r is read as one class. If it is several labels, set task to multi_label.", joined[0])
        if not fractional:
            values.texts = _one_spelling_per_number(values.texts, numbers)
        return encode_names(values, "class", options.merge_names, natural_key)
    for place, number in enumerate(numbers):
        if number is None or abs(number) > np.finfo(np.float32).max:
            raise UsageError(
                f"{raw.where(values.first_row(place))}: the target {values.texts[place]!r} is not a finite number. "
                'Correct it, or set task="classification".'
            )
    return pa.array(np.array(numbers, dtype=np.float64)[values.ids]), datasets.Value("float64")


def _is_gap(text: str) -> bool:
    return text.strip().lower() in MISSING or text.startswith("#") or not any(map(str.isalnum, text))


def _require_no_gap(raw: RawData, values: Values, words: list[int]) -> None:
    """Among numbers, `NA` stands for a missing label. Among many, any word does."""
    for place in words:
        text = values.texts[place].strip()
        require(
            not _is_gap(text) and len(values.texts) <= MOST_GRADES,
            f"{raw.where(values.first_row(place))}: the label {text!r} stands among numbers. Fill it in or remove the "
            'row; if it is a class, set task="classification".',
        )


def _one_spelling_per_number(texts: list[str], numbers: list[float | None]) -> list[str]:
    """`1`, `1.0` and `+1` are one class, under the first spelling. A leading zero makes another name."""
    spellings: dict[float, str] = {}
    result = []
    for text, number in zip(texts, numbers, strict=True):
        if number is not None:
            text = (
                re.sub(r"[.,]0+$", "", text.strip())
                if abs(number) < 1000 or text.strip()[-2:] in (".0", ",0")
                else text
            )
            if not re.match(r"0[0-9]", text) and abs(number) < 2**53:
                text = spellings.setdefault(number, text)
        result.append(text)
    return result
