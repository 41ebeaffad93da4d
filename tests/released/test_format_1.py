"""What the release at commit 44e4cf9 stored. These tests, and their files, stay for good."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from hf_dgsam.sharpness.plots import PLOTS
from tests.helpers import count_calls, flat
from tests.released.cases import CHECKPOINTS, SHARPNESS_COMMAND, checkpoint_trainer


@pytest.fixture(autouse=True)
def stored_files(own_folder):
    shutil.copytree(Path(__file__).with_name("format_1"), ".", dirs_exist_ok=True)


def read(path):
    return json.loads(Path(path).read_text())


def assert_holds(now, stored):
    """Every stored value is still there, up to another machine's rounding. New keys are welcome."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(now[key], value)
    elif isinstance(stored, list):
        for pair in zip(now, stored, strict=True):
            assert_holds(*pair)
    else:
        assert now == (pytest.approx(stored, rel=5e-3, abs=1e-4) if isinstance(stored, float) else stored)


def assert_same_result(path, stored):
    # Some validation domains here have one class. Format 1's release wrongly counted them in the balanced accuracy.
    for entry in (*stored["history"], stored["final"]):
        entry["validation"] = {key: value for key, value in entry["validation"].items() if "balanced" not in key}
    assert_holds(read(path), {key: stored[key] for key in stored.keys() - {"seconds_per_update", "package_version"}})


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_resumes_to_the_weights_of_its_release(name):
    trainer = checkpoint_trainer(name)
    calls = count_calls(trainer.model)
    trainer.train(resume_from_checkpoint=True)
    assert sum(calls) == 4 * {"sdt": 1, "swad_groupdro": 6}.get(name, 4), "only the last four updates are left"
    tolerance = 1e-4 if name == "lora" else 1e-9
    assert_close(flat(trainer.model), load_file("expected/weights.safetensors")[name], rtol=0, atol=tolerance)


def test_a_recipe_repeats_its_run(cli):
    stored = read("run/results.json")
    stored["recipe"]["output_dir"] = "again"
    cli("train", "run/recipe.yaml", "--output_dir", "again")
    assert_same_result("again/results.json", stored)


def test_a_finished_run_is_known_as_finished_and_can_be_replaced(cli):
    assert "already finished" in cli("train", "run/recipe.yaml", "--resume_from_checkpoint", "true").out
    cli("train", "run/recipe.yaml", "--overwrite_output_dir", "--max_steps", 2)
    assert read("run/results.json")["updates"] == 2


def test_a_half_finished_sweep_continues(cli, in_process):
    (finished,) = Path("sweep").glob("*/*/results.json")
    before = finished.read_bytes()
    done = cli("sweep", "sweep.yaml")
    assert done.out.startswith("1 of 3 jobs are finished") and "Resuming from" in done.err
    assert finished.read_bytes() == before
    results = {f"{p.parent.parent.name}-{p.parent.name}.json": p for p in Path("sweep").glob("*/*/results.json")}
    assert set(results) == {path.name for path in Path("expected").glob("*.json")}, "a job's digest has changed"
    for name, path in results.items():
        assert_same_result(path, read(f"expected/{name}"))
    assert "missing" not in cli("report", "sweep").out


def test_a_method_that_joins_a_sweep_gets_that_releases_defaults(cli, in_process):
    Path("sweep.yaml").write_text(
        Path("sweep.yaml").read_text().replace("  coral: {method: erm, objective: coral}", "  sdt:")
    )
    cli("sweep", "sweep.yaml")
    (recipe,) = (read(path)["recipe"] for path in Path("sweep/sdt").glob("*/results.json"))
    assert recipe["independent_rows"] and recipe["method_kwargs"]["sampling"] == "paper"


def test_stored_sharpness_is_drawn_and_measured_again(cli):
    stored = read("sharpness/sharpness.json")
    for name, draw in PLOTS.items():
        draw(stored["models"], Path(f"{name}.png"))
        assert Path(f"{name}.png").stat().st_size > 5000
    cli(*SHARPNESS_COMMAND.split(), "--output_dir", "sharpness")
    assert_holds(read("sharpness/sharpness.json"), stored)
