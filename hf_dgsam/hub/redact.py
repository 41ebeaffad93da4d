"""Deciding what of a run may be published."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import ModelCard

from ..common.files import without_local_paths
from ..data.provenance import read_notes
from ..models.export import is_peft_model
from ..models.loading import label_names
from ..results.record import how_chosen, resolved_recipe
from .card import PublicRun

if TYPE_CHECKING:
    from ..trainer import DGTrainer

# They concern one machine or one account, and would get in the way of a reproduction.
LOCAL_FIELDS = (
    "output_dir",
    "data_dir",
    "push_to_hub",
    "hub_",
    "run_name",
    "project",
    "trackio_",
    "report_to",
    "sweep_job",
    "use_cpu",
    "disable_tqdm",
)
NAMING_FIELDS = ("dataset_name", "dataset_config_name", "test_domain", "metric_for_best_model")


def public_run(trainer: "DGTrainer", repo_id: str) -> PublicRun:
    full = resolved_recipe(trainer)
    recipe = without_local_paths({key: value for key, value in full.items() if not key.startswith(LOCAL_FIELDS)})
    notes, rows = read_notes(trainer.train_dataset), trainer.setup.domains.counts()
    held_out = list(
        dict.fromkeys([*full.get("test_domain", []), *(d for d in trainer.scores.get("test", {}) if d not in rows)])
    )
    scores, dataset_id = dict(trainer.scores), notes.get("hub_id")
    if "source" in notes:
        recipe["dataset_name"] = notes["source"]
    if trainer.args.hide_domain_names:
        everyone = dict.fromkeys([*rows, *held_out, *(domain for by_domain in scores.values() for domain in by_domain)])
        alias = {name: f"domain_{number}" for number, name in enumerate(everyone, start=1)}
        scores = {prefix: {alias[name]: values for name, values in each.items()} for prefix, each in scores.items()}
        rows, held_out = {alias[name]: count for name, count in rows.items()}, [alias[name] for name in held_out]
        recipe, dataset_id = {key: value for key, value in recipe.items() if key not in NAMING_FIELDS}, None

    model = trainer.model.get_base_model() if is_peft_model(trainer.model) else trainer.model
    tags = {"ForImageClassification": "image-classification", "ForSequenceClassification": "text-classification"}
    base = trainer.prepared.base_model
    regression = trainer.setup.plan.model.task == "regression"
    return PublicRun(
        repo_id=repo_id,
        recipe=recipe,
        scores=scores,
        source_rows=rows,
        held_out=held_out,
        updates=trainer.state.global_step,
        devices=trainer.args.world_size,
        weights=how_chosen(trainer),
        citations=[part.citation for part in trainer.method.parts if part.citation],
        labels=None if regression else label_names(model) or None,
        pipeline_tag=next((tag for suffix, tag in tags.items() if suffix in type(model).__name__), None),
        regression=regression,
        base_model=base if base and not os.path.exists(base) else None,
        license=_license_of(base),
        dataset_id=dataset_id,
        is_adapter=is_peft_model(trainer.model) and not trainer.args.merge_adapter,
        made_by_recipe=bool(trainer.run_fields),
    )


def _license_of(base_model: str | None) -> Any:
    if not base_model:
        return None
    try:
        source = Path(base_model, "README.md") if os.path.isdir(base_model) else base_model
        return ModelCard.load(source, ignore_metadata_errors=True).data.get("license")
    except Exception:  # no card, a broken one, or no network: the licence is then unknown
        return None
