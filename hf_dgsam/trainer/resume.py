"""Where a call of `train` starts: afresh, or from a checkpoint of the same run."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

from accelerate.utils import broadcast_object_list
from transformers import TrainerCallback, TrainerState
from transformers.trainer_callback import ExportableState

from ..common.options import values_with_trait
from ..common.settings import FIXED
from ..common.types import Fields, Json
from ..data.contents import digest_of_contents, fingerprint
from ..data.tables.columns import domains_or_one
from ..errors import UsageError, require
from ..models.export import export_small_files
from ..models.processors import Processor
from . import checkpoints
from .output_dir import RunFolder
from .plan import RunPlan

logger = logging.getLogger(__name__)

Decision = TypeVar("Decision")
ADAPTER_SETTINGS = ("r", "lora_alpha", "lora_dropout", "use_rslora")


def signature(run: RunPlan) -> Json:
    """What a checkpoint must share with this run to be resumed."""
    args, plan, validation = run.args, run.plan, run.eval_dataset
    encoder = run.pipeline.encoder
    adapter = getattr(run.runner.model, "active_peft_config", None)
    return {
        **run.method.describe(),
        **values_with_trait(args, FIXED),
        "mixed precision": args.mixed_precision,
        "pixels": [images.mean, images.std, images.bgr] if encoder and (images := encoder.image_format) else None,
        "validation sets": {name: len(rows) for name, rows in validation.items()}
        if isinstance(validation, Mapping)
        else None,
        "world_size": args.world_size,
        "lr_scheduler_kwargs": args.lr_scheduler_kwargs or None,
        "base model's weights": run.prepared.base_weights,
        "adapter": {key: getattr(adapter, key) for key in ADAPTER_SETTINGS if hasattr(adapter, key)},
        "optim": args.optim.value.removesuffix("_fused"),
        "source domains": run.domains.counts(),
        "training data": fingerprint(run.train_dataset, run.domains),
        "training images or texts": digest_of_contents(run.train_dataset),
        "validation data": None
        if validation is None or isinstance(validation, Mapping)
        else fingerprint(validation, domains_or_one(validation, args.domain_column)),
        "per_domain_batch_size": plan.per_domain_batch_size,
        "domains_per_step": plan.domains_per_step,
        "intervals": run.sampler.intervals,
        "freeze_batchnorm": run.runner.freeze_batchnorm,
        "normalize_by_domain": run.runner.normalizes_by_domain,
        "image_size": run.image_size,
        # A run may be extended, unless its length decides when averaging or the step rule starts.
        "max_steps": plan.updates if plan.rule_start or 0 < getattr(run.method.averaging, "start", 0) < 1 else None,
    }


def settings_kept_on_resume(run: RunPlan, resume: bool | str) -> Fields:
    """Those that the user has left open, and that the checkpoint's run resolved otherwise than this one."""
    newest = partial(checkpoints.newest_complete, Path(run.args.output_dir), quiet=True)
    checkpoint = newest()[0] if isinstance(resume, bool) else Path(resume)
    if checkpoint is None or checkpoints.find_fault(checkpoint):
        return {}
    stored, now, kept = checkpoints.stored_signature(checkpoint), run.method.describe()["method_kwargs"], {}
    if run.args.normalize_by_domain is None and stored["normalize_by_domain"] != run.runner.normalizes_by_domain:
        kept["normalize_by_domain"] = stored["normalize_by_domain"]
    given, sampling = dict(run.args.method_kwargs or {}), stored["method_kwargs"].get("sampling")  # type: ignore[arg-type]
    if "sampling" in now and "sampling" not in given and sampling not in (None, now["sampling"]):
        kept["method_kwargs"] = given | {"sampling": sampling}
    return kept


def choose_start(run: RunPlan, resume: bool | str | None, processor: Processor | None) -> Path | None:
    """The checkpoint to resume, if any, after a check that the run's files have room in `output_dir`."""
    if not (folder := RunFolder(run.args.output_dir)).holds_a_model():  # whose configuration those files would be
        folder.require_room_for(partial(export_small_files, run.runner.model, processor))
    if resume:
        return _find_checkpoint(run, resume)
    _require_room(run)
    return None


@contextmanager
def claimed(output_dir: str, rank: int) -> Iterator[None]:
    """Hold `output_dir` against other runs."""
    with ExitStack() as stack:

        def lock() -> None:
            stack.callback(RunFolder(output_dir).lock())

        on_first_rank(lock, rank)
        yield


def on_first_rank(decide: Callable[[], Decision], rank: int) -> Decision:
    """Every rank gets the first one's result or refusal, so that none looks at a folder that another is changing."""
    try:
        decision: object = decide() if rank == 0 else None
    except UsageError as error:
        decision = error
    (result,) = broadcast_object_list([decision])
    if isinstance(result, UsageError):
        raise result
    return result


def _require_room(run: RunPlan) -> None:
    """An earlier run that is to be replaced stays until this one has something to put in its place."""
    folder = RunFolder(run.args.output_dir)
    if run.args.overwrite_output_dir:
        folder.require_not_the_start(run.prepared.base_model)
    else:
        folder.require_no_earlier_run()


def _find_checkpoint(run: RunPlan, resume: bool | str) -> Path:
    output_dir = Path(run.args.output_dir)
    skipped: list[Path] = []
    if isinstance(resume, bool):
        folder, skipped = checkpoints.newest_complete(output_dir)
        if folder is None:
            raise UsageError(f"{output_dir} holds no complete checkpoint. Train without resume_from_checkpoint.")
    else:
        folder = Path(resume)
        fault = checkpoints.find_fault(folder)
        require(fault is None, f"Cannot resume from {folder}: {fault}. Give a complete checkpoint-N folder, or true.")
        if folder.resolve().parent != output_dir.resolve():
            _require_room(run)
    checkpoints.require_same_run(folder, signature(run), run.runner.model)
    step, updates = checkpoints.read_header(folder)["step"], run.plan.updates
    require(
        step <= updates,
        f"{folder} is at update {step}, beyond this run's {updates}. Raise max_steps, or use a new output_dir.",
    )
    checkpoints.set_aside(skipped)
    logger.info("Resuming from %s.", folder)
    return folder


def restore_stock_state(
    checkpoint: Path, state: TrainerState, callbacks: Sequence[TrainerCallback], needs_best: bool
) -> None:
    """Restore what `Trainer` stores but does not restore by itself."""
    for callback in callbacks:
        exported = state.stateful_callbacks.get(type(callback).__name__)
        if isinstance(callback, ExportableState) and isinstance(exported, dict):
            vars(callback).update(exported.get("attributes", {}))  # such as early stopping's patience
        elif isinstance(callback, ExportableState) and exported is None:
            state.stateful_callbacks[type(callback).__name__] = callback.state()
    if state.best_global_step:
        # The stored path is stale, or another run's, if the folder was moved or copied.
        best = checkpoint.with_name(f"checkpoint-{state.best_global_step}")
        require(
            best.is_dir() or not needs_best,
            f"The best checkpoint so far, {best}, is gone. Put it back, or turn load_best_model_at_end off.",
        )
        state.best_model_checkpoint = str(best) if best.is_dir() else None
