"""Telling reports which finished jobs a changed sweep file has left behind."""

from pathlib import Path

from ..common.files import write_json
from ..common.options import has_trait
from ..common.recipe_files import read_mapping
from ..common.settings import BOOKKEEPING
from ..common.types import Fields
from ..reports.record import public_recipe
from ..reports.store import INDEX_NAME, read_index
from .jobs import JOB_FILE, Job, Sweep


def write_index(sweep: Sweep) -> None:
    """Jobs of other rows, seeds or fixed settings stay in the report. Other trials of a present row do not."""
    index = read_index(sweep.output_dir)
    present = {_key(job.folder): job for job in sweep.jobs}
    cells: dict[tuple[object, ...], Job] = {_cell(job.fields): job for job in sweep.jobs}
    superseded = set(index["superseded"])
    for row_folder in {job.folder.parent for job in sweep.jobs}:
        for path in row_folder.glob(f"*/{JOB_FILE}"):
            if _key(path.parent) not in present:
                old = read_mapping(path)
                if "sweep_job" in old and (job := cells.get(_cell(old))) and _differ_only_in_search(old, job.fields):
                    superseded.add(_key(path.parent))
    places = {key: public_recipe(job.fields)["sweep_job"] for key, job in present.items()}
    index |= {"jobs": index["jobs"] | places, "superseded": sorted(superseded - present.keys())}
    write_json(sweep.output_dir / INDEX_NAME, index)


def _key(folder: Path) -> str:
    return "/".join(folder.parts[-2:])


def _cell(job_fields: Fields) -> tuple[object, ...]:
    return job_fields["sweep_job"]["name"], job_fields["seed"], *job_fields["test_domain"]


def _differ_only_in_search(first: Fields, second: Fields) -> bool:
    searched = {key for each in (first, second) for key in each["sweep_job"]["searched"]}

    def fixed(job_fields: Fields) -> Fields:
        flat: Fields = {}
        for key, value in job_fields.items():
            if key not in searched and (key.startswith("dataset_") or not has_trait(key, BOOKKEEPING)):
                is_nested = isinstance(value, dict)
                flat |= {f"{key}.{inner}": item for inner, item in value.items()} if is_nested else {key: value}
        return {key: value for key, value in flat.items() if key not in searched}

    return fixed(first) == fixed(second)
