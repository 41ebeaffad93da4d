"""The first layer of `DGTrainer`: what it was given, the plan that follows from that, and its loss."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer, TrainerCallback, set_seed

from ..callbacks import AveragingCallback
from ..common.types import Fields, Inputs
from ..config import DGConfig
from ..data.batching.collate import InputPipeline, RowReader
from ..data.batching.prepare import example_rows, prepare, reader_for_scoring
from ..data.tables.columns import label_column_of
from ..data.tables.rows import Rows, RowsByDomain
from ..engine.evaluation.user_metrics import ModuleMetrics
from ..engine.part import Part
from ..errors import require
from ..metrics.summaries import Scores
from ..modalities.base import Collator
from ..models.forward import ModelRunner, find_logits, ignores_problem_type, takes_labels
from ..models.labels import label_names, stored_positive_class, stored_thresholds
from ..models.processors import Processor
from ..objectives import Objective
from ..registry import GivenParts
from ..steps import StepRule
from ..tasks import class_names, declared_task
from ..tasks.base import Task
from ..tasks.classification import rare_class
from ..tasks.multi_label import MultiLabel
from ..tasks.outputs import Outputs
from ..tasks.setup import smoothed_loss, usual_loss
from ..tasks.structured import StructuredTask
from .hooks import TrainingHooks
from .method import Method, build_method
from .notices import doubts, idle_settings
from .optimizer import chosen_optimizer
from .plan import RunPlan

if TYPE_CHECKING:
    from peft import PeftConfig

logger = logging.getLogger(__name__)


class PlanningTrainer(Trainer):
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
        **keywords: object,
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
        self._chosen: dict[str, float] = {}
        self._files_about_model: set[str] = set()
        self._told: set[str] = set()
        self._hooks: TrainingHooks | None = None
        super().__init__(
            model, args, data_collator, train_dataset, eval_dataset, processing_class, *stock_arguments, **keywords
        )

        # With the count of labels, models would weight each block by its share of a batch that they never see.
        self.model_accepts_loss_kwargs = False
        self._task = self._declared_task()
        computes_no_loss = not (self.label_names or takes_labels(self.model) or label_column_of(self._example) is None)  # type: ignore[has-type]
        self._supplies_loss = not self.compute_loss_func and (
            not self._task.is_built_in
            or ignores_problem_type(self.model)
            or (computes_no_loss and type(self).compute_loss is PlanningTrainer.compute_loss)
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
        if train_dataset is not None and type(self).compute_loss is PlanningTrainer.compute_loss:
            self._replan()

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
        user_parts = self._follow_settings()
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
        self._plan = RunPlan(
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
            self._plan.trial if self._plan else None,
        )
        self._plan_is_stale = False
        self._tell([*doubts(self._plan), *idle_settings(self._plan)])
        return self._plan

    def _tell(self, notices: Iterable[str]) -> None:
        for notice in notices:
            if notice not in self._told:
                self._told.add(notice)
                logger.warning(notice)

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

    def call_model_init(self, trial: object = None) -> nn.Module:
        self.prepared, self._plan_is_stale = self._prepare(super().call_model_init(trial)), True
        return self.prepared.model

    def reader_for(self, dataset: Rows) -> RowReader:
        if self._example is not None:
            return RowReader(dataset, self.preparation)
        given = (self.args.domain_column, self.processing_class, self.preparation.collator)
        return reader_for_scoring(self.model, dataset, *given)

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
