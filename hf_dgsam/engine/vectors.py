"""Arithmetic on all of a model's parameters as if they were one vector, in storage that is reused."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from ..common.compat import foreach_add, foreach_add_, foreach_addcmul_, foreach_mul, foreach_sub, foreach_zero_

EPSILON = 1e-12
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


class Vector:
    """One tensor per trainable parameter. Operators return new vectors; `*` between two is elementwise."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.borrowed = list(tensors)
        """The tensors, for code that keeps none of them longer than it keeps this vector."""
        self.buffer: Buffer | None = None
        self._pool: BufferPool | None = None
        self._return: weakref.finalize | None = None

    @classmethod
    def from_pool(cls, pool: BufferPool) -> "Vector":
        """A vector of any content, whose storage is reused once nothing refers to it."""
        buffer = pool.take()
        vector = cls(buffer.views)
        vector.buffer, vector._pool, vector._return = buffer, pool, weakref.finalize(vector, pool.give_back, buffer)
        return vector

    def drawn(self, generator: torch.Generator, uniform: bool = False) -> "Vector":
        """Random numbers in this vector's shape: standard normal, or else between 0 and 1."""
        draw = partial(torch.rand if uniform else torch.randn, generator=generator)
        return Vector(draw(each.shape, dtype=each.dtype, device=each.device) for each in self.borrowed)

    def unit(self) -> "Vector":
        """This vector at length 1. A zero vector stays zero."""
        return self * (1 / (self.norm() + EPSILON))

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors. They may be kept, so their storage is not reused."""
        if self._return is not None:
            self._return.detach()
        return self.borrowed

    def __add__(self, other: "Vector") -> "Vector":
        return self._elementwise(torch.add, foreach_add, other)

    def __sub__(self, other: "Vector") -> "Vector":
        return self._elementwise(torch.sub, foreach_sub, other)

    def __mul__(self, factor: "Vector | Tensor | float") -> "Vector":
        return self._elementwise(torch.mul, foreach_mul, factor)

    __rmul__ = __mul__

    def _elementwise(
        self,
        on_flat: Callable[..., Tensor],
        on_lists: Callable[..., Iterable[Tensor]],
        other: "Vector | Tensor | float",
    ) -> "Vector":
        if self.buffer is None or self._pool is None or (isinstance(other, Vector) and other._pool is not self._pool):  # noqa: SLF001
            return Vector(on_lists(self.borrowed, other.borrowed if isinstance(other, Vector) else other))
        result = Vector.from_pool(self._pool)
        operands = other.flats if isinstance(other, Vector) else [other] * len(self.flats)
        for own, operand, out in zip(self.flats, operands, result.flats, strict=True):
            on_flat(own, operand, out=out)
        return result

    @property
    def flats(self) -> list[Tensor]:
        """The fewest tensors that hold all elements, for elementwise work in place."""
        return self.borrowed if self.buffer is None else self.buffer.flats

    @cached_property
    def _norm(self) -> Tensor:
        return get_total_norm(self.borrowed)  # by tensor, since one long float32 sum loses digits on a CPU

    def norm(self) -> Tensor:
        """The Euclidean norm over all tensors."""
        return self._norm

    def dot(self, other: "Vector") -> Tensor:
        """The inner product over all tensors."""
        products = self * other
        if products.buffer is not None:
            products.buffer.clear_gaps()
        return torch.stack([each.sum() for each in products.flats]).sum()

    def orthogonal_to(self, other: "Vector") -> "Vector":
        """This vector without its component along `other`."""
        length = other.norm() + EPSILON
        return self - other * (self.dot(other) / length / length)


@torch.no_grad()
def add_scaled(
    targets: Sequence[Tensor], vector: Vector, factor: float | Tensor, places: Sequence[int] | None = None
) -> None:
    """targets += factor * vector, or its tensors at `places`. A factor that is a tensor is never read by the host."""
    if isinstance(factor, Tensor) and factor.device.type != "cpu":
        vector, factor = vector * factor, 1.0  # the fused kernels take no factor from the device
    tensors = vector.borrowed if places is None else [vector.borrowed[place] for place in places]
    if isinstance(factor, Tensor):
        foreach_addcmul_(list(targets), tensors, [factor] * len(tensors))
    else:
        foreach_add_(list(targets), tensors, alpha=factor)
