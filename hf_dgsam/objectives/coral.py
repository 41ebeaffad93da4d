from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor

from ..engine.batches import Batches
from .base import Objective

Moments = tuple[Tensor, Tensor]


def _moments(features: Tensor) -> Moments:
    mean = features.mean(dim=0)
    centred = features - mean
    return mean, centred.T @ centred / (len(features) - 1)


def _distance(first: Moments, second: Moments) -> Tensor:
    mean_term, covariance_term = ((a - b.to(a.device)).square().mean() for a, b in zip(first, second, strict=True))
    return mean_term + covariance_term


@dataclass
class CORAL(Objective):
    """Penalises the distance between the domains' feature means and covariances."""

    name = "coral"
    citation = "Sun and Saenko. Deep CORAL: Correlation Alignment for Deep Domain Adaptation. 2016."
    compares_domains = True
    needs_features = True
    min_rows_per_domain = 2

    gamma: float = 1.0

    def __post_init__(self) -> None:
        self.require_range("gamma")
        self._latest: dict[int, Moments] = {}

    def joint_loss(self, batches: Batches) -> Tensor:
        outputs = [batches.forward(domain) for domain in batches.domains]
        moments = [_moments(output.features) for output in outputs]
        penalty = torch.stack([_distance(*pair) for pair in combinations(moments, 2)]).mean()
        return torch.stack([output.loss for output in outputs]).mean() + self.gamma * penalty

    def domain_loss(self, batches: Batches, domain: int) -> Tensor:
        output = batches.forward(domain)
        live = _moments(output.features)
        others = [self._latest[other] for other in batches.domains if other != domain and other in self._latest]
        if not batches.repeated:
            mean, covariance = (moment.detach() for moment in live)
            # An overflow in half precision must not outlive its own update.
            self._latest[domain] = (mean.nan_to_num(0.0, 0.0, 0.0), covariance.nan_to_num(0.0, 0.0, 0.0))
        if not others:
            return output.loss
        # Doubled, because only one side of each pair carries a gradient here.
        return output.loss + 2 * self.gamma * torch.stack([_distance(live, other) for other in others]).mean()

    def state_dict(self) -> dict[str, list[Tensor]]:
        return {str(domain): list(moments) for domain, moments in self._latest.items()}

    def load_state_dict(self, state: dict[str, list[Tensor]]) -> None:
        self._latest = {int(domain): (mean, covariance) for domain, (mean, covariance) in state.items()}
