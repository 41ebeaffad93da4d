from dataclasses import dataclass

from ..engine.passes import Passes
from .base import SharpnessAwareRule


@dataclass
class SAGM(SharpnessAwareRule):
    """The mean of the plain gradient and one taken after an ascent and a small descent."""

    name = "sagm"
    citation = "Wang et al. Sharpness-Aware Gradient Matching for Domain Generalization. 2023."

    alpha: float = 0.001

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_range("alpha")

    def step(self, passes: Passes) -> None:
        gradient = passes.gradient()
        passes.ascend(gradient, self.rho)
        passes.perturb(gradient, -self.alpha)
        passes.add(gradient, 0.5)
        passes.finish(weight=0.5)
