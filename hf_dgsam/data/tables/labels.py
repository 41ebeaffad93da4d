"""Reading a column with one label to a row, as classes or as numbers."""

import re
from contextlib import suppress
from typing import NoReturn

import datasets
import numpy as np
import pyarrow as pa

from ...common.names import natural_key, spelling_key
from ...errors import UsageError
from .categories import Encoded, Values, encode_names, read_values
from .numbers import MISSING, DoubtfulNumber, is_number, parse_column
from .raw import RawData, ReadingOptions

MOST_GRADES = 20
"""More distinct numbers than this are measurements, among which a word is a mistake."""
PLACEHOLDER = re.compile(r"#(n/a|name\?|(ref|value|div/0|num|null)!)|<na>|\\n")
"""As spreadsheets, pandas and databases write a cell that has no value, in lower case."""
LIST = re.compile(r"\||^(c\(|[\[{]).*[\])}]$")
CLASS_COLUMN = re.compile(r"label|class|categ|intent|target|species|(\b|_)(id|y)$", re.I)
NO_LABEL, FEW = ("-1", "-99", "-100", "-999", "-9999"), 0.15
AMOUNT = re.compile(r"[$€£]? ?\d+[.,]\d+ ?[%€]?")


def _words(values: Values) -> list[int] | None:
    """The places of those values that are no numbers, if the column is one of numbers."""
    words = [place for place, text in enumerate(values.texts) if not is_number(text)]
    numbered = len(values.texts) - len(words)
    are_gaps = numbered > 1 and all(_is_gap(values.texts[place]) for place in words)
    return words if not values.ordered and (numbered > len(words) or are_gaps) else None


def _numbers(raw: RawData, values: Values, options: ReadingOptions) -> list[float | None]:
    try:
        return parse_column(values.texts, options.decimal_mark, raw.comma_is_likely)
    except DoubtfulNumber as doubt:
        raise UsageError(f"{raw.where(values.first_row(doubt.place))}: {doubt}") from None


def _has_fractions(numbers: list[float | None]) -> bool:
    return any(number is not None and not number.is_integer() for number in numbers)


def holds_fractions(raw: RawData, column: str, options: ReadingOptions) -> bool:
    """A column that is neither clearly of classes nor clearly of measurements is refused."""
    if (values := read_values(raw, column)).ordered:
        return False
    words = _words(values)
    if words is not None and _has_fractions(_numbers(raw, values, options)):
        return True
    _require_no_missing_label(raw, values, words or [])
    _require_classes(raw, column, values, are_numbers=words is not None)
    return False


def _require_no_missing_label(raw: RawData, values: Values, words: list[int]) -> None:
    """`NA` may be a class's name, but not among numbers or beside `TRUE` and `FALSE`. Among many numbers no word is."""

    def refuse(place: int, finding: str) -> NoReturn:
        raise UsageError(
            f"{raw.where(values.first_row(place))}: the label {values.texts[place].strip()!r} stands {finding}. Fill "
            'it in or remove the row; if it is a class, set task="classification".'
        )

    for place in words:
        if _is_gap(values.texts[place].strip()) or len(values.texts) > MOST_GRADES:
            refuse(place, "among numbers")
    texts = [text.strip().lower() for text in values.texts]
    are_flags = set(texts) - MISSING == {"true", "false"}
    for place, text in enumerate(texts):
        if PLACEHOLDER.fullmatch(text) or (are_flags and text in MISSING):
            refuse(place, "for a missing value")


def _require_classes(raw: RawData, column: str, values: Values, are_numbers: bool) -> None:
    """Ages, prices, identifiers and lists are whole numbers or words too, but they are no classes."""
    texts, sizes = [text.strip().removesuffix(".0") for text in values.texts], np.bincount(values.ids)
    known, count = set(map(spelling_key, texts)), len(texts)

    def ask(place: int, finding: str, other: str) -> NoReturn:
        where, classes = raw.where(values.first_row(place)), "If each value is a class, set task to classification."
        raise UsageError(f"{where}: {column!r} holds {values.texts[place][:40]!r}, {finding}. {other} {classes}")

    for place, text in enumerate(texts):
        parts = [] if are_numbers else re.split("[;,]", text)
        if LIST.search(text) or (parts[1:] and known >= set(map(spelling_key, parts))):
            ask(place, "which looks like several labels", "If so, set task to multi_label.")
        is_lone = are_numbers and count > 2 and sum(each.startswith("-") for each in texts) == 1
        if is_lone and text in NO_LABEL and sizes[place] < FEW * sizes.sum():
            ask(place, f"in only {sizes[place]} rows, which often stands for no label", "If so, remove those rows.")
    amounts = "If they are amounts, write them as plain numbers and set task to regression."
    if not are_numbers and all(map(AMOUNT.fullmatch, texts)):
        ask(0, "and more like it", amounts)
    numbers_classes = CLASS_COLUMN.search(column) and known & {"0", "1"}
    if count > MOST_GRADES and (2 * (sizes == 1).sum() > count or (are_numbers and not numbers_classes)):
        ask(0, f"one of {count:,} different values in {sizes.sum():,} rows", amounts)


def encode_classes(raw: RawData, column: str, options: ReadingOptions) -> Encoded:
    values = read_values(raw, column)
    with suppress(UsageError):  # doubtful numbers are still names
        if _words(values) is not None and not _has_fractions(numbers := _numbers(raw, values, options)):
            values.texts = _one_spelling_per_number(values.texts, numbers)
    return encode_names(values, "class", options.merge_names, natural_key, raw.sites())


def encode_numbers(raw: RawData, column: str, options: ReadingOptions) -> Encoded:
    numbers = _numbers(raw, values := read_values(raw, column), options)
    for place, number in enumerate(numbers):
        if number is None or abs(number) > np.finfo(np.float32).max:
            raise UsageError(
                f"{raw.where(values.first_row(place))}: the target {values.texts[place]!r} is not a finite number. "
                'Correct it, or set task="classification".'
            )
    targets = np.array(numbers, dtype=np.float64)[values.ids]
    if 0 < targets.std() < 100 * np.spacing(np.float32(np.abs(targets).max())):
        raise UsageError(
            f"{raw.origin}: {column!r} varies by only {targets.std():.3g} around {targets.mean():.12g}, which a "
            "model's 32-bit numbers cannot resolve. Subtract a constant from it."
        )
    return pa.array(targets), datasets.Value("float64")


def _is_gap(text: str) -> bool:
    return text.strip().lower() in MISSING or text.startswith("#") or not any(map(str.isalnum, text))


def _one_spelling_per_number(texts: list[str], numbers: list[float | None]) -> list[str]:
    """`1`, `1.0` and `+1` are one class, under the first spelling. A leading zero makes another name."""
    spellings: dict[float, str] = {}
    result = []
    for text, number in zip(texts, numbers, strict=True):
        if number is not None:
            if abs(number) < 1000 or text.strip().endswith((".0", ",0")):  # 1.000 may be a thousand
                text = re.sub(r"[.,]0+$", "", text.strip())
            if not re.match(r"0[0-9]", text) and abs(number) < 2**53:
                text = spellings.setdefault(number, text)
        result.append(text)
    return result
