"""Numbers written as text, with a decimal point or a decimal comma."""

import re
import unicodedata
from collections.abc import Sequence

POINT = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
COMMA = re.compile(r"[+-]?[0-9]*,[0-9]+([eE][+-]?[0-9]+)?")
THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
THOUSANDS_POINT = re.compile(r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}")
# Groups of three that can be nothing else: the decimals follow another mark, or the separator is no decimal mark.
GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([,. '])[0-9]{3}(\1[0-9]{3})*((?!\1)[.,][0-9]+)?")


def parse_number(text: str) -> float | None:
    text = unicodedata.normalize("NFKC", text).strip().replace("\u2212", "-")
    if POINT.fullmatch(text) or COMMA.fullmatch(text):
        return float(text.replace(",", "."))
    grouped = GROUPED.fullmatch(text)
    return float(text.replace(grouped[1], "").replace(",", ".")) if grouped else None


def ambiguous_number(texts: Sequence[str], decimal_comma: bool) -> int | None:
    """The place of a number whose one mark may separate thousands, unless the others settle it."""
    texts = [text.strip() for text in texts]
    marks = {text[max(text.rfind("."), text.rfind(","))] for text in texts if _has_sure_decimals(text)}
    for place, text in enumerate(texts):
        if THOUSANDS.fullmatch(text) and (marks != {","} if marks else not decimal_comma):
            return place
        if THOUSANDS_POINT.fullmatch(text) and "," in marks:
            return place
    return None


def _has_sure_decimals(text: str) -> bool:
    if grouped := GROUPED.fullmatch(text):
        return grouped[3] is not None
    return ("," in text or "." in text) and parse_number(text) is not None


def ambiguity_message(text: str) -> str:
    return f"{text!r} may have a decimal mark or a thousands separator. Use a decimal point, and no separator."
