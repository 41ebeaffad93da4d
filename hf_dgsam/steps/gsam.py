from dataclasses import dataclass

from ..engine.passes import Passes
from .base import SharpnessAwareRule


@dataclass
class GSAM(SharpnessAwareRule):
    """SAM, less the part of the plain gradient that is orthogonal to SAM's. The radius follows the learning rate."""

    name = "gsam"
    citation = "Zhuang et al. Surrogate Gap Minimization Improves Sharpness-Aware Training. 2022."

    alpha: float = 0.001
    rho_min: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_range("alpha")
        self.require_range("rho_min", 0, self.rho)

    def step(self, passes: Passes) -> None:
        gradient = passes.gradient()
        passes.ascend(gradient, self.rho_min + (self.rho - self.rho_min) * passes.learning_rate_fraction)
        perturbed = passes.gradient()
        passes.add(perturbed - self.alpha * gradient.orthogonal_to(perturbed))
