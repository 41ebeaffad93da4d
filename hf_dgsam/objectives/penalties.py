"""Objectives whose penalty has weight 1 at first, and its full weight from `anneal_updates` on."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import TrainerCallback

from ..callbacks.warm_start import OptimizerResetCallback
from ..engine.batches import Batches
from .base import Objective


@dataclass
class AnnealedPenalty(Objective):
    penalty_weight: float = 1.0
    anneal_updates: int = 500

    def __post_init__(self) -> None:
        self.require_range("penalty_weight")
        self.require_range("anneal_updates")

    def weight_at(self, update: int) -> float:
        return self.penalty_weight if update >= self.anneal_updates else 1.0

    def callbacks(self) -> list[TrainerCallback]:
        # Adam's moments would be far off after the jump in the gradient's size.
        return [OptimizerResetCallback(self.anneal_updates)]


@dataclass
class VREx(AnnealedPenalty):
    """Penalises the variance of the domains' losses."""

    name = "vrex"
    citation = "Krueger et al. Out-of-Distribution Generalization via Risk Extrapolation (REx). 2021."
    compares_domains = True

    penalty_weight: float = 10.0

    def joint_loss(self, batches: Batches) -> Tensor:
        losses = torch.stack([batches.forward(domain).loss for domain in batches.domains])
        return losses.mean() + self.weight_at(batches.update) * losses.var(correction=0)


@dataclass
class IRM(AnnealedPenalty):
    """The IRMv1 penalty: the squared gradient of a domain's loss with respect to a scale on the logits."""

    name = "irm"
    citation = "Arjovsky et al. Invariant Risk Minimization. 2019."
    needs_classes = True
    min_rows_per_domain = 2

    penalty_weight: float = 100.0

    def domain_loss(self, batches: Batches, domain: int) -> Tensor:
        output = batches.forward(domain)
        logits = output.logits
        slopes = (logits.softmax(dim=1) * logits).sum(dim=1) - logits.gather(1, batches.labels(domain)[:, None])[:, 0]
        return output.loss + self.weight_at(batches.update) * slopes[0::2].mean() * slopes[1::2].mean()
