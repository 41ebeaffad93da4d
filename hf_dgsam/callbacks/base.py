from collections.abc import Callable
from dataclasses import dataclass, field

from transformers import TrainerCallback

from ..engine.part import Part
from ..engine.passes import Passes
from ..engine.updates import GradientEngine
from ..errors import UsageError


@dataclass
class Run:
    """What a `DGTrainer` shares with its callbacks while it trains."""

    engine: GradientEngine
    renew_statistics: Callable[[], None]
    """Takes live BatchNorm's statistics again, for the present weights."""
    validation: dict[str, dict[str, float]] = field(default_factory=dict)
    """Scores by domain, from the evaluation that `on_evaluate` announces. Empty if that was not the validation set."""
    rule_is_active: bool = True
    """False during the ERM updates before `method_start`, when a step rule's own callbacks must do nothing."""


class DGCallback(TrainerCallback, Part):
    """A callback that sees the run, and whose `state_dict` goes into every checkpoint."""

    run: Run | None = None

    @property
    def engine(self) -> GradientEngine:
        if self.run is None:
            raise UsageError(f"{type(self).__name__} works only with a DGTrainer.")
        return self.run.engine

    @property
    def rule_is_active(self) -> bool:
        """Whether the step rule makes this update, and not the ERM that `method_start` puts before it."""
        return self.run is not None and self.run.rule_is_active

    def detach(self) -> None:
        """Called when training ends, even by an error."""
        self.run = None

    def before_passes(self, passes: Passes) -> None:
        """Called for each micro-batch, before the step rule."""
