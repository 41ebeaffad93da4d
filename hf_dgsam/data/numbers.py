"""Numbers written as text, with a decimal point or a decimal comma."""

import re
from collections.abc import Sequence

POINT = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
COMMA = re.compile(r"[+-]?[0-9]*,[0-9]+([eE][+-]?[0-9]+)?")
THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")


def parse_number(text: str) -> float | None:
    text = text.strip().replace("\u2212", "-")
    return float(text.replace(",", ".")) if POINT.fullmatch(text) or COMMA.fullmatch(text) else None


def ambiguous_number(texts: Sequence[str], decimal_comma: bool) -> int | None:
    """The place of a number whose comma may separate thousands, unless the others settle it."""
    commas = [place for place, text in enumerate(texts) if COMMA.fullmatch(text.strip())]
    doubtful = [place for place in commas if THOUSANDS.fullmatch(texts[place].strip())]
    if not doubtful:
        return None
    has_points = any("." in text for text in texts)
    return doubtful[0] if has_points or (len(doubtful) == len(commas) and not decimal_comma) else None


def ambiguity_message(text: str) -> str:
    return f"{text!r} may have a decimal comma or a thousands separator. Write the numbers with a decimal point only."
