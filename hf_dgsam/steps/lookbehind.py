from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import TrainerCallback, TrainingArguments

from ..callbacks.base import DGCallback
from ..engine.passes import Passes
from ..errors import require
from .base import SharpnessAwareRule

MOST_STEPS = 1000


@dataclass
class Lookbehind(SharpnessAwareRule):
    """k ascents in a row, and an optimizer step with the gradient after each. The weights move `alpha` of that way."""

    name = "lookbehind"
    citation = "Mordido et al. Lookbehind-SAM: k Steps Back, 1 Step Forward. 2024."

    k: int = 2
    alpha: float | str = "adaptive"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_range("k", 1, MOST_STEPS)
        is_share = type(self.alpha) in (int, float) and 0 < float(self.alpha) <= 1
        require(
            is_share or self.alpha in ("adaptive", None),
            f"lookbehind: alpha must be adaptive, or above 0 and at most 1, not {self.alpha!r}.",
        )
        self._steps = InnerSteps(self)

    def callbacks(self) -> list[TrainerCallback]:
        return [self._steps]

    def step(self, passes: Passes) -> None:
        passes.ascend(passes.gradient(), self.rho)
        for number in range(1, self.k):
            gradient = passes.gradient()
            passes.average(f"lookbehind_{number}", gradient)
            passes.ascend(gradient, self.rho)
        passes.finish()


class InnerSteps(DGCallback):
    """Makes the first k − 1 steps before the trainer's own, which is the last, and then pulls the weights back."""

    name = "lookbehind_steps"

    def __init__(self, lookbehind: Lookbehind) -> None:
        self._rule = lookbehind
        self._start: list[Tensor] = []
        self._after_one: list[Tensor] = []

    def on_pre_optimizer_step(self, args: TrainingArguments, *_: object, **__: object) -> None:
        engine = self.engine
        is_idle = not self.rule_is_active or engine.update_skipped
        self._start = [] if is_idle else [each.detach().clone() for each in engine.parameters]
        self._after_one = engine.parameters
        for number in range(1, self._rule.k if self._start else 0):
            pairs = zip(engine.parameters, engine.averages[f"lookbehind_{number}"], strict=True)
            engine.extra_step({each: own for each, own in pairs if each.grad is not None}, args.max_grad_norm)
            if number == 1 and not isinstance(self._rule.alpha, int | float):
                self._after_one = [each.detach().clone() for each in engine.parameters]

    @torch.no_grad()
    def on_optimizer_step(self, *_: object, **__: object) -> None:
        for start, after_one, parameter in zip(self._start, self._after_one, self.engine.parameters, strict=False):
            share: float | str | Tensor = self._rule.alpha
            if not isinstance(share, int | float):
                first, whole = (after_one - start).flatten(), (parameter - start).flatten()
                share = (1 + torch.cosine_similarity(first, whole, dim=0, eps=torch.finfo(start.dtype).tiny)) / 2
            parameter.lerp_(start, 1 - share)
        self._start = self._after_one = []
