from dataclasses import dataclass

from transformers import TrainerCallback

from ..callbacks.head_gradients import OTHER_DOMAINS_GRADIENT, GradientMaskingCallback
from ..common.types import Fields
from ..engine.part import Plan
from ..engine.passes import Passes
from ..errors import require, require_known
from .base import StepRule

PAPER_UPDATES = 8000
PAPER_INTERVALS = ((0, 100), (1000, 200), (4000, 400))
MOST_EXPLAINED_BY_DOMAIN = 0.5


@dataclass
class SDT(StepRule):
    """Trains one domain at a time, and shrinks the head weights whose gradient's sign differs in the other domains.

    Args:
        intervals: The updates that a domain trains for, or `[from_update, length]` pairs. Default: by `sampling`.
        masking: Whether to shrink those head weights.
        sampling: `full` gives an update as many rows as ERM's, in intervals of one update, so that no domain's class
            mix lasts. `paper` gives it one block, in the paper's intervals.
    """

    name = "sdt"
    citation = "Anonymous. SDT: Specific Domain Training in Domain Generalization. Under review."
    asks_for = "separate"
    one_domain_at_a_time = True
    repeats_rows = False
    default_averaging = "swa"

    intervals: int | list[list[int]] | None = None
    masking: bool = True
    sampling: str = "full"

    def __post_init__(self) -> None:
        require_known("sampling", self.sampling, ["full", "paper"])

    @property
    def trains_on_one_block(self) -> bool:
        return self.sampling == "paper"

    def check(self, plan: Plan) -> None:
        require(
            not self.masking or plan.domains_per_step > 1 or len(plan.domains) == 1,
            "SDT's masking compares the active domain with others, so domains_per_step must be 2 or more.",
        )
        require(
            self.sampling == "paper" or plan.domain_explains() < MOST_EXPLAINED_BY_DOMAIN,
            "The domains' labels are mixed too differently for SDT, which would follow one domain's mix on each "
            "update: knowing the domain removes half of the errors or more. Use method erm.",
        )

    def sampler_options(self, plan: Plan) -> Fields:
        intervals: object = 1 if self.intervals is None and self.sampling == "full" else self.intervals
        if intervals is None:
            shrink = min(1.0, (plan.updates - plan.rule_start) / PAPER_UPDATES)
            lengths = {round(start * shrink): max(1, round(length * shrink)) for start, length in PAPER_INTERVALS}
            intervals = list(lengths.items())
        return {"intervals": intervals, "load_other_domains": self.masking, "full_batches": self.sampling == "full"}

    def callbacks(self) -> list[TrainerCallback]:
        return [GradientMaskingCallback()] if self.masking else []

    def step(self, passes: Passes) -> None:
        (active,) = passes.domains
        passes.log("active_domain", active, latest=True)
        if self.masking and passes.other_domains:
            passes.average(OTHER_DOMAINS_GRADIENT, passes.head_gradient(*passes.other_domains))
        passes.finish(active)
