from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments


class OptimizerResetCallback(TrainerCallback):
    """Clears the optimizer's state just before one update, counted from 0."""

    def __init__(self, update: int) -> None:
        self.update = update

    def on_step_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        optimizer: Any = None,
        **kwargs: Any,
    ) -> None:
        if state.global_step == self.update:
            optimizer.state.clear()
