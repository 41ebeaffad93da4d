"""Resolving, and checking, everything about a run that can be known before its first update."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import datasets
import numpy as np

from ..common.options import THRESHOLD_FIELDS
from ..config import DGConfig
from ..data.audit import SHORTCUT_THRESHOLD
from ..data.batching.collate import InputPipeline, RowReader
from ..data.batching.prepare import PreparedModel
from ..data.batching.raw_columns import raw_modality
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
from ..modalities.base import Modality
from ..models.adapters import without_adapter
from ..models.blocks import Stack, freeze_all_but
from ..models.checks import CHECKPOINTING, require_sound_checkpointing, require_trainable
from ..models.facts import ModelFacts
from ..models.forward import ModelRunner
from ..models.labels import label_names, stored_positive_class
from ..tasks import TASKS, class_names, task_of_data
from ..tasks.base import Task
from ..tasks.classes import RowClasses
from ..tasks.classification import Classification, require_clear_positive
from .held_out import require_not_held_out
from .method import Method
from .notices import doubts, idle_settings
from .trial_batch import TrialBatch, run_trial_batch

FEWEST_ROWS_TO_NORMALIZE = 4


@dataclass(frozen=True)
class RunRequest:
    """What a trainer was given."""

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


@dataclass(frozen=True)
class RunPlan(RunRequest):
    """The request, with all that follows from it about model, data and method."""

    plan: Plan
    """The part of this that step rules, objectives and callbacks are told."""
    task: Task
    """The declared one, or the one that the model's outputs show."""
    modality: Modality | None
    domains: Domains
    sampler: DomainGroupedBatchSampler
    reader: RowReader
    trial: TrialBatch
    notices: list[str]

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


def plan_run(request: RunRequest, earlier: RunPlan | None) -> RunPlan:
    args, dataset, runner = request.args, request.train_dataset, request.runner
    require_trainable(runner.model)
    domains, reader = read_domains(dataset, args.domain_column), RowReader(dataset, request.pipeline)
    runner.normalizes_by_domain = bool(runner.live_batchnorm) and _normalizes_by_domain(request, domains)
    trial = run_trial_batch(
        runner,
        request.declared_task,
        reader,
        dataset,
        args.device,
        _wants_to_join(args, runner),
        earlier.trial if earlier else None,
    )
    facts, task = trial.facts, TASKS.get(trial.facts.task or "", request.declared_task)
    runner.head = None if facts.head_name is None else runner.model.get_submodule(facts.head_name)
    runner.joins_domains = trial.can_join
    runner.stack = Stack.of(runner.model, facts.head_name, request.prepared.new_modules)
    freeze_all_but(args.trainable, runner.model, runner.stack)
    _check_fine_tuning(args, runner, task, trial)
    require(
        not (args.label_smoothing_factor and facts.task and not isinstance(task, Classification)),
        "label_smoothing_factor needs one class per row. Set it to 0.",
    )
    require_sound_checkpointing(runner.model, args)
    require(not args.head_dropout or runner.head, "head_dropout needs a model that ends in an nn.Linear. Set it to 0.")

    plan = _count_updates(request, domains, facts)
    _require_rows_for_batchnorm(request, plan)
    sampler = _make_sampler(request, domains, plan, reader)
    request.method.check(plan, args, request.user_callbacks)
    sampler.require_every_domain_trains(plan.updates, domains.names)
    if args.cuda_graphs:
        _check_replay(request, reader)
    _check_calibration(request, task, facts)
    validated = _check_validation(request, task)
    notices = [*doubts(args, runner, request.method, plan, validated), *idle_settings(args, runner, plan, reader)]
    modality = raw_modality(dataset, request.pipeline.collator, request.pipeline.arguments) or modality_of_model(
        runner.model
    )
    return RunPlan(
        **vars(request),
        task=task,
        modality=modality,
        plan=plan,
        domains=domains,
        sampler=sampler,
        reader=reader,
        trial=trial,
        notices=notices,
    )


def _normalizes_by_domain(request: RunRequest, domains: Domains) -> bool:
    """By default, unless a block is too small for statistics, or they would remove its label with its domain."""
    args = request.args
    if args.normalize_by_domain is not None:
        return args.normalize_by_domain
    rows = args.rows_per_domain(args.domains_per_step or len(domains.names))
    if args.join_domains is True or rows < FEWEST_ROWS_TO_NORMALIZE or len(domains.names) == 1:
        return False
    return _domain_explains(request.train_dataset, domains) < SHORTCUT_THRESHOLD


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


def _check_fine_tuning(args: DGConfig, runner: ModelRunner, task: Task, trial: TrialBatch) -> None:
    facts = trial.facts
    require(
        args.layer_decay is None or runner.stack.blocks,
        "layer_decay needs a model that is a stack of blocks. Leave it out.",
    )
    require(
        args.head_learning_rate is None or runner.stack.head,
        "head_learning_rate needs a model that ends in an nn.Linear.",
    )
    require(args.head_init != "zeros" or runner.head, "head_init=zeros needs a model that ends in an nn.Linear.")
    if args.head_init == "probe":
        facts.require_own_head("head_init=probe", "leave head_init out")
        is_decoder = (
            not facts.has_row_features
            and "attention_mask" in trial.inputs
            and "ForSequenceClassification" in type(without_adapter(runner.model)).__name__
        )
        require(
            facts.task and task.row_losses and (facts.head_gives_logits or is_decoder) and can_join([trial.inputs]),
            "head_init=probe needs one class or number per row, and logits that are the final nn.Linear's own output.",
        )


def _check_calibration(request: RunRequest, task: Task, facts: ModelFacts) -> None:
    args, model = request.args, request.runner.model
    has_validation = request.eval_dataset is not None and len(request.eval_dataset)
    for name in args.calibrating_fields:
        require(has_validation or name in ("temperature", "thresholds"), f"{name} needs validation rows. Give some.")
        require(
            facts.task and isinstance(task, RowClasses) and not args.prediction_loss_only,
            f"{name} needs a classifier's logits.",
        )
        facts.require_own_head(name, "leave it out")
    require(
        not (args.calibrate or args.temperature) or facts.head_gives_logits or not facts.has_row_features,
        f"{'calibrate' if args.calibrate else 'temperature'} needs logits that are the final nn.Linear's own output.",
    )
    require(
        not args.min_sensitivity or (isinstance(task, Classification) and request.runner.head.out_features == 2),
        "min_sensitivity needs two classes, and one for each row. Leave it out.",
    )
    if args.min_sensitivity:
        require_clear_positive(request.train_dataset, args.positive_class or stored_positive_class(model))
    deciding = next((name for name in THRESHOLD_FIELDS if getattr(args, name)), None)
    require(
        not deciding
        or (
            hasattr(model, "config")
            and isinstance(task, RowClasses)
            and task.has_thresholds(request.runner.head.out_features)
        ),
        f"{deciding} needs a Transformers model with two classes, or with several labels to a row.",
    )
    names, thresholds = label_names(model) or [], cast(dict[str, float], args.thresholds or {})
    for name in thresholds.keys() - set(names):
        raise unknown("class in thresholds:", name, names)
    require(len(thresholds) < 2 or not isinstance(task, Classification), "Of two classes, give one threshold only.")


def _check_replay(request: RunRequest, reader: RowReader) -> None:
    args, objective = request.args, request.method.objective
    reasons = {
        "it is not on a CUDA device": not cuda_graph.CudaGraph.works_on(args.device),
        "DDP's hooks cannot be captured, so it needs a single process": args.world_size > 1,
        f"the objective {objective.title} runs Python on every pass": not objective.is_plain,
        "live BatchNorm counts some passes and not others; set freeze_batchnorm": request.runner.live_batchnorm,
        "activation checkpointing saves and restores random states on the host": getattr(args, CHECKPOINTING),
        "raw text is padded to another length in each block; tokenize it to one length": reader.encoder
        and not reader.encoder.fixes_shape,
    }
    for reason, applies in reasons.items():
        if applies:
            raise refusal(reason)


def _count_updates(request: RunRequest, domains: Domains, facts: ModelFacts) -> Plan:
    args = request.args
    per_step = args.domains_per_step or len(domains.names)
    size = args.rows_per_domain(per_step)
    trained = 1 if request.method.rule.trains_on_one_block else per_step
    per_epoch = epoch_length(len(domains.ids), trained * size * args.world_size * args.gradient_accumulation_steps)
    updates = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * per_epoch)
    stack = request.runner.stack
    blocks = len(stack.blocks) - len(stack.frozen_prefix(request.runner.model))
    updates = 0 if args.trainable == "none" else updates
    rule_start = math.ceil(round(args.method_start * updates, 6))  # unrounded, 0.07 * 100 is above 7
    require(
        rule_start < max(updates, 1),
        f"method_start={args.method_start} leaves none of the {updates} updates to the step rule. Lower it.",
    )
    evaluates, explains = args.eval_strategy != "no", partial(_domain_explains, request.train_dataset, domains)
    return Plan(domains.names, per_step, size, updates, facts, evaluates, trained, blocks, rule_start, explains)


def _require_rows_for_batchnorm(request: RunRequest, plan: Plan) -> None:
    method = request.method
    joins = (
        request.runner.joins_domains
        and method.rule.takes_only_pooled_gradients
        and not method.objective.runs_blocks_apart
    )
    require(
        not plan.model.needs_two_rows or plan.per_domain_batch_size * (plan.domains_per_step if joins else 1) > 1,
        "Live BatchNorm cannot normalise a single row. Set per_domain_batch_size to 2 or more, or freeze_batchnorm.",
    )


def _make_sampler(request: RunRequest, domains: Domains, plan: Plan, reader: RowReader) -> DomainGroupedBatchSampler:
    args = request.args
    labels = read_labels(request.train_dataset) if args.class_balanced else None
    require(
        not args.class_balanced or (labels is not None and np.issubdtype(labels.dtype, np.integer)),
        "class_balanced needs a `label` column of classes. Turn it off for this task.",
    )
    options = request.method.rule.sampler_options(plan)
    if args.log_head_gradients:
        options["load_other_domains"] = True
    return DomainGroupedBatchSampler(
        domains.ids,
        plan.per_domain_batch_size,
        domains_per_step=plan.domains_per_step,
        seed=args.seed if args.data_seed is None else args.data_seed,
        rank=args.process_index,
        world_size=args.world_size,
        gradient_accumulation_steps=args.gradient_accumulation_steps,
        labels=labels,
        intervals_start=plan.rule_start,
        by_length=reader.by_length if args.sort_by_length else None,
        **options,
    )


def _check_validation(request: RunRequest, task: Task) -> list[str]:
    """The values in the validation set's domain column."""
    dataset, args = request.eval_dataset, request.args
    require(
        task.name or not args.worst_group_column, "worst_group_column needs classes, numbers or boxes. Leave it out."
    )
    if dataset is None:
        return []
    require_not_held_out(dataset, request.train_dataset, args.domain_column)
    if isinstance(dataset, Mapping):
        names = [str(name) for name in dataset]
    else:
        names = domains_or_one(dataset, args.domain_column).names
    require(
        names or args.eval_strategy == "no",
        "eval_dataset has no rows. Raise validation_fraction, or set eval_strategy to no.",
    )
    parts = list(dataset.values()) if isinstance(dataset, Mapping) else [dataset]
    column = args.worst_group_column
    groups = [name for part in parts for name in read_groups(part, column).names] if column else []
    if (wanted := args.metric_for_best_model) and not request.has_own_metrics:
        classes = class_names(request.train_dataset) or label_names(request.runner.model) or re.findall(r"\d+$", wanted)
        keys = [
            *expected_keys(
                names, task.metrics_for(classes), [name for name in classes if wanted.endswith(RECALL + name)], groups
            ),
            "eval_runtime",
        ]
        if f"eval_{wanted.removeprefix('eval_')}" not in keys:
            raise unknown("metric_for_best_model", wanted, keys)
    return [] if isinstance(dataset, Mapping) else names
