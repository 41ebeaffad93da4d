"""One call of `DGTrainer.train`: where it starts from, and what it holds while it lasts."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accelerate.utils import broadcast_object_list, send_to_device
from transformers import EarlyStoppingCallback, TrainerCallback
from transformers.trainer_callback import ExportableState

from ..callbacks.base import DGCallback, Run
from ..engine.batches import Inputs, can_join, join
from ..engine.passes import GradientEngine
from ..errors import UsageError, require
from ..evaluation.loop import score_domains
from ..inputs.loaders import TrainingRows
from ..models.batchnorm import synchronize_statistics
from ..models.conv_folding import tune
from . import checkpoints

if TYPE_CHECKING:
    from ..trainer import DGTrainer

logger = logging.getLogger(__name__)


class Lifecycle(TrainerCallback):
    """Runs before every other callback but the stock flow control."""

    run: Run

    def __init__(self, trainer: "DGTrainer", resume: Any, stack: ExitStack, check_output_dir: bool) -> None:
        self.trainer, self._stack = trainer, stack
        self.signature = trainer.setup.signature(trainer)
        self.checkpoint = self._choose_start(resume) if resume or check_output_dir else None
        self._shared: dict[str, Any] = {}
        self._local: dict[str, Any] = {}
        if self.checkpoint is not None:
            self._shared, self._local = checkpoints.load_extras(self.checkpoint, trainer.args.process_index)
        self._next_epoch = 0

    @property
    def finished(self) -> bool:
        """Whether the checkpoint has made its last update already."""
        return bool(self._shared) and (
            self._shared["stopped"] or self._shared["step"] >= self.trainer.setup.plan.updates
        )

    @property
    def callbacks(self) -> list[DGCallback]:
        return [each for each in self.trainer.callback_handler.callbacks if isinstance(each, DGCallback)]

    def _choose_start(self, resume: Any) -> Path | None:
        """The first rank decides, so that no rank looks at a folder that another is changing."""
        decision: list[Any] = [None]
        if self.trainer.is_world_process_zero():
            try:
                if resume:
                    decision[0] = self._find_checkpoint(resume)
                else:
                    self._claim_output_dir()
            except UsageError as error:
                decision[0] = error
        (result,) = broadcast_object_list(decision)
        if isinstance(result, UsageError):
            raise result
        return result

    def _claim_output_dir(self) -> None:
        output_dir = Path(self.trainer.args.output_dir)
        if self.trainer.args.overwrite_output_dir:
            base = Path(self.trainer.prepared.base_model or "no base model").resolve()
            doomed = [path.resolve() for path in checkpoints.earlier_run(output_dir)]
            require(
                not any(base == path or (base == path.parent and path.suffix != ".json") for path in doomed),
                f"overwrite_output_dir would delete {base}, the model that this run starts from. Use a new output_dir.",
            )
            checkpoints.remove_earlier_run(output_dir)
        checkpoints.require_no_earlier_run(output_dir)

    def _find_checkpoint(self, resume: Any) -> Path:
        output_dir = Path(self.trainer.args.output_dir)
        skipped: list[Path] = []
        if resume is True:
            folder, skipped = checkpoints.newest_complete(output_dir)
            if folder is None:
                raise UsageError(f"{output_dir} holds no complete checkpoint. Train without resume_from_checkpoint.")
        else:
            folder = Path(resume)
            fault = checkpoints.find_fault(folder)
            require(
                fault is None, f"Cannot resume from {folder}: {fault}. Give a complete checkpoint-N folder, or true."
            )
            if folder.resolve().parent != output_dir.resolve():
                self._claim_output_dir()
        checkpoints.require_same_run(folder, self.signature, self.trainer.model)
        step, updates = checkpoints.step_of(folder), self.trainer.setup.plan.updates
        require(
            step <= updates,
            f"{folder} is at update {step}, beyond this run's {updates}. Raise max_steps, or use a new output_dir.",
        )
        checkpoints.set_aside(skipped)
        logger.info("Resuming from %s.", folder)
        return folder

    def save(self, folder: Path) -> None:
        trainer, method = self.trainer, self.trainer.method
        patience_ran_out = any(
            each.early_stopping_patience_counter >= each.early_stopping_patience
            for each in trainer.callback_handler.callbacks
            if isinstance(each, EarlyStoppingCallback)
        )
        shared = {
            "signature": self.signature,
            "step": trainer.state.global_step,
            "stopped": patience_ran_out or bool(method.averaging and method.averaging.stopped),
            "scaler": trainer.accelerator.scaler is not None,
            "callbacks": {each.title: each.state_dict() for each in self.callbacks},
        }
        local = {"rule": method.rule.state_dict(), "objective": method.objective.state_dict()}
        checkpoints.save_extras(folder, trainer.args, shared, local)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = self.trainer
        setup, method = trainer.setup, trainer.method
        if args.tune_model:
            domains_in_a_batch = setup.plan.domains_per_step if setup.task.joins_domains else 1
            multiple = domains_in_a_batch * setup.plan.per_domain_batch_size / setup.probe_rows
            tune(setup.task, setup.probe_inputs, multiple, self._stack)
        setup.task.hook_head(self._stack, args.head_dropout, method.objective.needs_features)
        engine = GradientEngine(trainer.accelerator, setup.task, method.objective, setup.plan.domains, args.seed)
        self.run = Run(engine, self._training_inputs)
        for callback in self.callbacks:
            callback.run = self.run
            self._stack.callback(callback.detach)
        self._next_epoch = state.global_step // setup.sampler.updates_per_epoch
        if self.checkpoint is not None:
            self._restore(self.checkpoint, state)

    def _restore(self, checkpoint: Path, state: Any) -> None:
        method = self.trainer.method
        method.rule.load_state_dict(self._local["rule"])
        method.objective.load_state_dict(self._local["objective"])
        stored = self._shared.pop("callbacks")
        for callback in self.callbacks:
            if callback.title in stored:
                callback.load_state_dict(stored[callback.title])
        for callback in self.trainer.callback_handler.callbacks:
            exported = state.stateful_callbacks.get(type(callback).__name__)
            if isinstance(callback, ExportableState) and isinstance(exported, dict):
                vars(callback).update(exported.get("attributes", {}))  # such as early stopping's patience
            elif isinstance(callback, ExportableState) and exported is None:
                state.stateful_callbacks[type(callback).__name__] = callback.state()
        if state.best_global_step:
            # The stored path is stale, or another run's, if the folder was moved or copied.
            best = checkpoint.with_name(f"checkpoint-{state.best_global_step}")
            require(
                best.is_dir() or not self.trainer.args.load_best_model_at_end,
                f"The best checkpoint so far, {best}, is gone. Put it back, or turn load_best_model_at_end off.",
            )
            state.best_model_checkpoint = str(best) if best.is_dir() else None

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.trainer.setup.sampler.set_epoch(self._next_epoch)
        self._next_epoch += 1

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Score the live weights while the model still holds them."""
        trainer = self.trainer
        synchronize_statistics(trainer.setup.task.live_batchnorm)
        if trainer.method.averaging and trainer.eval_dataset is not None and len(trainer.eval_dataset):
            trainer.scores["live_eval"], _ = score_domains(trainer, trainer.eval_dataset)

    def _training_inputs(self) -> Iterator[Inputs]:
        """Augmented source batches, with the domains joined where their shapes allow."""
        trainer, setup = self.trainer, self.trainer.setup
        rows = TrainingRows(setup.reader, setup.sampler.seed)
        # A small data set has nothing new to tell after a few epochs.
        for batch in islice(setup.sampler.pooled().batches_from(0), max(20, 2 * len(setup.sampler))):
            blocks = send_to_device(rows.__getitems__(batch)["blocks"], trainer.args.device)
            finished = [trainer.preparation.finish(block) for block in blocks.values()]
            if can_join(finished):
                yield join(finished)
            else:
                yield from finished
