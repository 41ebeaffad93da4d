"""Faults of devices, systems and clusters, simulated."""

import io
import math
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from hf_dgsam import load_domain_dataset
from hf_dgsam.cli.main import main
from hf_dgsam.engine.finiteness import Readback
from hf_dgsam.sweeps import launching
from tests import stand_ins
from tests.helpers import Net, flat, logged, make_trainer, use_scaler
from tests.stand_ins import reviews
from tests.tasks.test_contract import write_table
from tests.test_stand_in_gpu import gpu  # noqa: F401


def test_a_strided_pointwise_convolution_gets_contiguous_inputs_on_a_cpu(image_splits, monkeypatch):
    layouts, convolve = {}, nn.functional.conv2d

    def watched(inputs, weight, *args, **kwargs):
        if inputs.requires_grad:
            layouts.setdefault(weight.shape[-1], set()).add(inputs.is_contiguous())
        return convolve(inputs, weight, *args, **kwargs)

    stand_ins.resnet().save_pretrained("base")
    trainer = make_trainer("base", image_splits["train"], image_size=224, max_steps=1)
    monkeypatch.setattr(nn.functional, "conv2d", watched)
    trainer.train()
    assert layouts[1] == {True} and False in layouts[3]


def test_a_detector_that_overflows_skips_the_update():
    write_table("detection", "image")
    data = load_domain_dataset("table.jsonl", task="detection")
    trainer = use_scaler(make_trainer(stand_ins.save_detector("base"), data, method="erm", logging_steps=1))
    trainer.model.bbox_predictor.register_forward_hook(
        lambda module, _, output: output * (math.nan if module.training and trainer.state.global_step == 1 else 1)
    )
    trainer.train()
    assert logged(trainer, "skipped_fraction") == [0, 1, 0]


@pytest.mark.parametrize("head", ["random", "probe"])
def test_regression_on_large_targets_trains_in_half_precision(head, models, cli, request):
    frame = reviews("abc")
    frame.assign(label=3e6 + 1e6 * (frame.label == "sick") + frame.index / 7).to_csv("rows.csv", index=False)
    flags = ["--head_init", head, "--max_steps", 24, "--learning_rate", 1e-4, "--logging_steps", 12, "--fp16"]
    request.getfixturevalue("gpu")
    cli("train", "--model_name_or_path", models["text"], "--dataset_name", "rows.csv", "--output_dir", "run", *flags)
    before, after = (load_file(Path(each, "model.safetensors")) for each in (models["text"], "run"))
    assert not torch.equal(before[name := "embeddings.LayerNorm.bias"], after[f"distilbert.{name}"])


@pytest.mark.parametrize(
    "message",
    [
        "MPS backend out of memory (MPS allocated: 17 GB)",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes.",
        "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed in a non-contiguous input.",
    ],
)
@pytest.mark.parametrize("command", ["train", "predict"])
def test_running_out_of_memory_is_explained_on_any_device(command, message, train, cli, image_folder, monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError(message)

    train()
    monkeypatch.setattr(nn.functional, "layer_norm", fail)
    words = ["--model_name_or_path", "run", "--dataset_name", image_folder]
    output = ["--output", "p.csv"] if command == "predict" else ["--output_dir", "other"]
    assert "batch_size" in cli(command, *words, *output, status=2).err


def test_a_site_that_looks_like_a_number_is_quoted_in_the_card(probe):
    probe(reviews(["08", "1e3", "c"]))
    assert set(re.findall(r"config: (.*)", Path("run/README.md").read_text())) == {"'08'", "'1e3'", "c"}


def test_redirected_output_takes_any_letter(monkeypatch):
    reviews(["Łódź", "Bath"]).to_csv("rows.csv", index=False)
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert main(["inspect", "rows.csv"]) == 0 and "Łódź" in stream.buffer.getvalue().decode()


def test_a_slurm_jobs_process_outlives_the_first_signal_of_preemption(monkeypatch):
    def job(*args):
        return subprocess.run(["sh", "-c", "kill -TERM $$; exit 0"]).returncode == 0

    handler = signal.getsignal(signal.SIGTERM)
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setattr(launching, "run_job", job)
    try:
        assert launching.ResumableJob()(None, False)
    finally:
        signal.signal(signal.SIGTERM, handler)


def test_an_average_that_lags_sees_the_steps_weights_and_not_the_searched_ones(monkeypatch):
    def average():
        options = {"method": "gga", "method_kwargs": {"radius": 0.3, "start": 0, "end": 9, "tries": 6}}
        swa = {"averaging": "swa", "averaging_kwargs": {"start": 0}, "max_steps": 6}
        trainer = use_scaler(make_trainer(Net(dtype=torch.float32), **options, **swa))
        trainer.train()
        return flat(trainer.model)

    expected = average()
    monkeypatch.setattr(Readback, "can_lag", staticmethod(lambda device: True))
    torch.testing.assert_close(average(), expected)
