from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerControl, TrainerState, TrainingArguments

from ..engine.part import Plan
from ..errors import require
from .base import DGCallback

OTHER_DOMAINS_GRADIENT = "other_domains_head_gradient"


class GradientMaskingCallback(DGCallback):
    """SDT's masking: head weights on whose gradient the domains disagree may only move toward zero.

    `method="sdt"` adds it, and supplies the other domains' gradient.

    Example:
        ```python
        args = DGConfig(output_dir="run", method="sdt", method_kwargs={"masking": True})
        ```
    """

    def __init__(self) -> None:
        self._before_step: list[tuple[nn.Parameter, Tensor, Tensor]] = []

    def check(self, plan: Plan) -> None:
        plan.model.require_own_head("SDT's masking", 'set method_kwargs={"masking": false}')

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        engine = self.engine
        self._before_step = []
        if len(engine.domains) == 1 or not self.rule_is_active:
            return
        require(OTHER_DOMAINS_GRADIENT in engine.averages, 'GradientMaskingCallback needs method="sdt" with masking.')
        for parameter, others in zip(
            engine.runner.head_parameters, engine.averages[OTHER_DOMAINS_GRADIENT], strict=True
        ):
            gradient, weight = parameter.grad, parameter.detach()
            if gradient is None:
                continue
            # By signs, since the product of two tiny gradients can round to zero.
            spurious = gradient.sign() * others.sign() <= 0
            # What is not finite stays so, and the optimizer then skips the update.
            gradient.copy_(torch.where(spurious, weight.sign() * gradient.abs(), gradient))
            self._before_step.append((parameter, weight.clone(), spurious))
        masks = torch.cat([spurious.flatten() for _, _, spurious in self._before_step])
        engine.if_finite(partial(engine.log, "masked_fraction", masks.float().mean()))

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # Momentum or a long step could still grow a weight, or carry it past zero.
        for parameter, previous, spurious in self._before_step:
            weight = parameter.detach()
            weight.copy_(torch.where(spurious, weight.clamp(previous.clamp(max=0), previous.clamp(min=0)), weight))
