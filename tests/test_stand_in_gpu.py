"""The paths that only a GPU takes, on a stand-in for one."""

from pathlib import Path

import pytest
import torch
import transformers

import hf_dgsam
from hf_dgsam.errors import UsageError
from tests import stand_ins
from tests.helpers import read_json
from tests.stand_in_gpu import CUDA, standing_in
from tests.tasks.test_contract import INPUTS, write_table
from tests.trainer import test_seq2seq

pytestmark = pytest.mark.slow

TUNING = {"method": "dgsam", "rho": "auto", "max_steps": 2, "per_domain_batch_size": 8, "trainable": "all"}


@pytest.fixture
def gpu(models, monkeypatch):
    def no_network(model, use_kernels, *args, **kwargs):
        assert not use_kernels, "kernels would be fetched from the Hub"

    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", no_network, raising=False)
    with standing_in() as device:
        yield device


def test_the_stand_in_refuses_what_a_gpu_refuses(gpu):
    on_device = torch.ones(2).to(CUDA) * 2
    assert (on_device.device, on_device.cpu().numpy().tolist()) == (CUDA, [2, 2])
    with pytest.raises(RuntimeError, match="same device"):
        on_device + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        on_device.numpy()


@pytest.mark.parametrize(
    ("task", "modality", "precision", "flags"),
    [
        ("classification", "image", "fp16", "--method dgsam --rho auto --averaging swa --calibrate"),
        ("multi_label", "text", "bf16", "--method sdt --head_init probe --choose_thresholds --max_steps 6"),
        ("regression", "array", "bf16", "--method sam --objective coral"),
        ("detection", "image", "bf16", "--method dgsam"),
    ],
)
def test_every_task_trains_scores_and_predicts(task, modality, precision, flags, models, train, cli, request):
    write_table(task, modality)
    base = stand_ins.save_detector("base") if task == "detection" else models[INPUTS[modality][1]]
    data, gpu = ["--dataset_name", "table.jsonl", "--task", task], request.getfixturevalue("gpu")
    printed = train(*data, "--model_name_or_path", base, "--test_domain", "site2", f"--{precision}", *flags.split()).out
    assert f"on cuda:0, mixed precision: {precision}" in printed
    half = {"fp16": torch.float16, "bf16": torch.bfloat16}[precision]
    assert gpu.counts["pinned"] and gpu.counts["non_blocking"] and gpu.counts[half]
    cli("evaluate", "--model_name_or_path", "run", *data, "--batch_size", 8, "--output", "scores.json")
    reported = read_json("run/all_results.json")["test_loss"]
    assert read_json("scores.json")["test_site2_loss"] == pytest.approx(reported, rel=0.05)
    cli("predict", "--model_name_or_path", "run", *data, "--output", "p.jsonl")
    assert len(Path("p.jsonl").read_text().splitlines()) == 24


def test_generation_trains_and_scores(gpu, models):
    trainer = test_seq2seq.make(models, max_steps=2, use_cpu=False, bf16=True)
    trainer.train()
    assert trainer.args.device == CUDA and 0 <= trainer.evaluate()["eval_rouge_l"] <= 1 and gpu.counts[torch.bfloat16]


def test_running_out_of_memory_is_explained(gpu, train):
    gpu.has_room = lambda rows, layer: rows < 5
    assert "Lower per_domain_batch_size" in train("--per_domain_batch_size", 6, status=2).err


def fit(models, image_folder, kinds=("vit",), **more):
    own = {"models": [models[kind] for kind in kinds], "skip_domain": ["photo", "sketch"], "max_steps": 2}
    return hf_dgsam.fit(image_folder, "model", **own | more)


def tuned(result):
    return next(each["recipe"] for each in result.leaderboard if each["name"].endswith("fine-tuned"))


def test_fit_takes_smaller_batches(gpu, models, image_folder, monkeypatch):
    monkeypatch.setattr("hf_dgsam.fitting.schedule.FAR_BEHIND", 1e9)
    gpu.has_room = lambda rows, layer: rows <= 4
    recipe = tuned(fit(models, image_folder, per_domain_batch_size=8, domains_per_step=1))
    assert (recipe["per_domain_batch_size"], recipe["gradient_accumulation_steps"]) == (4, 2)


def test_fit_passes_over_a_model_that_never_fits(gpu, models, image_folder):
    gpu.has_room = lambda rows, layer: layer != "batch_norm"
    result = fit(models, image_folder, kinds=("resnet", "vit"))
    assert "vit" in result.chosen and "out of memory" in result.summary["not_tried"]["resnet: fine-tuned"]
    gpu.has_room = lambda rows, layer: False
    with pytest.raises(UsageError, match=r"No model could be used.*out of memory"):
        fit(models, image_folder, kinds=("dinov2",))


def test_fit_delivers_the_probe_if_the_last_run_is_out_of_memory(gpu, models, image_folder, monkeypatch):
    from hf_dgsam.fitting.schedule import Contender
    from hf_dgsam.trainer.runs.experiment import Experiment

    def run(experiment, keep_model, real=Experiment.run):
        if keep_model and experiment.trainer.args.trainable == "all":
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return real(experiment, keep_model)

    monkeypatch.setattr(Experiment, "run", run)
    monkeypatch.setattr(Contender, "lead_over", lambda *_: (0, 1))
    result = fit(models, image_folder, per_domain_batch_size=1)
    assert result.chosen.endswith("probe") and "out of memory" in str(result.summary["not_tried"])
    assert "trainable: none" in Path("model/recipe.yaml").read_text()
