"""The values of a TIFF file, with NaN where it declares that it has none."""

import io
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

NO_DATA_TAG = 42113
"""GDAL's."""
LARGEST_VALUE = 1e30
"""Beyond this lie only stand-ins for no data, such as the lowest float32."""


def read_tiff(source: str | io.BytesIO, most_values: int) -> tuple[np.ndarray, str]:
    """The array as it is stored, and tifffile's letters for its axes. Masks and overviews are no bands."""
    import tifffile

    with tifffile.TiffFile(source) as file:
        page: Any = file.pages[0]
        if (first := file.series[0]).size > most_values:
            raise OSError(f"it has more than the limit of {most_values:,} values")
        # Bands that were appended one by one are a series each.
        alike = [each for each in file.series if each.shape == first.shape and not each.keyframe.is_mask]
        are_bands = first.ndim == 2 and len(alike) > 1
        values = np.stack([each.asarray() for each in alike]) if are_bands else first.asarray()
        axes, missing = "S" * are_bands + first.axes, np.zeros(values.shape, dtype=bool)
        if values.dtype.kind == "f":
            missing |= np.abs(values) > LARGEST_VALUE
        with suppress(ValueError, TypeError):  # the tag is text, and may be absent
            marker = float(page.tags.valueof(NO_DATA_TAG))
            missing |= values == (values.dtype.type(marker) if values.dtype.kind == "f" else marker)
        pages: Iterable[Any] = file.pages
        for mask in (each for each in pages if getattr(each, "is_mask", False) and not each.is_reduced):
            missing |= (mask.asarray() == 0).reshape(
                [n if axis in "YX" else 1 for axis, n in zip(axes, values.shape, strict=True)]
            )
    return np.where(missing, np.float32("nan"), values) if missing.any() else values, axes
