"""Resolving, and checking, everything about a run that can be known before its first update."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass
from functools import partial
from typing import cast

import datasets
import numpy as np

from ..common.options import THRESHOLD_FIELDS
from ..config import DGConfig
from ..data.audit import SHORTCUT_THRESHOLD
from ..data.batching.collate import InputPipeline, RowReader, raw_modality
from ..data.batching.prepare import PreparedModel
from ..data.batching.sampler import DomainGroupedBatchSampler, epoch_length
from ..data.tables.columns import Domains, domains_or_one, read_domains, read_groups, read_labels
from ..data.tables.rows import Rows, RowsByDomain
from ..engine import cuda_graph
from ..engine.batches import can_join
from ..engine.part import Part, Plan
from ..engine.replay import refusal
from ..errors import require, unknown
from ..metrics.summaries import expected_keys
from ..metrics.table import RECALL
from ..modalities import modality_of_model
from ..models.adapters import without_adapter
from ..models.blocks import Stack, freeze_all_but
from ..models.checks import CHECKPOINTING, require_sound_checkpointing, require_trainable
from ..models.forward import ModelRunner
from ..models.labels import label_names, stored_positive_class
from ..tasks import TASKS, class_names, task_of_data
from ..tasks.base import Task
from ..tasks.classes import RowClasses
from ..tasks.classification import Classification, require_clear_positive
from .held_out import parts_of, require_not_held_out
from .method import Method
from .trial_batch import TrialBatch, run_trial_batch

FEWEST_ROWS_TO_NORMALIZE = 4


@dataclass
class RunPlan:
    """What a trainer was given, with all that follows from it about model, data and method."""

    args: DGConfig
    prepared: PreparedModel
    pipeline: InputPipeline
    declared_task: Task
    runner: ModelRunner
    method: Method
    user_callbacks: Sequence[Part]
    train_dataset: Rows
    eval_dataset: RowsByDomain | None
    has_own_metrics: bool
    earlier_trial: InitVar[TrialBatch | None]

    def __post_init__(self, earlier_trial: TrialBatch | None) -> None:
        args, dataset, runner = self.args, self.train_dataset, self.runner
        require_trainable(runner.model)
        self.domains = read_domains(dataset, args.domain_column)
        self.reader = RowReader(dataset, self.pipeline)
        runner.normalizes_by_domain = bool(runner.live_batchnorm) and _normalizes_by_domain(self)
        joins = _wants_to_join(args, runner)
        self.trial = run_trial_batch(
            runner, self.declared_task, self.reader, dataset, args.device, joins, earlier_trial
        )
        facts = self.trial.facts
        self.task = TASKS.get(facts.task or "", self.declared_task)
        """The one that the model's outputs show, or else the declared one."""
        runner.head = None if facts.head_name is None else runner.model.get_submodule(facts.head_name)
        runner.joins_domains = self.trial.can_join
        runner.stack = Stack.of(runner.model, facts.head_name, self.prepared.new_modules)
        freeze_all_but(args.trainable, runner.model, runner.stack)
        _check_fine_tuning(self)

        self.plan = _count_updates(self)
        """The part of all this that step rules, objectives and callbacks are told."""
        _require_rows_for_batchnorm(self)
        self.sampler = _make_sampler(self)
        self.method.check(self.plan, args, self.user_callbacks)
        self.sampler.require_every_domain_trains(self.plan.updates, self.domains.names)
        if args.cuda_graphs:
            _check_replay(self)
        _check_calibration(self)
        self.validated_domains = _check_validation(self)
        of_rows = raw_modality(dataset, self.pipeline.collator, self.pipeline.arguments)
        self.modality = of_rows or modality_of_model(runner.model)

    @property
    def rows_per_update(self) -> int:
        rows = self.plan.trained_per_step * self.plan.per_domain_batch_size
        return rows * self.args.gradient_accumulation_steps * self.args.world_size

    @property
    def scores_from_features(self) -> bool:
        """Whether the head's inputs alone give all the scores."""
        is_plain = self.plan.model.loss_follows_from_logits
        return is_plain and not self.has_own_metrics and not self.args.prediction_loss_only

    @property
    def image_size(self) -> int | None:
        return self.pipeline.encoder.image_size if self.pipeline.encoder else None


def _normalizes_by_domain(run: RunPlan) -> bool:
    """By default, unless a block is too small for statistics, or they would remove its label with its domain."""
    args, count = run.args, len(run.domains.names)
    if args.normalize_by_domain is not None:
        return args.normalize_by_domain
    rows = args.rows_per_domain(args.domains_per_step or count)
    if args.join_domains is True or rows < FEWEST_ROWS_TO_NORMALIZE or count == 1:
        return False
    return _domain_explains(run.train_dataset, run.domains) < SHORTCUT_THRESHOLD


def _domain_explains(dataset: object, domains: Domains) -> float:
    if not isinstance(dataset, datasets.Dataset) or not (task := task_of_data(dataset)).row_losses:
        return 0.0
    return task.labels.survey(dataset, domains).domain_explains


def _wants_to_join(args: DGConfig, runner: ModelRunner) -> bool:
    """One large batch keeps an accelerator busy, and lets live BatchNorm see all domains. A CPU prefers small ones."""
    if runner.normalizes_by_domain:
        return False
    if args.join_domains == "auto":
        return args.device.type != "cpu" or bool(runner.live_batchnorm)
    return bool(args.join_domains)


def _check_fine_tuning(run: RunPlan) -> None:
    args, runner, trial, facts = run.args, run.runner, run.trial, run.trial.facts
    if args.layer_decay is not None:
        require(runner.stack.blocks, "layer_decay needs a model that is a stack of blocks. Leave it out.")
    if args.head_learning_rate is not None:
        require(runner.stack.head, "head_learning_rate needs a model that ends in an nn.Linear.")
    require(args.head_init != "zeros" or runner.head, "head_init=zeros needs a model that ends in an nn.Linear.")
    if args.head_init == "probe":
        facts.require_own_head("head_init=probe", "leave head_init out")
        is_classifier = "ForSequenceClassification" in type(without_adapter(runner.model)).__name__
        is_decoder = is_classifier and not facts.has_row_features and "attention_mask" in trial.inputs
        require(
            facts.task and run.task.row_losses and (facts.head_gives_logits or is_decoder) and can_join([trial.inputs]),
            "head_init=probe needs one class or number per row, and logits that are the final nn.Linear's own output.",
        )
    if args.label_smoothing_factor and facts.task:
        require(isinstance(run.task, Classification), "label_smoothing_factor needs one class per row. Set it to 0.")
    require_sound_checkpointing(runner.model, args)
    require(not args.head_dropout or runner.head, "head_dropout needs a model that ends in an nn.Linear. Set it to 0.")


def _check_calibration(run: RunPlan) -> None:
    args, model, head, task, facts = run.args, run.runner.model, run.runner.head, run.task, run.trial.facts
    has_validation = run.eval_dataset is not None and len(run.eval_dataset)
    for name in args.calibrating_fields:
        require(has_validation or name in ("temperature", "thresholds"), f"{name} needs validation rows. Give some.")
        gives_logits = facts.task and isinstance(task, RowClasses) and not args.prediction_loss_only
        require(gives_logits, f"{name} needs a classifier's logits.")
        facts.require_own_head(name, "leave it out")
    require(
        not (args.calibrate or args.temperature) or facts.head_gives_logits or not facts.has_row_features,
        f"{'calibrate' if args.calibrate else 'temperature'} needs logits that are the final nn.Linear's own output.",
    )
    if args.min_sensitivity:
        is_binary = isinstance(task, Classification) and head.out_features == 2
        require(is_binary, "min_sensitivity needs two classes, and one for each row. Leave it out.")
        require_clear_positive(run.train_dataset, args.positive_class or stored_positive_class(model))
    if deciding := [name for name in THRESHOLD_FIELDS if getattr(args, name)]:
        require(
            hasattr(model, "config") and isinstance(task, RowClasses) and task.has_thresholds(head.out_features),
            f"{deciding[0]} needs a Transformers model with two classes, or with several labels to a row.",
        )
    names, thresholds = label_names(model) or [], cast(dict[str, float], args.thresholds or {})
    for name in thresholds.keys() - set(names):
        raise unknown("class in thresholds:", name, names)
    require(len(thresholds) < 2 or not isinstance(task, Classification), "Of two classes, give one threshold only.")


def _check_replay(run: RunPlan) -> None:
    args, objective, encoder = run.args, run.method.objective, run.reader.encoder
    reasons = {
        "it is not on a CUDA device": not cuda_graph.CudaGraph.works_on(args.device),
        "DDP's hooks cannot be captured, so it needs a single process": args.world_size > 1,
        f"the objective {objective.title} runs Python on every pass": not objective.is_plain,
        "live BatchNorm counts some passes and not others; set freeze_batchnorm": run.runner.live_batchnorm,
        "activation checkpointing saves and restores random states on the host": getattr(args, CHECKPOINTING),
        "raw text is padded to another length in each block; tokenize it to one length": encoder
        and not encoder.fixes_shape,
    }
    for reason, applies in reasons.items():
        if applies:
            raise refusal(reason)


def _count_updates(run: RunPlan) -> Plan:
    args, domains, facts, stack = run.args, run.domains, run.trial.facts, run.runner.stack
    per_step = args.domains_per_step or len(domains.names)
    size = args.rows_per_domain(per_step)
    trained = 1 if run.method.rule.trains_on_one_block else per_step
    per_epoch = epoch_length(len(domains.ids), trained * size * args.world_size * args.gradient_accumulation_steps)
    updates = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * per_epoch)
    blocks = len(stack.blocks) - len(stack.frozen_prefix(run.runner.model))
    updates = 0 if args.trainable == "none" else updates
    rule_start = math.ceil(round(args.method_start * updates, 6))  # unrounded, 0.07 * 100 is above 7
    require(
        rule_start < max(updates, 1),
        f"method_start={args.method_start} leaves none of the {updates} updates to the step rule. Lower it.",
    )
    evaluates, explains = args.eval_strategy != "no", partial(_domain_explains, run.train_dataset, domains)
    return Plan(domains.names, per_step, size, updates, facts, evaluates, trained, blocks, rule_start, explains)


def _require_rows_for_batchnorm(run: RunPlan) -> None:
    plan, rule, objective = run.plan, run.method.rule, run.method.objective
    joins = run.runner.joins_domains and rule.takes_only_pooled_gradients and not objective.runs_blocks_apart
    require(
        not plan.model.needs_two_rows or plan.per_domain_batch_size * (plan.domains_per_step if joins else 1) > 1,
        "Live BatchNorm cannot normalise a single row. Set per_domain_batch_size to 2 or more, or freeze_batchnorm.",
    )


def _make_sampler(run: RunPlan) -> DomainGroupedBatchSampler:
    args, plan = run.args, run.plan
    labels = read_labels(run.train_dataset) if args.class_balanced else None
    require(
        not args.class_balanced or (labels is not None and np.issubdtype(labels.dtype, np.integer)),
        "class_balanced needs a `label` column of classes. Turn it off for this task.",
    )
    options = run.method.rule.sampler_options(plan)
    if args.log_head_gradients:
        options["load_other_domains"] = True
    return DomainGroupedBatchSampler(
        run.domains.ids,
        plan.per_domain_batch_size,
        domains_per_step=plan.domains_per_step,
        seed=args.seed if args.data_seed is None else args.data_seed,
        rank=args.process_index,
        world_size=args.world_size,
        gradient_accumulation_steps=args.gradient_accumulation_steps,
        labels=labels,
        intervals_start=plan.rule_start,
        by_length=run.reader.by_length if args.sort_by_length else None,
        **options,
    )


def _check_validation(run: RunPlan) -> list[str]:
    """The values in the validation set's domain column."""
    dataset, args, column = run.eval_dataset, run.args, run.args.worst_group_column
    require(run.task.name or not column, "worst_group_column needs classes, numbers or boxes. Leave it out.")
    if dataset is None:
        return []
    require_not_held_out(dataset, run.train_dataset, args.domain_column)
    if isinstance(dataset, Mapping):
        names = [str(name) for name in dataset]
    else:
        names = domains_or_one(dataset, args.domain_column).names
    if args.eval_strategy != "no":
        require(names, "eval_dataset has no rows. Raise validation_fraction, or set eval_strategy to no.")
    groups = [name for part in parts_of(dataset) for name in read_groups(part, column).names] if column else []
    if (wanted := args.metric_for_best_model) and not run.has_own_metrics:
        classes = class_names(run.train_dataset) or label_names(run.runner.model) or re.findall(r"\d+$", wanted)
        recalled = [name for name in classes if wanted.endswith(RECALL + name)]
        keys = [*expected_keys(names, run.task.metrics_for(classes), recalled, groups), "eval_runtime"]
        if f"eval_{wanted.removeprefix('eval_')}" not in keys:
            raise unknown("metric_for_best_model", wanted, keys)
    return [] if isinstance(dataset, Mapping) else names
