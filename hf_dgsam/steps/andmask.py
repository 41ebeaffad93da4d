from dataclasses import dataclass

from ..common.compat import foreach_sign
from ..engine.passes import Passes
from ..engine.vectors import Vector
from .base import StepRule


@dataclass
class ANDMask(StepRule):
    """Zeroes the components of the gradient on whose sign the domains disagree."""

    name = "andmask"
    citation = "Parascandolo et al. Learning Explanations That Are Hard to Vary. 2021."
    repeats_rows = False
    asks_for = "separate"

    tau: float = 1.0

    def __post_init__(self) -> None:
        self.require_range("tau", 0, 1)

    def step(self, passes: Passes) -> None:
        total = votes = passes.weights * 0.0
        for domain in passes.domains:
            gradient = passes.gradient(domain)
            total, votes = total + gradient, votes + Vector(foreach_sign(gradient.borrowed))
        count = len(passes.domains)
        masks = [(vote.abs() / count >= self.tau).to(vote.dtype) for vote in votes.tensors]
        passes.add(total * Vector(mask / (mask.mean() + 1e-10) for mask in masks), 1 / count)
