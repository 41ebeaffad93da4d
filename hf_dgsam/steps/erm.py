from ..engine.passes import Passes
from .base import StepRule


class ERM(StepRule):
    """The plain gradient, with every domain weighted alike."""

    name = "erm"
    repeats_rows = False
    citation = "Vapnik. Statistical Learning Theory. 1998."

    def step(self, passes: Passes) -> None:
        passes.finish()
