"""Words and their tags, as a table holds them."""

import ast
import json
import re
from dataclasses import replace
from itertools import chain

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...common.names import find_name, natural_key
from ...data.tables.categories import Encoded, Values, encode_names
from ...data.tables.columns import arrow_column
from ...data.tables.raw import ColumnNames, RawData, ReadingOptions, new_fingerprint
from ...data.tables.rows import Rows
from ...errors import UsageError, require
from ..classes import class_lists, numbering_in
from ..structured import PartLabels

WORD_COLUMNS = ("words", "tokens", "text", "sentence")
FEWEST_LONE_WORDS = 10
LIST = re.compile(r"""\[(["'].*["']|\d+(, ?\d+)*)\]""", re.S)


class Tags(PartLabels):
    usual_columns = ("label", "labels", "tags", "ner_tags", "upos", "pos_tags")
    class_field = ()

    def arrange(self, raw: RawData, names: ColumnNames) -> ColumnNames:
        """`words` gets each row's list, and `text` the same joined by spaces."""
        present, wanted = raw.dataset.column_names, [names.text] if names.text else WORD_COLUMNS
        column = next(filter(None, (find_name(each, present) for each in wanted)), None)
        require(
            column, f"{raw.origin} has no column {wanted[0]!r}, only {present}. Set text_column to that of the words."
        )
        texts = _lists(raw, str(column))
        for row, words in enumerate(texts):
            require(words or names.optional, f"{raw.where(row)}: {column!r} holds no word. Remove the row.")
        require(
            names.optional or len(texts) < FEWEST_LONE_WORDS or max(map(len, texts)) > 1,
            f"Each row of {raw.origin} has a single word, so no sentence shows. Give a sentence to a row, or save it "
            "as .conll, with no header and a blank line after each sentence.",
        )
        kept = raw.dataset.remove_columns(column)
        kept = kept.rename_columns({name: f"{name}_original" for name in {"words", "text"} & set(kept.column_names)})
        words = pa.array([own or [""] for own in texts], pa.list_(pa.string()))
        added = pa.table({"words": words, "text": pc.binary_join(words, " ")})
        own = datasets.Dataset(added, fingerprint=new_fingerprint())
        raw.dataset = datasets.concatenate_datasets([kept, own], axis=1) if kept.num_columns else own
        return replace(names, text="text", text_pair="")

    def encode(self, raw: RawData, column: str, options: ReadingOptions) -> Encoded:
        rows, counts = _lists(raw, column), pc.list_value_length(arrow_column(raw.dataset, "words")).to_pylist()
        for row, (tags, count) in enumerate(zip(rows, counts, strict=True)):
            given = sum(bool(tag.strip()) for tag in tags)
            require(
                given == len(tags) == count,
                f"{raw.where(row)}: there are {count} words, but {given} tags. Give each word one tag.",
            )
        flat = list(chain.from_iterable(rows))
        if stored := getattr(getattr(raw.dataset.features[column], "feature", None), "names", None):
            require("-1" not in flat, f"{raw.origin}: some words have no tag in {column!r}. Remove those rows.")
            values = Values(stored, np.array(flat, dtype=int), True)
        else:
            distinct = pa.array(flat).dictionary_encode()
            values = Values(distinct.dictionary.to_pylist(), distinct.indices.to_numpy(), False)
        numbers, classes = encode_names(values, "tag", options.merge_names, natural_key, np.repeat(raw.sites(), counts))
        return pa.ListArray.from_arrays(np.cumsum([0, *counts]), numbers), datasets.List(classes)

    def to_bytes(self, dataset: Rows) -> bytes:
        return arrow_column(dataset, "label").flatten().to_numpy().astype("<i4").tobytes()

    def for_model(self, dataset: datasets.Dataset, outputs: list[str]) -> datasets.Dataset:
        present = np.unique(arrow_column(dataset, "label").flatten().to_numpy())
        return self.renumbered(dataset, numbering_in(outputs, self.classes(dataset) or [], present), outputs)

    def renumbered(self, dataset: datasets.Dataset, numbering: np.ndarray, classes: list[str]) -> datasets.Dataset:
        lists = arrow_column(dataset, "label")
        starts = np.cumsum([0, *pc.list_value_length(lists).to_pylist()])
        numbers = pa.ListArray.from_arrays(starts, numbering[lists.flatten().to_numpy()])
        return self.replaced(dataset, numbers, class_lists(classes))


def _lists(raw: RawData, column: str) -> list[list[str]]:
    """Each cell is a list, a list as JSON or Python writes it, or words between spaces."""
    rows = []
    for row, cell in enumerate(arrow_column(raw.dataset, column).to_pylist()):
        if isinstance(cell, str) and LIST.fullmatch(cell.strip()):
            try:
                cell = _parsed(cell.strip())
            except (ValueError, SyntaxError):
                raise UsageError(f'{raw.where(row)}: {column!r} is no valid list. Write it as ["a", "b"].') from None
        items = cell if isinstance(cell, list) else str("" if cell is None else cell).split()
        rows.append(["" if item is None else str(item) for item in items])
    return rows


def _parsed(text: str) -> list[object]:
    try:
        return json.loads(text)
    except ValueError:
        if re.search(r"""['"]\s+['"]""", text):  # NumPy writes no commas, and Python would join its items
            raise
        return ast.literal_eval(text)
