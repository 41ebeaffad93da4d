"""The file `results.json` that each run leaves, and from which reports are made. docs/reference.md has its format."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from ..common.files import read_json, without_local_paths
from ..common.recipe_files import with_added_settings
from ..errors import require

Result = dict[str, Any]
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
    if (place := recipe.get("sweep_job")) and not {*place["test_domains"]} <= (
        known := {*scored, *result["rows"]["train"]}
    ):
        place["test_domains"] = [
            name for name in sorted(known) if {name, without_local_paths(name)} & {*place["test_domains"]}
        ]


def read_fit(path: Path) -> dict[str, Any]:
    return read_json(path, "Delete it, and run the same fit again.", FIT_KEYS, FORMAT_VERSION)


def read_index(sweep_folder: Path) -> dict[str, Any]:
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
