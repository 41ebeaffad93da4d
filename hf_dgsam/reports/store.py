"""The files of results that runs, fits and sweeps leave. docs/reference.md has their formats."""

from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from ..common.files import read_json, without_local_paths
from ..common.recipe_files import with_added_settings
from ..common.types import Json
from ..errors import require

Result = Json
"""The content of one `results.json`."""

FORMAT_VERSION = 1
FILE_NAME = "results.json"
KEYS = ("recipe", "data", "rows", "history", "final", "averaging")
FIT_FILE = "fit.json"
FIT_KEYS = ("chosen", "estimate", "leaderboard", "finished", "refit", "request", "time_limit")
WORK_FOLDER = "_fit"
"""It holds a fit's runs, which are of samples of the data, and so belong in no table of results."""
INDEX_NAME = "_sweep.json"
"""In a sweep's folder: its present `jobs`, each with its place in the sweep, and the `superseded` ones."""
HELD_OUT_OUTPUTS, LEFT_OUT_OUTPUTS = "held_out_outputs.npz", "left_out_outputs.npz"
"""Of a run's held-out domains, and of the source domains that a fit's runs left out."""
ADAPTED_OUTPUTS = "adapted_held_out_outputs.npz"
"""Like the first, after `adapt` without labels."""
OutputsByDomain = dict[str, tuple[np.ndarray, np.ndarray]]
"""Each row's logits and labels, and never its input."""


def read_result(path: Path) -> Result:
    result = read_json(path, cure := "Delete it, and run that job again.", KEYS, FORMAT_VERSION)
    require(all(isinstance(result[key], dict) for key in ("recipe", "rows", "final")), f"{path} is damaged. {cure}")
    _restore_cut_names(result)
    result["recipe"] = with_added_settings(result["recipe"])
    return result


def _restore_cut_names(result: Result) -> None:
    """The first release cut a domain's name in the recipe if it looked like a path. The scores have it whole."""
    recipe, scored = result["recipe"], sorted(result["final"]["test"] or ())
    if scored != recipe.get("test_domain") and without_local_paths(scored) == recipe.get("test_domain"):
        recipe["test_domain"] = scored
    if place := recipe.get("sweep_job"):
        listed, known = set(place["test_domains"]), {*scored, *result["rows"]["train"]}
        if not listed <= known:
            place["test_domains"] = [name for name in sorted(known) if {name, without_local_paths(name)} & listed]


def read_fit(path: Path) -> Json:
    return read_json(path, "Delete it, and run the same fit again.", FIT_KEYS, FORMAT_VERSION)


def read_index(sweep_folder: Path) -> Json:
    if not (path := sweep_folder / INDEX_NAME).is_file():
        return {"format_version": FORMAT_VERSION, "jobs": {}, "superseded": []}
    return read_json(path, "Delete it, and run the sweep again.", ("jobs", "superseded"), FORMAT_VERSION)


def read_results(sources: Iterable[Path]) -> list[Result]:
    paths: dict[Path, None] = {}
    for source in sources:
        found = [source] if source.is_file() else sorted(source.rglob(FILE_NAME))
        found = [path for path in found if WORK_FOLDER not in path.relative_to(source).parts]
        require(found, f"There is no {FILE_NAME} in {source}. Give the folder of a finished run or of a sweep.")
        paths |= dict.fromkeys(path.resolve() for path in found)
    results, index_of = [], cache(read_index)
    for path in paths:
        index, job = index_of(path.parent.parent.parent), "/".join(path.parts[-3:-1])
        if job not in index["superseded"] or len(paths) == 1:
            results.append(result := read_result(path))
            if job in index["jobs"]:  # the sweep may have gained or lost trials since
                result["recipe"]["sweep_job"] = index["jobs"][job]
    return results


def write_outputs(path: Path, outputs: OutputsByDomain, groups: Sequence[np.ndarray] = ()) -> None:
    logits, labels = (np.concatenate(each) for each in zip(*outputs.values(), strict=True))
    domains = np.repeat(list(outputs), [len(own) for own, _ in outputs.values()])
    numbers: Json = {"groups": np.concatenate(groups)} if groups else {}
    np.savez_compressed(path, logits=logits, labels=labels, domains=domains, **numbers)


def read_outputs(path: Path) -> OutputsByDomain:
    with np.load(path) as file:
        logits, labels, domains = (file[key] for key in ("logits", "labels", "domains"))
    return {str(name): (logits[domains == name], labels[domains == name]) for name in np.unique(domains)}
