from dataclasses import dataclass

import torch

from ..engine.passes import Passes
from ..engine.vectors import EPSILON, Vector
from .base import SharpnessAwareRule


@dataclass
class ASAM(SharpnessAwareRule):
    """SAM with the perturbation scaled by each weight's magnitude."""

    name = "asam"
    citation = (
        "Kwon et al. ASAM: Adaptive Sharpness-Aware Minimization for Scale-Invariant Learning "
        "of Deep Neural Networks. 2021."
    )

    rho: float = 0.5
    eta: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_range("eta")

    def step(self, passes: Passes) -> None:
        stretch = Vector(
            weight.abs() + self.eta if "weight" in name else torch.ones_like(weight)
            for name, weight in zip(passes.names, passes.weights.tensors, strict=True)
        )
        stretched = stretch * passes.gradient()
        passes.perturb(stretch * stretched, self.rho / (stretched.norm() + EPSILON))
        passes.finish()
