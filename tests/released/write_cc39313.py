"""Writes what the release at commit cc39313 stored: `python -m tests.released.write_cc39313 FOLDER`.

`cc39313/` was written by the code of that commit. Never write it again: a later release gets a folder of its own.
"""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from hf_dgsam.cli.main import main
from tests.helpers import REPOSITORY
from tests.released.write_bd72951 import set_times
from tests.stand_ins import reviews

READING = "--text_column note --label_column finding --domain_column ward"
FIT = f"fit sources.csv {READING} --models base --ladder ladder.yaml --use_cpu --time_limit 20m --test_domain York"
FIT += " --positive_class sick --min_sensitivity 0.9 --output_dir fit"
PREDICT = "predict --dataset_name new.csv --text_column note --coverage 0.8 --model_name_or_path"
COMPARE = f"compare fit adapted --dataset_name new.csv {READING} --output"
EXPORT = "export --model_name_or_path fit --output"


def run(command):
    assert main(command.split()) == 0, command


def write_manuals_examples():
    Path("manual").mkdir()
    for page in (REPOSITORY / "README.md", *(REPOSITORY / "docs").glob("*.md")):
        if examples := re.findall(r"```(?:python|bash)\n.*?```\n", page.read_text(encoding="utf-8"), re.S):
            Path("manual", page.name).write_text("\n".join(examples), encoding="utf-8")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    os.environ["HF_DGSAM_CACHE"] = tempfile.mkdtemp()
    shutil.copytree(Path(__file__).with_name("bd72951") / "text_base", "base")
    set_times()
    names, new = {"text": "note", "label": "finding", "domain": "ward"}, reviews(["Ely"], 60, seed=1)
    reviews(["Bath", "Hull", "Leeds", "York"], 40, noise=0.1).rename(columns=names).to_csv("sources.csv", index=False)
    new.assign(label=new.label.map({"sick": "healthy", "healthy": "sick"})).rename(columns=names).to_csv(
        "new.csv", index=False
    )
    Path("ladder.yaml").write_text("probes: {probe: {probe_penalty: 0.01}}\n")
    run(FIT)
    run(f"adapt --model_name_or_path fit --dataset_name new.csv {READING} --output_dir adapted")
    for name in ("fit", "adapted"):
        run(f"{PREDICT} {name} --output {name}.jsonl")
    run(f"{COMPARE} comparison.json")
    run(f"{EXPORT} model.onnx")
    write_manuals_examples()
    for path in [*Path().rglob("log.txt"), *Path().glob("fit/_fit/*/*/README.md"), Path("model.onnx")]:
        path.unlink()
