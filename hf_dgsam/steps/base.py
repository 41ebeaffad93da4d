from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from transformers import TrainingArguments

from ..common.types import Fields
from ..engine.part import Part, Plan
from ..engine.passes import Passes


class StepRule(Part):
    """Decides at which weights gradients are taken, and how they combine. Subclasses write `step`.

    Attributes:
        asks_for: What it needs of an objective: its whole loss (`joint`), independent losses per domain (`separate`),
            or one domain after another (`sequential`).
        one_domain_at_a_time: Whether each update trains on a single domain.
        repeats_rows: Whether it takes several passes over the same rows.
        default_averaging: The averaging of a run that names none.

    Example:
        ```python
        class Halved(StepRule):
            def step(self, passes):
                passes.add(passes.gradient(), 0.5)
        ```
    """

    asks_for: ClassVar[Literal["joint", "separate", "sequential"]] = "joint"
    one_domain_at_a_time: ClassVar[bool] = False
    repeats_rows: ClassVar[bool] = True
    default_averaging: ClassVar[str] = "none"

    def step(self, passes: Passes) -> None:
        """Hand in one micro-batch's direction, through `passes.add` or `passes.finish`."""
        raise NotImplementedError(f"{type(self).__name__} must define step(self, passes).")

    @property
    def takes_only_pooled_gradients(self) -> bool:
        return self.asks_for == "joint"

    @property
    def trains_on_one_block(self) -> bool:
        """Whether an update trains on `per_domain_batch_size` rows in all."""
        return self.one_domain_at_a_time

    def optimizer(self, args: TrainingArguments) -> tuple[type[torch.optim.Optimizer], Fields] | None:
        """An optimizer's class and arguments, to take the place of `optim`."""
        return None

    def sampler_options(self, plan: Plan) -> Fields:
        """Extra arguments for `DomainGroupedBatchSampler`."""
        return {}


class ERM(StepRule):
    """The plain gradient, with every domain weighted alike."""

    name = "erm"
    repeats_rows = False
    citation = "Vapnik. Statistical Learning Theory. 1998."

    def step(self, passes: Passes) -> None:
        passes.finish()


@dataclass
class SharpnessAwareRule(StepRule):
    rho: float = 0.05

    def __post_init__(self) -> None:
        self.require_range("rho")
