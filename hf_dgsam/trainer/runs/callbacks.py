"""The callbacks of a run from a recipe: the history by which a report chooses a checkpoint, and a time limit."""

import math
import statistics
import time
from collections.abc import Callable

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ...callbacks.base import DGCallback
from ...common.types import Fields, Json
from ...metrics.summaries import summarize
from ...reports.selection import Criterion


class HistoryCallback(DGCallback):
    """Records validation scores and, on request, held-out ones, which no other callback or log sees."""

    name = "history"

    def __init__(
        self, score_held_out: Callable[[], Json], when: str, has_validation: bool, criterion: Criterion
    ) -> None:
        self._score_held_out, self._when, self._has_validation = score_held_out, when, has_validation
        self._criterion = criterion
        self.entries: list[Json] = []
        self._seconds: list[float] = []
        self._last_step_end: float | None = None

    @property
    def seconds_per_update(self) -> float | None:
        """The median time of an update. Unlike the mean, it ignores evaluations and saves."""
        return statistics.median(self._seconds) if self._seconds else None

    def on_step_begin(self, *_: object, **__: object) -> None:
        self._last_step_end = self._last_step_end or time.perf_counter()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **__: object) -> None:
        now = time.perf_counter()
        self._seconds.append(round(now - (self._last_step_end or now), 5))
        self._last_step_end = now
        if self._when != "none" and state.global_step >= state.max_steps and args.eval_strategy == "no":
            control.should_evaluate = self._has_validation

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **__: object) -> None:
        if self.run is None or not self.run.validation:
            return
        summary, score = summarize(self.run.validation), self._criterion.score
        validation = {key: summary[key] for key in next(iter(self.run.validation.values()))}
        validation |= self._criterion.values_in(self.run.validation)
        entry: Json = {"step": state.global_step, "validation": validation}
        # Entries that a first-release checkpoint brought along may lack the metric.
        earlier = [score(each["validation"]) for each in self.entries if each["validation"].keys() >= validation.keys()]
        wanted = score(validation) > max(earlier, default=-math.inf) or control.should_training_stop
        if self._when == "all" or (self._when == "improved" and wanted):
            entry |= self._score_held_out()
        self.entries.append(entry)

    def state_dict(self) -> Json:
        return {"entries": self.entries, "seconds": self._seconds}

    def load_state_dict(self, state: Json) -> None:
        self.entries, self._seconds = state["entries"], state["seconds"]


class TimeLimit(TrainerCallback):
    """Ends a run by the clock, and notes in `recipe` the updates that were made."""

    def __init__(self, seconds: float, recipe: Fields) -> None:
        self._seconds, self._recipe, self._end = seconds, recipe, 0.0

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._end = time.monotonic() + self._seconds

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **__: object) -> None:
        if time.monotonic() >= self._end:
            control.should_training_stop, control.should_save = True, args.save_strategy != "no"
            self._recipe["max_steps"] = state.global_step
