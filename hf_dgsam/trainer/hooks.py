"""What one call of `DGTrainer.train` sets up, saves and takes down."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import EarlyStoppingCallback, TrainerCallback, TrainerState, TrainingArguments

from ..callbacks.base import DGCallback, Run
from ..common.memory import keeping_freed_memory
from ..common.state_files import load_state, save_state
from ..common.types import Inputs
from ..data.batching.loaders import MicroBatch, PrefetchedRows, TrainingRows, to_device
from ..data.tables.rows import RowsByDomain
from ..engine.batches import can_join, join
from ..engine.updates import GradientEngine
from ..metrics.summaries import Scores
from ..models.batchnorm import pool_statistics, reestimate_statistics, synchronize_statistics
from ..models.checks import CHECKPOINTING
from ..models.conv_folding import speed_up_convolutions
from ..models.labels import mark_as_trained, stored_positive_class
from ..steps import ERM
from ..tasks.classification import rare_class
from ..tasks.setup import needs_float32
from . import checkpoints
from .auto_radius import find_radius
from .data_wait import DataWait
from .head_init import initialize_head
from .plan import RunPlan
from .resume import restore_stock_state, signature


class TrainingHooks(TrainerCallback):
    """Runs before every other callback but the stock flow control. `stack` closes when `train` ends."""

    shared: Run

    def __init__(
        self,
        run: RunPlan,
        accelerator: Accelerator,
        callbacks: Sequence[TrainerCallback],
        score: Callable[[RowsByDomain], Scores],
        checkpoint: Path | None,
        stack: ExitStack,
    ) -> None:
        self._run, self._accelerator, self._callbacks, self._score = run, accelerator, callbacks, score
        self._checkpoint, self._stack = checkpoint, stack
        self._signature = signature(run)
        header = checkpoints.read_header(checkpoint) if checkpoint else None
        self.finished = header["stopped"] or header["step"] >= run.plan.updates if header else not run.plan.updates
        """Whether no update is left to make."""
        self.chosen: dict[str, float] = header.get("chosen", {}) if header else {}
        """The numbers that the run has worked out for itself."""
        self.live_scores: Scores | None = None
        self.checkpoint_being_saved: Path | None = None
        self.data_wait = DataWait()
        self._next_epoch = 0

    @property
    def _own_callbacks(self) -> list[DGCallback]:
        return [each for each in self._callbacks if isinstance(each, DGCallback)]

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **kwargs: Any) -> None:
        run, runner = self._run, self._run.runner
        if args.tune_model and args.device.type == "cpu":
            self._stack.enter_context(keeping_freed_memory())
        positive = args.positive_class or stored_positive_class(runner.model) or rare_class(run.train_dataset)
        mark_as_trained(runner.model, positive)
        if self._checkpoint is None:
            self.chosen |= initialize_head(run)
        for layer in runner.model.modules() if args.model_dropout is not None else ():
            if isinstance(layer, nn.Dropout):
                self._stack.callback(setattr, layer, "p", layer.p)
                layer.p = args.model_dropout
        runs_plainly = not (args.torch_compile or args.cuda_graphs or getattr(args, CHECKPOINTING))
        if run.method.rule.repeats_rows and runs_plainly:
            runner.prefix_cache.install(runner.stack.frozen_prefix(runner.model), self._stack)
        if args.tune_model and run.plan.updates:
            rows = run.plan.per_domain_batch_size * (run.plan.domains_per_step if runner.joins_domains else 1)
            # Folding doubles the operator calls, which an accelerator waits for unless they are fused or replayed.
            fold = args.device.type == "cpu" or args.cuda_graphs or args.torch_compile
            speed_up_convolutions(runner, run.trial.inputs, rows / run.trial.rows, self._stack, fold)
        runner.hook_head(self._stack, args.head_dropout, run.method.objective.needs_features)
        if runner.head and args.mixed_precision != "no" and needs_float32(run.task, run.trial.inputs.get("labels")):
            runner.keep_head_in_float32(self._stack)
        optimizer = kwargs["optimizer"]
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        engine = GradientEngine(
            self._accelerator, optimizer, runner, run.method.objective, run.plan.domains, args.seed, args.cuda_graphs
        )
        self._stack.callback(engine.close)
        if isinstance(rows_ahead := getattr(kwargs["train_dataloader"], "dataset", None), PrefetchedRows):
            self._stack.callback(rows_ahead.close)
        self.shared = Run(engine, self._renew_statistics)
        for callback in self._own_callbacks:
            callback.run = self.shared
            self._stack.callback(callback.detach)
        self._next_epoch = state.global_step // run.sampler.updates_per_epoch
        if self._checkpoint is not None:
            self._load_extra_state(self._checkpoint)
            restore_stock_state(self._checkpoint, state, self._callbacks, args.load_best_model_at_end)

    def on_epoch_begin(self, *_: object, **__: object) -> None:
        self._run.sampler.set_epoch(self._next_epoch)
        self._next_epoch += 1

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        run = self._run
        self.shared.rule_is_active = state.global_step >= run.plan.rule_start
        if self.shared.rule_is_active and run.method.radius_is_auto:
            self.chosen["rho"] = vars(run.method.rule)["rho"] = self.chosen.get("rho") or find_radius(run)

    def step(self, model: nn.Module, batch: MicroBatch, micro_batches: int, rate_fraction: float) -> Tensor:
        """Hand one micro-batch to the step rule, and return its share of the logged loss."""
        run = self._run
        run.runner.train()
        on_device = to_device(batch["blocks"], run.args)
        with self.shared.engine.micro_batch(
            model,
            {domain: run.pipeline.finish(block) for domain, block in on_device.items()},
            list(batch["domains"]),
            update=batch["update"],
            micro_batches=micro_batches,
            learning_rate_fraction=rate_fraction,
        ) as passes:
            for callback in self._own_callbacks:
                callback.before_passes(passes)
            (run.method.rule if self.shared.rule_is_active else ERM()).step(passes)
        return passes.reported_loss()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.data_wait.end_update()

    def save_extra_state(self, folder: Path, step: int) -> None:
        method, args = self._run.method, self._run.args
        patience_ran_out = any(
            each.early_stopping_patience_counter >= each.early_stopping_patience
            for each in self._callbacks
            if isinstance(each, EarlyStoppingCallback)
        )
        header = {
            "signature": self._signature,
            "step": step,
            "stopped": patience_ran_out or bool(method.averaging and method.averaging.stopped),
            "scaler": self._accelerator.scaler is not None,
            **({"chosen": self.chosen} if self.chosen else {}),
        }
        local = {"rule": method.rule.state_dict(), "objective": method.objective.state_dict()}
        save_state(folder / checkpoints.rank_state(args.process_index), local)
        if args.should_save:  # the callbacks' state is alike on all ranks
            shared = {each.title: each.state_dict() for each in self._own_callbacks}
            save_state(folder / checkpoints.SHARED_STATE, header | {"callbacks": shared})

    def _load_extra_state(self, folder: Path) -> None:
        local = load_state(folder / checkpoints.rank_state(self._run.args.process_index))
        shared = load_state(folder / checkpoints.SHARED_STATE)["callbacks"]
        self._run.method.rule.load_state_dict(local["rule"])
        self._run.method.objective.load_state_dict(local["objective"])
        for callback in self._own_callbacks:
            if callback.title in shared:
                callback.load_state_dict(shared[callback.title])

    def on_save(self, *_: object, **__: object) -> None:
        self.checkpoint_being_saved = None

    def on_train_end(self, args: TrainingArguments, *_: object, **__: object) -> None:
        """Score the live weights while the model still holds them."""
        run = self._run
        self.shared.engine.settle()
        if args.load_best_model_at_end and args.world_size > 1:
            # A host that shares no disk with the first has found no best checkpoint to load.
            for tensor in run.runner.model.state_dict().values():
                torch.distributed.broadcast(received := tensor.contiguous(), src=0)
                tensor.copy_(received)
        self.data_wait.advise(args.dataloader_num_workers)
        averaging = run.method.averaging
        scores_live = (averaging or run.method.interpolation) and run.eval_dataset is not None and len(run.eval_dataset)
        keeps_live = not (averaging and averaging.result()[0].count)
        if run.runner.normalizes_by_domain and run.plan.updates and (scores_live or keeps_live):
            self._renew_statistics()  # the running ones are of the latest few blocks
        synchronize_statistics(run.runner.live_batchnorm)
        if scores_live and run.eval_dataset is not None:
            self.live_scores = self._score(run.eval_dataset)

    def _renew_statistics(self) -> None:
        runner = self._run.runner
        renew = pool_statistics if runner.normalizes_by_domain else reestimate_statistics
        renew(runner.model, runner.live_batchnorm, partial(runner.forward, runner.model), self._training_inputs())

    def _training_inputs(self) -> Iterator[Inputs]:
        """Augmented source batches, with the domains joined where their shapes allow."""
        run = self._run
        rows = TrainingRows(run.reader, run.sampler.seed)
        # A small data set has nothing new to tell after a few epochs.
        count = run.args.batchnorm_batches or max(20, 2 * len(run.sampler))
        for batch in islice(run.sampler.pooled().batches_from(0), count):
            blocks = send_to_device(rows.__getitems__(batch)["blocks"], run.args.device)
            finished = [run.pipeline.finish(block) for block in blocks.values()]
            if can_join(finished):
                yield join(finished)
            else:
                yield from finished
