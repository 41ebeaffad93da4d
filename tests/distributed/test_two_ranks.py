import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file

from tests.helpers import REPOSITORY, flat, make_trainer, trained, vector_data

CONFIGS = REPOSITORY / "recipes" / "accelerate_configs"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def launch(*words):
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY), "OMP_NUM_THREADS": "1"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.run(
        [sys.executable, "-m", *map(str, words)], env=environment, capture_output=True, text=True, timeout=400
    )


@pytest.mark.slow
def test_two_ranks_under_torchrun():
    done = launch(
        "torch.distributed.run",
        "--nproc_per_node",
        2,
        "--master_addr",
        "127.0.0.1",
        "--master_port",
        free_port(),
        "-m",
        "tests.distributed.worker",
    )
    assert Path("passed-0").exists() and Path("passed-1").exists(), done.stderr[-6000:]
    assert done.returncode != 0 and "ZeroDivisionError" in done.stderr, "an error on one rank must end the job"

    extra = {"compute_metrics": lambda prediction: {"rows": len(prediction.label_ids)}}
    alone = make_trainer(trainer=extra, per_device_eval_batch_size=4).evaluate(vector_data([7, 11, 1]))
    scores = {key: value for key, value in alone.items() if "second" not in key and "runtime" not in key}
    assert (scores["eval_d0_rows"], scores["eval_d1_rows"], scores["eval_d2_rows"]) == (7, 11, 1)
    for rank in (0, 1):
        assert {key: torch.load(f"metrics-{rank}.pt")[key] for key in scores} == pytest.approx(
            scores, rel=0, abs=0, nan_ok=True
        )
    probed = trained(
        data=vector_data([40] * 3), trainer={"eval_dataset": vector_data(seed=1)}, head_init="probe", trainable="none"
    )
    assert all(torch.allclose(torch.load(f"probe-{rank}.pt"), flat(probed.model), atol=1e-5) for rank in (0, 1))


@pytest.mark.slow
def test_the_command_line_under_accelerate_launch(models, image_folder):
    flags = [
        "--model_name_or_path",
        models["resnet"],
        "--dataset_name",
        image_folder,
        "--test_domain",
        "photo",
        "--use_cpu",
    ]
    flags += ["--output_dir", "run", "--max_steps", 4, "--per_domain_batch_size", 2, "--bf16", "--objective", "coral"]
    flags += ["--resume_from_checkpoint", "true"]
    done = launch(
        "accelerate.commands.launch",
        "--config_file",
        CONFIGS / "two_cpu_ranks.yaml",
        "--main_process_port",
        free_port(),
        "-m",
        "hf_dgsam",
        "train",
        *flags,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    assert done.stdout.count("x 2 devices") == 1
    assert json.loads(Path("run/results.json").read_text())["world_size"] == 2


@pytest.mark.parametrize(("name", "processes"), [("single_gpu", 1), ("multi_gpu", 4), ("multi_host", 8)])
def test_accelerate_reads_the_shipped_configs(name, processes):
    assert load_config_from_file(str(CONFIGS / f"{name}.yaml")).num_processes == processes
