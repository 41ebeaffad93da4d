"""Resolving, and checking, everything about a run that can be known before its first update."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..config import DGConfig, StockDefault
from ..data.columns import Domains, read_domains, read_labels
from ..data.rows import Rows, RowsByDomain
from ..engine import cuda_graph
from ..engine.part import Part, Plan
from ..engine.replay import refusal
from ..errors import require, unknown
from ..evaluation.metrics import expected_keys
from ..inputs.collate import InputPipeline, RowReader
from ..inputs.prepare import PreparedModel
from ..inputs.sampler import DomainGroupedBatchSampler, epoch_length
from ..models.checks import require_sound_checkpointing, require_trainable
from ..models.facts import ModelFacts
from ..models.forward import Task
from .held_out import require_clean_validation, require_not_held_out
from .method import Method
from .trial_batch import TrialBatch, run_trial_batch

SMALLEST_BF16_RADIUS = 0.01


@dataclass(frozen=True)
class RunRequest:
    """What a trainer was given."""

    args: DGConfig
    prepared: PreparedModel
    pipeline: InputPipeline
    task: Task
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
    def image_size(self) -> int | None:
        return self.pipeline.images.format.size if self.pipeline.images else None


def plan_run(request: RunRequest, earlier: RunPlan | None) -> RunPlan:
    args, dataset, task = request.args, request.train_dataset, request.task
    require_trainable(task.model)
    require_sound_checkpointing(task.model, args)
    domains, reader = read_domains(dataset, args.domain_column), RowReader(dataset, request.pipeline)
    trial = run_trial_batch(
        task, reader, dataset, args.device, _wants_to_join(args, task), earlier.trial if earlier else None
    )
    facts = trial.facts
    task.head = None if facts.head_name is None else task.model.get_submodule(facts.head_name)
    task.joins_domains = trial.can_join
    require(not args.head_dropout or task.head, "head_dropout needs a model that ends in an nn.Linear. Set it to 0.")

    plan = _count_updates(request, domains, facts)
    sampler = _make_sampler(request, domains, plan)
    request.method.check(plan, args, request.user_callbacks)
    sampler.require_every_domain_trains(plan.updates, domains.names)
    if args.cuda_graphs:
        _check_replay(request, reader)
    validated = _check_validation(request, plan)
    notices = list(_notices(request, plan, validated))
    return RunPlan(
        **vars(request), plan=plan, domains=domains, sampler=sampler, reader=reader, trial=trial, notices=notices
    )


def _wants_to_join(args: DGConfig, task: Task) -> bool:
    """One large batch keeps an accelerator busy, and lets live BatchNorm see all domains. A CPU prefers small ones."""
    if args.join_domains == "auto":
        return args.device.type != "cpu" or bool(task.live_batchnorm)
    return bool(args.join_domains)


def _check_replay(request: RunRequest, reader: RowReader) -> None:
    args, objective = request.args, request.method.objective
    reasons = {
        "it is not on a CUDA device": not cuda_graph.CudaGraph.works_on(args.device),
        "DDP's hooks cannot be captured, so it needs a single process": args.world_size > 1,
        f"the objective {objective.title} runs Python on every pass": not objective.is_plain,
        "live BatchNorm counts some passes and not others; set freeze_batchnorm": request.task.live_batchnorm,
        "activation checkpointing saves and restores random states on the host": args.gradient_checkpointing
        or getattr(args, "activation_checkpointing", False),
        "raw text is padded to another length in each block; tokenize it to one length": reader.tokenizer is not None,
    }
    for reason, applies in reasons.items():
        if applies:
            raise refusal(reason)


def _count_updates(request: RunRequest, domains: Domains, facts: ModelFacts) -> Plan:
    args = request.args
    per_step = args.domains_per_step or len(domains.names)
    size = args.rows_per_domain(per_step)
    trained = 1 if request.method.rule.one_domain_at_a_time else per_step
    per_epoch = epoch_length(len(domains.ids), trained * size * args.world_size * args.gradient_accumulation_steps)
    updates = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * per_epoch)
    return Plan(domains.names, per_step, size, updates, facts, args.eval_strategy != "no", trained)


def _make_sampler(request: RunRequest, domains: Domains, plan: Plan) -> DomainGroupedBatchSampler:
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
        **options,
    )


def _check_validation(request: RunRequest, plan: Plan) -> list[str]:
    """The domains that validate."""
    dataset, args = request.eval_dataset, request.args
    if dataset is None:
        return []
    require_not_held_out(dataset)
    if isinstance(dataset, Mapping):
        names = [str(name) for name in dataset]
    else:
        names = read_domains(dataset, args.domain_column).names
        require_clean_validation(request.train_dataset, names)
    require(
        names or not plan.evaluates, "eval_dataset has no rows. Raise validation_fraction, or set eval_strategy to no."
    )
    if (wanted := args.metric_for_best_model) and not request.has_own_metrics:
        keys = [*expected_keys(names, plan.model.task), "eval_runtime"]
        if f"eval_{wanted.removeprefix('eval_')}" not in keys:
            raise unknown("metric_for_best_model", wanted, keys)
    return names


def _notices(request: RunRequest, plan: Plan, validated: list[str]) -> Iterator[str]:
    args, task = request.args, request.task
    if task.live_batchnorm and not task.joins_domains:
        cause = "With this loss" if args.join_domains else "With join_domains off"
        yield f"{cause}, live BatchNorm normalises each domain's block by itself. Consider freeze_batchnorm."
    elif args.join_domains is True and not task.joins_domains:
        yield "join_domains has no effect: with this model and loss, one batch would not give the blocks' mean loss."
    radii = [value for key, value in request.method.rule.settings().items() if key in ("rho", "rho_prime") and value]
    if args.mixed_precision == "bf16" and radii and min(radii) <= SMALLEST_BF16_RADIUS:
        yield f"Under bf16, an ascent of radius {min(radii)} is largely rounding noise. Use fp16 or a larger radius."
    total, rows = args.per_device_train_batch_size, plan.per_domain_batch_size
    if (
        args.per_domain_batch_size is None
        and not isinstance(total, StockDefault)
        and rows * plan.domains_per_step != total
    ):
        yield f"per_device_train_batch_size={total} does not split evenly, so each domain gets {rows} rows."
    if len(plan.domains) == 1:
        yield f"There is one source domain, {plan.domains[0]!r}, so {request.method.rule.title} has nothing to compare."
    unseen = [name for name in validated if name not in plan.domains]
    if unseen and not isinstance(request.eval_dataset, Mapping):
        yield f"eval_dataset holds {unseen}, which do not train. Scores on them are not held-out scores."
    if args.device.type == "cuda" and args.world_size == 1 and torch.cuda.device_count() > 1:
        yield f"Training on one of {torch.cuda.device_count()} GPUs. Start with `accelerate launch` to use all."
