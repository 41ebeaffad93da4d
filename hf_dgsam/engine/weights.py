"""The trainable weights, with their backup and their gradients. Its buffers are reused across passes and updates."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..common.compat import foreach_copy_, foreach_zero_
from .vectors import Buffer, BufferPool, Vector, add_scaled


class Weights:
    def __init__(self, model: nn.Module, pools_gradients: bool) -> None:
        self._pools_gradients = pools_gradients
        self._all = list(model.named_parameters())
        self._trains: list[bool] = []
        self._perturbed = False
        self.refresh()

    def refresh(self) -> None:
        """Follow any change in which parameters train."""
        trains = [parameter.requires_grad for _, parameter in self._all]
        if trains != self._trains:
            self._trains = trains
            self.names = [name for name, parameter in self._all if parameter.requires_grad]
            self.parameters: list[Tensor] = [parameter for _, parameter in self._all if parameter.requires_grad]
            self.pool = BufferPool(self.parameters)
            self._backup: Buffer | None = None
            self._sum: Buffer | None = None

    @torch.no_grad()
    def perturb(self, direction: Vector, factor: float | Tensor) -> None:
        if not self._perturbed:
            self._backup = self._backup or self.pool.take()
            foreach_copy_(self._backup.views, self.parameters)
            self._perturbed = True
        add_scaled(self.parameters, direction, factor)

    @torch.no_grad()
    def restore(self) -> None:
        if self._perturbed and self._backup is not None:
            foreach_copy_(self.parameters, self._backup.views)
        self._perturbed = False

    def add_to_gradient(self, direction: Vector, factor: float | Tensor, used: Sequence[int]) -> None:
        """Only the parameters at `used` get a gradient, so that the optimizer leaves alone what no pass reached."""
        if fresh := [place for place in used if self.parameters[place].grad is None]:
            self._sum = self._sum or self.pool.take()
            views = self._sum.views
            foreach_zero_(self._sum.flats if len(fresh) == len(views) else [views[place] for place in fresh])
            for place in fresh:
                self.parameters[place].grad = views[place]
        if targets := [gradient for place in used if (gradient := self.parameters[place].grad) is not None]:
            add_scaled(targets, direction, factor, used)

    def take_gradient(self, backward: Callable[[], None]) -> tuple[Vector, list[int]]:
        """What `backward` adds to the gradients, and the places of those it reached. `.grad` stays as it is."""
        vector = Vector.from_pool(self.pool) if self._pools_gradients else None
        earlier_sum, self._sum = self._sum, None if vector is None else vector.buffer
        try:
            with gradients_set_aside(self.parameters):
                backward()
                gradients = {place: p.grad for place, p in enumerate(self.parameters) if p.grad is not None}
        finally:
            self._sum = earlier_sum
        if vector is None:
            tensors = (
                gradients[place] if place in gradients else torch.zeros_like(p)
                for place, p in enumerate(self.parameters)
            )
            return Vector(tensors), list(gradients)
        views = vector.borrowed
        if elsewhere := [place for place, gradient in gradients.items() if gradient is not views[place]]:
            foreach_copy_([views[place] for place in elsewhere], [gradients[place] for place in elsewhere])
        if len(gradients) < len(views):
            foreach_zero_([view for place, view in enumerate(views) if place not in gradients])
        return vector, list(gradients)


@contextmanager
def gradients_set_aside(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Give `backward` empty slots. Unlike `autograd.grad`, it works with DDP and reentrant checkpointing."""
    accumulated = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in zip(parameters, accumulated, strict=True):
            parameter.grad = gradient


def should_pool_gradients(device: torch.device) -> bool:
    """On a CPU a gradient fits into the memory that its activations free, so a buffer would only raise the peak."""
    return device.type != "cpu"
