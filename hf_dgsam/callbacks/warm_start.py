from typing import Any

from torch import Tensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..engine.part import Plan
from ..errors import require
from .base import DGCallback
from .optimizer_reset import OptimizerResetCallback


class WarmStartCallback(DGCallback):
    """Trains only the final linear layer for the first updates, then everything with a fresh optimizer state."""

    name = "warm_start"
    citation = "Teterwak et al. ERM++: An Improved Baseline for Domain Generalization. 2023."

    def __init__(self, updates: int) -> None:
        self.updates = updates
        self._held: list[Tensor] = []

    def check(self, plan: Plan) -> None:
        plan.model.require_own_head("warm_start_steps", "set it to 0")
        require(
            self.updates < plan.updates,
            f"warm_start_steps={self.updates} leaves none of the {plan.updates} updates to the backbone. Lower it.",
        )

    def callbacks(self) -> list[TrainerCallback]:
        return [OptimizerResetCallback(self.updates)]

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if state.global_step >= self.updates:
            self._release()
        elif not self._held:
            head = {id(parameter) for parameter in self.engine.runner.head_parameters}
            self._held = [
                p.requires_grad_(False)
                for p in self.engine.runner.model.parameters()
                if p.requires_grad and id(p) not in head
            ]

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._release()  # the run may have stopped early

    def detach(self) -> None:
        super().detach()
        self._release()

    def _release(self) -> None:
        while self._held:
            self._held.pop().requires_grad_(True)
