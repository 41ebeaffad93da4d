"""`fit` itself: its arguments, and the order of its steps."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import fields
from datetime import timedelta
from pathlib import Path
from typing import Any

import datasets
import pandas as pd
import pyarrow as pa
import torch

from ...common.files import remove, replacing
from ...common.options import SETTINGS, DataOptions
from ...common.recipe_files import Fields
from ...common.settings import Setting
from ...data.contents import digest_of_contents, fingerprint
from ...data.source_labels import as_sources_define_it
from ...data.sources import Source, load_data
from ...errors import UsageError, require
from ...hub.publish import Destination, open_repository
from ...modalities.pixels.decoded import keeping_decoded_images
from ...models.loading import settings_digest
from ...results.description import read_description
from ...results.store import WORK_FOLDER
from ...tables.columns import read_domains
from ...tables.provenance import read_provenance
from ...training.output_dir import RunFolder
from ...training.resume import claimed
from ..run.recipe import check_fields
from .call import describe_call
from .clock import Clock, parse_time_limit
from .delivery import Delivery, Summary, deliver, has_answered, hide_names_from_now_on, push, read_summary
from .final import final_for_the_time_left, final_so_far
from .findings import describe_plan
from .ladder import DEFAULT_LADDER, read_ladder
from .planning import Planner, uses_gpu
from .problem import look_at
from .result import FitResult
from .runs import Runs
from .search import Search
from .state import STATE_FILE, State

logger = logging.getLogger(__name__)

DATA_COPY = "data-"
LONG_WAIT = 120
"""Seconds. With less left, a model for the meantime is not worth its refit."""
DATA_FIELDS = (*(each.name for each in fields(DataOptions)), "domain_column")
DELIVERY_FIELDS = ("hub_model_id", "hub_token", "hub_private_repo", "hub_revision", "hide_domain_names")
OWN_FIELDS = (*DELIVERY_FIELDS, "overwrite_output_dir", "disable_tqdm")
NOT_FOR_CANDIDATES = ("test_domain", "skip_domain", "min_sensitivity")
REFUSED = {
    "model_name_or_path": "Give the models to try as `models`",
    "dataset_name": "Give the data as the first argument",
    "resume_from_checkpoint": "The same command continues by itself",
    **dict.fromkeys(
        ("method", "trainable", "head_init"), "It is among what fit compares. To change that, give a ladder"
    ),
    **dict.fromkeys(
        ("sweep_job", "held_out_rows", "score_checkpoints", "split_column", "domain_ratio"), "Leave it out"
    ),
}


def fit(
    dataset: datasets.Dataset | pd.DataFrame | str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    time_limit: str | float | timedelta = "30m",
    *,
    metric: str | None = None,
    models: Sequence[str | os.PathLike[str]] | str | None = None,
    test_domain: str | Sequence[str] | None = None,
    ladder: str | os.PathLike[str] | None = None,
    push_to_hub: bool = False,
    started: float | None = None,
    **recipe_fields: Any,
) -> FitResult:
    """Choose a model for a new domain, refit it on all source domains, and say what to expect of it.

    Args:
        dataset: A DataFrame, a data set from `load_domain_dataset`, or any source that `hf-dgsam train` reads.
        output_dir: It gets the model, `fit.json` and `report.html`. A call with the same one continues.
        time_limit: Such as "30m", or seconds. It covers the whole call, but for slow downloads.
        metric: By default it follows from the task and the class balance.
        models: Hub ids or folders, the cheapest first, in the place of the ladder's.
        test_domain: Domains on which the finished model is scored, and which influence nothing.
        ladder: A YAML file of candidates, in the place of the default one.
        started: The `time.monotonic()` from which the limit counts. Default: now.
        push_to_hub: Upload the finished model, with its estimate on the card.
        **recipe_fields: How to read the data, `hub_model_id` and the like, and fields for every candidate.

    Returns:
        The leaderboard, the choice and the estimate. The model is in `output_dir`.

    Example:
        ```python
        result = fit("my_images", output_dir="model", time_limit="30m")
        print(result.chosen, result.estimate["mean"])
        ```
    """
    limit, output_dir = parse_time_limit(time_limit), Path(output_dir)
    given = _checked({"seed": 0, **recipe_fields, "test_domain": test_domain})
    own, data_fields = ({key: given.pop(key) for key in keys if key in given} for keys in (OWN_FIELDS, DATA_FIELDS))
    names = [str(each) for each in ([models] if isinstance(models, str | os.PathLike) else models or [])]
    name = own.get("hub_model_id") or output_dir.absolute().name
    destination = Destination(name, own.get("hub_token"), own.get("hub_private_repo"), own.get("hub_revision"))
    typed = {key: value for key, value in (data_fields | given).items() if key in recipe_fields}
    chosen_by = {
        "test_domain": given.get("test_domain"),
        "metric": metric,
        "models": names,
        "ladder": ladder and str(ladder),
    }
    call = describe_call(dataset, output_dir, typed | chosen_by)
    hide_names, clock = own.get("hide_domain_names", False), Clock(limit, started, own.get("disable_tqdm", False))
    with closing(clock), claimed(str(output_dir), rank=0), keeping_decoded_images():
        hide_names = hide_names or read_description(str(output_dir)).hide_names
        loaded, data_fields, data_digest = _load(dataset, data_fields, output_dir)
        problem = look_at(as_sources_define_it(loaded, given | data_fields), given, metric)
        data_fields.setdefault("task", problem.task.name)  # so that no fold decides it anew
        family, on_gpu = problem.modality.family, uses_gpu(given)
        steps = read_ladder(Path(ladder or DEFAULT_LADDER), family, on_gpu, names, problem.task.name)
        parts = [
            data_digest,
            problem.groups,
            given,
            problem.metric,
            list(map(_as_it_is_now, steps.models)),
            repr(steps),
        ]
        timed = [steps.training, steps.variations, list(map(_as_it_is_now, steps.small_models))]
        request = _digest([*parts, timed] if steps.training else parts)
        overwrite, repo_id = (
            own.get("overwrite_output_dir", False),
            open_repository(destination) if push_to_hub else None,
        )
        if (
            not overwrite
            and (summary := read_summary(output_dir))
            and has_answered(summary, request, limit, output_dir)
        ):
            clock.say("This fit has already finished. A longer time_limit would train for longer, and try more.")
            if hide_names:
                hide_names_from_now_on(output_dir)
        else:
            local = {each: d for each in (*steps.models, *steps.small_models) if (d := settings_digest(each))}
            state = _state_in(output_dir, State(data_digest, request, local), overwrite)
            flags = {key: value for key, value in given.items() if key not in NOT_FOR_CANDIDATES}
            (planner := Planner(problem, steps, flags, state, clock)).check_candidates()
            copy = None if isinstance(dataset, str | os.PathLike) else loaded
            summary = _search(planner, data_fields, copy, overwrite, Delivery(output_dir, hide_names, call))
        if repo_id is not None:
            push(output_dir, summary, repo_id, destination, hide_names)
    return FitResult(
        summary["leaderboard"], summary["chosen"], summary["estimate"], summary, repo_id, output_dir.absolute()
    )


def _checked(given: Fields) -> Fields:
    require(
        int(os.environ.get("WORLD_SIZE", 1)) == 1, "fit uses all local GPUs by itself. Start it without a launcher."
    )
    plain = {
        key: os.fspath(value) if isinstance(value, os.PathLike) else list(value) if isinstance(value, tuple) else value
        for key, value in given.items()
        if value is not None
    }
    for key in plain.keys() & REFUSED.keys():
        raise UsageError(f"fit does not take {key}. {REFUSED[key]}.")
    for key, value in (checked := check_fields(plain)).items():
        SETTINGS.get(key, Setting()).check_range(key, value)
    return checked


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _as_it_is_now(model: str) -> list[tuple[str, int, int]]:
    """A folder's name does not say which model it holds."""
    return [
        (path.name, path.stat().st_size, path.stat().st_mtime_ns)
        for path in sorted(Path(model).glob("*.*"))
        if path.is_file()
    ]


def _load(source: Source, reading: Fields, output_dir: Path) -> tuple[datasets.Dataset, Fields, str]:
    """The data, the fields by which a recipe finds it, and its digest."""
    column = reading.get("domain_column", "domain")
    options = DataOptions(**{key: value for key, value in reading.items() if key != "domain_column"})
    if isinstance(source, str | os.PathLike):
        reading = reading | {"dataset_name": os.fspath(source)}
    dataset: datasets.Dataset = (
        source if read_provenance(source) and not reading else load_data(options, column, source=source)
    )
    digest = _digest([fingerprint(dataset, read_domains(dataset, "domain")), digest_of_contents(dataset)])
    if isinstance(source, str | os.PathLike):
        return dataset, reading, digest
    # The object may have been filtered since it was loaded, so only a copy can repeat the run. Files stay paths in it.
    path = (output_dir / WORK_FOLDER / f"{DATA_COPY}{digest}.arrow").absolute()
    return dataset, {"dataset_name": str(path), "merge_names": False, "check_images": False}, digest


def _store(dataset: datasets.Dataset, path: Path) -> None:
    # The writer does not close a file that it opens, and Windows replaces no open file.
    with (
        replacing(path) as temporary,
        temporary.open("wb") as file,
        pa.ipc.new_stream(file, dataset.features.arrow_schema) as writer,
    ):
        for batch in dataset.with_format("arrow").iter(1000):
            writer.write_table(batch)


def _state_in(output_dir: Path, new: State, overwrite: bool) -> State:
    """It changes nothing."""
    folder = RunFolder(output_dir)
    folder.require_replaceable_run()
    require(
        (output_dir / WORK_FOLDER / STATE_FILE).is_file() or not any((output_dir / WORK_FOLDER).glob("[!.]*")),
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
    new.base_settings = (known := state.base_settings if state else {}) | new.base_settings
    for model in (model for model, digest in known.items() if new.base_settings[model] != digest):
        raise UsageError(
            f"The settings of {model} have changed since the fit in {output_dir} began. Choose another output_dir, "
            "or replace it with overwrite_output_dir."
        )
    return state if state and state.request == new.request else new


def _clear_runs(folder: Path, kept: Path) -> None:
    remove(path for path in folder.glob("*") if path.name != STATE_FILE and path.absolute() != kept.absolute())


def _search(
    planner: Planner, data_fields: Fields, copy: datasets.Dataset | None, overwrite: bool, to: Delivery
) -> Summary:
    """`copy` is the data, if it is to be stored where `data_fields` say."""
    clock, state, output_dir = planner.clock, planner.state, to.output_dir
    clock.charge(state.seconds)

    def save() -> None:
        state.seconds = clock.spent
        state.save(output_dir)

    def deliver_for_now() -> None:
        """So that a kill leaves a model. One from a finished fit stays until the end."""
        earlier, board = read_summary(output_dir), search.board
        if board.entries and (earlier is None or not (earlier["finished"] or earlier["chosen"] == board.chosen.name)):
            with suppress(torch.OutOfMemoryError):
                deliver(search, final_so_far(search), to, finished=False)
                clock.say(f"A usable model is in {output_dir}.")

    def deliver_at_last() -> Summary:
        search.score_two_domains()
        final = final_for_the_time_left(search)
        save()
        chosen, rows = final.candidate, planner.problem.rows(final.rows)
        length = f", for up to {chosen.fields['max_steps']:,} updates" if chosen.is_timed else ""
        clock.say(f"Refitting {chosen.name} with {rows:,} rows{length}.")
        summary = deliver(search, final, to, finished=True)
        state.final = {chosen.name: chosen.fields} if chosen.is_timed else {}
        state.final_updates = summary["estimate"].get("updates", [0])[-1]
        return summary

    for notice in planner.problem.notices:
        logger.warning(notice)
    planner.plan()
    data = Path(data_fields["dataset_name"])
    if overwrite:
        _clear_runs(output_dir / WORK_FOLDER, data)
    save()
    if copy is not None:
        _store(copy, data)
    search = Search(planner, Runs(output_dir / WORK_FOLDER, planner.problem, data_fields, planner.digests, clock), save)
    for line in describe_plan(planner, len(search.runs.slots)):
        clock.say(line)
    for model in state.models:
        search.try_probes(model)
        if clock.left > LONG_WAIT:
            deliver_for_now()
    search.try_the_small_model()
    search.require_a_candidate()
    search.try_tuning()
    search.repeat_the_choice()
    while True:
        try:
            summary = deliver_at_last()
        except torch.OutOfMemoryError as error:
            search.give_up(search.board.chosen, error)
            search.require_a_candidate()
        else:
            save()
            return summary
