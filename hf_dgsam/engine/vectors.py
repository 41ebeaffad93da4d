"""Arithmetic on all of a model's parameters as if they were one vector."""

from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from ..common.compat import foreach_add, foreach_add_, foreach_mul, foreach_sub

EPSILON = 1e-12


def add_scaled(targets: list[Tensor], tensors: list[Tensor], factor: float | Tensor) -> None:
    """targets += factor * tensors, without making an accelerator wait for the host."""
    if isinstance(factor, Tensor) and factor.device.type != "cpu":
        foreach_add_(targets, foreach_mul(tensors, factor))
    else:
        foreach_add_(targets, tensors, alpha=float(factor))


class Vector:
    """One tensor per trainable parameter. Operators return new vectors; `*` between two is elementwise."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.tensors = list(tensors)

    def __add__(self, other: "Vector") -> "Vector":
        return Vector(foreach_add(self.tensors, other.tensors))

    def __sub__(self, other: "Vector") -> "Vector":
        return Vector(foreach_sub(self.tensors, other.tensors))

    def __mul__(self, factor: "Vector | Tensor | float") -> "Vector":
        if isinstance(factor, Vector):
            return Vector(foreach_mul(self.tensors, factor.tensors))
        return Vector(foreach_mul(self.tensors, factor))

    __rmul__ = __mul__

    @cached_property
    def _norm(self) -> Tensor:
        return get_total_norm(self.tensors)

    def norm(self) -> Tensor:
        """The Euclidean norm over all tensors."""
        return self._norm

    def dot(self, other: "Vector") -> Tensor:
        """The inner product over all tensors."""
        return torch.stack([(a * b).sum() for a, b in zip(self.tensors, other.tensors, strict=True)]).sum()

    def orthogonal_to(self, other: "Vector") -> "Vector":
        """This vector without its component along `other`."""
        length = other.norm() + EPSILON
        return self - other * (self.dot(other) / length / length)
