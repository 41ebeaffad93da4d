"""Arrays of any number of channels as a model's input. They keep their scale, so only geometry augments them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import datasets
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..data.arrays import read_array
from ..data.columns import domains_or_one
from ..data.provenance import read_provenance
from ..errors import UsageError, require
from ..models.vision import ImageFormat
from .transforms import ImagePipeline, random_crop_box, statistics_on

STATISTICS_ROWS = 1000


@dataclass(frozen=True)
class ArrayPipeline(ImagePipeline):
    columns: ClassVar[tuple[str, ...]] = ("array",)

    def example(
        self, row: Mapping[str, Any], rng: np.random.Generator | None, facts: Mapping[str, Any]
    ) -> tuple[np.ndarray, dict[str, Any]]:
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
    (means, variances), shares = (
        np.moveaxis(np.array(moments), 1, 0),
        weights / np.sum(weights, axis=0).clip(min=1e-300),
    )
    mean = (shares * means).sum(axis=0)
    std = np.sqrt((shares * (variances + (means - mean) ** 2)).sum(axis=0))
    return ImageFormat(size, _rounded(mean), _rounded(np.where(std > 1e-9 * np.abs(mean), std, 1)))


def _rounded(values: np.ndarray) -> tuple[float, ...]:
    return tuple(float(f"{value:.7g}") for value in values)
