from dataclasses import dataclass

import torch
from torch import Tensor

from ..engine.batches import Batches
from .base import Objective


@dataclass
class GroupDRO(Objective):
    """Weights the domains' losses, and raises a domain's weight exponentially with its loss."""

    name = "groupdro"
    citation = "Sagawa et al. Distributionally Robust Neural Networks for Group Shifts. 2020."
    compares_domains = True

    eta: float = 0.01

    def __post_init__(self) -> None:
        self.require_range("eta")
        self._log_weights: dict[int, Tensor] = {}

    def joint_loss(self, batches: Batches) -> Tensor:
        losses = torch.stack([batches.forward(domain).loss for domain in batches.domains])
        log_weights = torch.stack([self._log_weights.get(d, losses.new_zeros(())).to(losses) for d in batches.domains])
        if not batches.repeated:
            growth = batches.mean_over_ranks(losses) * (self.eta / batches.micro_batches)
            # Centred, so that a domain gains nothing on the others just by being drawn.
            log_weights = log_weights + (growth - growth.mean()).nan_to_num(0.0, 0.0, 0.0)
            self._log_weights.update(zip(batches.domains, log_weights, strict=True))
        return (log_weights.softmax(dim=0) * losses).sum()

    def state_dict(self) -> dict[str, Tensor]:
        return {str(domain): weight for domain, weight in self._log_weights.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._log_weights = {int(domain): weight for domain, weight in state.items()}
