"""Weight averaging. It only watches the weights; when training ends, the model becomes the average."""

import copy
import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.nn.utils import get_total_norm
from transformers import TrainerControl, TrainerState, TrainingArguments

from ..common.compat import foreach_lerp_
from ..common.state_files import load_state, save_state
from ..common.types import Inputs, Json
from ..engine.part import Plan
from ..errors import require
from ..models.batchnorm import batchnorm_layers, reestimate_statistics
from .base import DGCallback

logger = logging.getLogger(__name__)

NOT_STARTED = "training ended before averaging was to start (start={})"


@dataclass
class Mean:
    """A running mean of lists of tensors, in float32 or better."""

    tensors: list[Tensor] = field(default_factory=list)
    count: int = 0

    def add(self, tensors: list[Tensor], count: int = 1, share: float | None = None) -> None:
        self.count += count
        if not self.tensors:
            self.tensors = [t.to(torch.promote_types(t.dtype, torch.float32), copy=True) for t in tensors]
            return
        if self.tensors[0].device != tensors[0].device:  # as when it has come from a checkpoint
            self.tensors = [own.to(new.device) for own, new in zip(self.tensors, tensors, strict=True)]
        pairs = zip(self.tensors, tensors, strict=True)
        tensors = [new if new.dtype == own.dtype else new.to(own.dtype) for own, new in pairs]
        foreach_lerp_(self.tensors, tensors, count / self.count if share is None else share)


class AveragingCallback(DGCallback):
    """The base of weight averaging. A subclass writes `reset`, `observe`, `result` and, if it is gated, `evaluated`."""

    needs_evaluation = False
    stopped = False
    """Whether it has ended the run early."""

    def __init__(self) -> None:
        self.outcome: Json = {}
        self._parameters: list[Tensor] = []
        self._training = self._overflowed = False
        self.reset()

    def reset(self) -> None:
        """Forget all weights seen so far."""
        raise NotImplementedError

    def observe(self, weights: list[Tensor], state: TrainerState, control: TrainerControl) -> None:
        """Called after each update that the optimizer really made."""
        raise NotImplementedError

    def evaluated(self, losses: list[float], control: TrainerControl) -> None:
        """Called with the live weights' validation loss in each source domain."""

    def result(self) -> tuple[Mean, str]:
        """The average, and a note for the user, such as why it is empty."""
        raise NotImplementedError

    def check(self, plan: Plan) -> None:
        self._require_evaluation(plan.evaluates)

    def check_arguments(self, args: TrainingArguments) -> None:
        require(
            not args.load_best_model_at_end,
            f"load_best_model_at_end and {self.title} averaging both choose the final weights. "
            'Turn the first off, or set averaging="none".',
        )

    def _require_evaluation(self, evaluates: bool) -> None:
        require(
            evaluates or not self.needs_evaluation,
            f"{self.title} averaging, as set, follows the validation loss. "
            'Give an eval_dataset, and set eval_strategy="steps" with eval_steps.',
        )

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, *_: object, model: nn.Module, **__: object
    ) -> None:
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._training, self.outcome = True, {}
        if state.global_step == 0:
            self.reset()
        if self.run is not None:
            return
        self.check_arguments(args)
        self._require_evaluation(args.eval_strategy != "no")
        if state.global_step > 0:
            stem = self._own_file(args, state)
            require(
                stem.with_suffix(".json").exists(),
                f"{stem.parent} holds no weight average, so it cannot continue. Resume from a checkpoint that this "
                "callback saved, inside output_dir.",
            )
            self.load_state_dict(load_state(stem))

    def on_pre_optimizer_step(self, args: TrainingArguments, *_: object, **__: object) -> None:
        if self.run is None and args.fp16:
            self._overflowed = not get_total_norm([p.grad for p in self._parameters if p.grad is not None]).isfinite()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        observe = partial(torch.no_grad()(self.observe), self._parameters, copy.copy(state), control)
        if self.run is not None:
            self.engine.if_finite(observe)
        elif not self._overflowed:
            observe()
        if self.needs_evaluation and state.global_step >= state.max_steps and args.eval_strategy != "epoch":
            control.should_evaluate = True

    def on_evaluate(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        metrics: dict[str, float],
        **_: object,
    ) -> None:
        if not (self._training and self.needs_evaluation):
            return
        if self.run is None:
            require("eval_loss" in metrics, "With a stock Trainer, gated averaging needs a single eval_dataset.")
        losses = [metrics["eval_loss"]] if self.run is None else [each["loss"] for each in self.run.validation.values()]
        if losses:
            self.evaluated(losses, control)

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if self.run is None and args.should_save:
            save_state(self._own_file(args, state), self.state_dict())

    def on_train_end(
        self,
        args: TrainingArguments,
        *_: object,
        model: nn.Module,
        train_dataloader: Iterable[Inputs] = (),
        **__: object,
    ) -> None:
        self._training = False
        mean, note = self.result()
        self.outcome = {"kind": self.title, "applied": mean.count > 0, "count": mean.count, "note": note}
        if not mean.count:
            logger.warning("Nothing was averaged, so the model keeps its live weights: %s.", note)
            return
        if note:
            logger.warning("%s: %s.", self.title, note)
        with torch.no_grad():
            for parameter, average in zip(self._parameters, mean.tensors, strict=True):
                parameter.copy_(average)
        if self.run is not None:
            self.run.renew_statistics()
        elif layers := batchnorm_layers(model):
            inputs = (send_to_device(batch, args.device) for batch in train_dataloader)
            reestimate_statistics(model, layers, lambda batch: model(**batch), inputs)

    @staticmethod
    def _own_file(args: TrainingArguments, state: TrainerState) -> Path:
        return Path(args.output_dir, f"checkpoint-{state.global_step}", "weight_average")


def _last_update_left_out(start: float, updates: int) -> int:
    return math.ceil(start * updates) if start < 1 else int(start)


class SWACallback(AveragingCallback):
    """The plain mean of the weights after every update later than `start`. Also works with a stock `Trainer`.

    Args:
        start: An update count or, below 1, a fraction of the run.
        threshold: If above 0, the updates between two evaluations count only if at least half of the source
            domains then have a validation loss of at most this.

    Example:
        ```python
        trainer = Trainer(model, args, train_dataset=rows, callbacks=[SWACallback(start=0.5)])
        ```
    """

    name = "swa"
    citation = "Izmailov et al. Averaging Weights Leads to Wider Optima and Better Generalization. 2018."

    def __init__(self, start: float = 0.125, threshold: float = 0.0) -> None:
        super().__init__()
        self.start, self.threshold = start, threshold
        self.require_range("start")
        self.require_range("threshold")
        self.needs_evaluation = threshold > 0

    def reset(self) -> None:
        self._accepted, self._pending, self._dropped = Mean(), Mean(), 0

    def observe(self, weights: list[Tensor], state: TrainerState, control: TrainerControl) -> None:
        if state.global_step > _last_update_left_out(self.start, state.max_steps):
            (self._pending if self.needs_evaluation else self._accepted).add(weights)

    def evaluated(self, losses: list[float], control: TrainerControl) -> None:
        pending, self._pending = self._pending, Mean()
        if 2 * sum(loss <= self.threshold for loss in losses) < len(losses):
            self._dropped += pending.count
        elif pending.count:
            self._accepted.add(pending.tensors, pending.count)

    def result(self) -> tuple[Mean, str]:
        if self._accepted.count:
            return self._accepted, ""
        if self._dropped or self._pending.count:
            return Mean(), f"no evaluation found half of the domains at or below the loss threshold {self.threshold}"
        return Mean(), NOT_STARTED.format(self.start)

    def state_dict(self) -> Json:
        return {"accepted": vars(self._accepted), "pending": vars(self._pending), "dropped": self._dropped}

    def load_state_dict(self, state: Json) -> None:
        self._accepted, self._pending = Mean(**state["accepted"]), Mean(**state["pending"])
        self._dropped = state["dropped"]


class EMACallback(AveragingCallback):
    """An exponential moving average of the weights, normalised so that its coefficients sum to 1."""

    name = "ema"
    citation = "Polyak and Juditsky. Acceleration of Stochastic Approximation by Averaging. 1992."

    def __init__(self, decay: float = 0.999, start: float = 0.0) -> None:
        super().__init__()
        self.decay, self.start = decay, start
        require(0 <= decay < 1, f"ema: decay must be at least 0 and below 1, not {decay}.")
        self.require_range("start")

    def reset(self) -> None:
        self._mean = Mean()

    def observe(self, weights: list[Tensor], state: TrainerState, control: TrainerControl) -> None:
        if state.global_step > _last_update_left_out(self.start, state.max_steps):
            # Normalised, or the first weights would dominate any run shorter than 1 / (1 - decay).
            self._mean.add(weights, share=(1 - self.decay) / (1 - self.decay ** (self._mean.count + 1)))

    def result(self) -> tuple[Mean, str]:
        return self._mean, "" if self._mean.count else NOT_STARTED.format(self.start)

    def state_dict(self) -> Json:
        return dict(vars(self._mean))

    def load_state_dict(self, state: Json) -> None:
        self._mean = Mean(**state)
