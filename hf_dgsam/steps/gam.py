from dataclasses import dataclass

from ..engine.passes import Passes
from .base import SharpnessAwareRule


@dataclass
class GAM(SharpnessAwareRule):
    """Penalises the largest gradient norm near the weights, by finite differences over four gradients."""

    name = "gam"
    citation = (
        "Zhang et al. Gradient Norm Aware Minimization Seeks First-Order Flatness and Improves Generalization. 2023."
    )

    rho: float = 0.2
    rho_prime: float = 0.02
    alpha: float = 0.6
    beta: float = 0.5
    gamma: float = 0.03

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_range("rho_prime")
        self.require_range("alpha", 0, 1)
        self.require_range("beta", 0, 1)
        self.require_range("gamma")

    def step(self, passes: Passes) -> None:
        g0 = passes.gradient()
        passes.ascend(g0, self.rho_prime)
        g1 = passes.gradient()
        passes.restore()
        passes.ascend(g1 - g0, self.rho)
        g2 = passes.gradient()
        passes.ascend(g2, self.rho_prime)
        g3 = passes.gradient()
        ascended = self.alpha * g1 + (1 - self.alpha) * g3
        plain = self.beta * g0 + (1 - self.beta) * g2
        passes.add(ascended - self.gamma * plain.orthogonal_to(ascended))
