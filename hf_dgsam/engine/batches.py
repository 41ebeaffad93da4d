"""The view of one micro-batch that an objective gets."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ..common.types import Inputs
from ..models.forward import ModelRunner, Output


@dataclass
class Batches:
    """What an objective is given: every domain's block of rows, and a way to run the model on them."""

    blocks: dict[int, Inputs]
    domains: list[int]
    """The domains that train on this update, in its order."""
    update: int
    """Counted from 0."""
    micro_batches: int
    mean_over_ranks: Callable[[Tensor], Tensor]
    seed: tuple[int, ...]
    """The run's seed, the update and the micro-batch's place in it."""
    runner: ModelRunner
    model: nn.Module
    repeated: bool = False
    """True if these rows have already been through the model. State must not move then."""
    joined: bool = False
    # Not arguments, so each copy that `replace` makes for a pass starts without them.
    losses: dict[int, Tensor] = field(default_factory=dict, init=False)
    _joined_outputs: dict[int, Output] = field(default_factory=dict, init=False)

    def forward(self, domain: int, inputs: Inputs | None = None, *, repeatable: bool = False) -> Output:
        """Run the model on a domain's block, or on `inputs` in its place.

        Say `repeatable` if every pass gives this domain the same `inputs`, so that frozen blocks need run only once.
        """
        if inputs is not None:
            output = self.runner.forward(self.model, inputs, ("instead of", domain) if repeatable else None)
        elif self.joined:
            output = self._joined_output(domain)
        else:
            output = self.runner.forward(self.model, self.blocks[domain], (domain,))
        self.losses[domain] = output.loss.detach()
        return output

    def labels(self, domain: int) -> Tensor:
        """The labels of a domain's block."""
        return self.blocks[domain][self.runner.label_key]

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The task's loss for other logits or labels than the model saw."""
        return self.runner.loss_from_logits(logits, labels)

    def random(self, domain: int) -> np.random.Generator:
        """A generator that gives the same numbers on every pass over this block."""
        return np.random.default_rng([*self.seed, domain])

    def _joined_output(self, domain: int) -> Output:
        if not self._joined_outputs:
            blocks = [self.blocks[each] for each in self.domains]
            whole = self.runner.forward(self.model, join(blocks), tuple(self.domains))
            parts = len(blocks)
            features = [None] * parts if whole.features is None else whole.features.chunk(parts)
            for each, logits, feature in zip(self.domains, whole.logits.chunk(parts), features, strict=True):
                self._joined_outputs[each] = Output(self.loss(logits, self.labels(each)), logits, feature)
        return self._joined_outputs[domain]


class LossOfBatches(Protocol):
    """What the engine asks of an objective."""

    @property
    def separable(self) -> bool: ...

    @property
    def is_plain(self) -> bool: ...

    def domain_loss(self, batches: Batches, domain: int) -> Tensor: ...

    def joint_loss(self, batches: Batches) -> Tensor: ...


def join(blocks: list[Inputs]) -> Inputs:
    return {key: torch.cat([block[key] for block in blocks]) for key in blocks[0]}


def can_join(blocks: list[Inputs]) -> bool:
    return all(
        isinstance(value, Tensor) and value.ndim > 0 and value.shape == blocks[0][key].shape
        for block in blocks
        for key, value in block.items()
    )
