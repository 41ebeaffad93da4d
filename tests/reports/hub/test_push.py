import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from peft import LoraConfig
from PIL import Image
from transformers import AutoModelForImageClassification

from hf_dgsam import leave_one_domain_out, load_domain_dataset
from tests import stand_ins
from tests.helpers import Trajectory, flat, make_trainer, trained

TOKEN = "hf_" + "secret" * 5
PUSH = {"push_to_hub": True, "hub_model_id": "someone/model", "hub_token": TOKEN, "output_dir": "run"}


def download(hub, folder="pushed"):
    Path(folder).mkdir()
    for name, content in hub.files.items():
        Path(folder, name).write_bytes(content)
    hub.files = {}
    return folder


def test_a_push_holds_the_average_a_valid_card_and_nothing_private(hub, models, image_splits, tmp_path_factory):
    path = Trajectory()
    Path("run").mkdir()
    for name in ("predictions.csv", "report.html"):
        Path("run", name).write_text("per-row data")
    extra = {"eval_dataset": image_splits["validation"], "callbacks": [path]}
    settings = {
        "averaging": "swa",
        "save_strategy": "steps",
        "save_steps": 1,
        "hub_strategy": "every_save",
        "hub_private_repo": True,
    }
    trainer = trained(models["vit"], image_splits["train"], extra, **PUSH, **settings)
    assert hub.commits == 1
    scores = trainer.evaluate(image_splits["test"], metric_key_prefix="test")
    trainer.push_to_hub()

    assert set(hub.files) == {
        "README.md",
        "all_results.json",
        "config.json",
        "data_description.json",
        "model.safetensors",
        "preprocessor_config.json",
        "recipe.yaml",
        "site_reference.json",
    }
    assert hub.created[0].get("private") or hub.created[0].get("visibility") == "private"
    assert f"Bearer {TOKEN}" in hub.tokens
    for secret in (TOKEN, str(tmp_path_factory.getbasetemp()), "0.png"):
        assert not any(secret.encode() in content for content in hub.files.values()), secret
    assert not any(TOKEN.encode() in file.read_bytes() for file in Path("run").rglob("*") if file.is_file())

    pushed = flat(AutoModelForImageClassification.from_pretrained(download(hub)))
    torch.testing.assert_close(pushed, torch.stack(path.weights[2:]).mean(0))
    assert not torch.allclose(pushed, path.weights[-1])
    card = ModelCard.load("pushed/README.md")
    assert (card.data.pipeline_tag, card.data.license) == ("image-classification", "apache-2.0")
    results = {
        (each.dataset_split, each.dataset_config, each.metric_type): each.metric_value
        for each in card.data.eval_results
    }
    assert results["test", "sketch", "loss"] == pytest.approx(scores["test_sketch_loss"], abs=1e-6)
    assert all(
        words in card.text
        for words in ("Per-Domain Sharpness-Aware", "Izmailov", "SWA average of 2 updates", "sketch held out")
    )
    assert json.loads(Path("pushed/all_results.json").read_text())["test_accuracy"] == scores["test_accuracy"]


def test_the_cards_command_reproduces_the_weights(hub, cli, models, image_folder):
    flags = [
        "--model_name_or_path",
        models["vit"],
        "--dataset_name",
        image_folder,
        "--test_domain",
        "photo",
        "--max_steps",
        3,
    ]
    cli(
        "train",
        *flags,
        "--method",
        "sdt",
        "--push_to_hub",
        "--hub_token",
        TOKEN,
        "--output_dir",
        "run",
        "--per_device_train_batch_size",
        6,
    )
    assert hub.commits == 1 and b"test_photo_accuracy" in hub.files["all_results.json"]
    assert not any(TOKEN.encode() in file.read_bytes() for file in Path("run").rglob("*") if file.is_file())
    command = re.search(r"hf-dgsam (train .*)", hub.files["README.md"].decode())[1]
    Path("recipe.yaml").write_bytes(hub.files["recipe.yaml"])
    cli(
        *[
            {"PATH_TO_THE_DATA": image_folder, "PATH_TO_THE_BASE_MODEL": models["vit"]}.get(word, word)
            for word in shlex.split(command)
        ]
    )
    assert Path("reproduction/model.safetensors").read_bytes() == hub.files["model.safetensors"]


@pytest.mark.parametrize(
    ("refusals", "token", "message"),
    [
        ({}, None, "needs a token"),
        ({"create": 401}, TOKEN, "401"),
        ({"create": 403}, TOKEN, "403"),
        ({"preupload": 403}, TOKEN, "no right to write"),
    ],
)
def test_refusals_come_before_training(hub, refusals, token, message):
    hub.refusals = refusals
    with pytest.raises(OSError, match=message):
        make_trainer(**PUSH | {"hub_token": token})


def test_a_failed_push_keeps_the_model_and_says_how_to_push_again(hub):
    trainer = make_trainer(**PUSH)
    hub.refusals = {"commit": 500}
    with pytest.raises(OSError, match=r"saved in run\..*hf upload someone/model run/_upload") as failure:
        trainer.train()
    assert TOKEN not in str(failure.value) and Path("run/_upload/README.md").is_file()
    hub.refusals = {}
    trainer.push_to_hub()
    assert hub.files["model.safetensors"] == Path("run/model.safetensors").read_bytes()


@pytest.mark.parametrize("hide", [False, True])
def test_odd_names_stay_text_or_are_left_out(hide, hub, models):
    names = ["a|b", "<b>St Mary", "=SUM(1): {{x}}"]
    splits = leave_one_domain_out(
        load_domain_dataset(stand_ins.write_images(Path("clinic"), names, ["no", "x|y"])), names[0]
    )
    extra = {"eval_dataset": splits["validation"]}
    trainer = trained(models["vit"], splits["train"], extra, hide_domain_names=hide, **PUSH | {"push_to_hub": False})
    trainer.evaluate(splits["test"], metric_key_prefix="test")
    trainer.push_to_hub()
    card = ModelCard(hub.files["README.md"].decode())
    configs = {each.dataset_config for each in card.data.eval_results}
    if hide:
        assert configs == {"domain_1", "domain_2", "domain_3"}
        assert not any(
            word.encode() in content
            for content in hub.files.values()
            for word in ("St Mary", "SUM(1)", "a|b", "clinic")
        )
    else:
        assert configs == set(names) and "<b>" not in card.text
        table = [line for line in card.text.splitlines() if line.startswith(("| validation", "| held out", "| Split"))]
        assert len(table) == 7 and {len(re.findall(r"(?<!\\)\|", line)) for line in table} == {12}


SERVE = """
import json, re, sys
outputs = {}
for folder, inputs in json.load(open("inputs.json")).items():
    snippet = re.search(r"```python\\n(.*?)```", open(f"{folder}/README.md").read(), re.S)[1]
    exec(snippet.replace("someone/model", folder))
    outputs[folder] = [{e["label"]: e["score"] for e in classifier(each, top_k=9)} for each in inputs]
assert "hf_dgsam" not in sys.modules
json.dump(outputs, open("outputs.json", "w"))
"""


@pytest.mark.slow
def test_stock_pipeline_gives_the_trainers_predictions(hub, models, image_folder, text_table):
    images, texts = load_domain_dataset(image_folder), load_domain_dataset(text_table)
    lora = {"peft_config": LoraConfig(r=2, target_modules="all-linear")}
    cases = {kind: (kind, {}, {"image_size": 48}) for kind in ("vit", "resnet", "dinov2", "timm", "timm_vit")}
    cases |= {
        "text": ("text", {}, {"max_length": 6}),
        "merged": ("vit", lora, {}),
        "adapter": ("text", lora, {"merge_adapter": False}),
    }
    inputs, expected = {}, {}
    for folder, (kind, extra, settings) in cases.items():
        data = texts if kind == "text" else images
        trainer = trained(
            models[kind], data, extra, learning_rate=0.02, **PUSH | {"output_dir": f"run-{folder}"}, **settings
        )
        assert ("adapter_model.safetensors" in hub.files) == (folder == "adapter") != ("model.safetensors" in hub.files)
        download(hub, folder)
        sample = data.select(range(0, 60, 7))
        inputs[folder] = sample["text"][:] if kind == "text" else [str(image_folder / path) for path in sample["path"]]
        expected[folder] = (data.features["label"].names, torch.tensor(trainer.predict(sample).predictions).softmax(1))
    Path("text_base").symlink_to(models["text"])
    card = Path("adapter/README.md")
    card.write_text(card.read_text().replace("'text',", "'text_base',"))  # the card names a local base by its last part
    Path("inputs.json").write_text(json.dumps(inputs))
    Image.new("RGB", (30, 20)).save("image.jpg")
    done = subprocess.run([sys.executable, "-c", SERVE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    for folder, outputs in json.loads(Path("outputs.json").read_text()).items():
        names, probabilities = expected[folder]
        served = torch.tensor([[scores[name] for name in names] for scores in outputs])
        assert (served - probabilities).abs().max() < 2e-3, folder
        assert torch.equal(served.argmax(1), probabilities.argmax(1)), folder


def test_a_later_push_removes_an_adapter_that_would_be_loaded_instead(hub, models, image_splits):
    hub.files = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"", "LICENSE": b"mine"}
    trainer = trained(models["vit"], image_splits["train"], **PUSH)
    assert "LICENSE" in hub.files and not [name for name in hub.files if "adapter" in name]

    trainer.evaluate(image_splits["validation"], metric_key_prefix="test")
    trainer.push_to_hub()
    card = hub.files["README.md"].decode()
    assert "| test, not held out | photo |" in card and "| held out |" not in card and "unmeasured" in card


@pytest.mark.slow
def test_the_main_job_on_real_input(real_data, downloaded, request):
    """ViT-B/16, DGSAM and PACS under `accelerate launch`, to a pushed model that a stock pipeline serves."""
    name, data = downloaded("google/vit-base-patch16-224"), real_data / "pacs-mini"
    base = Path(huggingface_hub.hf_hub_download(name, "config.json")).parent
    hub = request.getfixturevalue("hub")  # only now, since it takes the real Hub's place
    command = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1", "-m", "hf_dgsam", "train"]
    flags = "--method dgsam --test_domain photo --max_steps 4 --per_domain_batch_size 4 --image_size 48"
    flags += " --validation_fraction 0.02 --save_strategy no --output_dir run"
    flags += " --push_to_hub --hub_model_id someone/model"
    done = subprocess.run(
        [*command, *flags.split(), "--model_name_or_path", base, "--dataset_name", data],
        env=os.environ | {"HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    files = sorted(data.glob("photo/*/*"))
    served = transformers.pipeline("image-classification", model=download(hub))(list(map(str, files)), batch_size=32)
    accuracy = fmean(each[0]["label"] == file.parent.name for each, file in zip(served, files, strict=True))
    # The processor's resize may differ by one level in a pixel, which can turn a near tie.
    assert accuracy == pytest.approx(json.loads(Path("pushed/all_results.json").read_text())["test_accuracy"], abs=0.01)


@pytest.mark.parametrize("how", ["argument", "setting", "already open"])
def test_a_private_push_never_goes_to_a_public_repository(how, hub):
    hub.private = False
    with pytest.raises(OSError, match="is public, but a private push"):
        trainer = make_trainer(
            **PUSH | {"push_to_hub": how != "argument", "hub_private_repo": how == "setting" or None}
        )
        trainer.push_to_hub(private=True)
    assert not hub.files


def test_the_hubs_reason_is_shown(hub):
    trainer = make_trainer(**PUSH, hub_private_repo=True)
    hub.refusals = {"validate-yaml": 400}
    with pytest.raises(OSError, match=r"license is not allowed.*--private"):
        trainer.train()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_card_metadata_is_valid_and_a_users_upload_folder_stays(encoding, hub, models):
    shutil.copytree(models["vit"], "base")
    terms = {"license": "other", "license_name": "my-terms", "license_link": "https://example.org/terms"}
    lines = [f"{key}: {value}" for key, value in terms.items()]
    scores = ["model-index:", "- name: base", "  results: [never parsed"]
    header = "\n".join(["---", lines[0], *scores, *lines[1:], "---", ""])
    Path("base/README.md").write_text(header, encoding, newline="\r\n")
    Path("run/_upload").mkdir(parents=True)
    Path("run/_upload/mine.txt").write_text("mine")
    data = load_domain_dataset(stand_ins.write_images(Path("Röntgen (2024), final")))
    trained("base", data, {"eval_dataset": data}, **PUSH)
    card = ModelCard(hub.files["README.md"].decode()).data
    assert {key: card.get(key) for key in terms} == terms
    assert {each.dataset_type for each in card.eval_results} == {"R-ntgen-2024-final"}
    assert Path("run/_upload/mine.txt").exists() and "mine.txt" not in hub.files
