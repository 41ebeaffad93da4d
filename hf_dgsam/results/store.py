"""The file `results.json` that each run leaves, and from which reports are made. docs/sweeps.md has its format."""

import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from ..common.files import check_format, without_local_paths
from ..errors import UsageError, require

Result = dict[str, Any]
"""The content of one `results.json`."""

FORMAT_VERSION = 1
FILE_NAME = "results.json"
KEYS = ("recipe", "data", "rows", "history", "final", "averaging")
INDEX_NAME = "_sweep.json"
"""In a sweep's folder: its present `jobs`, each with its place in the sweep, and the `superseded` ones."""


def read_result(path: Path) -> Result:
    try:
        result = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {error}. Delete it, and run that job again.") from error
    require(
        isinstance(result, dict) and "format_version" in result, f"{path} is not a result of hf-dgsam. Move it away."
    )
    check_format(result, FORMAT_VERSION, path)
    require(all(key in result for key in KEYS), f"{path} is incomplete. Delete it, and run that job again.")
    _restore_cut_names(result)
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


def read_index(sweep_folder: Path) -> dict[str, Any]:
    if not (path := sweep_folder / INDEX_NAME).is_file():
        return {"format_version": FORMAT_VERSION, "jobs": {}, "superseded": []}
    index = json.loads(path.read_text(encoding="utf-8"))
    check_format(index, FORMAT_VERSION, path)
    return index


def read_results(sources: Iterable[Path]) -> list[Result]:
    paths: dict[Path, None] = {}
    for source in sources:
        found = [source] if source.is_file() else sorted(source.rglob(FILE_NAME))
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
