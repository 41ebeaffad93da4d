"""Writes what the release at commit bd72951 stored: `python -m tests.released.write_bd72951 FOLDER`.

`bd72951/` was written by the code of that commit. Never write it again: a later release gets a folder of its own.
"""

import csv
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

from hf_dgsam.cli.main import main
from tests import stand_ins

TRAIN = "train --max_steps 3 --per_domain_batch_size 2 --learning_rate 0.003 --use_cpu --save_strategy no"
PICTURES = "--dataset_name pictures.zip"
RUNS = {
    "thresholds": ("base", PICTURES, "--test_domain photo --calibrate --choose_thresholds --stratify"),
    "labels": (
        "text_base",
        "--dataset_name reviews.csv --task multi_label --label_column tags",
        "--test_domain toy --choose_thresholds",
    ),
    "numbers": ("text_base", "--dataset_name reviews.csv --label_column length", "--test_domain toy"),
    "arrays": ("base", "--dataset_name bands.zip", "--test_domain site2 --validation_fraction 0.25"),
    "detector": ("detector_base", "--dataset_name boxes/boxes.jsonl --task detection", "--test_domain field2"),
}
"""Each run's base model, the flags that read its data, and its other flags."""
MODELS = {name: data for name, (_, data, _) in RUNS.items()} | {"soup": PICTURES, "fit": PICTURES}
FIT = "fit pictures.zip --models base --ladder ladder.yaml --test_domain photo --time_limit 20m --use_cpu --output_dir"
LADDER = """\
probes: {probe: {probe_penalty: 0.1}}
tuning: {dgsam: {method: dgsam, max_steps: 3, per_domain_batch_size: 2, averaging: swa}}
"""
SWEEP = """\
output_dir: sweep
recipe: {model_name_or_path: base, dataset_name: pictures.zip, per_domain_batch_size: 2, max_steps: 2, use_cpu: true}
methods: {sam: {grid: {rho: [%s]}}}
test_domains: [photo]
"""


def run(command):
    assert main(command.split()) == 0, command


def set_times(folder="base"):
    """A fit knows a local model by its files' times, which a checkout does not keep."""
    for path in Path(folder).iterdir():
        os.utime(path, ns=(0, 0))


def write_inputs(scratch):
    shutil.copy(Path(__file__).with_name("format_1") / "pictures.zip", ".")
    shutil.copytree(Path(__file__).with_name("format_1") / "base", "base")
    shutil.copytree(stand_ins.save_models(scratch / "models")["text"], "text_base")
    stand_ins.save_detector("detector_base")
    with stand_ins.write_texts(scratch / "reviews.csv").open() as source, open("reviews.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, ["text", "label", "domain", "tags", "length"], lineterminator="\n")
        writer.writeheader()
        for row in list(csv.DictReader(source))[:40]:
            length = len(row["text"])
            writer.writerow(row | {"tags": row["label"] + "|long" * (length > 25), "length": length / 8 + 0.01})
    rng, lines = np.random.default_rng(0), []
    for site, label, row in np.ndindex(3, 2, 2):
        (folder := scratch / "bands" / f"site{site}" / "ab"[label]).mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{row}.npy", stand_ins.bands(rng, label, site, side=4))
    shutil.make_archive("bands", "zip", scratch / "bands")
    Path("boxes").mkdir()
    for row in range(15):
        (image := Image.new("RGB", (24, 20), (10 * row, 40, 0))).paste("yellow", (row, 2, row + 8, 12))
        image.save(f"boxes/{row}.png")
        objects = {"bbox": [[row, 2, 8, 10]], "category": [["crop", "weed"][row % 2]]}
        lines.append(json.dumps({"image": f"{row}.png", "objects": objects, "domain": f"field{row % 3}"}))
    Path("boxes/boxes.jsonl").write_text("\n".join(lines) + "\n")


def write_models(scratch):
    for name, (base, data, flags) in RUNS.items():
        run(f"{TRAIN} --model_name_or_path {base} {data} {flags} --output_dir {name}")
    for method in ("erm", "sam"):
        flags = f"--test_domain photo --method {method} --output_dir {scratch / method}"
        run(f"{TRAIN} --model_name_or_path base {PICTURES} {flags}")
    run(f"soup {scratch / 'erm'} {scratch / 'sam'} --output_dir soup")


def write_fits():
    """One is finished. The other was stopped when one of its three tuning runs had ended."""
    from hf_dgsam.fitting.runs import Runs

    Path("ladder.yaml").write_text(LADDER)
    set_times()
    run(f"{FIT} fit")
    real, tuned = Runs.run_here, []

    def run_or_stop(runs, job, *arguments):
        tuned.extend([job] * ("dgsam" in job.name))
        if len(tuned) > 1:
            raise KeyboardInterrupt
        real(runs, job, *arguments)

    with patch.object(Runs, "run_here", run_or_stop):
        assert main(f"{FIT} stopped_fit".split()) == 130


def write_sweep():
    """Its first trial has been superseded."""
    for rho in (0.1, 0.2):
        Path("sweep.yaml").write_text(SWEEP % rho)
        run("sweep sweep.yaml")


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    (folder / "expected").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["HF_DGSAM_CACHE"] = f"{scratch}/cache"
        os.chdir(folder)
        write_inputs(Path(scratch))
        write_models(Path(scratch))
        write_fits()
        write_sweep()
        for name, data in MODELS.items():
            run(f"evaluate --model_name_or_path {name} {data} --output expected/{name}.json")
            run(f"predict --model_name_or_path {name} {data} --output expected/{name}.jsonl")
    arrays = folder / "expected/arrays.jsonl"  # which names the place where the archive was unpacked
    arrays.write_text(re.sub(r'"array": "[^"]*", ', "", arrays.read_text()))
    for path in [*folder.rglob("log.txt"), *folder.glob("*/_fit/*/*/README.md")]:
        path.unlink()
