"""Deciding what of a run may be published."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard

from ..common.options import has_trait
from ..common.settings import LOCAL, NAMES_DATA
from ..results.record import RunRecord, public_recipe


def redact(record: RunRecord, hide_names: bool) -> RunRecord:
    """The record without local paths and settings and, with `hide_names`, without names of domains or data."""
    recipe = public_recipe({key: value for key, value in record.recipe.items() if not has_trait(key, LOCAL)})
    if record.dataset_source:
        recipe["dataset_name"] = record.dataset_source
    base = record.base_model
    public_base = base if base and not os.path.exists(base) else None
    if base and not public_base and "model_name_or_path" in recipe:  # a relative path names folders too
        recipe["model_name_or_path"] = Path(base).resolve().name
    record = replace(record, recipe=recipe, base_model=public_base, license=_license_of(base))
    record = replace(record, fit=record.fit and record.fit | {"call": None, "notices": []})  # the limits have those
    return _without_names(record) if hide_names else record


def _without_names(record: RunRecord) -> RunRecord:
    scored = (domain for by_domain in record.scores.values() for domain in by_domain)
    everyone = dict.fromkeys([*record.source_rows, *record.held_out, *scored])
    alias = {name: f"domain_{number}" for number, name in enumerate(everyone, start=1)}
    return replace(
        record,
        recipe={key: value for key, value in record.recipe.items() if not has_trait(key, NAMES_DATA)},
        scores={
            prefix: {alias[name]: values for name, values in each.items()} for prefix, each in record.scores.items()
        },
        source_rows={alias[name]: count for name, count in record.source_rows.items()},
        held_out=[alias[name] for name in record.held_out],
        fit=record.fit and _fit_without_names(record.fit, alias),
        dataset_source=None,
        dataset_id=None,
    )


def _fit_without_names(fit: dict[str, Any], alias: dict[str, str]) -> dict[str, Any]:
    def renamed(by_domain: dict[str, Any]) -> dict[str, Any]:
        return {alias[name]: each for name, each in by_domain.items()}

    return fit | {
        "estimate": {key: renamed(each) if isinstance(each, dict) else each for key, each in fit["estimate"].items()},
        "held_out": renamed(fit["held_out"]),
        "leaderboard": [each | {"domains": renamed(each["domains"]), "recipe": {}} for each in fit["leaderboard"]],
    }


def _license_of(base_model: str | None) -> dict[str, str]:
    if not base_model:
        return {}
    is_folder = os.path.isdir(base_model)
    try:
        card = ModelCard.load(Path(base_model, "README.md") if is_folder else base_model, ignore_metadata_errors=True)
    except Exception:  # no card, a broken one, or no network: the licence is then unknown
        return {}
    terms = {key: value for key in ("license", "license_name", "license_link") if (value := card.data.get(key))}
    # A link to a file beside the base model's card would lead nowhere from ours.
    if "://" not in (link := str(terms.pop("license_link", "://"))) and not is_folder:
        terms["license_link"] = f"https://huggingface.co/{base_model}/blob/main/{link}"
    elif link.startswith("http"):
        terms["license_link"] = link
    return terms
