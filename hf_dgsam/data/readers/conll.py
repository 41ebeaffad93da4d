"""CoNLL and CoNLL-U files, as a record for each sentence."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import conllu

from ...common.names import find_name
from ...errors import UsageError, require

CONLL_SUFFIXES = (".conllu", ".conll", ".iob", ".iob2", ".bio")
COMMENT = re.compile(r"#\s*(\w[\w .\-]*?)\s*=\s*(.*)")
NUMBERED_WORD = re.compile(r"^1\t(?:[^\t\n]*\t){8}[^\t\n]*$", re.M)

Lines = list[tuple[int, str]]


def read_sentences(path: Path, text: str, domain_column: str | None) -> dict[int, dict[str, Any]]:
    """By their first lines. A comment that names the domain holds until the next one does."""
    text = re.sub(r"\r\n?", "\n", text)
    is_numbered = path.suffix.lower() == ".conllu" or NUMBERED_WORD.search(text)
    records, domain = {}, {}
    for block in _blocks(text):
        start = next((place for place, (_, line) in enumerate(block) if not _is_comment(line, is_numbered)), len(block))
        comments = {match[1]: match[2] for _, line in block[:start] if (match := COMMENT.fullmatch(line.strip()))}
        if domain_column and (key := find_name(domain_column, list(comments))):
            domain = {domain_column: comments[key]}
        if lines := [each for each in block[start:] if not each[1].startswith("-DOCSTART-")]:
            columns = _numbered_words(path, lines) if is_numbered else _plain_words(path, lines)
            records[lines[0][0]] = columns | domain | ({"sent_id": comments.get("sent_id", "")} if is_numbered else {})
    require(records, f"{path} holds no sentence.")
    first = next(iter(records.values()))
    for number, record in records.items():
        require(
            len(record.keys() - {domain_column}) == len(first.keys() - {domain_column}),
            f"{path}, row {number}: this sentence has other columns than the first. Give every line the same ones.",
        )
    return records


def _is_comment(line: str, is_numbered: object) -> bool:
    """In plain CoNLL, `#` may be a word."""
    return line.startswith("#") and bool(is_numbered or (COMMENT.fullmatch(line.strip()) and " = " in line))


def _blocks(text: str) -> Iterator[Lines]:
    block: Lines = []
    for number, line in enumerate([*text.split("\n"), ""], start=1):
        if line.strip():
            block.append((number, line.rstrip(" \t")))
        elif block:
            yield block
            block = []


def _numbered_words(path: Path, lines: Lines) -> dict[str, list[str]]:
    for number, line in lines:
        require(line.count("\t") == 9, f"{path}, row {number}: CoNLL-U needs ten fields, with tabs between them.")
    try:
        (sentence,) = conllu.parse("\n".join(line for _, line in lines) + "\n\n")
    except conllu.exceptions.ParseException as error:
        raise UsageError(f"{path}, row {lines[0][0]}: {error}. Correct that sentence.") from None
    words = [each for each in sentence if isinstance(each["id"], int)]  # not `1-2`, nor the empty node `2.1`
    tags = {key: [each[key] if each[key] != "_" else None for each in words] for key in ("upos", "xpos", "deprel")}
    return {"words": [each["form"] for each in words]} | {key: [tag or "" for tag in own] for key, own in tags.items()}


def _plain_words(path: Path, lines: Lines) -> dict[str, list[str]]:
    """The word comes first, and the tag last."""
    has_tabs = all("\t" in line for _, line in lines)
    rows = [re.split(r" *\t[\t ]*" if has_tabs else r"[ \t]+", line.strip(" ")) for _, line in lines]
    for (number, _), row in zip(lines, rows, strict=True):
        require(
            len(row) == len(rows[0]),
            f"{path}, row {number}: {len(row)} fields, but the sentence starts with {len(rows[0])}. Give each word its "
            "tag, and use tabs if a word holds a space.",
        )
    names = ["words", *(f"column_{place}" for place in range(2, len(rows[0]))), "tags"]
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=False))
