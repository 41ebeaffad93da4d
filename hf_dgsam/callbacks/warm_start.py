"""Starting the optimizer afresh in mid-run, as after a warm start of the head."""

from torch import Tensor
from torch.optim import Optimizer
from transformers import TrainerCallback, TrainerState, TrainingArguments

from ..engine.part import Plan
from ..errors import require
from .base import DGCallback


class OptimizerResetCallback(TrainerCallback):
    """Clears the optimizer's state just before one update, counted from 0."""

    def __init__(self, update: int) -> None:
        self.update = update

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, *_: object, optimizer: Optimizer, **__: object
    ) -> None:
        if state.global_step == self.update:
            optimizer.state.clear()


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

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if state.global_step >= self.updates:
            self._release()
        elif not self._held:
            head = {id(parameter) for parameter in self.engine.runner.head_parameters}
            trained = [each for each in self.engine.runner.model.parameters() if each.requires_grad]
            self._held = [each.requires_grad_(False) for each in trained if id(each) not in head]

    def on_train_end(self, *_: object, **__: object) -> None:
        self._release()  # the run may have stopped early

    def detach(self) -> None:
        super().detach()
        self._release()

    def _release(self) -> None:
        while self._held:
            self._held.pop().requires_grad_(True)
