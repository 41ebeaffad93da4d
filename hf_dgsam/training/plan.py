"""Working out, and checking, everything about a run that can be known before its first update."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from accelerate.utils import send_to_device

from ..common.randomness import forked_random
from ..data.columns import Domains, fingerprint, read_domains, read_labels
from ..data.provenance import read_notes
from ..engine.part import Plan
from ..errors import UsageError, require, unknown
from ..evaluation.metrics import expected_keys
from ..inputs.collate import RowReader
from ..inputs.prepare import require_trainable
from ..inputs.sampler import DomainGroupedBatchSampler, epoch_length
from ..models.facts import probe
from ..models.forward import Task

if TYPE_CHECKING:
    from ..trainer import DGTrainer

logger = logging.getLogger(__name__)

PROBE_ROWS = 4
ADAPTER_SETTINGS = ("r", "lora_alpha", "lora_dropout", "use_rslora")
# Changing one of these in mid-run would give a model that neither the old nor the new settings describe.
FIXED_FOR_A_RUN = (
    *("seed", "data_seed", "world_size", "gradient_accumulation_steps", "class_balanced", "head_dropout"),
    *(
        "warm_start_steps",
        "learning_rate",
        "weight_decay",
        "coupled_weight_decay",
        "max_grad_norm",
        "lr_scheduler_type",
    ),
    *("warmup_steps", "label_smoothing_factor", "random_crop", "random_flip", "random_color", "max_length"),
    *("adam_beta1", "adam_beta2", "adam_epsilon"),
)


@dataclass
class Setup:
    plan: Plan
    domains: Domains
    sampler: DomainGroupedBatchSampler
    reader: RowReader
    task: Task
    probe_inputs: Any
    probe_rows: int

    def signature(self, trainer: "DGTrainer") -> dict[str, Any]:
        """What a checkpoint must share with this run to be resumed."""
        args, averaging = trainer.args, trainer.method.averaging
        images, validation = trainer.preparation.images, trainer.eval_dataset
        adapter = getattr(trainer.model, "active_peft_config", None)
        by_domain = validation is not None and not isinstance(validation, Mapping)
        return {
            **trainer.method.describe(),
            **{name: getattr(args, name) for name in FIXED_FOR_A_RUN},
            "lr_scheduler_kwargs": args.lr_scheduler_kwargs or None,
            "base model's weights": trainer.prepared.base_weights,
            "adapter": {key: getattr(adapter, key) for key in ADAPTER_SETTINGS if hasattr(adapter, key)},
            "optim": args.optim.value.removesuffix("_fused"),
            "source domains": self.domains.counts(),
            "training data": fingerprint(trainer.train_dataset, self.domains),
            "validation data": fingerprint(validation, read_domains(validation, args.domain_column))
            if by_domain
            else None,
            "per_domain_batch_size": self.plan.per_domain_batch_size,
            "domains_per_step": self.plan.domains_per_step,
            "intervals": self.sampler.intervals,
            "freeze_batchnorm": self.task.freeze_batchnorm,
            "image_size": images.format.size if images else None,
            # A run may be extended, unless its length decides when averaging starts.
            "max_steps": self.plan.updates if 0 < getattr(averaging, "start", 0) < 1 else None,
        }


def set_up(trainer: "DGTrainer", freeze_batchnorm: bool, user_callbacks: list[Any]) -> Setup:
    args, dataset, method = trainer.args, trainer.train_dataset, trainer.method
    require_trainable(trainer.model)
    _check_checkpointing(trainer)
    domains, labels = read_domains(dataset, args.domain_column), read_labels(dataset)
    reader = RowReader(dataset, trainer.preparation)
    label_key = trainer.label_names[0] if trainer.label_names else "labels"
    task = Task(
        trainer.model,
        trainer.loss_and_outputs,
        label_key,
        trainer.compute_loss_func,
        args.label_smoothing_factor,
        freeze_batchnorm,
    )
    rows = _varied_rows(len(dataset), labels)
    with forked_random(args.device):
        try:
            inputs = send_to_device(dict(reader.read_finished(rows)), args.device)
            facts = probe(task, inputs)
        except UsageError:
            raise
        except (IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise UsageError(
                f"The model could not compute a loss on {len(rows)} training rows ({type(error).__name__}: {error}). "
                "Check that the columns, the collator and image_size suit its forward method."
            ) from error
    task.head = None if facts.head_name is None else trainer.model.get_submodule(facts.head_name)
    task.joins_domains = bool(task.live_batchnorm) and facts.loss_follows_from_logits
    if task.live_batchnorm and not task.joins_domains:
        logger.warning(
            "With this loss, live BatchNorm normalises each domain's block by itself. Consider freeze_batchnorm."
        )
    require(not args.head_dropout or task.head, "head_dropout needs a model that ends in an nn.Linear. Set it to 0.")
    require(
        not args.class_balanced or (labels is not None and np.issubdtype(labels.dtype, np.integer)),
        "class_balanced needs a `label` column of classes. Turn it off for this task.",
    )

    per_step = args.domains_per_step or len(domains.names)
    size = args.rows_per_domain(per_step)
    trained = 1 if method.rule.one_domain_at_a_time else per_step
    per_epoch = epoch_length(len(dataset), trained * size * args.world_size * args.gradient_accumulation_steps)
    updates = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * per_epoch)
    plan = Plan(domains.names, per_step, size, updates, facts, args.eval_strategy != "no")
    options = method.rule.sampler_options(plan)
    if args.log_head_gradients:
        options["load_other_domains"] = True
    sampler = DomainGroupedBatchSampler(
        domains.ids,
        size,
        domains_per_step=per_step,
        seed=args.seed if args.data_seed is None else args.data_seed,
        rank=args.process_index,
        world_size=args.world_size,
        gradient_accumulation_steps=args.gradient_accumulation_steps,
        labels=labels if args.class_balanced else None,
        **options,
    )
    method.check(plan, args, user_callbacks)
    sampler.require_every_domain_trains(updates, domains.names)
    _check_validation(trainer, plan)
    if args.device.type == "cuda" and args.world_size == 1 and torch.cuda.device_count() > 1:
        logger.warning(
            "Training on one of %d GPUs. Start with `accelerate launch` to use all.", torch.cuda.device_count()
        )
    return Setup(plan, domains, sampler, reader, task, inputs, len(rows))


def _check_checkpointing(trainer: "DGTrainer") -> None:
    options = trainer.args.gradient_checkpointing and trainer.args.gradient_checkpointing_kwargs
    require(
        not (options and options.get("use_reentrant")) or next(trainer.model.parameters()).requires_grad,
        "Reentrant checkpointing gives no gradient to the layers behind a frozen one, such as LoRA's. "
        "Set use_reentrant to false.",
    )


def _varied_rows(rows: int, labels: np.ndarray | None) -> list[int]:
    """Of several classes, because a class-weighted loss looks like a plain one on a single class."""
    if labels is None or len(firsts := np.unique(labels, return_index=True)[1]) < 2:
        firsts = np.arange(rows)
    return firsts[np.unique(np.linspace(0, len(firsts) - 1, PROBE_ROWS, dtype=int))].tolist()


def require_not_held_out(dataset: Any) -> None:
    parts = dataset.values() if isinstance(dataset, Mapping) else [dataset]
    require(
        not any(read_notes(part).get("is_held_out") for part in parts),
        "This is the held-out split, which must influence no choice. Validate on splits['validation'], and score the "
        'held-out split with evaluate(splits["test"], metric_key_prefix="test").',
    )


def require_unseen(dataset: Any, source_domains: list[str]) -> None:
    notes = read_notes(dataset)
    seen = [name for name in notes["held_out"] if name in source_domains] if notes.get("is_held_out") else []
    require(
        not seen,
        f"This is the held-out split, but {seen} is in train_dataset. Train on splits['train'] of the same split.",
    )


def _check_validation(trainer: "DGTrainer", plan: Plan) -> None:
    dataset, args = trainer.eval_dataset, trainer.args
    if dataset is None:
        return
    require_not_held_out(dataset)
    if isinstance(dataset, Mapping):
        names = [str(name) for name in dataset]
    else:
        names = read_domains(dataset, args.domain_column).names
        leaked = [name for name in read_notes(trainer.train_dataset).get("held_out", []) if name in names]
        require(not leaked, f"eval_dataset has rows of the held-out {leaked}. Validate on splits['validation'].")
        if unseen := [name for name in names if name not in plan.domains]:
            logger.warning("eval_dataset holds %s, which do not train. Scores on them are not held-out scores.", unseen)
    require(
        names or not plan.evaluates, "eval_dataset has no rows. Raise validation_fraction, or set eval_strategy to no."
    )
    if (wanted := args.metric_for_best_model) and trainer.compute_metrics is None:
        keys = [*expected_keys(names, plan.model.task), "eval_runtime"]
        if f"eval_{wanted.removeprefix('eval_')}" not in keys:
            raise unknown("metric_for_best_model", wanted, keys)
