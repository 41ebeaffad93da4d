"""What a trainer says about its run: the resolved recipe and the results."""

import json
from typing import TYPE_CHECKING, Any

from ..data.provenance import read_notes
from ..evaluation.metrics import flatten

if TYPE_CHECKING:
    from ..trainer import DGTrainer


def resolved_recipe(trainer: "DGTrainer") -> dict[str, Any]:
    """Everything the user set, and every choice that was left to us, as the fields of a recipe."""
    notes, plan, images = read_notes(trainer.train_dataset), trainer.setup.plan, trainer.preparation.images
    method = trainer.method.describe()
    recipe = {
        "model_name_or_path": trainer.prepared.base_model,
        "dataset_name": notes.get("source"),
        "test_domain": notes.get("held_out"),
        **trainer.args.changed_fields(),
        **trainer.run_fields,
        **method,
        "rho": method["method_kwargs"].pop("rho", None),
        "seed": trainer.args.seed,
        "per_domain_batch_size": plan.per_domain_batch_size,
        "freeze_batchnorm": trainer.setup.task.freeze_batchnorm,
        "image_size": images.format.size if images else None,
    }
    return json.loads(
        json.dumps({key: value for key, value in recipe.items() if value not in (None, {}, [])}, default=str)
    )


def flat_results(scores: dict[str, Any]) -> dict[str, Any]:
    return {key: value for prefix, by_domain in scores.items() for key, value in flatten(by_domain, prefix).items()}


def how_chosen(trainer: "DGTrainer") -> str:
    """Which weights the finished model holds."""
    averaging, state = trainer.method.averaging, trainer.state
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
    if trainer.args.load_best_model_at_end and state.best_model_checkpoint:
        return (
            f"The checkpoint with the best validation score, at update {state.best_global_step} of {state.global_step}."
        )
    return f"{last}."
