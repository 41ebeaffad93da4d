from dataclasses import dataclass

from ..engine.passes import Passes
from .base import SharpnessAwareRule


@dataclass
class DISAM(SharpnessAwareRule):
    """SAM whose ascent follows the mean loss minus a multiple of the variance of the domains' losses."""

    name = "disam"
    citation = "Zhang et al. Domain-Inspired Sharpness-Aware Minimization Under Domain Shifts. 2024."
    asks_for = "separate"
    takes_only_pooled_gradients = True

    variance_weight: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_range("variance_weight")

    def step(self, passes: Passes) -> None:
        ascent = passes.gradient(combine=lambda losses: losses.mean() - self.variance_weight * losses.var(correction=0))
        passes.ascend(ascent, self.rho)
        passes.finish()
