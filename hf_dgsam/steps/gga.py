from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor

from ..engine.part import Plan
from ..engine.passes import Passes
from ..engine.vectors import Vector
from ..errors import require
from .base import StepRule

LOSS_TOLERANCE = 0.1
CITATION = "Ballas and Diou. Gradient-Guided Annealing for Domain Generalization. 2025."


def _require_two_domains(title: str, plan: Plan) -> None:
    require(plan.domains_per_step > 1, f"{title} compares the domains' gradients, so each update needs two or more.")


@dataclass
class GGA(StepRule):
    """ERM that, from update `start` to `end`, first searches near the weights for gradients that agree more."""

    name = "gga"
    citation = CITATION
    asks_for = "separate"

    radius: float = 1e-5
    start: int = 100
    end: int = 200
    tries: int = 250

    def __post_init__(self) -> None:
        for key in ("radius", "start", "tries"):
            self.require_range(key)
        self.require_range("end", self.start)

    def check(self, plan: Plan) -> None:
        _require_two_domains(self.title, plan)
        require(
            not 0 < plan.updates <= self.start,
            f"gga first searches at update {self.start}, so a run of {plan.updates} would be ERM. Lower start.",
        )

    def step(self, passes: Passes) -> None:
        if self.start <= passes.update <= self.end and passes.is_first_micro_batch and self.radius and self.tries:
            self._search(passes)
        passes.finish()

    def _search(self, passes: Passes) -> None:
        generator, radii = passes.shared_generator(), [0.0 if flag else self.radius for flag in passes.in_head]
        agreement, loss = _least_agreement(passes), _shared_loss(passes)
        offset = best = zero = passes.weights * 0.0
        for _ in range(self.tries):
            uniform = zero.drawn(generator, uniform=True).tensors
            noise = Vector((2 * each - 1) * radius for each, radius in zip(uniform, radii, strict=True))
            passes.perturb(noise)
            offset = offset + noise  # what was rejected stays, as in the authors' code
            new_agreement = _least_agreement(passes)
            if new_agreement > agreement and (new_loss := _shared_loss(passes)) < loss + LOSS_TOLERANCE:
                agreement, loss, best, offset = new_agreement, new_loss, offset, zero
                passes.restore()
        passes.restore()
        passes.perturb(best)
        passes.keep()
        passes.log("gradient_agreement", agreement)


def _shared_loss(passes: Passes) -> Tensor:
    return passes.mean_over_ranks(passes.loss())


def _least_agreement(passes: Passes) -> Tensor:
    """The lowest cosine between two domains' gradients, each of the rows of all ranks."""
    units = [passes.gradient(domain, synchronize=True).unit() for domain in passes.domains]
    return passes.mean_over_ranks(torch.stack([a.dot(b) for a, b in combinations(units, 2)]).min())


@dataclass
class GGAL(StepRule):
    """Adds Gaussian noise to the gradient, scaled by one minus the mean cosine between the domains' gradients."""

    name = "gga_l"
    citation = CITATION
    asks_for = "separate"
    repeats_rows = False

    gamma: float = 1e-3

    def __post_init__(self) -> None:
        self.require_range("gamma")

    def check(self, plan: Plan) -> None:
        _require_two_domains(self.title, plan)

    def step(self, passes: Passes) -> None:
        count, total, squares = len(passes.domains), passes.weights * 0.0, 0.0
        for domain in passes.domains:
            gradient = passes.gradient(domain)
            passes.add(gradient, 1 / count)
            unit = gradient.unit()
            total, squares = total + unit, squares + unit.norm() ** 2  # type: ignore[assignment]
        agreement = (total.norm() ** 2 - squares) / (count * (count - 1))  # the mean cosine over pairs
        passes.add(total.drawn(passes.shared_generator()) * (1 - agreement), self.gamma)
        passes.log("gradient_agreement", agreement)
