"""`DGTrainer`. The stock `Trainer` keeps the loop, clipping and the optimizer step."""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, set_seed
from transformers.trainer_utils import BestRun, TrainOutput, speed_metrics

from ..callbacks import AveragingCallback
from ..common.compat import CountsTokensOfBlocks, without_accelerates_autocast
from ..common.files import write_failure
from ..common.memory import as_out_of_memory
from ..common.types import Fields, Inputs
from ..config import DGConfig
from ..data.batching.collate import InputPipeline, RowReader
from ..data.batching.loaders import MicroBatch, PlainRows, make_loader, training_loader
from ..data.batching.prepare import example_rows, prepare, reader_for_scoring
from ..data.tables.columns import label_column_of
from ..data.tables.rows import Rows, RowsByDomain
from ..engine.evaluation.loop import Evaluator, Prediction
from ..engine.evaluation.modules import ModuleMetrics
from ..engine.evaluation.user_metrics import UserMetrics
from ..engine.part import Part
from ..errors import require
from ..metrics.summaries import Scores, flatten, remarks_on, stated_direction
from ..modalities.base import Collator
from ..models.batchnorm import evaluation_mode, synchronize_statistics
from ..models.forward import ModelRunner, find_logits, ignores_problem_type, takes_labels
from ..models.labels import label_names, stored_positive_class, stored_thresholds
from ..models.processors import Processor
from ..objectives import Objective
from ..registry import GivenParts
from ..reports.record import RunRecord
from ..steps import StepRule
from ..tasks import class_names, declared_task
from ..tasks.base import Task
from ..tasks.classification import rare_class
from ..tasks.multi_label import MultiLabel
from ..tasks.outputs import Outputs
from ..tasks.setup import needs_float32, smoothed_loss, usual_loss
from ..tasks.structured import StructuredTask
from .calibration import apply_calibration, calibrate
from .features import predicting_from_cache
from .held_out import require_not_held_out, require_unseen
from .hooks import TrainingHooks
from .method import Method, build_method
from .notices import unfinished_fitting
from .optimizer import chosen_optimizer, learning_rate_fraction, set_layer_rates
from .plan import RunPlan, RunRequest, plan_run
from .recording import guessing_warning, record_run
from .resume import choose_start, on_first_rank, settings_kept_on_resume
from .saving import SavingTrainer

if TYPE_CHECKING:
    from peft import PeftConfig

logger = logging.getLogger(__name__)


class DGTrainer(CountsTokensOfBlocks, SavingTrainer):
    """A `Trainer` for data with a domain column. It takes the stock arguments, and these:

    Args:
        model: A model, or a Hub id or folder from which to load one with a head for the data.
        args: The settings, with the method among them.
        method: A step rule, in the place of the one named in `args`.
        objective: An objective, likewise.
        averaging: An averaging callback, likewise.
        peft_config: Train this PEFT adapter instead of the whole model.
        evaluate_modules: Modules of the `evaluate` library, beside those named in `args`, that score each domain.

    Example:
        ```python
        trainer = DGTrainer(
            model="google/vit-base-patch16-224",
            args=DGConfig(output_dir="vit-pacs", method="dgsam", averaging="swa"),
            train_dataset=splits["train"],
            eval_dataset=splits["validation"],
        )
        trainer.train()
        ```
    """

    method: Method
    model: PreTrainedModel

    def __init__(
        self,
        model: nn.Module | str | Path | None = None,
        args: DGConfig | None = None,
        data_collator: Collator | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: RowsByDomain | None = None,
        processing_class: Processor | None = None,
        *stock_arguments: object,
        method: StepRule | str | None = None,
        objective: Objective | str | None = None,
        averaging: AveragingCallback | str | None = None,
        peft_config: "PeftConfig | None" = None,
        evaluate_modules: Sequence[Any] = (),
        **stock_keywords: object,
    ) -> None:
        args = DGConfig() if args is None else args
        require(isinstance(args, DGConfig), "args must be a DGConfig, which takes everything TrainingArguments does.")
        self._modules = ModuleMetrics.load([*(args.evaluate_modules or ()), *evaluate_modules], args.evaluate_kwargs)
        self._example = example_rows(train_dataset, eval_dataset)
        self._prepare = lambda model: prepare(
            model, self._example, args, processing_class, data_collator, peft_config, trains=train_dataset is not None
        )
        if model is not None:
            set_seed(args.seed)  # a new head is drawn before Trainer would seed
            self.prepared = self._prepare(model)
            model = self.prepared.model
        self.scores: dict[str, Scores] = {}
        """The latest per-domain scores of the finished model, by prefix."""
        self.run_fields: Fields = {}
        """Recipe fields that are not in `args`, for the resolved recipe and the model card."""
        self.is_run_by_command = False
        """If so, the command saves and pushes the model, once it has the held-out scores."""
        self._given_parts = GivenParts(method, objective, averaging)
        self._method_callbacks: list[TrainerCallback] = []
        self._plan: RunPlan | None = None
        self._plan_is_stale = True
        self._chose_optimizer = False
        self._guessing: set[str] = set()
        self._own_metric_names: Collection[str] = ()
        self._chosen: dict[str, float] = {}
        self._files_about_model: set[str] = set()
        self._told: set[str] = set()
        self._operations_per_input: int | None = None
        self._make_hooks: Callable[[], TrainingHooks] | None = None
        self._hooks: TrainingHooks | None = None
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
        self._task = self._declared_task()
        computes_no_loss = not (self.label_names or takes_labels(self.model) or label_column_of(self._example) is None)  # type: ignore[has-type]
        self._supplies_loss = not self.compute_loss_func and (
            not self._task.is_built_in
            or ignores_problem_type(self.model)
            or (computes_no_loss and type(self).compute_loss is DGTrainer.compute_loss)
        )
        if not self.label_names:  # type: ignore[has-type]
            self.label_names = ["labels"] if self.compute_loss_func or self._supplies_loss else []
            self.can_return_loss = True
        self._stock_collator = self.data_collator
        self._own_optimizer = self.optimizer is not None or self.optimizer_cls_and_kwargs is not None  # type: ignore[has-type]
        require(
            self.optimizer is None or not args.has_layer_rates,  # type: ignore[has-type]
            "layer_decay and head_learning_rate shape the optimizer, but you gave your own. Drop one of the two.",
        )
        self._follow_settings()
        # A subclass's `compute_loss` may use attributes that its constructor has yet to set.
        if train_dataset is not None and type(self).compute_loss is DGTrainer.compute_loss:
            self._replan()

    # The plan

    @property
    def setup(self) -> RunPlan:
        """What was resolved about the model, the data and the method."""
        return self._replan() if self._plan is None or self._plan_is_stale else self._plan

    def _declared_task(self) -> Task:
        return declared_task(self._example, getattr(self.model, "config", None))

    @property
    def preparation(self) -> InputPipeline:
        """How rows become the model's inputs."""
        pads_prepared_rows = hasattr(self.data_collator, "tokenizer") and self.prepared.pipeline.encoder is None
        is_users = self.data_collator is not self._stock_collator or pads_prepared_rows
        return replace(self.prepared.pipeline, collator=self.data_collator) if is_users else self.prepared.pipeline

    def _follow_settings(self) -> list[Part]:
        """Bring the optimizer, the method and its callbacks into line with `args`. Returns the user's own parts."""
        self.prepared.require_same_settings(self.args)
        self.processing_class = self.callback_handler.processing_class = self.prepared.processor
        flow, *others = (each for each in self.callback_handler.callbacks if each not in self._method_callbacks)
        user_parts = [each for each in others if isinstance(each, Part)]
        self.method = build_method(self.args, self._given_parts, user_parts, getattr(self, "method", None))
        if (optimizer := chosen_optimizer(self.args, self.method.rule, self._own_optimizer)) or self._chose_optimizer:
            self.optimizer_cls_and_kwargs, self._chose_optimizer = optimizer, optimizer is not None
        self._method_callbacks = [each for each in self.method.callbacks() if type(each) not in map(type, user_parts)]
        # Ahead of the user's, so that those see the masked gradient and, at the end, the averaged model.
        self.callback_handler.callbacks = [flow, *self._method_callbacks, *others]
        return user_parts

    def _replan(self) -> RunPlan:
        require(self.train_dataset is not None, "Training needs a train_dataset.")
        user_parts, earlier = self._follow_settings(), self._plan
        self._outputs()  # which checks positive_class
        label_key = self.label_names[0] if self.label_names else "labels"
        runner = ModelRunner(
            self.model,
            self.loss_and_outputs,
            partial(smoothed_loss, self._task),
            label_key,
            self.compute_loss_func,
            self.args.label_smoothing_factor,
            self.prepared.freeze_batchnorm,
        )
        request = RunRequest(
            self.args,
            self.prepared,
            self.preparation,
            self._task,
            runner,
            self.method,
            user_parts,
            self.train_dataset,
            self.eval_dataset,
            self.compute_metrics is not None or bool(self._modules.modules),
        )
        self._plan, self._plan_is_stale = plan_run(request, earlier), False
        self._tell(self._plan.notices)
        return self._plan

    def _tell(self, notices: Iterable[str]) -> None:
        for notice in notices:
            if notice not in self._told:
                self._told.add(notice)
                logger.warning(notice)

    def call_model_init(self, trial: object = None) -> nn.Module:
        self.prepared, self._plan_is_stale = self._prepare(super().call_model_init(trial)), True
        return self.prepared.model

    def create_optimizer(self, *args: object, **kwargs: object) -> torch.optim.Optimizer:
        is_new, optimizer = self.optimizer is None, super().create_optimizer(*args, **kwargs)
        if is_new and self.args.has_layer_rates:
            set_layer_rates(optimizer, self.setup.runner, self.args)
        return optimizer

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        if self.args.coupled_weight_decay:
            return [name for name, _ in model.named_parameters()]
        return super().get_decay_parameter_names(model)

    # Data

    def reader_for(self, dataset: Rows) -> RowReader:
        if self._example is not None:
            return RowReader(dataset, self.preparation)
        given = (self.args.domain_column, self.processing_class, self.preparation.collator)
        return reader_for_scoring(self.model, dataset, *given)

    def get_train_dataloader(self) -> DataLoader:
        """Not passed through Accelerate, which would deal different domains to different ranks."""
        run = self.setup if self._make_hooks else self._replan()
        return training_loader(run.reader, run.sampler, self.args)

    def get_eval_dataloader(self, eval_dataset: Rows | str | None = None) -> DataLoader:
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        return self.get_test_dataloader(self.eval_dataset if dataset is None else dataset)

    def get_test_dataloader(self, test_dataset: Rows) -> DataLoader:
        rows = PlainRows(reader := self.reader_for(test_dataset))
        size = reader.scored_at_once(self.args.per_device_eval_batch_size)
        batches = BatchSampler(SequentialSampler(rows), size, drop_last=False)
        return self.accelerator.prepare(make_loader(rows, batches, self.args))

    def get_batch_samples(self, *args: object, **kwargs: object) -> tuple[list[MicroBatch], int | None]:
        with self._hooks.data_wait.waiting() if self._hooks else nullcontext():
            return super().get_batch_samples(*args, **kwargs)

    def get_total_train_batch_size(self, args: DGConfig) -> int:
        return self.setup.rows_per_update

    # Training

    def train(
        self, resume_from_checkpoint: bool | str | None = None, trial: object = None, **kwargs: object
    ) -> TrainOutput:
        """Train, as in `Trainer`. With averaging, the model is afterwards the average.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the newest complete one.

        Returns:
            The stock output. Its metrics also have what the run chose for itself, such as an automatic `rho`.
        """
        self.scores, self._plan_is_stale, self._operations_per_input = {}, True, None
        self._files_about_model.clear()
        in_search = trial is not None and not resume_from_checkpoint  # each trial gets a folder of its own
        if self.model is None and not in_search:  # a search has released it
            self.model = self.model_wrapped = self.call_model_init(trial).to(self.args.device)
        with ExitStack() as stack:
            stack.enter_context(nullcontext() if in_search else self.holding_output_dir())
            if resume_from_checkpoint:
                find_kept = partial(settings_kept_on_resume, self.setup, resume_from_checkpoint)
                for name, value in (kept := on_first_rank(find_kept, self.args.process_index)).items():
                    setattr(self.args, name, value)
                self._plan_is_stale = bool(kept)
            checkpoint = None if in_search else choose_start(self.setup, resume_from_checkpoint, self.processor_to_save)
            self._make_hooks = lambda: TrainingHooks(
                self.setup, self.accelerator, self.callback_handler.callbacks, self.score, checkpoint, stack
            )
            try:
                with nullcontext() if in_search else self._replacing_earlier_run(checkpoint), as_out_of_memory():
                    output = super().train(checkpoint and str(checkpoint), trial, **kwargs)
            except (OSError, RuntimeError, SafetensorError) as error:
                if self._hooks and self._hooks.checkpoint_being_saved:
                    raise write_failure(self._hooks.checkpoint_being_saved, error) from error
                raise
            finally:
                hooks, self._hooks, self._make_hooks = self._hooks, None, None
                self.pop_callback(TrainingHooks)
        self._tell(unfinished_fitting(self.args, self.state))
        self._chosen = hooks.chosen if hooks else {}
        if self.args.temperature or self.args.thresholds:
            apply_calibration(self.model, self.setup.runner.head, self.args.temperature, self.args.thresholds)
        if any(wanted := (self.args.calibrate, self.args.choose_thresholds, self.args.min_sensitivity)):
            with self.evaluator() as evaluator:
                run = self.setup
                self._chosen |= calibrate(self.model, run.runner.head, run.task, evaluator, self.eval_dataset, *wanted)
        output.metrics.update(self._chosen)
        if hooks and hooks.live_scores:
            self.scores["live_eval"] = hooks.live_scores
            output.metrics.update(self._flat(hooks.live_scores, "live_eval"))
        if self.method.averaging:
            output.metrics["averaging_applied"] = self.method.averaging.outcome["applied"]
        if hooks and hooks.finished:
            del output.metrics["train_loss"]  # no update was made, so it would read 0
        elif hooks:
            output.metrics["data_wait_fraction"] = hooks.data_wait.fraction
        if self.args.push_to_hub and not self.is_run_by_command and trial is None:
            self._validate_for_card()
            self.push_to_hub()
        return output

    def hyperparameter_search(
        self, hp_space: object = None, compute_objective: object = None, *args: object, **kwargs: object
    ) -> BestRun | list[BestRun]:
        """As in `Trainer`: by default the objective is `eval_loss` or, with `compute_metrics`, the sum of its means."""

        def usual_objective(metrics: dict[str, float]) -> float:
            own = [metrics[f"eval_{name}"] for name in self._own_metric_names if f"eval_{name}" in metrics]
            return sum(own) if own else metrics["eval_loss"]

        return super().hyperparameter_search(hp_space, compute_objective or usual_objective, *args, **kwargs)

    def set_initial_training_values(self, *args: object, **kwargs: object) -> tuple[object, ...]:
        epochs, *rest = super().set_initial_training_values(*args, **kwargs)
        if self._make_hooks:  # by now `model_init` and a search have set the model and the settings
            self._hooks = self._make_hooks()
            self.callback_handler.callbacks.insert(1, self._hooks)
        # Trainer would make one more update after the checkpoint of a finished run.
        return (0 if self._hooks and self._hooks.finished else epochs, *rest)

    def training_step(self, model: nn.Module, inputs: MicroBatch, num_items_in_batch: int | None = None) -> Tensor:
        if self._hooks is None:
            raise RuntimeError("training_step runs only inside train().")
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        fraction = learning_rate_fraction(self.optimizer, self.args.learning_rate)
        return self._hooks.step(model, inputs, self.current_gradient_accumulation_steps, fraction)

    def compute_loss(
        self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, *args: object, **kwargs: object
    ) -> Any:
        if self._supplies_loss and "labels" in inputs:
            outputs = model(**{key: value for key, value in inputs.items() if key != "labels"})
            loss = usual_loss(self._task, outputs, inputs["labels"], self.args.label_smoothing_factor)
            return (loss, {"logits": find_logits(outputs)}) if return_outputs else loss
        result = super().compute_loss(model, inputs, return_outputs, *args, **kwargs)
        # `prediction_step` would take bare logits for a tuple, and drop their first row as the loss.
        return (result[0], {"logits": result[1]}) if return_outputs and isinstance(result[1], Tensor) else result

    def loss_and_outputs(self, model: nn.Module, inputs: Inputs) -> tuple[Tensor, Any]:
        """One block's mean loss. A user's `compute_loss_func` is told the number of labels in that block."""
        count = super().get_batch_samples(iter([inputs]), 1, self.args.device)[1] if self.compute_loss_func else None
        with self.compute_loss_context_manager():
            return self.compute_loss(model, inputs, return_outputs=True, num_items_in_batch=count)

    def floating_point_ops(self, inputs: Inputs) -> int:
        if "blocks" not in inputs:
            return super().floating_point_ops(inputs)
        name, blocks = getattr(self.model, "main_input_name", "input_ids"), map(inputs["blocks"].get, inputs["domains"])
        if self._operations_per_input is None:  # once, because Trainer walks the model to count its weights
            self._operations_per_input = super().floating_point_ops({name: torch.empty(1)})
        return self._operations_per_input * sum(
            block[name].numel() for block in blocks if isinstance(block.get(name), Tensor)
        )

    def log(self, logs: dict[str, float], *args: object, **kwargs: object) -> None:
        if self._hooks is not None and "loss" in logs:
            logs = logs | self._hooks.shared.engine.take_logs()
        super().log(logs, *args, **kwargs)

    # Evaluation

    def score(self, dataset: RowsByDomain, ignore_keys: list[str] | None = None) -> Scores:
        """Each domain's metrics. Unlike `evaluate`, this logs nothing and tells no callback.

        Args:
            dataset: Rows with a domain column, or a dictionary of data sets by domain.

        Returns:
            The metrics by domain and name, as in `trainer.score(splits["test"])["sketch"]["accuracy"]`.
        """
        with self.evaluator(ignore_keys) as evaluator:
            return evaluator.score(dataset).scores

    def prediction_step(self, model: nn.Module, inputs: Inputs, *args: object, **kwargs: object) -> Prediction:
        with ExitStack() as stack:
            if self.args.mixed_precision != "no" and needs_float32(self._task, inputs.get("labels")):
                stack.enter_context(without_accelerates_autocast(self.model))
                stack.enter_context(torch.autocast(self.args.device.type, enabled=False))
            return super().prediction_step(model, inputs, *args, **kwargs)

    def _flat(self, scores: Scores, prefix: str) -> dict[str, float]:
        return flatten(scores, prefix, stated_direction(self.args.metric_for_best_model, self.args.greater_is_better))

    def _outputs(self) -> Outputs:
        is_usable = not isinstance(self._task, MultiLabel | StructuredTask) or self.args.positive_class is None
        require(is_usable, "positive_class needs two classes. Leave it out.")
        of_data, of_model = class_names(self.train_dataset), label_names(self.model)
        return Outputs(
            of_model if not of_data or (of_model or [])[: len(of_data)] == of_data else of_data,
            self.args.positive_class or stored_positive_class(self.model) or rare_class(self.train_dataset),
            stored_thresholds(self.model),
            self.args.metric_for_best_model,
        )

    @contextmanager
    def evaluator(self, ignore_keys: list[str] | None = None, *, cached: bool = True) -> Iterator[Evaluator]:
        """The one path from rows to the model's outputs. If `cached`, a frozen model's stored features may serve."""

        def predict(inputs: Inputs) -> Prediction:
            with self.accelerator.autocast():
                return self.prediction_step(self.model, inputs, self.args.prediction_loss_only, ignore_keys)

        main_input = getattr(self.model, "main_input_name", "input_ids")
        own = UserMetrics(self.compute_metrics, self.preprocess_logits_for_metrics, self.args, main_input)
        evaluator = Evaluator(predict, self.reader_for, self.args, self._task, self._outputs(), own, self._modules)
        with evaluation_mode(self.model), as_out_of_memory(), ExitStack() as stack:
            is_frozen = self.train_dataset is not None and self.args.trainable == "none"
            if cached and is_frozen and self.setup.scores_from_features:
                stored = predicting_from_cache(self.setup, self.accelerator.autocast)
                evaluator = replace(evaluator, predict=stack.enter_context(stored), takes_unfinished=True)
            yield evaluator

    def evaluate(
        self,
        eval_dataset: RowsByDomain | str | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> dict[str, float]:
        """Metrics for each domain, and their unweighted means.

        Args:
            eval_dataset: Rows with a domain column, or a dictionary of data sets by domain.
            metric_key_prefix: Use `"test"` for the held-out split, which is refused under `"eval"`.

        Returns:
            Keys such as `eval_photo_accuracy`, `eval_accuracy` (the mean) and `eval_worst_accuracy`.

        Example:
            ```python
            trainer.evaluate(splits["test"], metric_key_prefix="test")["test_accuracy"]
            ```
        """
        if isinstance(eval_dataset, str):
            eval_dataset = {eval_dataset: self.eval_dataset[eval_dataset]}
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        require(
            dataset is not None, "There is nothing to evaluate. Pass a data set, or give the trainer an eval_dataset."
        )
        if metric_key_prefix.startswith("eval"):
            require_not_held_out(dataset, self.train_dataset, self.args.domain_column)
        elif self.train_dataset is not None:
            require_unseen(dataset, lambda: self.setup.plan.domains, self.prepared.base_model)
        started = time.time()
        if self._hooks is not None:
            self._hooks.shared.engine.settle()
            synchronize_statistics(self.setup.runner.live_batchnorm)
        if callable(getattr(self.optimizer, "eval", None)):
            self.optimizer.eval()
        with self.evaluator(ignore_keys) as evaluator:
            scores, is_guessing, self._own_metric_names = evaluator.score(dataset)
        stated = stated_direction(self.args.metric_for_best_model, self.args.changed_fields().get("greater_is_better"))
        self._tell(remarks_on(scores, stated))
        if self._hooks is None:
            self.scores[metric_key_prefix] = scores
            self._guessing.discard(metric_key_prefix)
            if is_guessing and (self.state.global_step or self.args.head_init != "random"):
                self._guessing.add(metric_key_prefix)
                self._tell([guessing_warning(metric_key_prefix)])
        else:
            validates = dataset is self.eval_dataset and metric_key_prefix == "eval"
            self._hooks.shared.validation = scores if validates else {}

        rows = sum(map(len, dataset.values())) if isinstance(dataset, Mapping) else len(dataset)
        steps = math.ceil(rows / (self.args.per_device_eval_batch_size * self.args.world_size))
        metrics = self._flat(scores, metric_key_prefix) | speed_metrics(metric_key_prefix, started, rows, steps)
        self.log(metrics)
        self.control: TrainerControl = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def run_record(self) -> RunRecord:
        """Describe what has happened so far.

        Returns:
            The resolved recipe, the scores, and which weights the model holds.
        """
        return record_run(self.setup, self.state, self.scores, self._guessing, self._chosen, self.run_fields)
