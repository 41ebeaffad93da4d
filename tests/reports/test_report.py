import csv
import io
import json
import math
from pathlib import Path

import pytest
from PIL import Image
from scipy import stats

from hf_dgsam.reports.render import as_grid
from hf_dgsam.reports.report import build_report

DOMAINS = ["a", "b", "c", "d"]


def result(method, held_out, history, seed=0, trial=None, trials=1, domains=DOMAINS, **recipe):
    """`history` holds (validation, {domain: test}, oracle) accuracies for each checkpoint."""
    entries = [
        {
            "step": step,
            "validation": {"accuracy": validation},
            "test": {d: {"accuracy": x} for d, x in test.items()},
            "oracle": {d: {"accuracy": oracle} for d in test},
        }
        for step, (validation, test, oracle) in enumerate(history)
    ]
    place = {"name": method, "trials": trials, "seeds": [seed], "test_domains": held_out[:1], "searched": trial or {}}
    return {
        "format_version": 1,
        "recipe": {
            "dataset_name": "toy",
            "method": method,
            "seed": seed,
            "test_domain": held_out,
            "sweep_job": place,
            **(trial or {}),
            **recipe,
        },
        "data": "0123",
        "world_size": 1,
        "averaging": None,
        "seconds_per_update": 0.25,
        "rows": {"train": {domain: 10 for domain in domains if domain not in held_out}},
        "history": entries,
        "final": entries[-1],
    }


def simple(method, accuracies, seed=0, **recipe):
    return [result(method, [d], [(0.9, {d: x}, 0)], seed, **recipe) for d, x in zip(DOMAINS, accuracies, strict=False)]


def write(results):
    for number, each in enumerate(results):
        Path(f"results/{number}").mkdir(parents=True)
        Path(f"results/{number}/results.json").write_text(json.dumps(each))
    return "results"


def test_the_row_of_dgsams_table_9(cli):
    row = next(
        line
        for line in cli("report", write(simple("dgsam", [0.889, 0.848, 0.969, 0.835]))).out.splitlines()
        if "dgsam" in line
    )
    assert row.split() == ["dgsam", "88.9", "84.8", "96.9", "83.5", "88.5", "83.5", "5.2", "0.250"]


def test_the_three_rules_give_three_answers():
    main = {
        0.1: [(0.95, {"a": 0.61}, 0.99), (0.95, {"a": 0.62}, 0.10)],  # best on validation, at its first step
        0.2: [(0.50, {"a": 0.71}, 0.10), (0.40, {"a": 0.72}, 0.20)],
        0.3: [(0.60, {"a": 0.81}, 0.10), (0.60, {"a": 0.82}, 0.90)],  # best final checkpoint for the oracle
    }
    results = []
    for rho, history in main.items():
        common = {"trial": {"rho": rho}, "trials": 3, "domains": DOMAINS[:3]}
        results.append(result("sam", ["a"], history, **common))
        for other in "bc":  # best at rho 0.2, second step; the scores on "a" point elsewhere
            helper = [(0.5, {"a": rho, other: 0.9 if (rho, step) == (0.2, 1) else 0.85}, 0) for step in (0, 1)]
            results.append(result("sam", ["a", other], helper, **common))
    chosen = {
        rule: build_report(results, rule)[0].lines[0].average.mean for rule in ("validation", "leave_one_out", "oracle")
    }
    assert chosen == {"validation": 0.61, "leave_one_out": 0.72, "oracle": 0.82}
    assert build_report(results[:-1], "leave_one_out")[0].lines[0].average is None
    assert build_report(results[3:], "validation")[0].lines[0].average is None


def test_errors_and_paired_differences():
    erm, sam = [[0.5, 0.6], [0.7, 0.6], [0.6, 0.9]], [[0.6, 0.6], [0.7, 0.8], [0.65, 0.85]]
    results = [
        each
        for name, rows in (("erm", erm), ("sam", sam))
        for seed, row in enumerate(rows)
        for each in simple(name, row, seed)
    ]
    first, second = build_report(results)[0].lines
    assert first.cells["a"].error == pytest.approx(math.sqrt(0.02 / 2) / math.sqrt(3))
    low, high = stats.ttest_rel([x for row in sam for x in row], [x for row in erm for x in row]).confidence_interval()
    assert (second.difference.mean, second.difference.error) == pytest.approx(((low + high) / 2, (high - low) / 2))


def averaged(results, accuracies):
    finals = [
        {"validation": {"accuracy": 0.9}, "test": {d: {"accuracy": x}}} for d, x in zip("ab", accuracies, strict=True)
    ]
    swa = {"kind": "swa", "applied": True}
    return [each | {"averaging": swa, "final": final} for each, final in zip(results, finals, strict=True)]


def test_a_row_with_averaging_is_compared_with_erm_with_averaging(cli):
    erm, sam = averaged(simple("erm", [0.5, 0.5]), [0.7, 0.7]), averaged(simple("sam", [0.6, 0.6]), [0.7, 0.8])

    def differences(results, **options):
        lines = build_report(results, **options)[0].lines
        return {line.name: (line.baseline, round(line.difference.mean, 6)) for line in lines if line.baseline}

    assert differences(erm + sam) == {"erm + swa": ("erm", 0.2), "sam": ("erm", 0.1), "sam + swa": ("erm + swa", 0.05)}
    assert differences(erm + sam, baseline="sam + swa")["erm"] == ("sam + swa", -0.25)
    assert differences([each | {"history": []} for each in erm + sam]) == {"sam + swa": ("erm + swa", 0.05)}
    assert "sam + swa differs in averaging" in build_report(simple("erm", [0.5, 0.5]) + sam)[0].warnings[0]
    rows = list(csv.DictReader(io.StringIO(cli("report", write(erm + sam), "--format", "csv").out)))
    assert (rows[-1]["vs"], rows[-1]["error_is"]) == ("erm + swa", "half of the 95% interval")


def test_runs_that_ended_too_early_are_counted():
    short = result("erm", ["a"], [(accuracy, {"a": 0.5}, 0) for accuracy in (0.5, 0.6, 0.7)])
    for entry in short["history"]:
        entry["validation"]["loss"] = 1 - entry["validation"]["accuracy"]
    assert "1 of the 2 runs ended while" in build_report([short, *simple("sam", [0.5])])[0].warnings[0]


def test_missing_runs_are_marked():
    results = simple("erm", [0.5, 0.7]) + simple("erm", [0.9], seed=1) + simple("sam", [0.6])
    erm, sam = as_grid(build_report(results)[0]).rows
    assert erm[1:4] == ["70.0 ± 20.0", "70.0 [1/2]", "60.0 [1/2]"]
    assert sam[2:6] == ["missing"] * 4


def test_unlike_runs_are_never_averaged():
    assert len(build_report(simple("erm", [0.5], image_size=64) + simple("erm", [0.9], seed=1, image_size=224))) == 2
    (table,) = build_report(simple("erm", [0.5], max_steps=10) + simple("erm", [0.9], seed=1, max_steps=99))
    assert [line.name for line in table.lines] == ["erm (max_steps=10)", "erm (max_steps=99)"]
    with pytest.raises(ValueError, match="two different results"):
        build_report(simple("erm", [0.5]) + simple("erm", [0.6]))


def test_formats(cli):
    folder = write(simple("erm", [0.5, 0.7]) + simple("=a|b_c&<b>", [0.6, 0.9]))
    assert r"| =a\|b_c&amp;&lt;b&gt; | 60.0 | 90.0 | 75.0 |" in cli("report", folder, "--format", "markdown").out
    assert r"=a\textbar{}b\_c\&\textless{}b\textgreater{} & 60.0" in cli("report", folder, "--format", "latex").out
    cli("report", folder, "--output", "table.csv", "--plot", "plot.png")
    rows = {
        (row["method"], row["statistic"]): row["value"]
        for row in csv.DictReader(io.StringIO(Path("table.csv").read_text()))
    }
    assert float(rows["'=a|b_c&<b>", "average"]) == 0.75
    assert Image.open("plot.png").width > 400
    assert "ORACLE" in cli("report", folder, "--selection", "oracle").out


def test_a_newer_or_broken_file_is_refused(cli):
    folder = write([simple("erm", [0.5])[0] | {"format_version": 2}])
    assert "Upgrade" in cli("report", folder, status=2).err
    Path("results/0/results.json").write_text("{")
    assert "Cannot read" in cli("report", folder, status=2).err


def test_last_and_best_checkpoints_and_other_base_weights_are_kept_apart():
    (last,) = simple("erm", [0.5], seed=1)
    (table,) = build_report([*simple("erm", [0.9]), last | {"history": []}])
    assert [line.name for line in table.lines] == ["erm (checkpoint=best)", "erm (checkpoint=last)"]
    local = [simple("erm", [0.5], seed, model_name_or_path="final")[0] | {"base_weights": str(seed)} for seed in (0, 1)]
    assert len(build_report(local)) == 2
    with pytest.raises(ValueError, match="oracle rule needs"):
        build_report([simple("erm", [0.5], load_best_model_at_end=True)[0] | {"history": []}], "oracle")
