import math
from statistics import fmean
from typing import NamedTuple

from torch import Tensor
from transformers import TrainerControl, TrainerState, TrainingArguments

from ..common.types import Json
from .averaging import AveragingCallback, Mean


class Segment(NamedTuple):
    """The mean weights between two evaluations, and the live weights' loss at the second."""

    number: int
    loss: float
    tensors: list[Tensor]


class SWADCallback(AveragingCallback):
    """Averages over the valley of the validation loss, and stops training when the valley ends.

    Args:
        n_converge: The valley starts at a loss that is the lowest of this many evaluations from it on.
        n_tolerance: It ends after this many evaluations in a row above the threshold.
        tolerance_ratio: The threshold lies this far above the mean loss at the valley's start.

    Example:
        ```python
        trainer = DGTrainer(model, args, train_dataset=rows, eval_dataset=validation, averaging=SWADCallback())
        ```
    """

    name = "swad"
    citation = "Cha et al. SWAD: Domain Generalization by Seeking Flat Minima. 2021."
    needs_evaluation = True

    def __init__(self, n_converge: int = 3, n_tolerance: int = 6, tolerance_ratio: float = 0.3) -> None:
        super().__init__()
        self.n_converge, self.n_tolerance, self.tolerance_ratio = n_converge, n_tolerance, tolerance_ratio
        self.require_range("n_converge", 1)
        self.require_range("n_tolerance", 1)
        self.require_range("tolerance_ratio")

    def reset(self) -> None:
        self._open, self._valley = Mean(), Mean()
        self._queue: list[Segment] = []
        self._start: Segment | None = None
        self._threshold = 0.0
        self.stopped = False

    def observe(self, weights: list[Tensor], state: TrainerState, control: TrainerControl) -> None:
        self._open.add(weights)
        if not self._queue:
            control.should_evaluate = True  # evaluation 0 follows the very first update

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        super().on_step_end(args, state, control)
        if self.run is not None and not self._queue:
            self.engine.settle()  # `observe` must ask for the first evaluation in time

    def evaluated(self, losses: list[float], control: TrainerControl) -> None:
        if self.stopped or not self._open.count:
            return
        loss = fmean(losses)
        number = self._queue[-1].number + 1 if self._queue else 0
        segment = Segment(number, math.inf if math.isnan(loss) else loss, [t.cpu() for t in self._open.tensors])
        self._open = Mean()
        self._queue = [*self._queue, segment][-max(self.n_converge, self.n_tolerance) :]

        window = self._queue[-self.n_tolerance :]
        if self._start is None:
            self._look_for_start(window)
        elif window[0].number >= self._start.number:
            if min(each.loss for each in window) > self._threshold:
                self.stopped = control.should_training_stop = True
            else:
                self._add(window[0])

    def _look_for_start(self, window: list[Segment]) -> None:
        recent = self._queue[-self.n_converge :]
        if len(recent) < self.n_converge or recent[0].loss > min(each.loss for each in recent):
            return
        self._start = recent[0]
        self._threshold = (1 + self.tolerance_ratio) * fmean(each.loss for each in recent)
        # The back-fill of the authors' code, which the paper's algorithm lacks.
        if self.n_tolerance > self.n_converge:
            oldest = window[: self.n_tolerance - self.n_converge + 1]
            last_high = max((i for i, each in enumerate(oldest) if each.loss > self._threshold), default=-1)
            back_fill = oldest[last_high + 2 :]
        else:
            back_fill = recent[1 : 1 + self.n_converge - self.n_tolerance]
        for segment in back_fill:
            self._add(segment)

    def _add(self, segment: Segment) -> None:
        self._valley.add(segment.tensors)
        if self._start is not None:
            self._start = self._start._replace(tensors=[])  # only needed while the valley is empty

    def result(self) -> tuple[Mean, str]:
        if not self._queue:
            return Mean(), "no evaluation took place"
        if self._start is None:
            last = Mean(self._queue[-1].tensors, 1)
            return last, "the validation loss never settled, so only the last segment counts"
        valley = Mean([tensor.clone() for tensor in self._valley.tensors], self._valley.count)
        waiting = [] if self.stopped else self._queue[-self.n_tolerance :][1:]
        for index, segment in enumerate(waiting):
            if min(each.loss for each in waiting[index:]) <= self._threshold:
                valley.add(segment.tensors)
        return valley if valley.count else Mean(self._start.tensors, 1), ""

    def state_dict(self) -> Json:
        return {
            "open": vars(self._open),
            "valley": vars(self._valley),
            "queue": self._queue,
            "start": self._start,
            "threshold": self._threshold,
            "stopped": self.stopped,
        }

    def load_state_dict(self, state: Json) -> None:
        self._open, self._valley = Mean(**state["open"]), Mean(**state["valley"])
        self._queue = [Segment(*segment) for segment in state["queue"]]
        self._start = state["start"] and Segment(*state["start"])
        self._threshold, self.stopped = state["threshold"], state["stopped"]
