"""The study of real shifts: its statistics, its choice of trials, its remedies and one whole run."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

from benchmarks.shifts import __main__ as study
from benchmarks.shifts import plan, tables, verdict
from benchmarks.shifts.converting import write_signals
from benchmarks.shifts.remedies import Remedy
from benchmarks.shifts.store import DEFAULT_FOLDER, read_results
from tests.helpers import REPOSITORY, Net, flat, trained, vector_data


def made_up(data, score, seconds=lambda run: 1.0):
    """Results for the whole plan of one data set, with `score(run, place)` on each held-out domain."""
    results = {}
    while runs := [run for run in plan.planned_runs(results) if run.data == data and run.key not in results]:
        for run in runs:
            test = {f"domain {place}": score(run, place) for place in run.held_out}
            results[run.key] = vars(run) | {"test": test, "validation": 0.9, "seconds": seconds(run)}
    return results


def test_the_published_tables_follow_from_the_committed_results(capsys):
    results = read_results(DEFAULT_FOLDER)
    assert {run.key for run in plan.planned_runs(results)} == results.keys()
    tables.main(["--plots", "figures"])
    printed = capsys.readouterr().out.strip().split("\n\n")
    pages = "".join(
        (REPOSITORY / each).read_text(encoding="utf-8") for each in ("docs/results.md", "benchmarks/shifts/README.md")
    )
    assert len(printed) == 4 and all(table in pages for table in printed)
    assert {path.name for path in Path("figures").iterdir()} == {"shifts.png", "curves.png"}


def test_the_interval_is_the_paired_t_tests_over_domains():
    drawn = dict(zip(("erm", "sam"), np.random.default_rng(0).uniform(0.6, 0.9, (2, 6, 8)), strict=True))
    results = made_up("dsads", lambda run, place: drawn.get(run.arm, drawn["erm"])[run.seed, place])
    found, ours, theirs = verdict.compare("dsads", "sam", results), 100 * drawn["sam"], 100 * drawn["erm"]
    mean, half_width = found.mean.mean, found.mean.half_width
    expected = stats.ttest_rel(ours.mean(axis=0), theirs.mean(axis=0)).confidence_interval()
    assert (mean - half_width, mean + half_width) == pytest.approx(tuple(expected))
    assert found.worst[0] == pytest.approx(np.mean([min(a) - min(b) for a, b in zip(ours, theirs, strict=True)]))


def test_the_mean_of_two_data_sets_has_welchs_interval():
    first, second = np.random.default_rng(0).normal(1, [[1], [3]], (2, 9))
    mean = verdict.over_data_sets([verdict.over_units(first), verdict.over_units(second[:5])])
    expected = stats.ttest_ind(first / 2, -second[:5] / 2, equal_var=False).confidence_interval()
    assert (mean.mean - mean.half_width, mean.mean + mean.half_width) == pytest.approx(tuple(expected))


def test_at_equal_time_erm_trains_for_as_long():
    def seconds(run):
        return 1.5 if run.arm == "dgsam" else run.fields["max_steps"] / 600

    results = made_up("dsads", lambda run, _: 0.83 if run.arm == "dgsam" else 0.76 + 0.04 * seconds(run), seconds)
    assert verdict.compare("dsads", "dgsam", results).mean.mean == pytest.approx(83 - 80)
    assert verdict.at_equal_time("dsads", "dgsam", results).mean.mean == pytest.approx(83 - 82)


@pytest.mark.parametrize("data", plan.SHIFTS)
def test_a_folds_own_domains_do_not_choose_its_trial(data):
    fold, (first, second) = plan.SHIFTS[data].folds[0], plan.SHIFTS[data].trials["erm"]
    results = made_up(data, lambda run, place: float(run.trial == second) if place in fold else 0.5)
    assert plan.chosen_trial(data, "erm", fold, results) == first
    for run in plan.tuning_runs(data, "erm", second, fold):
        own = results[run.key]
        own |= {"validation": 0.91, "test": {name: score + 0.01 for name, score in own["test"].items()}}
    assert plan.chosen_trial(data, "erm", fold, results) == second


def test_a_remedy_that_stretches_nothing_is_dgsam():
    ours = trained(Net(), vector_data(), {"method": Remedy("none", 0.1)})
    theirs = trained(Net(), vector_data(), rho=0.1, **plan.DGSAM)
    torch.testing.assert_close(flat(ours.model), flat(theirs.model))
    assert not torch.allclose(
        flat(trained(Net(), vector_data(), {"method": Remedy("warm_up", 0.1)}).model), flat(ours.model)
    )


def test_the_study_runs_and_continues(monkeypatch):
    labels = np.arange(160) % 2
    signals = np.random.default_rng(0).normal(size=(160, 2, 16)) + np.outer(labels, [3, -3])[..., None]
    write_signals(Path("dsads.parquet"), list(signals), list(map(str, labels)), [f"p{n // 20}" for n in range(160)])
    small = {"fields": plan.SHIFTS["dsads"].fields | {"max_steps": 12}, "trials": {"erm": [{}]}, "folds": [(0, 1)]}
    monkeypatch.setitem(plan.SHIFTS, "dsads", replace(plan.SHIFTS["dsads"], **small, seeds=1))
    for _ in range(2):
        study.main([".", "--results", "results", "--only", "dsads"])
    short, longer = map(json.loads, Path("results/dsads.jsonl").read_text().splitlines())
    assert (short["curve"][-1][0], longer["curve"][-1][0]) == (12, 24) and longer["test"] == {"p0": 1, "p1": 1}
