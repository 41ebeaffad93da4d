from functools import partial
from typing import Any

import torch
from transformers import TrainerControl, TrainerState, TrainingArguments

from ..engine.part import Plan
from ..engine.passes import Passes
from .base import DGCallback

PREFIX = "head_gradient/"


class HeadGradientCallback(DGCallback):
    """Logs the variance and inner products of the domains' gradients in the final linear layer (SDT, section 4.3)."""

    def check(self, plan: Plan) -> None:
        plan.model.require_own_head("log_head_gradients", "turn it off")

    def before_passes(self, passes: Passes) -> None:
        for domain in (*passes.domains, *passes.other_domains):
            passes.average(f"{PREFIX}{domain}", passes.head_gradient(domain))

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        per_domain = [tensors for key, tensors in self.engine.averages.items() if key.startswith(PREFIX)]
        gradients = torch.stack([torch.cat([tensor.flatten() for tensor in tensors]) for tensors in per_domain])
        products = gradients @ gradients.T
        values = {
            "variance": gradients.var(dim=0, correction=0).sum(),
            "inner_product": products.sum() - products.trace(),
        }
        for name, value in values.items():
            self.engine.if_finite(partial(self.engine.log, f"head_gradient_{name}", value))
