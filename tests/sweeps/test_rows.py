"""A row of a sweep, and of its table, is what its label says."""

import json
import os
import re
import shutil
from dataclasses import fields
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hf_dgsam.sweeps.jobs import read_sweep
from hf_dgsam.trainer.runs.recipe import build_recipe
from tests import stand_ins
from tests.helpers import read_json
from tests.reports.test_report import result, write


def jobs(path, **flags):
    return read_sweep(path, flags).jobs


@pytest.mark.parametrize("name", ["ERM", "Erm ", "E-R-M"])
def test_a_row_named_after_a_rule_trains_that_rule(name, write_sweep):
    recipe = {"method": "dgsam", "method_kwargs": {"scale": "mean"}}
    (job,) = jobs(write_sweep(recipe=recipe, methods={name: {"weight_decay": 0.1}}))
    assert build_recipe(job.fields).config.method == "erm"


@pytest.mark.parametrize(
    ("methods", "flags", "message"),
    [
        ({"erm_decay": {"weight_decay": 0.1}}, [], "would train with method=dgsam"),
        ({"SAM 0.1": {"method": "dgsam"}}, [], "would train with method=dgsam"),
        ({"Group DRO": {"method": "erm"}}, [], "objective=none"),
        ({"erm+swa": {"method": "erm"}}, [], "averaging=none"),
        ({"sdt without SWA": {"method": "sdt"}}, [], "averaging=swa"),
        (["erm", "sam"], ["--method", "sam"], "The row 'erm' would train with method=sam"),
        ({"small": {"rho": 0.01}, "large": {"rho": 0.1}}, ["--rho", 0.5], "'small' and 'large' train the same"),
        ({"dgsam": {"grid": {"rho": [0.1, 0.2]}}}, ["--rho", 0.5], "rho is searched"),
        ({"dgsam": {"rho": 0.5, "random": {"rho": [0.1]}, "trials": 1}}, [], "rho is searched"),
        ({"dgsam": {"grid": {"method_kwargs.scale": ["mean"]}}}, ["--method_kwargs", "{scale: paper}"], "is searched"),
        ({"dgsam": {"grid": {"rho": [0.1]}, "random": {"rho": [0.2]}, "trials": 1}}, [], "both grid and random"),
        ({"dgsam": {"seed": 3}}, [], "Use test_domains and seeds"),
    ],
)
def test_a_row_that_would_mislead_is_refused(methods, flags, message, write_sweep, cli):
    assert (
        message
        in cli("sweep", write_sweep(recipe={"method": "dgsam"}, methods=methods), "--dry_run", *flags, status=2).err
    )


def test_the_report_says_what_each_row_trained(cli):
    stored = result("mine", ["a"], [(0.9, {"a": 0.5}, 0)], objective="coral")
    stored["recipe"]["method"] = "sam"
    assert "mine is sam + coral" in cli("report", write([stored])).out


@pytest.mark.parametrize(
    ("metric", "chosen"), [(None, "50.0"), ("eval_balanced_accuracy", "60.8"), ("eval_loss", "60.8")]
)
def test_selection_goes_by_the_metric_asked_for(metric, chosen, cli):
    stored = result("erm", ["a"], [(0.9, {"a": 0.5}, 0), (0.7, {"a": 0.608}, 0)], metric_for_best_model=metric)
    for entry, balanced in zip(stored["history"], (0.5, 0.6), strict=True):
        entry["validation"] |= {"balanced_accuracy": balanced, "loss": 1 - balanced}
    assert f"| erm | {chosen} |" in cli("report", write([stored]), "--format", "markdown").out


@pytest.mark.parametrize("metric", ["worst_loss", "cartoon_loss"])
def test_a_sweep_records_what_its_metric_needs(metric, write_sweep, cli, in_process):
    cli(
        "sweep",
        write_sweep(recipe={"metric_for_best_model": f"eval_{metric}", "greater_is_better": True, "eval_steps": 1}),
    )
    history = read_json(next(Path("sweep").glob("*/*/results.json")))["history"]
    best = max(history, key=lambda entry: entry["validation"][metric])
    assert f"{best['test']['photo']['loss']:.3f}" in cli("report", "sweep", "--metric", "loss").out


@pytest.mark.parametrize("changed", ["the data", "the base model"])
def test_finished_jobs_are_out_of_date_when_their_inputs_change(
    changed, write_sweep, cli, in_process, image_folder, models
):
    shutil.copytree(image_folder, "data")
    shutil.copytree(models["vit"], "base")
    cli("sweep", path := write_sweep(recipe={"dataset_name": "data", "model_name_or_path": "base"}))
    assert "1 of 1 jobs are finished" in cli("sweep", path).out
    if changed == "the data":
        shutil.copytree("data/photo/dog", "data/cartoon/wolf")
    else:
        stand_ins.vit().save_pretrained("base")
    assert f"out of date: {changed} has changed" in cli("sweep", path, status=2).err


@pytest.mark.parametrize("with_index", [True, False])
def test_leave_one_out_can_be_added_to_a_finished_sweep(with_index, write_sweep, cli, in_process):
    cli("sweep", write_sweep(recipe=(never_better := {"learning_rate": 0})))
    cli("sweep", write_sweep(recipe=never_better, selection="leave_one_out"))
    if not with_index:
        Path("sweep/_sweep.json").unlink(missing_ok=True)
    assert "missing" not in cli("report", "sweep", "--selection", "leave_one_out").out


def test_a_removed_trial_takes_no_part_but_another_row_stays(write_sweep, cli, in_process):
    def table(folder):
        return [
            line
            for line in cli("report", folder, "--metric", "loss", "--format", "csv").out.splitlines()
            if ",mean," in line
        ]

    cli("sweep", write_sweep(methods={"erm": {"grid": {"learning_rate": [0.0, 0.02]}}, "sam": None}))
    before = table("sweep")
    for folder in ("sweep", "alone"):
        cli("sweep", write_sweep(methods={"erm": {"grid": {"learning_rate": [0.0]}}}, output_dir=folder))
    assert table("sweep") == [*table("alone"), before[1]] != before


def test_draws_follow_the_fields_type(write_sweep):
    space = {
        "rho": [0, 2],
        "per_domain_batch_size": [1.0, 9.0],
        "warmup_steps": [0, 50],
        "objective_kwargs.gamma": [1, 9],
    }
    random = {key: {"uniform": bounds} for key, bounds in space.items()}
    drawn = [
        job.fields["sweep_job"]["searched"]
        for job in jobs(write_sweep(methods={"sam": {"objective": "coral"}}, random=random, trials=6))
    ]
    assert {key for key in space if all(each[key] == int(each[key]) for each in drawn)} == {
        "per_domain_batch_size",
        "warmup_steps",
    }


def test_the_first_trial_can_be_at_the_defaults(write_sweep):
    search = {"random": {"learning_rate": {"log_uniform": [1e-5, 1e-3]}, "head_dropout": [0.5]}, "trials": 3}
    first, *rest = jobs(write_sweep(first_trial_at_defaults=True, **search))
    assert first.fields["learning_rate"] == 0.01 and "head_dropout" not in first.fields
    assert [job.folder for job in rest] == [job.folder for job in jobs(write_sweep(**search))[1:]]


def test_domains_that_look_like_paths_stay_whole(train, cli, models, text_table):
    Path("t.csv").write_text(
        text_table.read_text().replace(",toy\n", ",/site1/day\n").replace(",lamp\n", ",/site2/day\n")
    )
    for number in (1, 2):
        train(
            "--model_name_or_path",
            models["text"],
            "--dataset_name",
            "t.csv",
            "--test_domain",
            f"/site{number}/day",
            "--output_dir",
            f"runs/{number}",
        )
    assert "| /site1/day | /site2/day |" in (table := cli("report", "runs", "--format", "markdown").out)
    for path in Path("runs").glob("*/results.json"):  # as the first release wrote them
        path.write_text(
            json.dumps((stored := read_json(path)) | {"recipe": stored["recipe"] | {"test_domain": ["day"]}})
        )
    assert cli("report", "runs", "--format", "markdown").out == table


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--method", "sam"], {"method": "sam", "rho": 0.05}),
        (["--averaging", "none"], {"averaging": "none"}),
        (["--per_device_train_batch_size", 12], {"per_domain_batch_size": 3}),
        (["--num_train_epochs", 1], {"max_steps": None}),
    ],
)
def test_a_flag_wins_over_a_saved_recipe(flags, expected, train, cli):
    train("--averaging", "swa")
    cli("train", "run/recipe.yaml", "--output_dir", "other", *flags)
    assert {key: read_json("other/results.json")["recipe"].get(key) for key in expected} == expected


def test_device_checks_wait_for_the_jobs_own_machine(write_sweep):
    (job,) = jobs(write_sweep(recipe={"tf32": True, "use_cpu": False}))
    assert job.fields["tf32"] is True


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 10)
)


@pytest.mark.parametrize(
    "text", [BOMB, "rho: " + "[" * 5000, "rho: &a [*a]", "# " + "x" * 2**21, "rho: " + "9" * 9000], ids=range(5)
)
def test_yaml_beyond_a_limit_is_refused(text, cli):
    Path("recipe.yaml").write_text(text)
    assert re.search("limit|own anchor", cli("train", "recipe.yaml", status=2).err)


def test_too_many_jobs_or_parents_are_refused(write_sweep, cli):
    assert "limit of 50,000" in cli("sweep", write_sweep(random={"rho": [1]}, trials=10**12), status=2).err
    for number in range(30):
        Path(f"{number}.yaml").write_text(f"extends: [{number + 1}.yaml, {number + 1}.yaml]")
    Path("30.yaml").write_text("rho: 1")
    assert "limit of 100 files" in cli("train", "0.yaml", status=2).err


ODD_VALUES = [
    None,
    True,
    -1,
    0.5,
    10**30,
    "",
    "x",
    "{",
    [],
    [[1]],
    [None],
    ["x"],
    {},
    {"x": None},
    {"x": [{}]},
    [{"x": 1}],
]


@pytest.mark.parametrize("value", ODD_VALUES, ids=str)
def test_no_value_in_any_recipe_field_gives_a_traceback(value, monkeypatch):
    from hf_dgsam import DGConfig
    from hf_dgsam.common.options import RunOptions
    from hf_dgsam.errors import UsageError

    monkeypatch.setattr(os, "environ", os.environ.copy())
    refused = 0
    for each in (*fields(DGConfig), *fields(RunOptions)):
        try:
            build_recipe({"model_name_or_path": "m", "dataset_name": "d", "rho": 0.1, each.name: value})
        except UsageError:
            refused += 1
    assert refused > 10


NESTED = st.recursive(
    st.sampled_from(ODD_VALUES[:8]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["rho", "erm", "grid", "extends", "uniform", "rho.x", "method"]), inner, max_size=2
        )
    ),
    max_leaves=4,
)
SWEEP_KEYS = [
    "output_dir",
    "methods",
    "test_domains",
    "seeds",
    "grid",
    "random",
    "trials",
    "selection",
    "keep_weights",
    "slurm",
]


@settings(max_examples=250, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(key=st.sampled_from(SWEEP_KEYS), value=NESTED)
def test_no_value_in_a_sweep_file_gives_a_traceback(key, value, write_sweep):
    from hf_dgsam.errors import UsageError

    try:
        assert jobs(write_sweep(**{"trials": 1, key: value}))
    except UsageError as error:
        assert len(str(error)) > 20


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [("dgsam", "sdt", (None, "swa")), ("sdt", "erm", (None, "none")), ("dgsam", "asam", (0.5, "none"))],
)
def test_another_rule_over_a_saved_recipe_gets_its_own_defaults(first, second, expected, train, cli):
    train("--method", first, "--max_steps", 4)
    cli("train", "run/recipe.yaml", "--output_dir", "other", "--method", second)
    recipe = read_json("other/results.json")["recipe"]
    assert (None if second != "asam" else recipe["rho"], recipe["averaging"]) == expected


@pytest.mark.parametrize("own", [{"num_train_epochs": 2}, {"grid": {"num_train_epochs": [2]}}], ids=str)
def test_a_rows_epochs_are_not_lost_behind_the_recipes_steps(own, write_sweep):
    (job,) = jobs(write_sweep(methods={"erm": own}))
    assert job.fields["num_train_epochs"] == 2 and "max_steps" not in job.fields
