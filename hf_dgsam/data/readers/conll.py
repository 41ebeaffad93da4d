"""CoNLL and CoNLL-U files, as a record for each sentence."""

import logging
import re
from collections import Counter
from itertools import groupby
from pathlib import Path

import conllu

from ...common.names import find_name, loose_key
from ...common.types import Row
from ...errors import UsageError, require
from ...tasks import TAGGING
from ...tasks.tagging.labels import WORD_COLUMNS
from ...tasks.tagging.scores import is_entity_tag
from ..tables.raw import ColumnNames

logger = logging.getLogger(__name__)

CONLL_SUFFIXES = (".conllu", ".conll", ".iob", ".iob2", ".bio", ".bioes", ".bmes")
COMMENT = re.compile(r"#\s*(\w[\w .\-]*?)\s*=\s*(.*)")
CONLLU_WORD = re.compile(r"^1\t(?:[^\t\n]*\t){8}[^\t\n]*$", re.M)
CONLLU_TAGS = ("upos", "xpos", "deprel")
COUNTED_WORDS = re.compile(r"^([01])[ \t].*\n(?!\1)[12][ \t]", re.M)
DECLARED_COLUMNS = re.compile(r"^# *global\.columns *= *(.+)$", re.M)
TAG = re.compile(r"[^a-z]+|[BIESLUM]-.+")
HEADER = re.compile(r"\A(word|token)s?[ \t]+(tag|label|ner|ner_tag|pos)s?[ \t]*$", re.I | re.M)
STRAY_SHARE = 0.01
PLACEHOLDERS = {"-", "_", ""}

Lines = list[tuple[int, str]]
Records = dict[int, Row]
"""By their first lines."""


def read_sentences(path: Path, text: str, names: ColumnNames) -> Records:
    """A comment that names the domain holds until the next one does."""
    text = HEADER.sub("", re.sub(r"\r\n?", "\n", text))
    declared = (found := DECLARED_COLUMNS.search(text)) and found[1].lower().replace("form", "words").split()
    if declared and len(declared) == 10 and declared[:4] == ["id", "words", "lemma", "upos"]:
        declared = None  # plain CoNLL-U
    is_conllu = not declared and (path.suffix.lower() == ".conllu" or bool(CONLLU_WORD.search(text)))
    blocks = _blocks(text)
    is_counted = bool(is_conllu or declared or (COUNTED_WORDS.search(text) and _counts_its_words(blocks)))
    records, domain = Records(), {}
    for block in blocks:
        start = next((place for place, (_, line) in enumerate(block) if not _is_comment(line, is_counted)), len(block))
        comments = {match[1]: match[2] for _, line in block[:start] if (match := COMMENT.fullmatch(line.strip()))}
        if names.domain and (key := find_name(names.domain, list(comments))):
            domain = {names.domain: comments[key]}
        if lines := [each for each in block[start:] if not each[1].startswith("-DOCSTART-")]:
            columns = _conllu_words(path, lines) if is_conllu else _plain_words(path, lines, is_counted, declared)
            records[lines[0][0]] = columns | domain | ({"sent_id": comments.get("sent_id", "")} if is_conllu else {})
    if empty := [number for number, record in records.items() if not "".join(record["words"]).strip()]:
        logger.warning(
            "%s: %d sentence(s) have no word, and are left out. One is in row %d.", path, len(empty), empty[0]
        )
    records = {number: record for number, record in records.items() if number not in empty}
    require(records, f"{path} holds no sentence.")
    first = next(iter(records.values()))
    for number, record in records.items():
        require(
            len(record.keys() - {names.domain}) == len(first.keys() - {names.domain}),
            f"{path}, row {number}: this sentence has other columns than the first. Give every line the same ones.",
        )
    if tags := _column_of_tags(path, records, is_counted, names):
        for record in records.values():
            record["tags"] = record.pop(tags)
        _require_entities_throughout(path, records)
    return records


def has_header(text: str, names: ColumnNames, wanted: set[str]) -> bool:
    """Whether text that is to be tagged is a table. `wanted` are the `loose_key`s of the columns that are named."""
    cells = text.lstrip().partition("\n")[0].strip().split("\t")
    keys, is_untagged = set(map(loose_key, cells)), names.optional and not TAG.fullmatch(cells[-1])
    names_words = keys & {*WORD_COLUMNS, loose_key(names.text or "text")}
    names_tags = keys & {*wanted, *map(loose_key, TAGGING.labels.usual_columns)}
    return bool(names_words and (names_tags or is_untagged or len(keys) == 1))


def is_conll(text: str) -> bool:
    """Whether text that is to be tagged has a word on each line, and not a sentence."""
    rows = [line.split() for line in text.splitlines() if line.strip() and not line.startswith(("#", "-DOCSTART-"))]
    has_tags = len(rows) > 1 and all(TAG.fullmatch(row[-1]) for row in rows)
    return "\t" in text or (len(set(map(len, rows))) == 1 and (len(rows[0]) == 1 or has_tags))


def _counts_its_words(blocks: list[Lines]) -> bool:
    numbers = ([first for _, line in block if (first := line.split()[0]).isdecimal()] for block in blocks)
    counted = sum(len(own) for own in numbers if own in ([str(n + start) for n in range(len(own))] for start in (0, 1)))
    return 2 * counted > sum(not line.startswith("#") for block in blocks for _, line in block)


def _require_entities_throughout(path: Path, records: Records) -> None:
    """One stray tag would hide that these are entities, and the score would then mostly count the tag O."""
    counts = Counter(tag for record in records.values() for tag in record["tags"])
    strays = [tag for tag in counts if not is_entity_tag(tag)]
    if strays and len(counts) - len(strays) > 1 and sum(map(counts.__getitem__, strays)) < STRAY_SHARE * counts.total():
        row = next(number for number, record in records.items() if strays[0] in record["tags"])
        raise UsageError(
            f"{path}, row {row}: this sentence has the tag {strays[0]!r} among entities' tags. Correct it."
        )


def _column_of_tags(path: Path, records: Records, is_counted: bool, names: ColumnNames) -> str | None:
    """Of plain CoNLL: the last that holds something or, after word numbers, the one that marks entities."""
    columns = [name for name in next(iter(records.values())) if name.startswith("column_")]
    if find_name(names.label or "", columns):
        return None
    values = {name: {each for record in records.values() for each in record[name]} for name in columns}
    used = [name for name in columns if not values[name] <= PLACEHOLDERS]
    used = [name for name in used if all(map(is_entity_tag, values[name]))] or used if is_counted else used[-1:]
    require(
        len(used) < 2 or names.optional,
        f"{path} has several columns that could hold the tags. Set label_column to one of {used}, counted from 1.",
    )
    return used[0] if used else None


def _is_comment(line: str, is_counted: bool) -> bool:
    """Unless the words are counted, `#` may be one."""
    return line.startswith("#") and bool(
        is_counted or line.startswith("# id ") or (COMMENT.fullmatch(line.strip()) and " = " in line)
    )


def _blocks(text: str) -> list[Lines]:
    """The numbered lines between blank ones."""
    lines = ((number, line.rstrip(" \t")) for number, line in enumerate(text.split("\n"), start=1))
    return [list(block) for is_blank, block in groupby(lines, lambda each: not each[1].strip()) if not is_blank]


def _conllu_words(path: Path, lines: Lines) -> dict[str, list[str]]:
    for number, line in lines:
        require(line.count("\t") == 9, f"{path}, row {number}: CoNLL-U needs ten fields, with tabs between them.")
    try:
        (sentence,) = conllu.parse("\n".join(line for _, line in lines) + "\n\n")
    except conllu.exceptions.ParseException as error:
        raise UsageError(f"{path}, row {lines[0][0]}: {error}. Correct that sentence.") from None
    words = [each for each in sentence if isinstance(each["id"], int)]  # not `1-2`, nor the empty node `2.1`
    tags = {key: ["" if each[key] in ("_", None) else each[key] for each in words] for key in CONLLU_TAGS}
    return {"words": [each["form"] for each in words]} | tags


def _plain_words(path: Path, lines: Lines, is_counted: bool, declared: list[str] | None) -> dict[str, list[str]]:
    """The word comes first, or after its number."""
    has_tabs = all("\t" in line for _, line in lines)
    rows = [re.split(r" *\t[\t ]*" if has_tabs else r"[ \t]+", line.strip(" ")) for _, line in lines]
    width = max(2, *map(len, rows))  # a line that starts with a space may have that as its word
    rows = [
        ["", *row] if line[0] == " " and len(row) < width else row for (_, line), row in zip(lines, rows, strict=True)
    ]
    for (number, _), row in zip(lines, rows, strict=True):
        require(
            declared or not is_counted or row[0][:1].isdecimal(),
            f"{path}, row {number}: this word has no number. Add it.",
        )
        require(
            len(row) == len(declared or rows[0]),
            f"{path}, row {number}: {len(row)} fields, but the sentence starts with {len(declared or rows[0])}. Give "
            "each word its tag, and use tabs if a word holds a space.",
        )
    names = ["id", "words"] if is_counted else ["words"]
    names = declared or [*names, *(f"column_{place + 1}" for place in range(len(names), len(rows[0])))]
    require("words" in names[: len(rows[0])], f"{path}, row {lines[0][0]}: there is no column of words. Add it.")
    rows = [row for row in rows if names[0] != "id" or row[0].isdecimal()]  # as in CoNLL-U, ranges are no words
    return {name: list(own) for name, own in zip(names, zip(*rows, strict=True), strict=True) if name != "id"}
