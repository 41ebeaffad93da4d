"""`DGTrainer`. The stock `Trainer` keeps the loop, clipping and the optimizer step."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler
from transformers import Trainer, set_seed
from transformers.trainer_utils import speed_metrics

from .callbacks import AveragingCallback
from .config import DGConfig
from .data.columns import require_indexable
from .engine.part import Part
from .errors import UsageError, require
from .evaluation.loop import score_domains
from .evaluation.metrics import Scores, flatten
from .hub import publish
from .inputs.collate import RowReader
from .inputs.loaders import PlainRows, TrainingRows, make_loader
from .inputs.prepare import preparation_for_measuring, prepare
from .models.batchnorm import synchronize_statistics
from .models.export import export_model
from .objectives import Objective
from .steps import StepRule
from .training.hooks import Lifecycle
from .training.method import build_method
from .training.plan import Setup, require_not_held_out, require_unseen, set_up


class DGTrainer(Trainer):
    """A `Trainer` for data with a domain column. It takes the stock arguments, and these:

    Args:
        model: A model, or a Hub id or folder from which to load one with a head for the data.
        method, objective, averaging: Objects that take the place of the parts named in `args`.
        peft_config: Train this PEFT adapter instead of the whole model.
    """

    def __init__(
        self,
        model: nn.Module | str | Path | None = None,
        args: DGConfig | None = None,
        data_collator: Callable[..., Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *stock_arguments: Any,
        method: StepRule | str | None = None,
        objective: Objective | str | None = None,
        averaging: AveragingCallback | str | None = None,
        peft_config: Any = None,
        **stock_keywords: Any,
    ) -> None:
        args = DGConfig() if args is None else args
        require(isinstance(args, DGConfig), "args must be a DGConfig, which takes everything TrainingArguments does.")
        validation = list(eval_dataset.values()) if isinstance(eval_dataset, Mapping) else [eval_dataset]
        given = [dataset for dataset in (train_dataset, *validation) if dataset is not None]
        for dataset in given:
            require_indexable(dataset)
        require(train_dataset is None or len(train_dataset), "train_dataset has no rows.")

        example = given[0] if given else None
        self._has_example = example is not None
        self._prepare = lambda model: prepare(
            model, example, args, processing_class, data_collator, peft_config, trains=train_dataset is not None
        )
        if model is not None:
            set_seed(args.seed)  # a new head is drawn before Trainer would seed
            self.prepared = self._prepare(model)
            model = self.prepared.model
        self.scores: dict[str, Scores] = {}
        """The latest per-domain scores of the finished model, by prefix."""
        self.run_fields: dict[str, Any] = {}
        """Recipe fields that are not in `args`, for the resolved recipe and the model card."""
        self.pushes_after_training = args.push_to_hub
        self._lifecycle: Lifecycle | None = None
        self._setup: Setup | None = None
        self._given_parts = (method, objective, averaging)
        self._method_callbacks: list[Any] = []
        self._basis: Any = None
        super().__init__(
            model,
            args,
            data_collator,
            train_dataset,
            eval_dataset,
            processing_class,
            *stock_arguments,
            **stock_keywords,
        )

        # With the count of labels, models would weight each block by its share of a batch that they never see.
        self.model_accepts_loss_kwargs = False
        if not self.label_names:  # type: ignore[has-type]
            self.label_names = ["labels"] if self.compute_loss_func else []
            self.can_return_loss = True
        self._stock_collator = self.data_collator
        self._own_optimizer = self.optimizer is not None or self.optimizer_cls_and_kwargs is not None  # type: ignore[has-type]
        try:
            self._refresh()
        except AttributeError:
            # A subclass's `compute_loss` may use attributes that its constructor has yet to set. `train` checks again.
            if type(self) is DGTrainer:
                raise

    @property
    def setup(self) -> Setup:
        if self._setup is None:
            self._refresh()
        if self._setup is None:
            raise UsageError("Training needs a train_dataset.")
        return self._setup

    def _refresh(self) -> None:
        """Build the method and check the run, again if a script or a search has changed what they rest on."""
        callbacks = [each for each in self.callback_handler.callbacks if isinstance(each, Part)]
        callbacks = [each for each in callbacks if each not in self._method_callbacks]
        objects = (self.model, self.train_dataset, self.eval_dataset, self.data_collator, *callbacks)
        basis = (list(map(id, objects)), repr(self.args.to_dict()), [p.requires_grad for p in self.model.parameters()])
        if basis == self._basis:
            return
        for name, value in self.prepared.settings.items():
            require(
                getattr(self.args, name) == value, f"{name} cannot change once the trainer is built. Build a new one."
            )
        self._choose_optimizer()
        self.processing_class = self.callback_handler.processing_class = self.prepared.processor
        self.preparation = self.prepared.preparation
        if self.data_collator is not self._stock_collator or hasattr(self.data_collator, "tokenizer"):
            self.preparation = replace(self.preparation, collator=self.data_collator)
        self._choose_method(callbacks)
        if self.train_dataset is not None:
            self._setup = set_up(self, self.prepared.freeze_batchnorm, callbacks)
        self._basis = basis

    def _choose_method(self, user_callbacks: list[Any]) -> None:
        method, objective, averaging = self._given_parts
        averagers = [each for each in user_callbacks if isinstance(each, AveragingCallback)]
        require(
            len(averagers) + ((averaging or self.args.averaging) is not None) <= 1,
            "Averaging is set twice. Give it in one place: as `averaging`, or as a callback.",
        )
        self.method = build_method(self.args, method, objective, averagers[0] if averagers else averaging)
        others = [each for each in self.callback_handler.callbacks if each not in self._method_callbacks]
        present = {type(each) for each in user_callbacks}
        self._method_callbacks = [each for each in self.method.callbacks() if type(each) not in present]
        # Ahead of the user's, so that those see the masked gradient and, at the end, the averaged model.
        first = 1 if self._lifecycle is None else 2
        self.callback_handler.callbacks = [*others[:first], *self._method_callbacks, *others[first:]]

    def call_model_init(self, trial: Any = None) -> nn.Module:
        self.prepared = self._prepare(super().call_model_init(trial))
        self._basis = None
        return self.prepared.model

    def _choose_optimizer(self) -> None:
        args = self.args
        if not args.coupled_weight_decay or args.optim == "sgd":
            return
        require(
            not self._own_optimizer,
            "coupled_weight_decay chooses the optimizer, but you gave your own. Drop one of the two.",
        )
        options = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        self.optimizer_cls_and_kwargs = (torch.optim.Adam, options | {"fused": args.optim == "adamw_torch_fused"})

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        if self.args.coupled_weight_decay:
            return [name for name, _ in model.named_parameters()]
        return super().get_decay_parameter_names(model)

    # Data

    def reader_for(self, dataset: Any) -> RowReader:
        if self._has_example:
            return RowReader(dataset, self.preparation)
        given = (self.args.domain_column, self.processing_class, self.preparation.collator)
        return RowReader(dataset, preparation_for_measuring(self.model, dataset, *given))

    def get_train_dataloader(self) -> DataLoader[Any]:
        """Not passed through Accelerate, which would deal different domains to different ranks."""
        self._refresh()
        rows = TrainingRows(self.setup.reader, self.setup.sampler.seed)
        loader = make_loader(rows, self.setup.sampler, self.args, persistent=self.args.dataloader_persistent_workers)
        loader.generator = torch.Generator()  # or each epoch would draw from the stream that dropout uses
        return loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        return self.get_test_dataloader(self.eval_dataset if dataset is None else dataset)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[Any]:
        rows = PlainRows(self.reader_for(test_dataset))
        batches = BatchSampler(SequentialSampler(rows), self.args.per_device_eval_batch_size, drop_last=False)
        return self.accelerator.prepare(make_loader(rows, batches, self.args))

    def get_total_train_batch_size(self, args: DGConfig) -> int:
        plan = self.setup.plan
        domains = 1 if self.method.rule.one_domain_at_a_time else plan.domains_per_step
        return domains * plan.per_domain_batch_size * args.gradient_accumulation_steps * args.world_size

    # Training

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, **kwargs: Any) -> Any:
        """As in `Trainer`. `resume_from_checkpoint=True` takes the newest complete checkpoint."""
        self.scores = {}
        self._refresh()
        with ExitStack() as stack:
            self._lifecycle = lifecycle = Lifecycle(self, resume_from_checkpoint, stack, check_output_dir=trial is None)
            stack.callback(setattr, self, "_lifecycle", None)
            self.callback_handler.callbacks.insert(1, lifecycle)
            stack.callback(self.remove_callback, lifecycle)
            output = super().train(lifecycle.checkpoint and str(lifecycle.checkpoint), trial, **kwargs)
        if "live_eval" in self.scores:
            output.metrics.update(flatten(self.scores["live_eval"], "live_eval"))
        if self.method.averaging:
            output.metrics["averaging_applied"] = self.method.averaging.outcome["applied"]
        if lifecycle.finished:
            del output.metrics["train_loss"]  # no update was made, so it would read 0
        if self.pushes_after_training and trial is None:
            self._validate_for_card()
            self.push_to_hub()
        return output

    def set_initial_training_values(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        epochs, *rest = super().set_initial_training_values(*args, **kwargs)
        # Trainer would make one more update after the checkpoint of a finished run.
        return (0 if self._lifecycle and self._lifecycle.finished else epochs, *rest)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        if self._lifecycle is None:
            raise RuntimeError("training_step runs only inside train().")
        self.setup.task.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        on_device = send_to_device(inputs["blocks"], self.args.device, non_blocking=self.args.dataloader_pin_memory)
        group = self.optimizer.param_groups[0]
        peak = float(group.get("initial_lr", self.args.learning_rate))
        with self._lifecycle.run.engine.micro_batch(
            model,
            {domain: self.preparation.finish(block) for domain, block in on_device.items()},
            list(inputs["domains"]),
            update=inputs["update"],
            micro_batches=self.current_gradient_accumulation_steps,
            learning_rate_fraction=float(group["lr"]) / peak if peak else 1.0,
        ) as passes:
            for callback in self._lifecycle.callbacks:
                callback.before_passes(passes)
            self.method.rule.step(passes)
        return passes.reported_loss()

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        result = super().compute_loss(model, inputs, return_outputs, *args, **kwargs)
        # `prediction_step` would take bare logits for a tuple, and drop their first row as the loss.
        return (result[0], {"logits": result[1]}) if return_outputs and isinstance(result[1], Tensor) else result

    def loss_and_outputs(self, model: nn.Module, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
        """One block's mean loss. A user's `compute_loss_func` is told the number of labels in that block."""
        count = self.get_batch_samples(iter([inputs]), 1, self.args.device)[1] if self.compute_loss_func else None
        with self.compute_loss_context_manager():
            return self.compute_loss(model, inputs, return_outputs=True, num_items_in_batch=count)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        blocks = [inputs["blocks"][domain] for domain in inputs["domains"]] if "blocks" in inputs else [inputs]
        return sum(map(super().floating_point_ops, blocks))

    def _track_num_input_tokens(self, inputs: dict[str, Any]) -> None:
        for domain in inputs["domains"]:
            super()._track_num_input_tokens(inputs["blocks"][domain])

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._lifecycle is not None and "loss" in logs:
            logs = logs | self._lifecycle.run.engine.take_logs()
        super().log(logs, *args, **kwargs)

    # Evaluation

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Metrics for each domain, and their unweighted means."""
        if isinstance(eval_dataset, str):
            eval_dataset = {eval_dataset: self.eval_dataset[eval_dataset]}
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        require(
            dataset is not None, "There is nothing to evaluate. Pass a data set, or give the trainer an eval_dataset."
        )
        if metric_key_prefix.startswith("eval"):
            require_not_held_out(dataset)
        elif self._setup is not None:
            require_unseen(dataset, self._setup.plan.domains)
        started = time.time()
        if self._lifecycle is not None:
            synchronize_statistics(self.setup.task.live_batchnorm)
        if callable(getattr(self.optimizer, "eval", None)):
            self.optimizer.eval()
        scores, rows = score_domains(self, dataset, ignore_keys)
        if self._lifecycle is None:
            self.scores[metric_key_prefix] = scores
        else:
            validates = dataset is self.eval_dataset and metric_key_prefix == "eval"
            self._lifecycle.run.validation = scores if validates else {}

        metrics = flatten(scores, metric_key_prefix)
        steps = math.ceil(rows / (self.args.per_device_eval_batch_size * self.args.world_size))
        metrics |= speed_metrics(metric_key_prefix, started, num_samples=rows, num_steps=steps)
        self.log(metrics)
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    # Saving

    @property
    def processor_to_save(self) -> Any:
        return self.processing_class or getattr(self.data_collator, "tokenizer", None)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model and its processor. The arguments are not pickled, since they may hold a token."""
        folder = Path(output_dir or self.args.output_dir)
        lifecycle = self._lifecycle if _internal_call and folder.name.startswith("checkpoint-") else None
        if self.args.should_save:
            export_model(
                self.model,
                self.processor_to_save,
                folder,
                checkpoint=lifecycle is not None,
                merge_adapter=self.args.merge_adapter,
            )
        if lifecycle is not None and not self.args.save_only_model:
            lifecycle.save(folder)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Create the repository, and check the right to write to it."""
        if self.is_world_process_zero():
            self.hub_model_id = publish.open_repository(self.args, token, private)

    def create_model_card(self, **card_fields: Any) -> None:
        if self.is_world_process_zero():
            publish.write_card(self, Path(self.args.output_dir), **card_fields)

    def _validate_for_card(self) -> None:
        if "eval" not in self.scores and self.eval_dataset is not None and len(self.eval_dataset):
            self.evaluate()

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card_fields: Any,
    ) -> Any:
        """Upload the model, its processor, recipe, results and card. It always blocks, so that a failure shows."""
        self.save_model(_internal_call=True)
        if self.args.world_size == 1:  # scripts often push from the first rank alone, which would then wait forever
            self._validate_for_card()
        if not self.is_world_process_zero():
            return None
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        return publish.push(self, commit_message, token, revision, private, card_fields)
