"""The trainable weights, with their backup and their gradients."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..common.compat import foreach_copy_
from .vectors import Vector, add_scaled


class Weights:
    def __init__(self, model: nn.Module) -> None:
        self._all = list(model.named_parameters())
        self._backup: dict[str, Tensor] = {}
        self._perturbed = False
        self.refresh()

    def refresh(self) -> None:
        """Follow any change in which parameters train."""
        self.names = [name for name, parameter in self._all if parameter.requires_grad]
        self.parameters = [parameter for _, parameter in self._all if parameter.requires_grad]

    def vector(self) -> Vector:
        return Vector(parameter.detach() for parameter in self.parameters)

    def perturb(self, direction: Vector, factor: float | Tensor) -> None:
        if not self._perturbed:
            foreach_copy_(self._backups(), self.vector().tensors)
            self._perturbed = True
        add_scaled(self.vector().tensors, direction.tensors, factor)

    def restore(self) -> None:
        if self._perturbed:
            foreach_copy_(self.vector().tensors, self._backups())
            self._perturbed = False

    def add_to_gradient(self, direction: Vector, factor: float | Tensor, used: set[int]) -> None:
        targets, sources = [], []
        # A parameter that no pass reached keeps no gradient, so that the optimizer leaves it alone.
        for index in sorted(used):
            parameter, tensor = self.parameters[index], direction.tensors[index]
            if parameter.grad is None:
                parameter.grad = torch.mul(tensor, factor, out=torch.empty_like(parameter, requires_grad=False))
            else:
                targets.append(parameter.grad)
                sources.append(tensor)
        if targets:
            add_scaled(targets, sources, factor)

    def _backups(self) -> list[Tensor]:
        for name, parameter in zip(self.names, self.parameters, strict=True):
            if name not in self._backup:
                self._backup[name] = torch.empty_like(parameter, requires_grad=False)
        return [self._backup[name] for name in self.names]


@contextmanager
def gradients_set_aside(parameters: list[nn.Parameter]) -> Iterator[None]:
    """Give `backward` empty slots. Unlike `autograd.grad`, it works with DDP and reentrant checkpointing."""
    accumulated = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in zip(parameters, accumulated, strict=True):
            parameter.grad = gradient
