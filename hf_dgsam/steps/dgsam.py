from dataclasses import dataclass

from ..engine.passes import Passes
from ..errors import require_known
from .base import SharpnessAwareRule


@dataclass
class DGSAM(SharpnessAwareRule):
    """One ascent per domain, each from where the last ended. The step is the sum of the ascents' gradients.

    Args:
        rho: The length of each ascent.
        scale: `paper` makes the step about as many times larger than ERM's as there are domains. `mean` does not.
        shuffle: Whether the domains come in a fresh order on each update.
        reuse_gradients: If false, every domain's gradient is taken again after the last ascent.
        sync_perturbation: Whether all ranks make the same ascents.
    """

    name = "dgsam"
    citation = (
        "Anonymous. Aggregated Sharpness-Aware Minimization Is Suboptimal in Domain Generalization: "
        "Towards Per-Domain Sharpness-Aware Minimization. Under review."
    )
    asks_for = "sequential"

    scale: str = "paper"
    shuffle: bool = True
    reuse_gradients: bool = True
    sync_perturbation: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_known("scale", self.scale, ["paper", "mean"])

    def step(self, passes: Passes) -> None:
        if not self.shuffle:
            passes.domains.sort()
        count = len(passes.domains)
        total_weight = count if self.scale == "paper" else 1

        for domain in passes.domains:
            gradient = passes.gradient(domain, synchronize=self.sync_perturbation)
            passes.ascend(gradient, self.rho)
            if self.reuse_gradients:
                passes.add(gradient, total_weight / (count + 1))
            del gradient  # or it would be held through the next pass

        if self.reuse_gradients:
            passes.finish(passes.domains[0], total_weight / (count + 1))
        else:
            for domain in passes.domains[:-1]:
                passes.add(passes.gradient(domain), total_weight / count)
            passes.finish(passes.domains[-1], total_weight / count)
