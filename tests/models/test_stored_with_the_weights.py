"""What is stored with a model belongs to its weights."""

from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.helpers import read_json, trained


@pytest.fixture
def train_text(train, models, text_table):
    def run(output_dir, *flags, base=models["text"], status=0):
        data = ["--dataset_name", text_table, "--test_domain", "lamp", "--save_strategy", "no", "--stratify"]
        return train("--model_name_or_path", base, *data, "--output_dir", output_dir, *flags, status=status)

    return run


def thresholds(folder):
    return read_json(f"{folder}/config.json").get("thresholds_in_bias")


def test_a_soup_gets_its_own_thresholds_and_keeps_what_the_runs_share(train_text, cli):
    for name, rate in (("a", 0.001), ("b", 0.02)):
        train_text(name, "--choose_thresholds", "--calibrate", "--positive_class", "negative", "--learning_rate", rate)
    for order in ("ab", "ba"):
        cli("soup", *order, "--output_dir", order)
    assert thresholds("ab") == thresholds("ba") and thresholds("ab") not in (thresholds("a"), thresholds("b"))
    train_text("again", "--trainable", "none", "--choose_thresholds", base="ab")
    assert thresholds("again") == pytest.approx(thresholds("ab")) and list(thresholds("ab")) == ["negative"]


@pytest.mark.parametrize("is_from_an_earlier_release", [False, True])
def test_a_saved_model_keeps_its_positive_class(is_from_an_earlier_release, train_text, cli, text_table):
    labels = np.where(np.arange(80) % 5, "positive", "negative")  # not learnable, so that the classes' scores differ
    pd.read_csv(text_table).assign(label=labels).to_csv("t.csv", index=False)
    train_text("run", "--positive_class", "negative", "--dataset_name", "t.csv")
    if is_from_an_earlier_release:
        config = transformers.AutoConfig.from_pretrained("run")
        for key in ("positive_class", "trained_with"):
            vars(config).pop(key, None)
        config.save_pretrained("run")
    cli("evaluate", "--model_name_or_path", "run", "--dataset_name", "t.csv", "--output", "s.json")
    expected = read_json("run/all_results.json")["test_average_precision"]
    assert read_json("s.json")["test_lamp_average_precision"] == pytest.approx(expected) and expected < 0.6


@pytest.mark.parametrize("task", ["classification", "multi_label"])
def test_further_training_keeps_a_class_that_the_data_lacks(task, train_text, text_table):
    table = pd.read_csv(text_table).assign(label=[*"aaaabbbbcccc" * 7][:80])
    table.to_csv("all.csv", index=False)
    table[table["label"] != "a"].to_csv("fewer.csv", index=False)
    train_text("first", "--dataset_name", "all.csv", "--task", task)
    flags = ["--task", task, "--learning_rate", 1e-9, "--validation_fraction", 0]
    printed = train_text("then", "--dataset_name", "fewer.csv", *flags, base="first")
    assert "The data has no a" in printed.err and list(read_json("then/config.json")["label2id"].values()) == [2, 0, 1]
    before, after = (load_file(f"{name}/model.safetensors")["classifier.weight"] for name in ("first", "then"))
    assert torch.allclose(after, before[[1, 2, 0]], atol=1e-6)


def test_calibrating_without_training(train_text):
    train_text("first", "--choose_thresholds")
    printed = train_text("then", "--trainable", "none", "--calibrate", base="first")
    assert "thresholds are dropped" in printed.err and thresholds("then") is None
    before, after = (load_file(f"{name}/model.safetensors") for name in ("first", "then"))
    temperature = read_json("then/results.json")["chosen"]["temperature"]
    assert temperature != 1
    (threshold,) = thresholds("first").values()
    before["classifier.bias"][1] -= np.log((1 - threshold) / threshold)
    scaled = {name: each * (temperature if name.startswith("classifier") else 1) for name, each in after.items()}
    torch.testing.assert_close(scaled, before)
    assert "would stay random" in train_text("new", "--trainable", "none", "--calibrate", status=2).err


def test_a_card_names_the_models_own_task():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    front = {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [4], "num_conv_pos_embedding_groups": 1}
    model = transformers.Wav2Vec2ForSequenceClassification(transformers.Wav2Vec2Config(**sizes, **front))
    sounds = np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)
    data = datasets.Dataset.from_dict({"input_values": sounds, "label": [0, 1] * 4, "domain": [*"aaaabbbb"]})
    trained(model, data, max_steps=1, output_dir="run").create_model_card()
    card = Path("run/README.md").read_text()
    assert "pipeline_tag: audio-classification" in card and "text-classification" not in card


def test_what_a_base_model_has_learnt_and_seen_carries_over(train_text, cli):
    train_text("base", "--positive_class", "negative")
    train_text("a", base="base")
    train_text("b", "--seed", 7, "--validation_fraction", 0, base="base")
    cli("soup", "a", "b", "--output_dir", "soup")
    assert read_json("soup/config.json")["positive_class"] == "negative"
    Path("base/results.json").write_text('{"accuracy": 0.9}')  # another program's
    for base in ("base", "soup"):
        assert "trained on toy" in train_text("c", "--test_domain", "toy", base=base, status=2).err
