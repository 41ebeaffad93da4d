"""Numbers written as text. A column has one decimal mark, or it is refused."""

import re
import unicodedata
from collections.abc import Sequence

MISSING = frozenset({"", "na", "n/a", "n.a.", "nan", "null", "none", "#n/a", "<na>"})


def _pattern(mark: str, separators: str) -> re.Pattern[str]:
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?P<separator>[{separators}])[0-9]{{3}}((?P=separator)[0-9]{{3}})*"
    return re.compile(rf"[+-]?(({whole})([{mark}][0-9]*)?|[{mark}][0-9]+)([eE][+-]?[0-9]+)?")


PATTERNS = {".": _pattern(".", ", '"), ",": _pattern(",", ". '")}


class DoubtfulNumber(ValueError):
    def __init__(self, place: int, message: str) -> None:
        super().__init__(f"{message} Write the column's numbers in one way, or set decimal_mark.")
        self.place = place


def parse_number(text: str, mark: str) -> float | None:
    text = unicodedata.normalize("NFKC", text).strip().replace("\u2212", "-")
    if (match := PATTERNS[mark].fullmatch(text)) is None:
        return None
    return float((text.replace(match["separator"], "") if match["separator"] else text).replace(mark, "."))


def is_number(text: str) -> bool:
    return any(parse_number(text, mark) is not None for mark in PATTERNS)


def parse_column(texts: Sequence[str], mark: str | None, comma_is_likely: bool) -> list[float | None]:
    """Each text's number, or None for a word. Without a `mark`, those numbers decide that only one mark can read."""
    readings = {each: [parse_number(text, each) for text in texts] for each in PATTERNS}
    pairs = list(zip(readings["."], readings[","], strict=True))
    shown: dict[str, int] = {}  # the first number that only this mark can read
    for place, (point, comma) in enumerate(pairs):
        if (point is None) != (comma is None):
            shown.setdefault("." if comma is None else ",", place)
    if mark is not None:
        if (other := "," if mark == "." else ".") in shown:
            raise DoubtfulNumber(shown[other], f"{texts[shown[other]]!r} is no number with the decimal mark {mark!r}.")
        return readings[mark]
    if len(shown) == 2:
        first, second = sorted(shown.values())
        raise DoubtfulNumber(second, f"{texts[second]!r} has another decimal mark than {texts[first]!r}.")
    mark = next(iter(shown), "," if comma_is_likely else ".")
    for place, (point, comma) in enumerate(pairs):
        # Such as 1,250. It is taken as a decimal if that suits the column, but never as a thousand unasked.
        if point is not None and comma is not None and point != comma and mark not in texts[place]:
            raise DoubtfulNumber(place, f"{texts[place]!r} may have a decimal mark or a thousands separator.")
    return readings[mark]
