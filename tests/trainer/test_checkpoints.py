import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import EarlyStoppingCallback

from tests import stand_ins
from tests.helpers import REPOSITORY, Net, count_calls, flat, make_trainer, same_state, trained, vector_data

pytestmark = pytest.mark.slow

SAVING = {
    "output_dir": "run",
    "save_strategy": "steps",
    "save_steps": 2,
    "max_steps": 6,
    "optim": "adamw_torch",
    "averaging": "swa",
}


def test_a_killed_process_resumes_to_identical_weights(models, image_folder):
    command = [sys.executable, "-m", "tests.trainer.kill_and_resume", models["vit"], str(image_folder)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(REPOSITORY)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    for name in ("swad", "sdt"):
        unbroken, resumed = (load_file(f"{name}-{kind}/model.safetensors") for kind in ("unbroken", "killed"))
        assert all(torch.equal(unbroken[key], resumed[key]) for key in unbroken), name
        assert Path(f"{name}-killed/_incomplete-checkpoint-8").is_dir()
    assert "Skipping" in done.stderr
    # The last kill came after the gate had closed for good.
    assert 0 < json.loads(Path("sdt-killed/outcome.json").read_text())["count"] <= 6


@pytest.mark.parametrize("how", ["missing", "cut"])
@pytest.mark.parametrize(
    "name",
    [
        "trainer_state.json",
        "optimizer.pt",
        "rng_state.pth",
        "model.safetensors",
        "dg_state.safetensors",
        "dg_state_rank0.json",
    ],
)
def test_an_incomplete_checkpoint_is_skipped_by_name(name, how, caplog):
    expected = trained(Net(0.3), **SAVING).model
    path = Path("run/checkpoint-6", name)
    path.unlink() if how == "missing" else path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=name):
        make_trainer(Net(0.3), **SAVING).train("run/checkpoint-6")
    resumed = make_trainer(Net(0.3), **SAVING)
    calls = count_calls(resumed.model)
    resumed.train(True)
    assert f"checkpoint-6: {name}" in caplog.text and len(calls) == 2 * 4
    assert same_state(resumed.model, expected)


def test_a_finished_run_makes_no_further_update():
    expected = trained(**SAVING).model
    resumed = make_trainer(**SAVING)
    resumed.train(True)
    assert resumed.state.global_step == 6 and same_state(resumed.model, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "sam"}, "method was 'dgsam' and is now 'sam'"),
        ({"rho": 0.1}, "'rho': 0.05.*'rho': 0.1"),
        ({"seed": 1}, "seed was 42"),
        ({"learning_rate": 0.2}, "learning_rate was 0.1"),
        ({"max_steps": 60}, "max_steps was 6"),
        ({"data": vector_data().map(lambda row: {"label": 2 - row["label"]})}, "training data was"),
        ({"data": vector_data().map(lambda row: {"x": row["x"][::-1]})}, "training data was"),
        ({"model": Net(outputs=4)}, "no matching head.weight"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused(change, message):
    trained(**SAVING)
    with pytest.raises(ValueError, match=message):
        make_trainer(**SAVING | change).train(True)


def test_a_run_can_be_extended():
    settings = SAVING | {"averaging": "none"}
    trained(**settings)
    longer = make_trainer(**settings | {"max_steps": 9})
    longer.train(True)
    assert same_state(longer.model, trained(**settings | {"max_steps": 9, "output_dir": "other"}).model)


def test_a_moved_run_keeps_its_best_checkpoint_and_its_patience():
    def build(folder):
        extra = {"eval_dataset": vector_data(), "callbacks": [EarlyStoppingCallback(3)]}
        best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
        return make_trainer(
            trainer=extra, **SAVING | best | {"averaging": "none", "max_steps": 40, "output_dir": folder}
        )

    (first := build("run")).train()
    assert (first.state.best_global_step, first.state.global_step) == (2, 8)
    Path("run").rename("moved")
    shutil.rmtree("moved/checkpoint-8")
    for _ in range(2):  # the second time, the run has already stopped
        (resumed := build("moved")).train(True)
        assert resumed.state.global_step == 8 and same_state(resumed.model, first.model)


def test_a_full_disk_loses_no_earlier_checkpoint(monkeypatch):
    def save(value, path, real=torch.save):
        if "checkpoint-4" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        real(value, path)

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(torch, "save", save)
        trained(**SAVING, save_total_limit=1)
    resumed = make_trainer(**SAVING, save_total_limit=1)
    resumed.train(True)
    assert same_state(resumed.model, trained(**SAVING | {"output_dir": "other"}).model)


def random_noise(batch):
    return {"x": torch.tensor(batch["x"]) + torch.randn(len(batch["x"]), 4), "label": batch["label"]}


@pytest.mark.parametrize("case", ["lora", "resnet", "live_batchnorm", "own_transform", "warm_start"])
def test_resume_is_exact(case, models, image_splits):
    def build():
        lora = {"peft_config": LoraConfig(r=2, target_modules="all-linear")}
        return {
            "lora": lambda: make_trainer(models["vit"], image_splits["train"], lora, **SAVING),
            "resnet": lambda: make_trainer(models["resnet"], image_splits["train"], head_dropout=0.3, **SAVING),
            "live_batchnorm": lambda: make_trainer(Net(batchnorm=True), **SAVING),
            "own_transform": lambda: make_trainer(data=vector_data().with_transform(random_noise), **SAVING),
            "warm_start": lambda: make_trainer(warm_start_steps=3, **SAVING),
        }[case]()

    (first := build()).train()
    (resumed := build()).train("run/checkpoint-2")
    assert torch.equal(flat(resumed.model), flat(first.model)) and same_state(resumed.model, first.model)


def test_format_1_of_the_extra_state():
    """Stored runs depend on these names. Changing one needs a new format version and a migration."""
    trained(**SAVING, objective="coral")
    record = json.loads(Path("run/checkpoint-2/dg_state.json").read_text())
    assert record["format_version"] == 1
    assert list(record["state"]) == ["signature", "step", "stopped", "scaler", "callbacks"]
    assert record["state"]["callbacks"]["swa"]["accepted"] == {
        "tensors": [{"__tensor__": str(n)} for n in range(4)],
        "count": 1,
    }
    local = json.loads(Path("run/checkpoint-2/dg_state_rank0.json").read_text())["state"]
    assert sorted(local["objective"]) == ["0", "1", "2"]
    assert not list(Path("run").rglob("*.bin"))

    Path("run/checkpoint-6/dg_state.json").write_text(json.dumps(record | {"format_version": 99}))
    with pytest.raises(ValueError, match="Upgrade"):
        make_trainer(**SAVING, objective="coral").train(True)


def test_another_base_model_or_a_shorter_run_is_refused(image_splits):
    for seed in (0, 1):
        torch.manual_seed(seed)
        stand_ins.vit().save_pretrained(f"base-{seed}")
    settings = SAVING | {"averaging": "none", "max_steps": 2}
    trained("base-0", image_splits["train"], **settings)
    with pytest.raises(ValueError, match="base model's weights was"):
        make_trainer("base-1", image_splits["train"], **settings).train(True)
    with pytest.raises(ValueError, match="beyond this run's 1"):
        make_trainer("base-0", image_splits["train"], **settings | {"max_steps": 1}).train(True)
