"""One cell of several labels, as Python, NumPy, R, SQL, a spreadsheet or a labelling tool writes it."""

import ast
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain

from ..data.tables.numbers import MISSING, is_number

SEPARATOR = "|"
FLAGS = dict.fromkeys(("1", "true", "t", "yes", "y"), True) | dict.fromkeys(("0", "false", "f", "no", "n"), False)
NO_LABEL = MISSING - {"none"} | {"-", "character(0)", "integer(0)", "numeric(0)"}
NULLS = ("nan", "none", "null", "<na>")
NAMED_FLAG = re.compile(r"(.*?[^\W\d].*?)\s*[:=]\s*(\w+)")
ANY_SEPARATOR = re.compile(r"\s*[;,:#；，、]+\s*")
BRACKETED = re.compile(r"(?:c|list|set|frozenset|array|tensor)?[\[({](.*)[\])}]", re.S)
ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^,;\s'"][^,;]*""")
NUMPY_TYPES = re.compile(r"np\.\w+\(([^()]*)\)|np\.(True|False)_|,\s*dtype=[^)]*|(?<=[\[ ])b(?=')")
LABELLING_TOOLS = ("choices", "labels", "tags", "taxonomy")


class UnclearCell(ValueError):
    """The message says what is wrong, and how to write it."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(f'{problem}. Write a row\'s labels as a{SEPARATOR}b, or as a list such as ["a", "b"].')
        self.row = row


def flag_of(label: object) -> bool | None:
    return FLAGS.get(_whole(str(label).strip().lower()))


def _whole(text: str) -> str:
    """`4.0`, `4.` and R's `4L` are 4."""
    return re.sub(r"^([0-9]+)(\.0*|L)$", r"\1", text)


def read_cells(cells: Sequence[object]) -> list[list[str]]:
    """Each row's items, which are labels or 0/1 flags. The whole column decides what separates them."""
    parsed: dict[str, list[str]] = {}
    rows = []
    for row, cell in enumerate(cells):
        try:
            if isinstance(cell, str):
                rows.append(parsed[cell] if cell in parsed else parsed.setdefault(cell, _from_text(cell.strip())))
            else:
                rows.append(_from_value(cell))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise UnclearCell(row, f"{str(cell)[:80]!r} is no list of labels") from None
    is_plain = all(not isinstance(cell, list | dict) and not BRACKETED.fullmatch(str(cell).strip()) for cell in cells)
    rows = _split_further(rows) if is_plain and max(map(len, rows)) == 1 else rows
    rows = _named_flags(rows) or [list(map(_whole, items)) for items in rows]
    labels = set(chain.from_iterable(rows))
    joined = {label for label in labels if len(parts := ANY_SEPARATOR.split(label)) > 1 and set(parts) <= labels}
    for row, (cell, items) in enumerate(zip(cells, rows, strict=True)):
        if (own := joined.intersection(items)) and isinstance(cell, str) and not BRACKETED.fullmatch(cell.strip()):
            raise UnclearCell(row, f"{min(own)!r} may be one label or several")
    return rows


def _named_flags(rows: list[list[str]]) -> list[list[str]] | None:
    """The labels, if every item is like `cat=1` or `dog: FALSE`."""
    found = {item: NAMED_FLAG.fullmatch(item) for item in set(chain.from_iterable(rows))}
    flags = {item: (match[1], flag_of(match[2])) for item, match in found.items() if match}
    if len(flags) < len(found) or any(flag is None for _, flag in flags.values()):
        return None
    return [[name for name, flag in map(flags.__getitem__, items) if flag] for items in rows]


def _from_value(value: object) -> list[str]:
    if isinstance(value, Mapping):
        listed = [value[key] for key in LABELLING_TOOLS if isinstance(value.get(key), list)]
        if listed or not value:
            return _from_value(listed[0] if listed else [])
        if None in (flags := {name: flag_of(flag or 0) for name, flag in value.items()}).values():
            raise ValueError
        return [str(name) for name, flag in flags.items() if flag]
    items = value if isinstance(value, list | tuple | set) else [value]
    if any(isinstance(item, list | tuple | Mapping) for item in items):
        raise ValueError
    present = [str(item).strip() for item in items if item is not None and item == item and str(item).strip()]
    if 0 < len(present) < len(items) and None not in map(flag_of, present):
        raise ValueError  # an unknown flag is no 0, and leaving it out would shift the others
    return present


def _from_text(text: str) -> list[str]:
    if text.lower() in NO_LABEL:
        return []
    text = f"[{text}]" if re.fullmatch(r'("[^"]*"[,;] *)+"[^"]*"', text) else text
    if not (match := BRACKETED.fullmatch(text := NUMPY_TYPES.sub(lambda found: found[1] or found[2] or "", text))):
        if text.startswith(("[", "{")) or text == "?":
            raise ValueError
        return _from_value(text.split(SEPARATOR))
    if text.startswith("{") and re.search(r"""['"]\s*:""", text):
        with suppress(ValueError):
            return _from_value(json.loads(text))
        return _from_value(ast.literal_eval(text))
    if BRACKETED.fullmatch(inner := match[1].strip()):  # as in array([1, 0])
        return _from_text(inner)
    items = ITEM.findall(inner)
    if len(items) == 1 and all(is_number(word) or flag_of(word) is not None or word == "..." for word in inner.split()):
        items = inner.split()  # NumPy writes no commas
    if "..." in map(str.strip, items) or any(item[0] not in "'\"" and set(item) & set("[]{}|") for item in items):
        raise ValueError
    nulls = (*NULLS, "na") if text.startswith("c(") else NULLS
    values = [None if item.strip().lower() in nulls else item for item in items]
    return _from_value([ast.literal_eval(item) if item and item[0] in "'\"" else item for item in values])


def _split_further(rows: list[list[str]]) -> list[list[str]]:
    """No row has shown more than one label, so commas, semicolons or spaces may separate them."""
    texts = {items[0] for items in rows if items}
    if all(re.fullmatch(r"[01]+", text) for text in texts) and max(map(len, texts)) > 1:
        if len(set(map(len, texts))) > 1:
            raise UnclearCell(0, "The cells look like strings of flags, of which some have lost their leading zeros")
        return [list(items[0]) if items else [] for items in rows]
    for mark, is_usual in ((";#?|；", True), ("[,，、]", True), ("[/+&#]", False), (r"\s", False)):
        parts = {text: list(filter(None, re.split(rf"\s*(?:{mark})\s*", text))) for text in texts}
        if not (joined := sorted(text for text, own in parts.items() if own != [text])):
            continue
        uses = Counter(part for own in parts.values() for part in set(own))
        are_numbers = all(part.isdigit() or flag_of(part) is not None for part in uses)
        recur = sum(count > 1 for count in uses.values())
        if are_numbers or (is_usual and recur):
            return [parts[items[0]] if items else [] for items in rows]
        if is_usual or 2 * recur > len(uses):
            raise UnclearCell(rows.index([joined[0]]), f"{joined[0]!r} may be one label or several")
    return rows
