"""`cuda_graphs`: a pass as a function of static buffers, captured once and then replayed.

Rules move the weights in place, so a graph sees every perturbation. Accelerate's autocast opens and closes inside the
pass, so the casts of the weights are part of the graph.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from ..common.compat import foreach_copy_, foreach_mul_
from ..common.randomness import forked_random, host_random_state
from ..common.types import Inputs
from ..errors import UsageError
from . import cuda_graph
from .batches import Batches, LossOfBatches, can_join
from .vectors import Vector
from .weights import Weights

MAX_GRAPHS = 4
TOLERANCE = 0.02
"""Of a replayed gradient's distance from a plain one, relative to its norm. Kernels may sum in another order."""


def refusal(reason: str) -> UsageError:
    return UsageError(f"cuda_graphs cannot replay this run: {reason}. Turn cuda_graphs off.")


class StaticPass:
    """The forward and backward over one block, or several joined, from and to tensors that never move."""

    def __init__(self, weights: Weights, objective: LossOfBatches, batches: Batches) -> None:
        self._parameters, self._objective = weights.parameters, objective
        # All rows start as copies of the first, so that the check on the real ones shows any that got baked in.
        self._blocks: dict[int, Inputs] = {
            place: {
                key: value[:1].expand_as(value).clone(memory_format=torch.contiguous_format)
                for key, value in batches.blocks[domain].items()
            }
            for place, domain in enumerate(batches.domains)
        }
        self._batches = replace(batches, blocks=self._blocks, domains=list(self._blocks))
        self._scale = self._parameters[0].new_ones(())
        self.losses = self._parameters[0].new_zeros(len(self._blocks))
        self.gradient = Vector.from_pool(weights.pool)
        self.used: list[int] = []
        self._graph = self._capture()
        self._check(batches)

    def replay(self, batches: Batches, scale: Tensor | float) -> None:
        for block, domain in zip(self._blocks.values(), batches.domains, strict=True):
            for key, static in block.items():
                static.copy_(batches.blocks[domain][key])
        self._scale.fill_(scale)
        self._graph.replay()

    def _compute(self) -> None:
        batches = replace(self._batches)  # a copy holds no outputs of an earlier run
        loss = self._objective.joint_loss(batches) * self._scale
        gradients = torch.autograd.grad(loss, self._parameters, allow_unused=True)
        self.used = [place for place, gradient in enumerate(gradients) if gradient is not None]
        foreach_copy_([self.gradient.borrowed[place] for place in self.used], [gradients[place] for place in self.used])
        self.losses.copy_(torch.stack(list(batches.losses.values())))

    def _capture(self) -> "cuda_graph.CudaGraph":
        device = self._scale.device
        with forked_random(device), _slightly_other(self._parameters):
            before = host_random_state(device)
            try:
                graph = cuda_graph.CudaGraph(self._compute)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                cause = str(error).partition("\n")[0]
                reason = f"the model needs the host during a pass, as when it reads a tensor's value ({cause})"
                raise refusal(reason) from error
            if host_random_state(device) != before:
                raise refusal("the model draws random numbers on the host, and a graph would repeat one draw for ever")
        return graph

    def _check(self, batches: Batches) -> None:
        """Compare a replay with a plain pass, on other rows and at other weights than those of the capture."""
        results = []
        for run in (lambda: self.replay(batches, 1.0), self._compute):
            with forked_random(self._scale.device):
                run()
            results.append(Vector(self.gradient.borrowed[place].clone() for place in self.used))
        replayed, plain = results
        same_places = len(replayed.borrowed) == len(plain.borrowed)
        is_close = same_places and (replayed - plain).norm() <= TOLERANCE * plain.norm()
        if plain.norm().isfinite() and not is_close:  # one that is not finite is for the engine to report
            raise refusal(
                "a replayed gradient differs from a plain one, so the model depends on state outside its tensors"
            )


class Replayer:
    """Keeps a `StaticPass` for each shape of pass that the step rule asks for."""

    def __init__(self, weights: Weights, objective: LossOfBatches) -> None:
        self._weights, self._objective = weights, objective
        self._passes: dict[str, StaticPass] = {}
        self._parameters = weights.parameters

    def run(self, batches: Batches, scale: Tensor | float) -> tuple[Tensor, Vector, list[int]]:
        """The domains' losses; the scaled gradient of their mean, valid until the next call; and the places it uses."""
        if self._parameters is not self._weights.parameters:  # a warm start has ended
            self._passes, self._parameters = {}, self._weights.parameters
        blocks = [batches.blocks[domain] for domain in batches.domains]
        if not can_join(blocks):
            raise refusal("its batches hold something else than tensors with one entry per row")
        shape = str([len(blocks), *((key, value.shape, value.dtype) for key, value in blocks[0].items())])
        if shape not in self._passes:
            if len(self._passes) == MAX_GRAPHS:
                raise refusal("the shape of its blocks keeps changing; pad them to one length")
            self._passes[shape] = StaticPass(self._weights, self._objective, batches)
        static = self._passes[shape]
        static.replay(batches, scale)
        return static.losses.clone(), static.gradient, static.used


@contextmanager
def _slightly_other(parameters: list[Tensor]) -> Iterator[None]:
    """Other weights inside the block, so that a graph which keeps a copy of them fails its check."""
    with torch.no_grad():
        kept = [parameter.clone() for parameter in parameters]
        foreach_mul_(parameters, 0.9)
    try:
        yield
    finally:
        with torch.no_grad():
            foreach_copy_(parameters, kept)
