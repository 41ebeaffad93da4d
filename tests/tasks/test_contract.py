"""Every pair of task and kind of input goes through every command, or is refused."""

import json
import math
import re
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from hf_dgsam.metrics.table import METRICS
from hf_dgsam.modalities import MODALITIES
from hf_dgsam.tasks import TASKS, Task
from tests import stand_ins
from tests.helpers import REPOSITORY, read_json

ROWS, DOMAINS = 24, 3
LABELS = {
    "classification": lambda row: "abc"[row // DOMAINS % 3],
    "regression": lambda row: row / 7,
    "multi_label": lambda row: ["a", "b|c", "a|c", ""][row // DOMAINS % 4],
    "detection": lambda row: {"bbox": [[row % 5, 2, 8, 9]], "category": ["ab"[row % 2]]},
    "segmentation": lambda row: mask(row),
    "token_classification": lambda row: ["B-x", "I-x", "O", "B-y", "O", "O"][: 2 + row % 5],
}

OF_WHOLE_ROWS = ("classification", "regression", "multi_label")
"""The tasks that have probes, prediction sets and sharpness, and that `adapt` can correct with labels."""
ONLY_FOR = {"detection": {"image"}, "segmentation": {"image"}, "token_classification": {"text"}}
TAGS = {"image": "image-classification", "array": "image-classification", "audio": "audio-classification"}
TAGS |= {"text": "text-classification", "detection": "object-detection", "segmentation": "image-segmentation"}
TAGS |= {"token_classification": "token-classification"}


def mask(row):
    Image.fromarray((np.indices((32, 32)).sum(axis=0) // (12 + row) % 3).astype(np.uint8)).save(name := f"m{row}.png")
    return name


def recording(row, rng):
    soundfile.write(name := f"{row}.wav", stand_ins.tone(200 + 90 * row, 0.2 + row / 50), 16_000)
    return name


def image(row, rng):
    Image.fromarray(rng.integers(0, 255, (4, 4, 3), dtype=np.uint8)).resize((32, 32)).save(name := f"{row}.png")
    return name


def array(row, rng):
    np.save(name := f"{row}.npy", stand_ins.bands(rng, row % 2, side=4))
    return name


INPUTS = {
    "image": (image, "vit"),
    "array": (array, "vit"),
    "audio": (recording, "whisper"),
    "text": (lambda row, rng: " ".join(rng.choice(stand_ins.WORDS, 2 + row % 5)), "text"),
}


def write_table(task, modality):
    rng = np.random.default_rng(0)
    rows = [
        {modality: INPUTS[modality][0](row, rng), "label": LABELS[task](row), "domain": f"site{row % DOMAINS}"}
        for row in range(ROWS)
    ]
    Path("table.jsonl").write_text("\n".join(map(json.dumps, rows)))


def test_this_file_knows_every_task_and_kind_of_input():
    assert (LABELS.keys(), INPUTS.keys()) == (TASKS.keys(), MODALITIES.keys())


@pytest.mark.parametrize(("name", "modality"), list(product(LABELS, INPUTS)))
def test_every_command(name, modality, models, cli, train, write_sweep, in_process):
    task, is_of_rows, data = TASKS[name], name in OF_WHOLE_ROWS, ["--dataset_name", "table.jsonl", "--task", name]
    write_table(name, modality)
    if modality not in ONLY_FOR.get(name, INPUTS):
        assert re.search(f"not {modality} data|column to that of the words", cli("inspect", *data[1:], status=2).err)
        return
    printed = cli("inspect", *data[1:]).out
    assert "24 rows in 3 domains" in printed and "n/a" not in printed

    own = {"detection": stand_ins.save_detector, "audio": stand_ins.save_listener}
    save = own.get(name) or own.get(modality)
    base = save("base") if save else models["resnet" if name == "segmentation" else INPUTS[modality][1]]
    flags = [*data, "--model_name_or_path", base, "--test_domain", "site2", "--save_strategy", "no"]
    train(*flags)
    reported = read_json("run/all_results.json")
    metrics = [*(each.name for each in task.metrics_for(read_json("run/results.json")["classes"] or [])), "loss"]
    assert f"pipeline_tag: {TAGS[modality if is_of_rows else name]}" in Path("run/README.md").read_text()

    saved = ["--model_name_or_path", "run", *data]
    cli("evaluate", *saved, "--batch_size", 8, "--output", "scores.json", "--html", "page.html")
    for metric in metrics:  # the saved processor's pixels may differ from the trainer's by one level
        assert read_json("scores.json")[f"test_site2_{metric}"] == pytest.approx(reported[f"test_{metric}"], abs=0.02)
    assert "site2" in Path("page.html").read_text()
    cli("predict", *saved, "--output", "p.jsonl")
    predictions = list(map(json.loads, Path("p.jsonl").read_text().splitlines()))
    assert [each["row"] for each in predictions] == list(range(ROWS)) and all("prediction" in p for p in predictions)

    train(*flags, "--output_dir", "twin")
    renewed = 0.05 * (name == "segmentation")  # whose live BatchNorm is measured again
    cli("soup", "run", "twin", "--output_dir", "soup", "--batch_size", 8)
    assert read_json("soup/all_results.json")["test_loss"] == pytest.approx(reported["test_loss"], rel=renewed or 1e-5)

    cli("compare", "run", "soup", *data, "--domains", "site2", "--output", "compared.json")
    assert read_json("compared.json")["mean"]["difference"] == pytest.approx(0, abs=renewed or 1e-4)
    Path("new.jsonl").write_text(re.sub(r"site\d", "new", Path("table.jsonl").read_text()))
    new = ["--dataset_name", "new.jsonl", "--task", name]
    cli("adapt", *saved[:2], *new, "--output_dir", "adapted", status=0 if is_of_rows else 2)
    sets = ["--model_name_or_path", "adapted" if is_of_rows else "run", *new, "--coverage", 0.5]
    cli("predict", *sets, "--output", "sets.jsonl", status=0 if is_of_rows else 2)
    if name not in ("regression", "multi_label"):  # the other tasks' graphs are a classifier's
        cli("export", *saved[:2])
        assert all(each["shape"][0] == "batch" for each in read_json("model.onnx.json")["inputs"].values())

    sizes = ["--max_rows", 2, "--probes", 2, "--lanczos_steps", 1, "--ascent_steps", 1, "--output_dir", "sharp"]
    cli("sharpness", *saved, "--domains", "site0", *sizes, status=0 if is_of_rows else 2)
    assert not is_of_rows or read_json("sharp/sharpness.json")["models"]["run"]["mean"]["zeroth_order"] > 0

    recipe = {"model_name_or_path": base, "dataset_name": "table.jsonl", "task": name, "max_steps": 2}
    cli("sweep", write_sweep(recipe=recipe, test_domains=["site2"]))
    assert "missing" not in cli("report", "sweep").out

    cli("fit", *data[1:], "--models", base, "--max_steps", 2, "--per_domain_batch_size", 2, "--output_dir", "fit")
    estimate, leaderboard = (read_json("fit/fit.json")[key] for key in ("estimate", "leaderboard"))
    assert estimate["metric"] in metrics and math.isfinite(estimate["mean"]) and len(estimate["domains"]) == DOMAINS
    tried = {*(each["name"] for each in leaderboard), *read_json("fit/fit.json")["not_tried"]}
    has_probe = is_of_rows and modality != "array"
    assert any(each.endswith("fine-tuned") for each in tried) and any("probe" in each for each in tried) == has_probe
    assert "failed" not in str(read_json("fit/fit.json")["not_tried"])


def test_every_metric_of_a_task_is_in_the_table_and_in_the_manual():
    manual = (REPOSITORY / "docs/scoring.md").read_text(encoding="utf-8")
    assert all(METRICS[each.name] is each for task in TASKS.values() for each in task.metrics)
    assert all(each.meaning.endswith(".") and f"`{name}`" in manual for name, each in METRICS.items())


def test_no_other_code_compares_the_name_of_a_task_or_a_kind_of_input():
    name = "|".join([*TASKS, *MODALITIES])
    comparison = re.compile(rf"""(==|!=|\bin) *[(\[{{]?"({name})"|"({name})" (==|!=|(not )?in\b)""")
    paths = [path for path in (REPOSITORY / "hf_dgsam").rglob("*.py") if path.stem != "onnx_client"]  # it stands alone
    outside = [path for path in paths if not {"tasks", "modalities"} & set(path.relative_to(REPOSITORY).parts)]
    assert len(outside) > 100 and not [path for path in outside if comparison.search(path.read_text(encoding="utf-8"))]


def test_a_new_task_has_few_members_to_know():
    assert len([name for name in {*vars(Task), *Task.__annotations__} if not name.startswith("_")]) <= 20
