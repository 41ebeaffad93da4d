from dataclasses import dataclass

import torch
from torch import Tensor

from ..engine.batches import Batches
from ..engine.part import Plan
from ..errors import require
from .base import Objective


@dataclass
class Mixup(Objective):
    """Trains on convex combinations of each domain's rows with those of the next domain in the update."""

    name = "mixup"
    citation = "Yan et al. Improve Unsupervised Domain Adaptation with Mixup Training. 2020."
    compares_domains = True
    recomputes_loss = True
    runs_blocks_apart = True

    alpha: float = 0.2

    def __post_init__(self) -> None:
        require(self.alpha > 0, f"mixup: alpha must be above 0, not {self.alpha}.")

    def check(self, plan: Plan) -> None:
        require(
            not plan.model.discrete_inputs,
            f"mixup blends its inputs, which must be floating-point tensors, unlike {plan.model.discrete_inputs}. "
            "Token ids cannot be blended: choose another objective.",
        )
        super().check(plan)

    def domain_loss(self, batches: Batches, domain: int) -> Tensor:
        order = batches.domains
        partner = order[(order.index(domain) + 1) % len(order)]
        share = float(batches.random(domain).beta(self.alpha, self.alpha))
        mixed = {
            key: value if key == batches.runner.label_key else torch.lerp(batches.blocks[partner][key], value, share)
            for key, value in batches.blocks[domain].items()
        }
        output = batches.forward(domain, mixed, repeatable=True)
        return share * output.loss + (1 - share) * batches.loss(output.logits, batches.labels(partner))
