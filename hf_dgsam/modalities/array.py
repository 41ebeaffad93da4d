"""Arrays of any number of channels as a model's input. They keep their scale, so only geometry augments them."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import datasets
import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel

from ..common.files import without_local_paths
from ..common.names import find_name
from ..common.options import MethodOptions
from ..common.types import Fields, Json, Row
from ..data.tables.columns import arrow_column, domains_or_one, holds_strings
from ..data.tables.provenance import read_provenance
from ..data.tables.raw import ColumnNames, RawData, ReadingOptions
from ..data.tables.rows import Rows
from ..errors import UsageError, require
from ..models.processors import Processor, processor_of
from ..models.resizing import fit_to_channels, fit_to_image_size
from ..models.vision import ImageFormat, declared_format, store_array_format, stored_array_format
from .base import Encoder, Prepared, StoredInputs
from .image import LONGER_SIDE, Images
from .pixels.arrays import check_array, is_array_name, read_array
from .pixels.image_files import FILES_TO_JUDGE_BY, file_digests, holds_files, image_paths
from .pixels.transforms import ImagePipeline, augmentations, random_crop_box, statistics_on

logger = logging.getLogger(__name__)

STATISTICS_ROWS = 1000
USAGE = """It takes arrays of {channels} channel(s), in the order and at the scale of its training data. \
`pipeline` would turn them into RGB, so feed it by the `array_format` in `config.json`:

```python
import numpy as np
import torch
from transformers import AutoModelForImageClassification

model = AutoModelForImageClassification.from_pretrained({repo!r})
feed = model.config.array_format
mean, std = (torch.tensor(feed[key])[:, None, None] for key in ("mean", "std"))
array = torch.from_numpy(np.load("image.npy").astype("float32"))  # channels, height, width
array = torch.where(array.isfinite(), array, mean)
array = torch.nn.functional.interpolate(array[None], feed["size"], mode="bilinear", antialias=True)
print(logits := model((array - mean) / std).logits)
```"""


@dataclass(frozen=True)
class ArrayPipeline(ImagePipeline):
    columns: ClassVar[tuple[str, ...]] = ("array",)

    def example(self, row: Row, rng: np.random.Generator | None, facts: Json) -> tuple[np.ndarray, Row]:
        array, mean = read_array(row["array"], facts.get("channel_axis")), np.array(self.format.mean, np.float32)
        if len(array) != len(self.format.mean):
            raise ValueError(f"it has {len(array)} channels, and the model takes {len(self.format.mean)}")
        values = torch.from_numpy(np.where(np.isfinite(array), array, mean[:, None, None]))
        if rng is not None and self.crop:
            left, top, right, bottom = random_crop_box(values.shape[2], values.shape[1], rng)
            values = values[:, top:bottom, left:right]
        values = functional.interpolate(values[None], self.format.size, mode="bilinear", antialias=True)[0]
        if rng is not None and self.turns:
            values = values.rot90(int(rng.integers(4)), (1, 2))
        return (values.flip(-1) if rng is not None and self.flip and rng.random() < 0.5 else values).numpy(), {}

    def normalize(self, pixels: Tensor) -> Tensor:
        """[..., channels, height, width]."""
        mean, std = statistics_on(self.format, pixels.device)
        return (pixels - mean) / std

    def idle_settings(self) -> dict[str, str]:
        colours = dict.fromkeys(("random_color", "random_stain", "stain_strength"), "arrays keep their values")
        return colours | {"center_crop": "arrays are read whole"}


class Arrays(Images):
    name = "array"

    def named_column(self, raw: RawData, names: ColumnNames, options: ReadingOptions) -> str | None:
        if names.image or not _is_wanted(raw, options):
            return None
        is_stored = (
            options.as_arrays and "array" in raw.dataset.column_names and not holds_strings(raw.dataset, "array")
        )
        return _column_of_files(raw) or ("array" if is_stored else None)

    def find_column(self, raw: RawData, candidates: list[str], options: ReadingOptions) -> str | None:
        return None if options.as_arrays is False or _is_wanted(raw, options) else _column_of_files(raw)

    def read(self, raw: RawData, column: str, options: ReadingOptions) -> StoredInputs:
        if not holds_strings(raw.dataset, column):
            return StoredInputs(self.name, facts={"channel_axis": options.channel_axis})
        # A column of arrays that nobody named stays, for a user's own transform.
        return replace(super().read(raw, column, options), keeps_source=not _is_wanted(raw, options))

    def reading_options(self, config: PreTrainedConfig) -> Fields:
        return {"as_arrays": True} if stored_array_format(config) else {}

    def passed_over(self, raw: RawData, used: str | None, names: ColumnNames, options: ReadingOptions) -> None:
        require(not options.as_arrays, f"as_arrays is set, but {raw.origin} holds no paths of files. Set image_column.")
        if used and not names.image and (column := self.find_column(raw, [], options)):
            logger.warning("The input is the column %r. To use the arrays in %r, set as_arrays.", used, column)

    def holds(self, row: Row, dataset: Rows) -> bool:
        """Only if `load_domain_dataset` has found arrays. A column's name alone does not show it."""
        return "channel_axis" in read_provenance(dataset) and "array" in row

    def is_read_as_stored(self, row: Row, arguments: Sequence[str]) -> bool:
        return bool(arguments) and arguments[0] in row

    def contents(self, dataset: datasets.Dataset, decoded: bool = False) -> pa.Array | None:
        return file_digests(dataset, arrow_column(dataset, "array"), decoded) if self.is_in_files(dataset) else None

    def is_in_files(self, dataset: datasets.Dataset) -> bool:
        return self.holds(dataset.features, dataset) and holds_strings(dataset, "array")

    def traits(self, row: Row, facts: Json) -> dict[str, float]:
        values = read_array(row["array"], facts.get("channel_axis"))
        return {LONGER_SIDE: max(values.shape[1:]), "largest value": float(np.nanmax(np.abs(values)))}

    def show(self, row: Row) -> dict[str, str | None]:
        return {"image": None, "caption": without_local_paths(row["array"]) if isinstance(row["array"], str) else ""}

    def prepare(
        self, model: PreTrainedModel, dataset: Rows, args: MethodOptions, processor: Processor | None, trains: bool
    ) -> Prepared:
        """A model that has learned some statistics keeps them. Only training rows give new ones."""
        if trains and stored_array_format(model) is None:
            size = args.image_size or declared_format(model, processor_of(model, processor), None).size
            arrays = measure_arrays(dataset, args.domain_column, size)
        else:
            arrays = _learned_format(model)
        arrays = replace(arrays, size=args.image_size or arrays.size)
        reshaped = fit_to_image_size(model, arrays.size) | fit_to_channels(model, len(arrays.mean))
        model.dg_processor = store_array_format(model, arrays)
        pipeline = replace(ArrayPipeline(arrays, *augmentations(args)), stain_strength=0)
        return Prepared(pipeline, model.dg_processor, reshaped)

    def for_scoring(self, model: PreTrainedModel, dataset: Rows, processor: Processor | None) -> Encoder:
        return ArrayPipeline(_learned_format(model))

    def as_served(self, model: PreTrainedModel, name: str, dataset: Rows) -> Prepared:
        return Prepared(ArrayPipeline(_learned_format(model)), None)

    def stand_in(self, config: PreTrainedConfig, path: Path, size: int, rng: np.random.Generator) -> dict[str, str]:
        arrays = _learned_format(config)
        values = rng.normal(arrays.mean, arrays.std, (64 + size, 64, len(arrays.mean)))
        np.save(file := path.with_suffix(".npy"), values.transpose(2, 0, 1))
        return {self.name: str(file)}

    def row_from(self, value: Any, model: str, scratch: Path) -> Row:
        if isinstance(value, np.ndarray):
            np.save(path := scratch.with_suffix(".npy"), value, allow_pickle=False)
        elif isinstance(value, bytes):
            suffix = {b"\x93N": ".npy", b"PK": ".npz"}.get(value[:2], ".tif")
            (path := scratch.with_suffix(suffix)).write_bytes(value)
        else:
            path = Path(value).absolute()
        return {self.name: str(path)}

    def preprocessing(self, model: PreTrainedModel, processor: Processor) -> Json:
        return {"array_format": model.config.array_format}

    def usage(self, repo_id: str, channels: int | None) -> str | None:
        return USAGE.format(repo=repo_id, channels=channels)


def _learned_format(model: PreTrainedModel | PreTrainedConfig) -> ImageFormat:
    if (arrays := stored_array_format(model)) is None:
        raise UsageError("This model was not trained on arrays, so it has no scale for them. Give ordinary images.")
    return arrays


def _is_wanted(raw: RawData, options: ReadingOptions) -> bool:
    return holds_files(raw, "array", is_array_name) if options.as_arrays is None else options.as_arrays


def _column_of_files(raw: RawData) -> str | None:
    """The one column of .npy or .npz files, if they hold images. Any others are for the user's own code."""
    columns = [column for column in raw.dataset.column_names if holds_files(raw, column, is_array_name)]
    column = find_name("array", columns) or (columns[0] if len(columns) == 1 else None)
    if column is None or not all(value and value.strip() for value in arrow_column(raw.dataset, column).to_pylist()):
        return None
    paths = (image_paths(raw, column) or [])[:FILES_TO_JUDGE_BY]
    problems = [check_array(os.path.join(raw.folder or "", path)).problem for path in paths]
    if all(problems):
        logger.warning("%r is left as it is, since %s cannot be read as an image: %s.", column, paths[0], problems[0])
    return None if all(problems) else column


def measure_arrays(dataset: datasets.Dataset, domain_column: str, size: int) -> ImageFormat:
    """Each channel's mean and standard deviation over evenly spaced training rows, with the domains weighted alike."""
    rows_of, axis = domains_or_one(dataset, domain_column).rows(), read_provenance(dataset)["channel_axis"]
    cells, per_domain = dataset.with_format(None).select_columns(["array"]), max(1, STATISTICS_ROWS // len(rows_of))
    moments, weights = [], []
    for rows in rows_of.values():
        chosen = rows[np.unique(np.linspace(0, len(rows) - 1, per_domain, dtype=int))].tolist()
        for row in chosen:
            try:
                array = np.ma.masked_invalid(read_array(cells[row]["array"], axis).astype(np.float64))
            except (OSError, ValueError) as error:
                raise UsageError(
                    f"Cannot read the array in row {row}: {error}. Repair it, or remove the row."
                ) from error
            moments.append([each(axis=(1, 2)).filled(0) for each in (array.mean, array.var)])
            weights.append(array.count(axis=(1, 2)) / array[0].size / len(chosen))
    require(len({len(each) for each in weights}) == 1, "The arrays differ in their number of channels. Save all alike.")
    means, variances = np.moveaxis(np.array(moments), 1, 0)
    shares = weights / np.sum(weights, axis=0).clip(min=1e-300)
    mean = (shares * means).sum(axis=0)
    std = np.sqrt((shares * (variances + (means - mean) ** 2)).sum(axis=0))
    return ImageFormat(size, _rounded(mean), _rounded(np.where(std > 1e-9 * np.abs(mean), std, 1)))


def _rounded(values: np.ndarray) -> tuple[float, ...]:
    return tuple(float(f"{value:.7g}") for value in values)
