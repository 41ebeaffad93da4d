"""Telling whether a data set holds raw images or text that are ours to prepare."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import datasets
from PIL import Image

from ..common.randomness import forked_random
from ..data.columns import has_arrays, object_classes, undecoded
from ..data.rows import Rows

LABEL_KEYS = ("label", "labels", "label_ids")
Collator = Callable[[list[dict[str, Any]]], Any]


def has_transform(dataset: Rows) -> bool:
    return isinstance(dataset, datasets.Dataset) and dataset.format["type"] == "custom"


def first_row(dataset: Rows) -> Mapping[str, Any]:
    """The first row, with a blank image in the place of each stored one, so that nothing is decoded."""
    if isinstance(dataset, datasets.Dataset) and not has_transform(dataset):
        images = [name for name, feature in dataset.features.items() if isinstance(feature, datasets.Image)]
        return undecoded(dataset)[0] | dict.fromkeys(images, Image.new("RGB", (32, 32)))
    with forked_random():
        return dataset[0]


def modality_of(dataset: Rows) -> str | None:
    """Which class of model the data needs: image, text or detection."""
    row = first_row(dataset)
    if object_classes(dataset):
        return "detection"
    if "pixel_values" in row or "image" in row or (has_arrays(dataset) and "array" in row):
        return "image"
    return "text" if "input_ids" in row or "text" in row else None


def raw_modality(dataset: Rows, collator: Collator | None, arguments: Sequence[str]) -> str | None:
    """The kind of raw input in the rows, unless the user's own code prepares it. `arguments` are the model's."""
    row = first_row(dataset)
    if "pixel_values" in row or "input_ids" in row:
        return None
    is_image = isinstance(row.get("image"), Image.Image)
    kinds = {
        "detection": is_image and "objects" in row and object_classes(dataset),
        "image": is_image,
        "text": isinstance(row.get("text"), str),
        "array": has_arrays(dataset) and "array" in row and not (arguments and arguments[0] in row),
    }
    kind = next((name for name, applies in kinds.items() if applies), None)
    if kind is None or collator is None or getattr(collator, "__module__", "").startswith("transformers."):
        return kind
    passed_on = {key: row[key] for key in (*arguments, *LABEL_KEYS) if key in row and key != kind}
    has_main_input = bool(arguments) and arguments[0] in passed_on
    return None if has_main_input or _asks_for_other_columns(collator, row, passed_on) else kind


class _WatchedRow(dict[str, Any]):
    """Shows the columns that go with prepared inputs, and notes a request for any other."""

    def __init__(self, shown: Mapping[str, Any], whole: Mapping[str, Any]) -> None:
        super().__init__(shown)
        self.hidden = {key: value for key, value in whole.items() if key not in shown}
        self.asked = False

    def __contains__(self, key: object) -> bool:
        self.asked |= key in self.hidden
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.asked |= key in self.hidden
        return super().get(key, default)


def _asks_for_other_columns(collator: Collator, row: Mapping[str, Any], passed_on: Mapping[str, Any]) -> bool:
    """A collator that reads a column which preparing would remove must be meant to get the rows as they are."""
    watched = _WatchedRow(passed_on, row)
    with forked_random():
        try:
            collator([watched, watched])
        except KeyError as error:
            return watched.asked or any(key in watched.hidden for key in error.args)
        except Exception:  # says nothing about the columns; the trial batch reports any that is real
            pass
    return watched.asked
