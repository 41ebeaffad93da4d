"""From row numbers to a model's inputs: the user's transform or ours, then the collator."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
import torch
from PIL import Image
from transformers import DataCollatorWithPadding, default_data_collator

from ..common.randomness import forked_random
from ..data.columns import undecoded
from ..data.images import read_image
from ..errors import UsageError
from .transforms import ImagePipeline

LABEL_KEYS = ("label", "labels", "label_ids")
Collator = Callable[[list[dict[str, Any]]], Any]


def forward_arguments(model: Any) -> list[str]:
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    parameters = inspect.signature(model.forward).parameters.values()
    return [each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]


def has_transform(dataset: Any) -> bool:
    return isinstance(dataset, datasets.Dataset) and dataset.format["type"] == "custom"


def first_row(dataset: Any) -> Mapping[str, Any]:
    """Stored images stand in as blank ones, so that nothing is decoded."""
    if isinstance(dataset, datasets.Dataset) and not has_transform(dataset):
        images = [name for name, feature in dataset.features.items() if isinstance(feature, datasets.Image)]
        return undecoded(dataset)[0] | dict.fromkeys(images, Image.new("RGB", (32, 32)))
    with forked_random():
        return dataset[0]


def modality_of(dataset: Any) -> str | None:
    row = first_row(dataset)
    if "pixel_values" in row or "image" in row:
        return "image"
    return "text" if "input_ids" in row or "text" in row else None


def raw_modality(dataset: Any, collator: Collator | None) -> str | None:
    """ "image" or "text" if the rows hold such raw input, and nothing of the user's prepares it."""
    row = first_row(dataset)
    if "pixel_values" in row or "input_ids" in row:
        return None
    kind = (
        "image" if isinstance(row.get("image"), Image.Image) else "text" if isinstance(row.get("text"), str) else None
    )
    return None if kind is None or _takes_raw_rows(collator, row) else kind


def _takes_raw_rows(collator: Collator | None, row: Mapping[str, Any]) -> bool:
    if collator is None or getattr(collator, "__module__", "").startswith("transformers."):
        return False
    try:
        with forked_random():
            return any(key not in (*LABEL_KEYS, "domain") for key in collator([dict(row), dict(row)]))
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
        return False


@dataclass(frozen=True)
class Preparation:
    """How to prepare any split for one model."""

    arguments: list[str]
    domain_column: str = "domain"
    collator: Collator | None = None
    remove_unused_columns: bool = True
    images: ImagePipeline | None = None
    tokenizer: Any = None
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
    def __init__(self, dataset: Any, preparation: Preparation) -> None:
        self.preparation = preparation
        raw = raw_modality(dataset, preparation.collator)
        self.images = preparation.images if raw == "image" else None
        self.tokenizer = preparation.tokenizer if raw == "text" else None
        self.collator = preparation.collator or (
            DataCollatorWithPadding(preparation.tokenizer) if preparation.tokenizer else default_data_collator
        )

        present = [key for key in first_row(dataset) if key not in (preparation.domain_column, "domain")]
        prepared = [raw] if self.images or self.tokenizer else []
        wanted = [key for key in present if key in (*preparation.arguments, *LABEL_KEYS) and key not in prepared]
        # With no input that the model knows by name, the user's collator must be what makes one.
        collator_makes_inputs = preparation.collator is not None and set(wanted) <= set(LABEL_KEYS)
        keep_all = not prepared and (not preparation.remove_unused_columns or collator_makes_inputs)
        self.keys = present if keep_all else wanted

        if isinstance(dataset, datasets.Dataset) and not has_transform(dataset):
            dataset = dataset.select_columns([*self.keys, *prepared])
            dataset = undecoded(dataset) if prepared else dataset
        self.dataset = dataset

    def read(self, indices: Sequence[int], seeds: Sequence[Sequence[int]] | None = None) -> Any:
        """Collated inputs, still to be `finish`ed. With a seed for each row, images are augmented."""
        fetch = getattr(self.dataset, "__getitems__", None)
        stored = fetch(list(indices)) if fetch else [self.dataset[index] for index in indices]
        rows = [{key: row[key] for key in self.keys if key in row} for row in stored]
        if self.tokenizer is not None:
            encoded = self.tokenizer(
                [row["text"] for row in stored], truncation=True, max_length=self.preparation.max_length
            )
            for key in set(encoded) & set(self.preparation.arguments):
                for row, values in zip(rows, encoded[key], strict=True):
                    row[key] = values
        if self.images is None:
            return self.collator(rows)

        pixels = []
        for place, (index, row) in enumerate(zip(indices, stored, strict=True)):
            image = _decode(row["image"], index)
            rng = None if seeds is None else np.random.default_rng(seeds[place])
            pixels.append(self.images.resize(image) if rng is None else self.images.augment(image, rng))
        stacked = torch.from_numpy(np.stack(pixels))
        if self.preparation.collator is None:
            return {**default_data_collator(rows), "_pixels": stacked}
        key = self.preparation.image_key
        return self.collator(
            [row | {key: image} for row, image in zip(rows, self.images.normalize(stacked), strict=True)]
        )

    def read_finished(self, indices: Sequence[int]) -> Any:
        return self.preparation.finish(self.read(indices))


def _decode(cell: Any, index: int) -> Image.Image:
    try:
        return read_image(cell)
    except (OSError, SyntaxError, TypeError, ValueError) as error:
        path = cell.get("path") if isinstance(cell, dict) else None
        raise UsageError(
            f"Cannot read the image {path or ''} in row {index}: {error}. Repair it, or remove the row."
        ) from error
