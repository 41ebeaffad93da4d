"""`fit` itself: its arguments, and the order of its steps."""

import logging
import math
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import fields, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import torch
from datasets import Dataset

from ..common.files import remove, replacing
from ..common.options import SETTINGS, DataOptions
from ..common.recipe_files import read_mapping
from ..common.settings import Setting
from ..common.types import Fields, Json
from ..data.contents import digest_of_contents, fingerprint
from ..data.source_labels import as_sources_define_it
from ..data.sources import Source, load_data
from ..data.splits import splits_row_by_row
from ..data.tables.columns import read_domains
from ..data.tables.provenance import read_provenance
from ..errors import NonFiniteError, UsageError, require, unknown
from ..modalities.pixels.decoded import keeping_decoded_images
from ..reports.description import read_description, write_description
from ..reports.hub.publish import Destination, open_repository
from ..reports.store import WORK_FOLDER
from ..sweeps.launching import LAUNCHERS, worker_slots
from ..trainer.output_dir import RunFolder
from ..trainer.resume import claimed
from ..trainer.runs.recipe import build_recipe, check_fields
from .answers import describe_call
from .delivery import RECORD_FILE, deliver, push, read_record
from .devices import accelerator
from .problem import MOST_FOLDS, Problem
from .result import FitResult
from .rules import CALIBRATION, derive_recipes, users_fields
from .runs import RUNS_FOLDER, Runs, digest, file_stamps
from .schedule import STATE_FILE, Clock, State, parse_time_limit
from .search import PROBE_SHARE, RECIPE_FILE, Search
from .summary import read_summary

logger = logging.getLogger(__name__)

DEFAULT_LIMIT, DATA_COPY = "30m", "data-"
OWN_FILES = (RUNS_FOLDER.name, RECIPE_FILE.name, f"{DATA_COPY}*.arrow", "*__*")
"""In the work folder. The last are an earlier release's runs."""
MEANTIME_SHARE = 0.015
"""Of the time left, the most that a model for the meantime may cost."""
DATA_FIELDS = (*(each.name for each in fields(DataOptions)), "domain_column")
DELIVERY_FIELDS = ("hub_model_id", "hub_token", "hub_private_repo", "hub_revision", "hide_domain_names")
OWN_FIELDS = (*DELIVERY_FIELDS, "overwrite_output_dir", "disable_tqdm")
REFUSED = {
    "model_name_or_path": "Give the models to try as `models`",
    "dataset_name": "Give the data as the first argument",
    "resume_from_checkpoint": "The same command continues by itself",
    "ladder": "Give `models`, a `recipe` file or fields, such as trainable=none for probes alone",
    **dict.fromkeys(
        ("sweep_job", "held_out_rows", "score_checkpoints", "split_column", "domain_ratio", "max_train_seconds"),
        "Leave it out",
    ),
}


def fit(
    dataset: Dataset | pd.DataFrame | str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    time_limit: str | float | timedelta | None = None,
    *,
    metric: str | None = None,
    models: Sequence[str | os.PathLike[str]] | str | None = None,
    test_domain: str | Sequence[str] | None = None,
    recipe: str | os.PathLike[str] | None = None,
    launcher: str = "local",
    workers: int | None = None,
    slurm: Fields | None = None,
    push_to_hub: bool = False,
    started: float | None = None,
    **recipe_fields: Any,
) -> FitResult:
    """Train a model on all source sites, and say what it will score at a new one.

    Args:
        dataset: A DataFrame, a data set from `load_domain_dataset`, or any source that `hf-dgsam train` reads.
        output_dir: It gets the model, `fit.json` and `report.html`. A call with the same one continues.
        time_limit: Such as "90s", or seconds. Default: 30 minutes or, with `max_steps`, none.
        metric: By default it follows from the task and the class balance.
        models: Hub ids or folders, the cheapest first. The first is fine-tuned, and all are probed.
        test_domain: Sites on which the finished model is scored, and which take no part in making it.
        recipe: A YAML file of fields that win over the rules, such as an edited `_fit/recipe.yaml`.
        launcher: "local", or "slurm" to send the runs to a cluster.
        workers: Runs at a time. Default: one for each local GPU.
        slurm: submitit's settings, such as `{"slurm_partition": "gpu"}`.
        push_to_hub: Upload the finished model, with its verdict on the card.
        started: The `time.monotonic()` from which the limit counts. Default: now.
        **recipe_fields: How to read the data, `hub_model_id` and the like, and fields that win over the rules.
            `max_steps`, the updates of each run, is a budget that does not depend on the machine.

    Returns:
        The verdict, the estimate and the leaderboard. The model is in `output_dir`.

    Example:
        ```python
        result = fit("my_images", output_dir="model", time_limit="30m")
        print(result.verdict)
        ```
    """
    names = [str(each) for each in ([models] if isinstance(models, str | os.PathLike) else models or [])]
    of_file, output_dir = read_mapping(Path(recipe)) if recipe else {}, Path(output_dir)
    tuned = {"model_name_or_path": str(of_file.pop("model_name_or_path"))} if "model_name_or_path" in of_file else {}
    given = _checked({"seed": 0, **of_file, **recipe_fields, "test_domain": test_domain or of_file.get("test_domain")})
    time_limit = DEFAULT_LIMIT if time_limit is None and "max_steps" not in given else time_limit
    limit = None if time_limit is None else parse_time_limit(time_limit)
    if launcher not in LAUNCHERS:
        raise unknown("launcher", launcher, LAUNCHERS)
    require(workers is None or workers > 0, "workers must be 1 or more.")
    own, data_fields = ({key: given.pop(key) for key in keys if key in given} for keys in (OWN_FIELDS, DATA_FIELDS))
    name = own.get("hub_model_id") or output_dir.absolute().name
    destination = Destination(name, own.get("hub_token"), own.get("hub_private_repo"), own.get("hub_revision"))
    typed = {key: value for key, value in (data_fields | given).items() if key in recipe_fields}
    typed.update(test_domain=given.get("test_domain"), metric=metric, models=names, recipe=recipe and str(recipe))
    call, overwrite = describe_call(dataset, output_dir, typed), own.get("overwrite_output_dir", False)
    clock, given = Clock(limit or math.inf, started, own.get("disable_tqdm", False)), given | tuned
    with closing(clock), claimed(str(output_dir), rank=0), keeping_decoded_images():
        hide_names = own.get("hide_domain_names") or read_description(str(output_dir)).hide_names
        loaded, data_fields, data_digest = _load(dataset, data_fields, output_dir)
        if names and (group := read_description(names[0]).for_further_training().find("group", loaded.column_names)):
            given.setdefault("group_column", group)
        problem = Problem(as_sources_define_it(loaded, given | data_fields), given, metric)
        data_fields.setdefault("task", problem.task.name)  # so that no fold decides it anew
        data_and_groups = digest([data_digest, None if problem.group_ids is None else problem.group_ids.tolist()])
        stamps = list(map(file_stamps, [*names, *tuned.values()]))
        new = State(data_digest, digest([data_and_groups, given, problem.metric, names, stamps]), limit)
        repo_id = open_repository(destination) if push_to_hub else None
        if not overwrite and (summary := read_summary(output_dir)) and _has_answered(summary, new, call, output_dir):
            clock.say("This fit has already finished. A longer time_limit, or overwrite_output_dir, fits anew.")
            if hide_names:
                description = replace(read_description(str(output_dir)), hide_names=True)
                with RunFolder(output_dir).publishing(guarded=True) as staging:
                    write_description(staging, description)
        else:
            state, on_slurm = _state_in(output_dir, new, overwrite), launcher == "slurm"
            # So that a bad value stops the fit before it starts:
            settings = users_fields(problem) | {key: value for key, value in given.items() if key in CALIBRATION}
            build_recipe({"model_name_or_path": "any", "dataset_name": "any", "head_init": "probe"} | settings)
            workers = workers or (MOST_FOLDS + 1 if on_slurm else len(worker_slots(None)) if accelerator(given) else 1)
            cluster = (slurm or {}) if on_slurm else None
            runs = Runs(output_dir, problem, data_fields, data_and_groups, clock, workers, cluster)
            copy = None if isinstance(dataset, str | os.PathLike) else loaded
            summary = _search(runs, state, names, copy, overwrite, call, hide_names)
        if repo_id is not None:
            push(output_dir, summary, repo_id, destination, hide_names)
    return FitResult(
        summary["leaderboard"], summary["chosen"], summary["estimate"], summary, repo_id, output_dir.absolute()
    )


def _checked(given: Fields) -> Fields:
    processes = int(os.environ.get("WORLD_SIZE", 1))
    require(processes == 1, "fit uses all local GPUs by itself. Start it without a launcher.")
    plain = {
        key: os.fspath(value) if isinstance(value, os.PathLike) else list(value) if isinstance(value, tuple) else value
        for key, value in given.items()
        if value is not None
    }
    for key in plain.keys() & REFUSED.keys():
        raise UsageError(f"fit does not take {key}. {REFUSED[key]}.")
    require(plain.get("max_steps") != 0, "max_steps must be 1 or more. For probes alone, set trainable to none.")
    for key, value in (checked := check_fields(plain)).items():
        SETTINGS.get(key, Setting()).check_range(key, value)
    return checked


def _load(source: Source, reading: Fields, output_dir: Path) -> tuple[Dataset, Fields, str]:
    """The data, the fields by which a recipe finds it, and its digest."""
    column = reading.get("domain_column", "domain")
    options = DataOptions(**{key: value for key, value in reading.items() if key != "domain_column"})
    is_loaded = not isinstance(source, str | os.PathLike) and read_provenance(source) and not reading
    dataset: Dataset = source if is_loaded else load_data(options, column, source=source)
    found = digest([fingerprint(dataset, read_domains(dataset, "domain")), digest_of_contents(dataset)])
    if isinstance(source, str | os.PathLike):
        return dataset, reading | {"dataset_name": os.fspath(source)}, found
    # The object may have been filtered since it was loaded, so only a copy can repeat the run. Files stay paths in it.
    path = (output_dir / WORK_FOLDER / f"{DATA_COPY}{found}.arrow").absolute()
    fields = {"dataset_name": str(path), "merge_names": False, "check_images": False}
    return dataset, fields | ({"independent_rows": True} if splits_row_by_row(dataset, None) else {}), found


def _store(dataset: Dataset, path: Path) -> None:
    # The writer does not close a file that it opens, and Windows replaces no open file.
    with (
        replacing(path) as temporary,
        temporary.open("wb") as file,
        pa.ipc.new_stream(file, dataset.features.arrow_schema) as writer,
    ):
        for batch in dataset.with_format("arrow").iter(1000):
            writer.write_table(batch)


def _has_answered(summary: Json, asked: State, call: Json, output_dir: Path) -> bool:
    """Whether the folder holds a finished fit with the same settings and at least this time limit."""
    is_whole = summary["finished"] and (output_dir / WORK_FOLDER / summary["refit"] / RECORD_FILE).is_file()
    if not is_whole or (summary["time_limit"] or math.inf) < (asked.time_limit or math.inf):
        return False
    if "verdict" in summary or (state := State.read(output_dir)) is None or state.data != asked.data:
        return bool(summary["request"] == asked.request)
    # An earlier release digested its request otherwise, so the arguments are compared.
    if summary["call"]:
        return bool(summary["call"]["flags"] == call["flags"])
    recipe = read_record(output_dir, summary["refit"])[0].recipe
    known = recipe | {"metric": summary["estimate"]["metric"], "models": recipe["model_name_or_path"]}
    flags = describe_call(None, output_dir, known)["flags"]
    return all(flags.get(key) == call["flags"].get(key) for key in (*call["flags"], "test_domain"))


def _state_in(output_dir: Path, new: State, overwrite: bool) -> State:
    """It changes nothing."""
    folder = RunFolder(output_dir)
    folder.require_replaceable_run()
    require(
        (output_dir / STATE_FILE).is_file() or not any((output_dir / WORK_FOLDER).glob("[!.]*")),
        f"The fit would write into your {output_dir / WORK_FOLDER}. Choose another output_dir, or move that away.",
    )
    if overwrite:
        return new
    if (state := State.read(output_dir)) is None or (folder.holds_a_model() and not folder.was_written_by_fit()):
        folder.require_no_earlier_run()
    require(
        state is None or state.data == new.data,
        f"{output_dir} holds a fit of other data. Choose another output_dir, or replace it with overwrite_output_dir.",
    )
    if state and state.format_version < new.format_version:
        logger.warning(
            "An earlier release began this fit, so it starts again. Its model stays until there is a new one."
        )
    return state if state and (state.request, state.time_limit) == (new.request, new.time_limit) else new


def _search(
    runs: Runs, state: State, models: list[str], copy: Dataset | None, overwrite: bool, call: Json, hide_names: bool
) -> Json:
    """`copy` is the data, if it is to be stored where the runs' fields say."""
    problem, clock, output_dir = runs.problem, runs.clock, runs.output_dir
    clock.charge(state.seconds)
    for notice in problem.notices:
        logger.warning(notice)
    device = accelerator(problem.given) or f"{torch.get_num_threads()} CPU thread(s)"
    clock.say(f"The task is {problem.modality.name} {problem.task.name}, judged by {problem.metric}, on {device}.")
    with clock.downloading():
        recipes = derive_recipes(problem, models)
    require(recipes.sizes or recipes.probes or recipes.failures, "This data has no probes. Leave trainable out.")
    data = Path(runs.data_fields["dataset_name"])
    if overwrite:
        ours = (path for pattern in OWN_FILES for path in (output_dir / WORK_FOLDER).glob(pattern))
        remove(path for path in ours if path.absolute() != data.absolute())
    search = Search(recipes, runs, state, bool(models))
    search.save()
    if copy is not None:
        _store(copy, data)
    search.try_probes(PROBE_SHARE * clock.limit)
    probe, has_model = search.best_probe, RunFolder(output_dir).holds_a_model()
    delivery = search.probe.final_seconds(state.probed, held_out=0) if search.probe else 0.0
    if probe and recipes.sizes and not has_model and delivery < MEANTIME_SHARE * clock.left:
        deliver(search, probe, call, hide_names, finished=False)
        clock.say(f"A usable model is in {output_dir}.")
    chosen = search.choose(search.plan_the_recipe())
    clock.say(f"Training {chosen.name} on all source sites.")
    try:
        summary = deliver(search, chosen, call, hide_names, finished=True)
    except (torch.OutOfMemoryError, NonFiniteError) as error:
        if chosen.is_probe or probe is None:
            raise
        search.give_up(chosen.name, chosen.fields["model_name_or_path"], error)
        search.why = "The last run of the better model failed."
        summary = deliver(search, search.choose(None), call, hide_names, finished=True)
    search.save()
    return summary
