"""From row numbers to a model's inputs: the user's transform or ours, then the collator."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
import torch
from PIL import Image
from transformers import DataCollatorWithPadding, PreTrainedTokenizerBase, default_data_collator

from ..data.columns import class_names, is_multi_label, undecoded
from ..data.provenance import read_provenance
from ..data.rows import Rows
from ..errors import UsageError, require
from .dense import DenseColumn
from .raw_columns import LABEL_KEYS, Collator, first_row, has_transform, raw_modality
from .transforms import ImagePipeline


@dataclass(frozen=True)
class InputPipeline:
    """How rows become one model's inputs: its image pipeline or tokenizer, and the collator."""

    arguments: list[str]
    domain_column: str = "domain"
    collator: Collator | None = None
    remove_unused_columns: bool = True
    images: ImagePipeline | None = None
    tokenizer: PreTrainedTokenizerBase | None = None
    max_length: int | None = None

    @property
    def image_key(self) -> str:
        return "pixel_values" if "pixel_values" in self.arguments or not self.arguments else self.arguments[0]

    def finish(self, inputs: Any) -> Any:
        """Normalise pixels that `RowReader.read` left as bytes, which are a quarter of the size to move."""
        if "_pixels" not in inputs or self.images is None:
            return inputs
        inputs = dict(inputs)
        inputs[self.image_key] = self.images.normalize(inputs.pop("_pixels"))
        return inputs


class RowReader:
    """Reads and collates rows of one data set through an `InputPipeline`."""

    def __init__(self, dataset: Rows, pipeline: InputPipeline) -> None:
        self.pipeline = pipeline
        self.is_multi_label = is_multi_label(dataset)
        self._label_count = len(class_names(dataset) or ()) if self.is_multi_label else 0
        self._facts = read_provenance(dataset)
        raw = raw_modality(dataset, pipeline.collator, pipeline.arguments)
        self.images = pipeline.images if raw not in (None, "text") else None
        self.tokenizer = pipeline.tokenizer if raw == "text" else None
        self.collator = pipeline.collator or (
            DataCollatorWithPadding(pipeline.tokenizer) if pipeline.tokenizer else default_data_collator
        )

        present = [key for key in first_row(dataset) if key not in (pipeline.domain_column, "domain")]
        prepared = list(self.images.columns) if self.images else ["text"] * bool(self.tokenizer)
        require(
            set(prepared) <= set(present),
            f"The model is prepared for rows with {' and '.join(prepared)}, which these lack. Load them the same way.",
        )
        wanted = [key for key in present if key in (*pipeline.arguments, *LABEL_KEYS) and key not in prepared]
        # With no input that the model knows by name, the user's collator must be what makes one.
        collator_makes_inputs = pipeline.collator is not None and set(wanted) <= set(LABEL_KEYS)
        keep_all = not prepared and (not pipeline.remove_unused_columns or collator_makes_inputs)
        self.keys = present if keep_all else wanted

        self._dense: dict[str, DenseColumn] = {}
        self._is_all_dense = False
        if isinstance(dataset, datasets.Dataset) and not has_transform(dataset):
            if self.collator is default_data_collator and dataset.format["type"] is None:
                found = {key: DenseColumn.of(dataset, key) for key in self.keys}
                self._dense = {key: column for key, column in found.items() if column}
            others = [key for key in (*self.keys, *prepared) if key not in self._dense]
            self._is_all_dense = not others
            dataset = dataset.select_columns(others or self.keys)  # without columns it would have no rows
            dataset = undecoded(dataset) if prepared else dataset
        self.dataset = dataset

    @property
    def runs_only_our_code(self) -> bool:
        """Whether images or text are read with no transform or collator of the user's, so that threads are safe."""
        is_stored = isinstance(self.dataset, datasets.Dataset) and not has_transform(self.dataset)
        is_stock = self.collator is default_data_collator or type(self.collator) is DataCollatorWithPadding
        return is_stored and is_stock and (self.images or self.pipeline.tokenizer) is not None

    def with_own_tokenizer(self) -> "RowReader":
        """A reader for another thread. A tokenizer changes its settings as it runs, so it cannot be shared."""
        reader = copy.copy(self)
        reader.tokenizer = copy.deepcopy(self.tokenizer)
        return reader

    def read(self, indices: Sequence[int], seeds: Sequence[Sequence[int]] | None = None) -> Any:
        """Collated inputs, still to be `finish`ed. With a seed for each row, images are augmented."""
        fetch = getattr(self.dataset, "__getitems__", None)
        if self._is_all_dense:
            stored: list[Any] = [{} for _ in indices]
        else:
            stored = fetch(list(indices)) if fetch else [self.dataset[index] for index in indices]
        rows = [{key: row[key] for key in self.keys if key in row} for row in stored]
        for key, column in self._dense.items():
            for row, value in zip(rows, column.read(indices), strict=True):
                row[key] = value
        for row in rows if self._label_count else []:
            for key in row.keys() & LABEL_KEYS:
                present = set(map(int, row[key]))
                row[key] = [float(number in present) for number in range(self._label_count)]
        if self.tokenizer is not None:
            encoded = self.tokenizer(
                [row["text"] for row in stored], truncation=True, max_length=self.pipeline.max_length
            )
            for key in set(encoded) & set(self.pipeline.arguments):
                for row, values in zip(rows, encoded[key], strict=True):
                    row[key] = values
        if self.images is None:
            return self.collator(rows)

        pixels = []
        for place, (index, row) in enumerate(zip(indices, stored, strict=True)):
            rng = None if seeds is None else np.random.default_rng(seeds[place])
            with _naming_the_row(row[self.images.columns[0]], index):
                own, labels = self.images.example(row, rng, self._facts)
            pixels.append(own)
            rows[place] |= labels
        if (patcher := self.images.format.patcher) is not None:
            patches = patcher([Image.fromarray(each) for each in pixels], return_tensors="pt")
            return self.collator(
                [row | {key: value[place] for key, value in patches.items()} for place, row in enumerate(rows)]
            )
        stacked = torch.from_numpy(np.stack(pixels))
        if self.pipeline.collator is None:
            return {**self.images.collate(rows), "_pixels": stacked}
        key = self.pipeline.image_key
        return self.collator(
            [row | {key: image} for row, image in zip(rows, self.images.normalize(stacked), strict=True)]
        )

    def read_finished(self, indices: Sequence[int]) -> Any:
        return self.pipeline.finish(self.read(indices))


@contextmanager
def _naming_the_row(cell: Any, index: int) -> Iterator[None]:
    try:
        yield
    except (OSError, SyntaxError, TypeError, ValueError) as error:
        path = cell.get("path") if isinstance(cell, dict) else cell if isinstance(cell, str) else None
        raise UsageError(
            f"Cannot read the image {path or ''} in row {index}: {error}. Repair it, or remove the row."
        ) from error
