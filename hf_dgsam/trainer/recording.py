"""Making a `RunRecord` from a run's plan and its outcome."""

import json
from collections.abc import Collection, Mapping

from transformers import TrainerState

from ..common.types import Fields
from ..data.tables.provenance import read_provenance
from ..metrics.summaries import Scores, stated_direction
from ..models.adapters import is_peft_model, without_adapter
from ..models.families import pipeline_tag_of
from ..models.labels import label_names, stored_positive_class, stored_thresholds
from ..models.vision import array_channels
from ..reports.record import RunRecord
from .plan import RunPlan


def record_run(
    run: RunPlan,
    state: TrainerState,
    scores: Mapping[str, Scores],
    guessing: Collection[str],
    chosen: Mapping[str, float],
    run_fields: Fields,
) -> RunRecord:
    """`guessing` holds the prefixes whose scores are at chance; `run_fields`, the fields that `DGConfig` lacks."""
    model, provenance, rows = run.runner.model, read_provenance(run.train_dataset), run.domains.counts()
    recipe, unwrapped = _resolved_recipe(run, run_fields), without_adapter(model)
    task, modality = run.task, run.modality
    architecture, other_tag = modality and task.model.architecture(modality), pipeline_tag_of(unwrapped)
    is_known = architecture and (
        other_tag == architecture.pipeline_tag if other_tag else architecture.suffix in type(unwrapped).__name__
    )
    unseen = [name for name in scores.get("test", {}) if name not in rows]
    at_chance = [guessing_warning(prefix) for prefix in scores if prefix in guessing]
    return RunRecord(
        recipe=recipe,
        made_by_recipe=bool(run_fields),
        scores=dict(scores),
        source_rows=rows,
        held_out=list(dict.fromkeys([*recipe.get("test_domain", []), *unseen])),
        updates=state.global_step,
        devices=run.args.world_size,
        weights=_describe_weights(run, state),
        averaging=run.method.averaging.outcome if run.method.averaging else None,
        citations=[part.citation for part in run.method.parts if part.citation],
        labels=(label_names(unwrapped) or None) if task.labels.are_classes else None,
        pipeline_tag=architecture.pipeline_tag if architecture and is_known else other_tag,
        task=task.name,
        modality=modality.name if modality and (is_known or not other_tag) else None,
        is_adapter=is_peft_model(model) and not run.args.merge_adapter,
        base_model=run.prepared.base_model,
        base_weights=run.prepared.base_weights,
        dataset_source=provenance.get("source"),
        dataset_id=provenance.get("hub_id"),
        warnings=[*provenance.get("warnings", []), *at_chance],
        chosen=dict(chosen),
        channels=array_channels(model),
        thresholds=stored_thresholds(model),
        positive_class=run.args.positive_class or stored_positive_class(model),
        stated_direction=stated_direction(run.args.metric_for_best_model, run.args.greater_is_better),
    )


def _resolved_recipe(run: RunPlan, run_fields: Fields) -> Fields:
    provenance, method = read_provenance(run.train_dataset), run.method.describe()
    recipe = {
        "model_name_or_path": run.prepared.base_model,
        "dataset_name": provenance.get("source"),
        "test_domain": [name for name in provenance.get("held_out", []) if name not in run.plan.domains],
        **run.args.changed_fields(),
        **run.args.precision_fields(),
        **run_fields,
        **method,
        "rho": method["method_kwargs"].pop("rho", None),
        "seed": run.args.seed,
        "per_domain_batch_size": run.plan.per_domain_batch_size,
        "freeze_batchnorm": run.runner.freeze_batchnorm,
        "normalize_by_domain": run.runner.normalizes_by_domain if run.runner.live_batchnorm else None,
        "image_size": run.image_size,
    }
    stated = {key: value for key, value in recipe.items() if value not in (None, {}, [])}
    return json.loads(json.dumps(stated, default=str))


def _describe_weights(run: RunPlan, state: TrainerState) -> str:
    if not run.plan.updates and run.args.head_init == "random":
        fitted = run.args.calibrate or run.args.choose_thresholds or run.args.min_sensitivity
        return f"The saved weights, calibrated {'on the validation rows' if fitted else 'as the recipe says'}."
    if not run.plan.updates:
        head = "linear probe as the head" if run.args.head_init == "probe" else "zero-shot head"
        return f"The pretrained weights, with a {head}."
    trained, mix = _describe_trained_weights(run, state), run.method.interpolation
    return f"{trained} They count {mix.share} in a mix with the starting weights." if mix else trained


def _describe_trained_weights(run: RunPlan, state: TrainerState) -> str:
    averaging = run.method.averaging
    last = f"The weights after the last update ({state.global_step})"
    if averaging and averaging.outcome.get("applied"):
        note = f"; {averaging.outcome['note']}" if averaging.outcome["note"] else ""
        unit = "segments" if averaging.name == "swad" else "updates"
        return (
            f"The {averaging.title.upper()} average of {averaging.outcome['count']} {unit}, in a run of "
            f"{state.global_step} updates{note}."
        )
    if averaging and averaging.outcome:
        return f"{last}. Nothing was averaged: {averaging.outcome['note']}."
    if run.args.load_best_model_at_end and state.best_model_checkpoint:
        return (
            f"The checkpoint with the best validation score, at update {state.best_global_step} of {state.global_step}."
        )
    return f"{last}."


def guessing_warning(prefix: str) -> str:
    rows = "validation" if prefix.startswith("eval") else prefix
    return (
        f"On the {rows} rows the model is no better than guessing, or than one constant answer. Try a lower "
        "learning_rate, more updates, warm_start_steps, or the model's own image_size."
    )
