"""A tag for each word."""

import ast
import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import transformers
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from ...common.names import find_name, natural_key
from ...common.options import MethodOptions
from ...errors import UsageError, require
from ...metrics.details import Details, Mistake
from ...metrics.table import ACCURACY, ENTITY_F1, Metric
from ...modalities import TEXTS
from ...modalities.base import Architecture, Encoder, Modality, Prepared
from ...modalities.text import LENGTH_STEP
from ...models.processors import base_model_name, longest_input, padding_tokenizer
from ...tables.categories import Encoded, Values, encode_names
from ...tables.columns import Domains, arrow_column
from ...tables.raw import ColumnNames, RawData, ReadingOptions, new_fingerprint
from ...tables.rows import Rows
from ..base import LabelSurvey
from ..classes import lists_as_matrix, numbering_in, survey_of_classes, with_labels
from ..outputs import DomainOutputs, Outputs, PageWording
from ..parts import ClassesOfParts
from .scores import Tagged, marks_entities, score_tags
from .windows import NO_LABEL, WordEncoder

WORD_COLUMNS = ("words", "tokens", "text", "sentence")
MOST_SHOWN_WORDS, FEWEST_LONE_WORDS = 80, 10
LIST = re.compile(r"""\[(["'].*["']|\d+(, ?\d+)*)\]""", re.S)


class Tagging(ClassesOfParts):
    """A tag for each word, with cross-entropy over the words as the loss."""

    name = "token_classification"
    metrics = (ACCURACY, ENTITY_F1)
    usual_columns = ("label", "labels", "tags", "ner_tags", "upos", "pos_tags")
    modalities = (TEXTS,)
    model_kind = Architecture("ForTokenClassification", "token-classification")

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

    def classes(self, dataset: Any) -> list[str] | None:
        return dataset.features["label"].feature.names if self.is_declared_for(dataset) else None

    def label_bytes(self, dataset: Rows) -> bytes:
        return arrow_column(dataset, "label").flatten().to_numpy().astype("<i4").tobytes()

    def survey(self, dataset: datasets.Dataset, domains: Domains) -> LabelSurvey:
        """It counts the texts that hold each tag."""
        classes = self.classes(dataset) or []
        matrix = lists_as_matrix(arrow_column(dataset, "label"), len(classes))
        return survey_of_classes(classes, matrix, domains, one_per_row=False)

    def metrics_for(self, classes: list[str]) -> tuple[Metric, ...]:
        return self.metrics if marks_entities(classes) else (ACCURACY,)

    def metric_for(self, survey: LabelSurvey) -> str:
        return self.metrics_for(list(survey.counts))[-1].name

    def prepare(
        self,
        modality: Modality,
        model: PreTrainedModel,
        dataset: Rows,
        args: MethodOptions,
        processor: Any,
        trains: bool,
    ) -> Prepared:
        self.require_plain_loss(args)
        tokenizer = padding_tokenizer(model, processor, base_model_name(model))
        require(tokenizer.is_fast, "Tags need a tokenizer of the `tokenizers` library, which knows each token's word.")
        if getattr(tokenizer, "add_prefix_space", True) is False:  # or each word would lose its space
            tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer.name_or_path, add_prefix_space=True)
            tokenizer = padding_tokenizer(model, tokenizer, None)
        tokenizer.padding_side = "right"
        tokenizer.model_max_length = longest_input(model, tokenizer, args.max_length) or tokenizer.model_max_length
        longest = longest_input(model, tokenizer, args.max_length)
        require(not longest or longest >= 8, "Tags need a max_length of 8 or more.")
        step = math.gcd(LENGTH_STEP, longest or 0) if args.sort_by_length else None
        return Prepared(WordEncoder(tokenizer, longest, (), step), tokenizer)

    def as_served(self, modality: Modality, model: PreTrainedModel, name: str, dataset: Rows) -> Prepared:
        return self.prepare(modality, model, dataset, MethodOptions(), padding_tokenizer(model, None, name), False)

    def for_model(self, dataset: datasets.Dataset, outputs: list[str]) -> datasets.Dataset:
        present = np.unique(arrow_column(dataset, "label").flatten().to_numpy())
        return _renumbered(dataset, numbering_in(outputs, self.classes(dataset) or [], present), outputs)

    def with_only_classes(self, dataset: datasets.Dataset, is_kept: np.ndarray) -> datasets.Dataset:
        """A word with another tag is always a mistake."""
        names = np.array(self.classes(dataset))[is_kept].tolist()
        return _renumbered(dataset, np.where(is_kept, is_kept.cumsum() - 1, NO_LABEL), names)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    def suits(self, logits: Tensor, labels: Tensor) -> bool:
        return logits.ndim == 3 and logits.shape[:2] == labels.shape

    def _word_logits(self, logits: Any, rows: list[Mapping[str, Any]], encoder: Any) -> list[Tensor]:
        on_host = self.main(logits).cpu()
        return [on_host[places] for places in encoder.first_tokens([row["words"] for row in rows])]

    def row_outputs(
        self, logits: Any, labels: Any, rows: Iterable[Mapping[str, Any]], encoder: Encoder | None
    ) -> list[Any]:
        if not isinstance(encoder, WordEncoder) or logits is None:
            return []
        rows = list(rows)
        return [
            Tagged(own.argmax(dim=1).numpy().astype(np.int32), np.array(row["label"], dtype=np.int32))
            for own, row in zip(self._word_logits(logits, rows, encoder), rows, strict=True)
        ]

    def score(self, found: DomainOutputs, outputs: Outputs, details: Details) -> dict[str, float]:
        return score_tags(found, outputs.classes or [], details)

    def examples(self, found: DomainOutputs, outputs: Outputs) -> dict[str, Any]:
        """Lists of the tags' names, as `seqeval` takes them."""
        predictions, references = (
            [np.array(outputs.classes)[each[n]].tolist() for each in found.items] for n in (0, 1)
        )
        return {"predictions": predictions, "references": references}

    def predictions(
        self, logits: Any, rows: Iterable[Mapping[str, Any]], outputs: Outputs, encoder: Encoder
    ) -> list[dict[str, Any]]:
        described, rows = [], list(rows)
        for own, row in zip(self._word_logits(logits, rows, encoder), rows, strict=True):
            scores, tags = own[: 0 if row["words"] == [""] else None].softmax(dim=1).max(dim=1)
            names = outputs.names(own.shape[1])
            described.append({"prediction": [names[tag] for tag in tags.tolist()], "score": scores.tolist()})
        return described

    def show(self, modality: Modality, row: Mapping[str, Any], prediction: Any, outputs: Outputs) -> dict[str, Any]:
        """From shortly before the first wrong word: each word, with both tags where they differ."""
        true = [(outputs.classes or [])[tag] for tag in row["label"]]
        if prediction is None:
            return {"caption": " ".join(map("/".join, zip(row["words"][:MOST_SHOWN_WORDS], true, strict=False)))}
        words = [
            (word, *[own, real] * (own != real)) for word, own, real in zip(row["words"], prediction, true, strict=True)
        ]
        start = max(0, next((place for place, each in enumerate(words) if each[1:]), 0) - 10)
        after = [("…",)] * (len(words) > start + MOST_SHOWN_WORDS)
        return {"words": [("…",)] * bool(start) + words[start : start + MOST_SHOWN_WORDS] + after}

    def page_wording(self, outputs: Outputs) -> PageWording:
        return PageWording("Texts with most wrong words", ["Accuracy and the confusions count words."], "words")

    def caption(self, mistake: Mistake) -> dict[str, str]:
        return {"Words like this" if mistake.true else "Wrong words": f"{mistake.confidence:.0f}"}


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


def _parsed(text: str) -> list[Any]:
    try:
        return json.loads(text)
    except ValueError:
        if re.search(r"""['"]\s+['"]""", text):  # NumPy writes no commas, and Python would join its items
            raise
        return ast.literal_eval(text)


def _renumbered(dataset: datasets.Dataset, numbering: np.ndarray, classes: list[str]) -> datasets.Dataset:
    lists = arrow_column(dataset, "label")
    starts = np.cumsum([0, *pc.list_value_length(lists).to_pylist()])
    numbers = pa.ListArray.from_arrays(starts, numbering[lists.flatten().to_numpy()])
    return with_labels(dataset, numbers, datasets.List(datasets.ClassLabel(names=classes)))
