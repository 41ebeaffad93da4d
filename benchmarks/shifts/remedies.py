"""Variants of DGSAM that the study tries, and that the package does not offer."""

from dataclasses import dataclass

import torch

from hf_dgsam import StepRule
from hf_dgsam.engine.part import Plan
from hf_dgsam.engine.passes import Passes
from hf_dgsam.engine.vectors import EPSILON, Vector


@dataclass
class Remedy(StepRule):
    """DGSAM with `scale: mean`, whose ascent is ρ·T²g/‖Tg‖ for a diagonal T.

    Args:
        kind: `adaptive` takes T = |θ| + 0.01 on weights, as ASAM does. `norms` takes 1 on the normalisation layers and
            0 elsewhere. `warm_up` takes T = 1, with a radius that grows from 0 over the run.
    """

    asks_for = "sequential"

    kind: str
    rho: float

    def check(self, plan: Plan) -> None:
        self._updates = plan.updates

    def _stretch(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        if self.kind == "adaptive" and name.endswith("weight"):
            return weight.abs() + 0.01
        return torch.full_like(weight, self.kind != "norms" or name.startswith(("layers.1.", "layers.4.", "layers.7.")))

    def step(self, passes: Passes) -> None:
        stretch = Vector(map(self._stretch, passes.names, passes.weights.tensors))
        radius = self.rho * ((passes.update + 1) / self._updates if self.kind == "warm_up" else 1)
        share = 1 / (len(passes.domains) + 1)
        for domain in passes.domains:
            stretched = stretch * (gradient := passes.gradient(domain))
            passes.perturb(stretch * stretched, radius / (stretched.norm() + EPSILON))
            passes.add(gradient, share)
        passes.finish(passes.domains[0], share)
