"""SAM, and the variants that differ from it only in their ascents and in how they combine the gradients."""

from dataclasses import dataclass

import torch

from ..engine.passes import Passes
from ..engine.vectors import EPSILON, Vector
from .base import SharpnessAwareRule


class SAM(SharpnessAwareRule):
    """The gradient after one ascent on the pooled loss."""

    name = "sam"
    citation = "Foret et al. Sharpness-Aware Minimization for Efficiently Improving Generalization. 2021."

    def step(self, passes: Passes) -> None:
        passes.ascend(passes.gradient(), self.rho)
        passes.finish()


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
