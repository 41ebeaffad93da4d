"""What is taken out of a run's record and a model's files before they are shown to others."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from huggingface_hub import ModelCard

from ...common.files import without_local_paths, write_text
from ...common.options import has_trait
from ...common.settings import LOCAL, NAMES_DATA, NAMES_FILE
from ...common.text_files import read_text
from ...common.types import Json
from ..description import model_file
from ..record import RunRecord, public_recipe

PATH_KEYS = ("_name_or_path", "name_or_path", "base_model_name_or_path")
LOCAL_MODEL = "local_model"
BENCHMARK_SCORES = re.compile(r"^model-index:.*?^(?=\w|---)", re.MULTILINE | re.DOTALL)
"""In a card's header, where they can take a second to parse."""


def cut_paths(config: Path, hide_names: bool) -> None:
    content = json.loads(config.read_text(encoding="utf-8"))
    paths = {key: value for key, value in content.items() if key in PATH_KEYS or key.endswith("_file")}
    cut = {key: _file_name(value, LOCAL_MODEL if hide_names else None) for key, value in paths.items()}
    if cut != paths:
        write_text(config, json.dumps(content | cut, indent=2))


def _file_name(value: object, stand_in: str | None) -> object:
    """The last part of each local path, or a stand-in for it. Other values, such as a Hub id, stay."""
    if isinstance(value, list):
        return [_file_name(each, stand_in) for each in value]
    if isinstance(value, dict):
        return {_file_name(key, stand_in): each for key, each in value.items()}
    if not isinstance(value, str):
        return value
    is_local = os.path.exists(value) or value.endswith(".py") or without_local_paths(value) != value
    return (stand_in or without_local_paths(os.path.abspath(value.replace("\\", "/")))) if is_local else value


def redact(record: RunRecord, hide_names: bool) -> RunRecord:
    """The record without local paths and settings and, with `hide_names`, without any name but the classes'."""
    stand_in, base = LOCAL_MODEL if hide_names else None, record.base_model
    kept = {key: value for key, value in record.recipe.items() if not has_trait(key, LOCAL)}
    recipe = public_recipe(kept | {key: _file_name(kept[key], stand_in) for key in kept if has_trait(key, NAMES_FILE)})
    recipe |= {"dataset_name": record.dataset_source} if record.dataset_source else {}
    recipe |= {"task": record.task} if hide_names and "task" in recipe else {}
    public_base = base if base and _file_name(base, LOCAL_MODEL) == base else None
    record = replace(record, recipe=recipe, base_model=public_base, license=_license_of(base))
    record = replace(record, fit=record.fit and record.fit | {"call": None, "notices": []})  # the limits have those
    return _without_names(record) if hide_names else record


def _without_names(record: RunRecord) -> RunRecord:
    scored = (domain for by_domain in record.scores.values() for domain in by_domain)
    everyone = dict.fromkeys([*record.source_rows, *record.held_out, *scored])
    alias = {name: f"domain_{number}" for number, name in enumerate(everyone, start=1)}
    recipe = {key: value for key, value in record.recipe.items() if not has_trait(key, NAMES_DATA)}
    return replace(
        record,
        recipe=recipe | {"hide_domain_names": True},
        scores={prefix: {alias[name]: each[name] for name in each} for prefix, each in record.scores.items()},
        source_rows={alias[name]: count for name, count in record.source_rows.items()},
        held_out=[alias[name] for name in record.held_out],
        fit=record.fit and _fit_without_names(record.fit, alias),
        dataset_source=None,
        dataset_id=None,
    )


def _fit_without_names(fit: Json, alias: Mapping[str, str]) -> Json:
    def renamed(by_domain: Json) -> Json:
        return {alias.get(name, f"domain_{len(alias) + 1}"): each for name, each in by_domain.items()}

    def estimate(own: Json) -> Json:
        return {key: renamed(each) if isinstance(each, dict) else each for key, each in own.items()}

    fit = fit | {
        "estimate": estimate(fit["estimate"]),
        "adapted": fit.get("adapted") and estimate(fit["adapted"]),
        "held_out_estimate": fit["held_out_estimate"] and estimate(fit["held_out_estimate"]),
        "relabelled": [each | {"domain": alias.get(each["domain"])} for each in fit["relabelled"]],
        "verdict": None,
        "held_out": renamed(fit["held_out"]),
        "leaderboard": [each | {"domains": renamed(each["domains"]), "recipe": {}} for each in fit["leaderboard"]],
    }
    # A candidate is named after its model, which is a Hub id or a folder.
    names = [*(each["name"] for each in fit["leaderboard"]), *fit["not_tried"]]
    models = dict.fromkeys(name.rpartition(": ")[0] for name in names if ": " in name)
    text = json.dumps(fit)
    for number, folder in enumerate((each for each in models if "/" not in each), start=1):
        text = text.replace(json.dumps(f"{folder}: ")[1:-1], f"{LOCAL_MODEL}_{number}: ")
    return dict(json.loads(text))


def _license_of(base_model: str | None) -> dict[str, str]:
    if not base_model:
        return {}
    try:
        if not (path := model_file(base_model, "README.md")):
            return {}
        card = ModelCard(BENCHMARK_SCORES.sub("", read_text(path), 1), ignore_metadata_errors=True)
    except Exception:  # a broken card, or no network: the licence is then unknown
        return {}
    terms = {key: value for key in ("license", "license_name", "license_link") if (value := card.data.get(key))}
    link = str(terms.pop("license_link", ""))
    # A link to a file beside the base model's card would lead nowhere from ours.
    if link and "://" not in link and not os.path.isdir(base_model):
        terms["license_link"] = f"https://huggingface.co/{base_model}/blob/main/{link}"
    elif link.startswith("http"):
        terms["license_link"] = link
    return terms
