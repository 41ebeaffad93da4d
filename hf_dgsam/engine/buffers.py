"""Model-sized storage that lasts for the run."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from ..common.compat import foreach_zero_

ALIGNMENT = 64
"""Views start at a multiple of this many elements, which keeps vectorised kernels on their fast path."""


class Buffer:
    """One flat tensor for each dtype, and in it a view with the shape and strides of each parameter."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        sizes: Counter[torch.dtype] = Counter()
        starts = []
        for parameter in parameters:
            starts.append(sizes[parameter.dtype])
            sizes[parameter.dtype] += math.ceil(parameter.numel() / ALIGNMENT) * ALIGNMENT
        flats = {dtype: torch.zeros(size, dtype=dtype, device=parameters[0].device) for dtype, size in sizes.items()}
        self.flats = list(flats.values())
        self.views = [
            flats[each.dtype].as_strided(each.shape, torch.empty_like(each, device="meta").stride(), start)
            for each, start in zip(parameters, starts, strict=True)
        ]
        self._gaps = [
            flats[each.dtype][start + each.numel() : start + each.numel() + -each.numel() % ALIGNMENT]
            for each, start in zip(parameters, starts, strict=True)
            if each.numel() % ALIGNMENT
        ]

    def clear_gaps(self) -> None:
        """Zero what lies between the views, where a NaN of an overflowed update could linger."""
        if self._gaps:
            foreach_zero_(self._gaps)


class BufferPool:
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._free: list[Buffer] = []

    def take(self) -> Buffer:
        return self._free.pop() if self._free else Buffer(self._parameters)

    def give_back(self, buffer: Buffer) -> None:
        self._free.append(buffer)
