"""Text."""

import copy
import math
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from transformers import (
    BatchEncoding,
    DataCollatorWithPadding,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from ..common.names import find_name, spelling_key, tidy
from ..common.options import MethodOptions
from ..common.types import Fields, Inputs, Json, Row
from ..data.tables.categories import read_values
from ..data.tables.columns import arrow_column, holds_strings
from ..data.tables.provenance import read_provenance
from ..data.tables.raw import ColumnNames, RawData, ReadingOptions
from ..data.tables.rows import Rows
from ..errors import require
from ..models import pooling
from ..models.loading import is_ours
from ..models.processors import Processor, base_model_name, longest_input, padding_tokenizer, tokenizer_of
from .base import Architecture, Collator, Encoder, Modality, Prepared, StoredBatch, StoredInputs

PAIR, PAIRS_KEY = "text_pair", "reads_text_pairs"
"""The column of the second texts, and what says in `config.json` whether a model was trained with one."""
LONGEST_SHOWN = 400
STAND_IN_WORDS = ("the", "a", "good", "bad", "water", "one")
LENGTH_STEP = 4
"""Sorted batches would have every length, and a CPU compiles its bf16 kernels for each."""


@dataclass(frozen=True)
class TextEncoder(Encoder):
    columns: ClassVar[tuple[str, ...]] = ("text",)
    settings: ClassVar[tuple[str, ...]] = ("max_length", "pooling", "sort_by_length")
    fixes_shape: ClassVar[bool] = False
    shares_threads: ClassVar[bool] = False  # a tokenizer changes its settings as it runs

    tokenizer: PreTrainedTokenizerBase
    max_length: int | None
    remarks: tuple[str, ...] = ()
    length_step: int | None = None
    """Batches are padded to a multiple of it."""

    def encode(self, batch: StoredBatch, collator: Collator | None, arguments: Sequence[str]) -> Inputs:
        encoded = self._tokens(batch.stored)
        for key in set(encoded) & set(arguments):
            for row, values in zip(batch.passed_on, encoded[key], strict=True):
                row[key] = values
        return (collator or self.default_collator())(batch.passed_on)

    def lengths(self, stored: list[Row]) -> list[int]:
        return list(map(len, self._tokens(stored)["input_ids"]))

    def _tokens(self, stored: list[Row]) -> BatchEncoding:
        texts = ([row[column] for row in stored] for column in self.columns)
        return self.tokenizer(*texts, truncation=True, max_length=self.max_length)

    def remarks_on(self, row: Callable[[], Row]) -> dict[str, bool]:
        texts = list(map(row().get, self.columns))
        length = len(self.tokenizer(*texts, verbose=False)["input_ids"])
        return {"blank": not tidy("".join(map(str, texts))), "truncated": length > (self.max_length or length)}

    def default_collator(self) -> Collator:
        return DataCollatorWithPadding(self.tokenizer, pad_to_multiple_of=self.length_step)

    def for_another_thread(self) -> Self:
        return replace(self, tokenizer=copy.deepcopy(self.tokenizer))

    def notices(self, args: MethodOptions) -> Iterator[str]:
        yield from self.remarks
        if args.max_length and args.max_length != self.max_length:
            yield f"max_length={args.max_length} is more than the model takes, so text is cut at {self.max_length}."


class PairEncoder(TextEncoder):
    columns: ClassVar[tuple[str, ...]] = ("text", PAIR)


class Texts(Modality):
    name = family = "text"
    plural = "texts"
    model_inputs = ("input_ids",)
    classifier = Architecture("ForSequenceClassification", "text-classification")
    processor_argument = "tokenizer"
    example = "'Your text.'"
    pipeline_options = ("truncation=True",)
    settings = TextEncoder.settings

    def find_column(self, raw: RawData, candidates: list[str], options: ReadingOptions) -> str | None:
        return find_name("text", candidates)

    def further_columns(self, raw: RawData, names: ColumnNames) -> dict[str, str]:
        if names.text_pair is None:
            column = find_name(PAIR, raw.dataset.column_names)
            return {PAIR: column} if column and column != find_name(names.text or "text", [column]) else {}
        return {PAIR: str(raw.column_for(PAIR, names))} if names.text_pair else {}

    def read(self, raw: RawData, column: str, options: ReadingOptions) -> StoredInputs:
        if not options.allows_blanks:
            read_values(raw, column)  # which refuses them
        if holds_strings(raw.dataset, column) and not raw.dataset.data.column(column).null_count:
            return StoredInputs(self.name)
        # Such as a blank that pandas stored as null, or texts that it stored as categories.
        texts = arrow_column(raw.dataset, column).cast(pa.string()).fill_null("")
        return StoredInputs(self.name, (texts, datasets.Value("string")))

    def holds(self, row: Row, dataset: Rows) -> bool:
        return isinstance(row.get("text"), str)

    def contents(self, dataset: datasets.Dataset, decoded: bool = False) -> pa.Array | None:
        """If `decoded`, blind to letter case, spacing and Unicode form."""
        if not holds_strings(dataset, "text"):
            return None
        texts = arrow_column(dataset, "text")
        if _has_pairs(dataset):
            seconds = arrow_column(dataset, PAIR)
            texts = pc.binary_join_element_wise(texts.cast(pa.string()), seconds.cast(pa.string()), "\0")
        if not decoded:
            return texts
        distinct = texts.dictionary_encode()
        keys = [spelling_key(unicodedata.normalize("NFKC", text)) for text in distinct.dictionary.to_pylist()]
        return pa.array(keys, pa.string()).take(distinct.indices)

    def traits(self, row: Row, facts: Json) -> dict[str, float]:
        return {"length in characters": len(row.get("text") or "")}

    def show(self, row: Row) -> dict[str, str | None]:
        texts = [row[column] for column in PairEncoder.columns if isinstance(row.get(column), str)]
        shown = (text[:LONGEST_SHOWN] + "…" * (len(text) > LONGEST_SHOWN) for text in texts)
        return {"image": None, "caption": " ‖ ".join(shown)}

    def texts(self, dataset: datasets.Dataset, rows: Sequence[int]) -> list[str]:
        columns = [arrow_column(dataset, name).take(rows) for name in PairEncoder.columns if name in dataset.features]
        return [" ".join(filter(None, own)) for own in zip(*(each.to_pylist() for each in columns), strict=True)]

    def fit_fields(self, sources: datasets.Dataset) -> Fields:
        return {"pooling": "auto", "sort_by_length": True}

    def reading_options(self, config: PreTrainedConfig) -> Fields:
        """Our own models read a second text only if they were trained with one."""
        is_single = is_ours(config) and not getattr(config, PAIRS_KEY, False)
        return {"text_pair_column": ""} if is_single else {}

    def prepare(
        self, model: PreTrainedModel, dataset: Rows, args: MethodOptions, processor: Processor | None, trains: bool
    ) -> Prepared:
        tokenizer = padding_tokenizer(model, processor, base_model_name(model))
        tokenizer.model_max_length = longest_input(model, tokenizer, args.max_length) or tokenizer.model_max_length
        tokenizer, remarks = _with_pooling(model, tokenizer, args) if trains else (tokenizer, ())
        longest = longest_input(model, tokenizer, args.max_length)
        step = math.gcd(LENGTH_STEP, longest or 0) if args.sort_by_length else None
        if trains and hasattr(model, "config"):
            vars(model.config).pop(PAIRS_KEY, None)
            vars(model.config).update({PAIRS_KEY: True} if _has_pairs(dataset) else {})
        return Prepared(_encoder_for(model, dataset)(tokenizer, longest, remarks, step), tokenizer)

    def for_scoring(self, model: PreTrainedModel, dataset: Rows, processor: Processor | None) -> Encoder:
        tokenizer = tokenizer_of(processor, base_model_name(model))
        return _encoder_for(model, dataset)(tokenizer, longest_input(model, tokenizer))

    def as_served(self, model: PreTrainedModel, name: str, dataset: Rows) -> Prepared:
        tokenizer = padding_tokenizer(model, None, name)
        return Prepared(self.for_scoring(model, dataset, tokenizer), tokenizer)

    def stand_in(self, config: PreTrainedConfig, path: Path, size: int, rng: np.random.Generator) -> dict[str, str]:
        columns = (PairEncoder if getattr(config, PAIRS_KEY, False) else TextEncoder).columns
        return {column: " ".join(rng.choice(STAND_IN_WORDS, 1 + size)) for column in columns}

    def row_from(self, value: object, model: str, scratch: Path) -> Row:
        row: Row = dict(value) if isinstance(value, Mapping) else {"text": value}
        row = {key: own.decode("utf-8-sig") if isinstance(own, bytes) else own for key, own in row.items()}
        if "text" not in row or not all(isinstance(row.get(key), str | None) for key in PairEncoder.columns):
            raise TypeError(f"a text is a string, or a mapping with text and {PAIR}")
        return {key: (row[key] or "").encode().decode() for key in PairEncoder.columns if key in row}

    def preprocessing(self, model: PreTrainedModel, processor: Processor) -> Json:
        names = ("model_max_length", "padding_side", "pad_token", "pad_token_id")
        return {name: getattr(processor, name) for name in names}


def _has_pairs(dataset: Rows) -> bool:
    """Only if `load_domain_dataset` has taken the column for a second text."""
    return PAIR in read_provenance(dataset).get("further_columns", ()) and PAIR in getattr(dataset, "column_names", ())


def _encoder_for(model: PreTrainedModel, dataset: Rows) -> type[TextEncoder]:
    require(
        _has_pairs(dataset) or not getattr(getattr(model, "config", None), PAIRS_KEY, False),
        "The model was trained on pairs of texts, and the data has no second text. Set text_pair_column.",
    )
    return PairEncoder if _has_pairs(dataset) else TextEncoder


def _with_pooling(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, args: MethodOptions
) -> tuple[PreTrainedTokenizerBase, tuple[str, ...]]:
    """Change the model as `pooling` asks. Returns its tokenizer, and what the user should know."""
    name, stored = base_model_name(model), pooling.stored_pooling(model)
    trained = pooling.trained_pooling(name) if name and not stored else pooling.Pooling()
    wanted = {"model": pooling.Pooling(), "mean": pooling.Pooling("mean"), "auto": trained}[args.pooling]
    remarks = []
    if wanted.mode and wanted.mode != stored and not pooling.can_pool(model):
        remarks.append(f"pooling={args.pooling} cannot be built into {type(model).__name__}, so it keeps its own head.")
    elif wanted.mode and wanted.mode != stored:
        require(args.merge_adapter, "An adapter cannot hold the pooling. Set merge_adapter to true.")
        pooling.set_pooling(model, wanted.mode)
    elif trained.mode and pooling.can_pool(model):
        remarks.append(
            f"{name} was trained to be read by its {trained.mode} token, and this head reads it otherwise. "
            "Set pooling to auto, which usually scores better."
        )
    pooling.freeze_pooling(model)
    if wanted.prefix and (prefixed := pooling.with_prefix(tokenizer, wanted.prefix)) is not None:
        return prefixed, tuple(remarks)
    if wanted.prefix:
        remarks.append(f"This tokenizer cannot hold the prefix {wanted.prefix!r}. Put it before each text yourself.")
    return tokenizer, tuple(remarks)
