"""Writes what a release stores into a new folder: `python -m tests.released.write_fixtures FOLDER`.

`format_1/` was written by the code of commit 44e4cf9. Never write it again: a new format gets a folder of its own.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import ViTImageProcessor

from hf_dgsam.cli.main import main
from tests import stand_ins
from tests.helpers import flat
from tests.released.cases import CHECKPOINTS, SHARPNESS_COMMAND, checkpoint_trainer

TRAIN = (
    "train --model_name_or_path base --dataset_name pictures.zip --test_domain photo --max_steps 4 --rho 0.1 "
    "--per_device_train_batch_size 6 --learning_rate 0.01 --averaging swa --use_cpu --save_steps 2 --output_dir run"
)
SWEEP = """\
output_dir: sweep
recipe:
  model_name_or_path: base
  dataset_name: pictures.zip
  per_domain_batch_size: 2
  max_steps: 4
  eval_strategy: steps
  eval_steps: 2
  save_steps: 2
  weight_decay: 0
  use_cpu: true
methods:
  erm:
  dgsam: {averaging: swa, grid: {rho: [0.1], method_kwargs.scale: [mean]}}
  coral: {method: erm, objective: coral}
test_domains: [photo]
random: {learning_rate: {log_uniform: [1e-3, 1e-2]}}
trials: 1
"""


def write_inputs():
    with tempfile.TemporaryDirectory() as scratch:
        shutil.make_archive("pictures", "zip", stand_ins.write_images(Path(scratch), classes=["dog", "horse"]))
    torch.manual_seed(0)
    stand_ins.vit(num_labels=5).save_pretrained("base")
    ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("base")


def write_checkpoints():
    finals = {}
    for name in CHECKPOINTS:
        trainer = checkpoint_trainer(name)
        trainer.train()
        finals[name] = flat(trainer.model)
        shutil.rmtree(f"{name}/checkpoint-8")
    Path("lora/checkpoint-4/README.md").unlink()  # PEFT's blank card
    save_file(finals, "expected/weights.safetensors")


def write_run():
    assert main(TRAIN.split()) == main([*SHARPNESS_COMMAND.split(), "--output_dir", "sharpness"]) == 0
    for path in Path("sharpness").glob("*.png"):
        path.unlink()
    shutil.rmtree("run/checkpoint-2")


def write_half_finished_sweep():
    """One job is finished, one was killed after its first checkpoint, and one has not started."""
    Path("sweep.yaml").write_text(SWEEP + "keep_weights: true\n")
    assert main(["sweep", "sweep.yaml"]) == 0
    Path("sweep.yaml").write_text(SWEEP)
    for path in Path("sweep").glob("*/*/results.json"):
        shutil.copy(path, f"expected/{path.parent.parent.name}-{path.parent.name}.json")
    shutil.rmtree("sweep/coral")
    kept = {
        "erm": ("job.yaml", "results.json", "all_results.json", "recipe.yaml"),
        "dgsam": ("job.yaml", "checkpoint-2"),
    }
    for path in list(Path("sweep").glob("*/*/*")):
        if path.name not in kept[path.parts[1]]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    (folder / "expected").mkdir(parents=True)
    os.chdir(folder)
    write_inputs()
    write_checkpoints()
    write_run()
    write_half_finished_sweep()
    for path in folder.glob("tmp*"):
        path.rmdir()
