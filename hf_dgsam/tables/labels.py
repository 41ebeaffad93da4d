"""Reading a column with one label to a row, as classes or as numbers."""

import logging
import re
from contextlib import suppress

import datasets
import numpy as np
import pyarrow as pa

from ..common.names import natural_key
from ..errors import UsageError, require
from .categories import Encoded, Values, encode_names, read_values
from .numbers import MISSING, DoubtfulNumber, is_number, parse_column
from .raw import RawData, ReadingOptions

logger = logging.getLogger(__name__)

MOST_GRADES = 20
"""More distinct numbers than this are measurements, among which a word is a mistake."""
PLACEHOLDER = re.compile(r"#(n/a|name\?|(ref|value|div/0|num|null)!)|<na>|\\n")
"""As spreadsheets, pandas and databases write a cell that has no value, in lower case."""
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
    if (words := _words(values := read_values(raw, column))) is not None:
        if _has_fractions(_numbers(raw, values, options)):
            return True
        _require_no_gap(raw, values, words)
    if not values.ordered:
        _require_no_placeholder(raw, values)
        _require_classes(raw, column, values, are_numbers=words is not None)
    return False


def _require_no_placeholder(raw: RawData, values: Values) -> None:
    """`NA` may be a class's name, but not beside `TRUE` and `FALSE`."""
    texts = [text.strip().lower() for text in values.texts]
    are_flags = set(texts) - MISSING == {"true", "false"}
    for place, text in enumerate(texts):
        require(
            not (PLACEHOLDER.fullmatch(text) or (are_flags and text in MISSING)),
            f"{raw.where(values.first_row(place))}: the label {values.texts[place]!r} stands for a missing value. Fill "
            'it in or remove the row; if it is a class, set task="classification".',
        )


def _require_classes(raw: RawData, column: str, values: Values, are_numbers: bool) -> None:
    """Prices, years and identifiers are whole numbers or words too, but they are no classes."""
    if (count := len(values.texts)) <= MOST_GRADES:
        if not are_numbers and all(map(AMOUNT.fullmatch, values.texts)):
            logger.warning("%r is read as classes. If it holds amounts, write them as plain numbers.", column)
        return
    require(
        2 * (np.bincount(values.ids) == 1).sum() <= count,
        f"{raw.origin}: {column!r} has {count:,} different values in {len(values.ids):,} rows, such as "
        f"{values.texts[0][:40]!r}. If they are amounts, write them as plain numbers and set task to regression. "
        "If they are classes, set task to classification.",
    )
    if are_numbers and not {"0", "1"} & {text.strip().removesuffix(".0") for text in values.texts}:
        logger.warning("%r is read as %d classes. If its numbers are amounts, set task to regression.", column, count)


def encode_classes(raw: RawData, column: str, options: ReadingOptions) -> Encoded:
    values = read_values(raw, column)
    if joined := [text for text in values.texts if re.search(r"\||^(c\(|[\[{]).*[\])}]$", text)]:
        logger.warning("%r is read as one class. If it is several labels, set task to multi_label.", joined[0])
    with suppress(UsageError):  # doubtful numbers are still names
        if _words(values) is not None and not _has_fractions(numbers := _numbers(raw, values, options)):
            values.texts = _one_spelling_per_number(values.texts, numbers)
    return encode_names(values, "class", options.merge_names, natural_key)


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
