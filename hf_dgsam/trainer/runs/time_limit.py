"""Ending a run by the clock."""

import time

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ...common.types import Fields


class TimeLimit(TrainerCallback):
    """It notes in `recipe` the updates that were made."""

    def __init__(self, seconds: float, recipe: Fields) -> None:
        self._seconds, self._recipe, self._end = seconds, recipe, 0.0

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._end = time.monotonic() + self._seconds

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **__: object) -> None:
        if time.monotonic() >= self._end:
            control.should_training_stop, control.should_save = True, args.save_strategy != "no"
            self._recipe["max_steps"] = state.global_step
