"""Warnings about a run that is valid, but perhaps not what the user meant."""

from collections.abc import Collection, Iterable, Iterator

import torch
from transformers import TrainerState

from ..config import DGConfig, StockDefault
from ..data.tables.columns import ONE_DOMAIN
from ..errors import first_few
from ..modalities import MODALITIES
from ..modalities.base import Encoder
from ..reports.selection import Criterion
from .plan import RunPlan

SMALLEST_BF16_RADIUS = 0.01
MANY_DOMAINS = 16


def doubts(run: RunPlan) -> Iterator[str]:
    args, runner, method, plan = run.args, run.runner, run.method, run.plan
    if runner.normalizes_by_domain:
        if args.join_domains is True:
            yield "join_domains has no effect, since blocks are normalised apart."
    elif runner.live_batchnorm and not runner.joins_domains:
        cause = "With this loss" if args.join_domains else "With join_domains off"
        yield f"{cause}, live BatchNorm normalises each domain's block by itself. Consider freeze_batchnorm."
    elif args.join_domains is True and not runner.joins_domains:
        yield "join_domains has no effect: with this model and loss, one batch would not give the blocks' mean loss."
    radii = [value for key, value in method.rule.settings().items() if key in ("rho", "rho_prime") and value]
    yield from rounded_ascents(args, radii)
    if plan.rule_start and method.rule.settings().get("scale") == "paper" and plan.domains_per_step > 1:
        yield (
            f"At method_start, DGSAM's gradient becomes {plan.domains_per_step} times as large as ERM's, and so do the "
            'steps until the optimizer adapts. Set method_kwargs={"scale": "mean"} to keep their size.'
        )
    total, rows = args.per_device_train_batch_size, plan.per_domain_batch_size
    splits_total = args.per_domain_batch_size is None and not isinstance(total, StockDefault)
    if splits_total and rows * plan.domains_per_step != total:
        yield f"per_device_train_batch_size={total} does not split evenly, so each domain gets {rows} rows."
    if plan.domains_per_step > MANY_DOMAINS and not args.domains_per_step and plan.updates:
        yield (
            f"Each update takes {rows} rows from each of {len(plan.domains)} domains, "
            f"{rows * len(plan.domains):,} in all. "
            "Set domains_per_step to 8 or so, which draws a few for each update."
        )
    if len(plan.domains) == 1:
        yield f"There is one source domain, {plan.domains[0]!r}, so {method.rule.title} has nothing to compare."
    unseen = [name for name in run.validated_domains if name not in (*plan.domains, ONE_DOMAIN)]
    if unseen:
        yield f"eval_dataset holds {first_few(unseen, 5)}, which do not train. Scores on them are not held-out scores."
    if args.device.type == "cuda" and args.world_size == 1 and torch.cuda.device_count() > 1:
        yield f"Training on one of {torch.cuda.device_count()} GPUs. Start with `accelerate launch` to use all."
    if plan.model.head_name and not plan.model.head_is_trainable and plan.model.task:
        yield (
            f"The final layer, {plan.model.head_name}, is frozen. If it is new, let it train: it holds random weights."
        )


def rounded_ascents(args: DGConfig, radii: Collection[float]) -> Iterator[str]:
    if args.mixed_precision == "bf16" and radii and min(radii) <= SMALLEST_BF16_RADIUS:
        yield f"Under bf16, an ascent of radius {min(radii)} is largely rounding noise. Use fp16 or a larger radius."


def idle_settings(run: RunPlan) -> Iterator[str]:
    """Settings that the user has changed, and that mean nothing in this run."""
    args, runner, plan, model = run.args, run.runner, run.plan, run.runner.model
    harmless = {"method": "erm", "averaging": "none"}
    given = {name for name, value in args.changed_fields().items() if value != harmless.get(name)}
    split_alike = args.per_device_train_batch_size // plan.domains_per_step == plan.per_domain_batch_size
    encoder = run.reader.encoder or Encoder()
    has_vision_config = hasattr(getattr(model, "config", None), "image_size") or hasattr(model, "timm_model")
    absent = [each for each in MODALITIES.values() if not set(each.settings) & set(encoder.settings)]
    causes: list[tuple[object, str, str]] = [
        *dict.fromkeys((True, " ".join(each.settings), f"the trainer prepares no {each.plural}") for each in absent),
        (not (encoder.image_size or has_vision_config), "image_size", "the trainer prepares no images"),
        *((True, name, cause) for name, cause in encoder.idle_settings().items()),
        (args.method == "erm", "method_start", "the step rule is ERM throughout"),
        (args.freeze_batchnorm and not runner.frozen_batchnorm, "freeze_batchnorm", "the model has no BatchNorm"),
        (args.normalize_by_domain and not runner.live_batchnorm, "normalize_by_domain", "no BatchNorm is live"),
        (not hasattr(model, "peft_config"), "merge_adapter", "there is no adapter"),
        (args.per_domain_batch_size and not split_alike, "per_device_train_batch_size", "per_domain_batch_size is set"),
        (args.max_steps > 0, "num_train_epochs", "max_steps is set"),
        (True, "train_sampling_strategy dataloader_drop_last", "every batch is whole and grouped by domain"),
        (args.eval_strategy == "no", "eval_steps eval_delay", "eval_strategy is no"),
        (args.lr_scheduler_type == "constant", "warmup_steps", "the schedule is constant, not constant_with_warmup"),
        (args.optim == "sgd", "adam_beta1 adam_beta2 adam_epsilon", "the optimizer is SGD"),
        (
            args.trainable == "none",
            "method method_start objective averaging interpolate max_steps learning_rate",
            "trainable=none makes no update",
        ),
        (args.head_init != "zero_shot", "class_prompt", "head_init is not zero_shot"),
        (args.head_init != "probe", "probe_penalty probe_rows_per_domain", "head_init is not probe"),
        (runner.loss_func, "label_smoothing_factor", "compute_loss_func gives the loss"),
    ]
    yield from no_effect(given, causes)
    yield from encoder.notices(args)


def unfinished_fitting(args: DGConfig, state: TrainerState) -> Iterator[str]:
    curve = {
        entry["step"]: {key.removeprefix("eval_"): value for key, value in entry.items()}
        for entry in state.log_history
        if "eval_loss" in entry
    }
    criterion = Criterion.of({name: getattr(args, name) for name in ("metric_for_best_model", "greater_is_better")})
    if state.global_step >= state.max_steps and criterion.is_still_improving(curve):
        yield (
            f"Source validation was still improving when the run ended, at update {state.global_step}. Train for "
            "longer: a short run understates every method, and DGSAM, SAM and SDT, which fit more slowly, the most."
        )


def no_effect(given: Collection[str], causes: Iterable[tuple[object, str, str]]) -> Iterator[str]:
    """Each cause is whether it applies, the names of the settings that it makes idle, and its wording."""
    for applies, names, cause in causes:
        if applies and (idle := [name for name in names.split() if name in given]):
            yield f"{', '.join(idle)} {'have' if idle[1:] else 'has'} no effect, since {cause}."
