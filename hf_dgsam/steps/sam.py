from ..engine.passes import Passes
from .base import SharpnessAwareRule


class SAM(SharpnessAwareRule):
    """The gradient after one ascent on the pooled loss."""

    name = "sam"
    citation = "Foret et al. Sharpness-Aware Minimization for Efficiently Improving Generalization. 2021."

    def step(self, passes: Passes) -> None:
        passes.ascend(passes.gradient(), self.rho)
        passes.finish()
