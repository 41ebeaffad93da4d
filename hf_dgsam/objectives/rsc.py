from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..engine.batches import Batches
from .base import Objective


@dataclass
class RSC(Objective):
    """Zeroes the features with the largest gradient, in the rows whose confidence then falls most."""

    name = "rsc"
    citation = "Huang et al. Self-Challenging Improves Cross-Domain Generalization. 2020."
    needs_features = True
    needs_classes = True
    applies_head = True
    recomputes_loss = True

    feature_fraction: float = 1 / 3
    row_fraction: float = 1 / 3

    def __post_init__(self) -> None:
        self.require_range("feature_fraction", 0, 1)
        self.require_range("row_fraction", 0, 1)

    def joint_loss(self, batches: Batches) -> Tensor:
        features = torch.cat([batches.forward(domain).features for domain in batches.domains])
        labels = torch.cat([batches.labels(domain) for domain in batches.domains])
        weight, bias = batches.runner.head.weight, batches.runner.head.bias

        def confidence(inputs: Tensor) -> Tensor:
            return linear(inputs, weight, bias).softmax(dim=1).gather(1, labels[:, None])

        with torch.no_grad():
            influence = weight[labels]
            kept = influence < influence.quantile(1 - self.feature_fraction, dim=1, keepdim=True)
            fall = confidence(features) - confidence(features * kept)
            kept |= fall < fall.quantile(1 - self.row_fraction)
        return batches.loss(linear(features * kept, weight, bias), labels)
