"""Real pretrained models on real data. These skip where either is missing."""

import csv
import json
import math
import runpy
import shlex
from pathlib import Path

import pytest
from scipy.special import expit, logit
from transformers import pipeline

from hf_dgsam import DGConfig, DGTrainer, leave_one_domain_out, load_domain_dataset, measure_sharpness
from tests import stand_ins
from tests.helpers import REPOSITORY, read_json
from tests.test_docs import blocks

pytestmark = pytest.mark.slow


def test_resnet_18_learns_pacs(real_data, downloaded, cli):
    flags = ["--model_name_or_path", downloaded("timm/resnet18.a1_in1k"), "--dataset_name", real_data / "pacs-mini"]
    flags += ["--test_domain", "photo", "--image_size", 96, "--per_domain_batch_size", 8, "--max_steps", 100]
    cli("train", *flags, "--method", "dgsam", "--learning_rate", 3e-4, "--output_dir", "run", "--save_strategy", "no")
    assert json.loads(Path("run/all_results.json").read_text())["test_accuracy"] >= 0.45  # rounding moves it by 0.04


def test_vit_b_16_trains_and_can_be_measured(real_data, downloaded):
    splits = leave_one_domain_out(load_domain_dataset(real_data / "pacs-mini"), test_domain="sketch", seed=0)
    small = {"max_steps": 2, "per_domain_batch_size": 1, "image_size": 48, "save_strategy": "no"}
    args = DGConfig(output_dir="vit-pacs", method="dgsam", rho=0.05, averaging="swa", bf16=True, **small)
    trainer = DGTrainer(model=downloaded("google/vit-base-patch16-224"), args=args, train_dataset=splits["train"])
    assert trainer.train().metrics["averaging_applied"]
    sample = splits["test"].select(range(0, 210, 30))
    assert 0.5 < trainer.evaluate(sample, metric_key_prefix="test")["test_sketch_loss"] < 4
    assert trainer.preparation.encoder.format.mean == (0.5, 0.5, 0.5)

    assert trainer.model.config._attn_implementation == "sdpa"
    trainer.model.vit.requires_grad_(False)
    next(module for name, module in trainer.model.named_modules() if name.endswith("q_proj")).requires_grad_(True)
    report = measure_sharpness(trainer.model, sample, max_rows=1, probes=1, lanczos_steps=2, ascent_steps=1)
    assert report.aggregated.zeroth_order > 0 and math.isfinite(report.aggregated.top_eigenvalue)


@pytest.mark.parametrize(
    ("name", "size", "frozen"), [("microsoft/resnet-50", 224, True), ("facebook/dinov2-small", 224, False)]
)
def test_other_families_load_with_their_own_settings(name, size, frozen, real_data, downloaded):
    trainer = DGTrainer(downloaded(name), DGConfig("run"), train_dataset=load_domain_dataset(real_data / "pacs-mini"))
    assert (trainer.preparation.encoder.format.size, trainer.setup.runner.freeze_batchnorm) == (size, frozen)
    assert trainer.setup.runner.head.out_features == 7 and trainer.model.config.id2label[0] == "dog"


def test_the_scoring_manual_goes_from_tables_to_served_models(real_data, downloaded, cli):
    downloaded("facebook/dinov2-small")
    runpy.run_path(str(REPOSITORY / "examples/pacs_tables.py"))["write_tables"](real_data / "pacs-mini")
    for table in (Path("sites.csv"), Path("tags.csv")):  # a third of the rows, at a smaller size, to be quick
        table.write_text("".join(table.read_text().splitlines(keepends=True)[::3]))
    for line in "".join(blocks(REPOSITORY / "docs/scoring.md", "bash")).replace("\\\n", "").splitlines():
        words = shlex.split(line)[1:]
        cli(*words, *["--image_size", 84] * (words[0] == "train"))
    for name, positive in (("sites", "horse"), ("tags", "animal")):
        assert read_json(f"runs/{name}/all_results.json")["test_auroc"] > 0.7
        assert "Can its probabilities be trusted?" in Path(f"{name}.html").read_text(encoding="utf-8")
        with open(f"{name}_predicted.csv", newline="", encoding="utf-8") as file:
            row = next(csv.DictReader(file))
        served = {
            each["label"]: each["score"] for each in pipeline("image-classification", f"runs/{name}")(row["path"])
        }
        threshold = read_json(f"runs/{name}/config.json").get("thresholds_in_bias", {}).get(positive, 0.5)
        calibrated = expit(logit(served[positive]) + logit(threshold))
        assert calibrated == pytest.approx(float(row[f"score_{positive}"]), abs=1e-4) and row["site"] == "art_painting"


def test_detr_trains_and_pipeline_serves_it(downloaded, cli, tmp_path):
    flags = ["--model_name_or_path", downloaded("facebook/detr-resnet-50"), "--dataset_name", "global_wheat"]
    flags += ["--data_dir", stand_ins.write_global_wheat(tmp_path, 2), "--split_column", "split", "--image_size", 64]
    flags += ["--domains_per_step", 2, "--per_domain_batch_size", 1, "--max_steps", 1, "--save_strategy", "no"]
    cli("train", *flags, "--output_dir", "run")
    found = pipeline("object-detection", "run")("globalwheat_v1.1/images/official_test30_1.png", threshold=0)
    assert len(found) == 100 and {each["label"] for each in found} == {"wheat_head"}
    assert 0 <= read_json("run/all_results.json")["test_map"] <= 1
