import csv
import json
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from hf_dgsam import load_domain_dataset
from hf_dgsam.errors import UsageError
from hf_dgsam.models.vision import ImageFormat
from hf_dgsam.tasks import TASKS
from hf_dgsam.tasks.detection.pipeline import BoxPipeline, ImageBoxes
from hf_dgsam.tasks.detection.scores import score_boxes
from tests import stand_ins
from tests.helpers import make_trainer, read_json
from tests.tasks.test_contract import write_table

OBJECTS = [{"bbox": [[4, 6, 10, 8], [20, 2, 9, 9]], "category": ["weed", "crop"]}, {"bbox": [], "category": []}]


def load(cells, suffix=".jsonl", files=("a.png", "b.png"), **options):
    rows = [{"file": name, "objects": cell, "domain": "field"} for name, cell in zip(files, cells, strict=False)]
    for name in files:
        Image.new("RGB", (30, 20)).save(name)
    with open(f"t{suffix}", "w", newline="") as file:
        if suffix == ".csv":
            csv.writer(file).writerows(
                [rows[0], *([row["file"], row["objects"] and json.dumps(row["objects"]), "field"] for row in rows)]
            )
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return load_domain_dataset(f"t{suffix}", task="detection", **options)


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (OBJECTS, {}),
        ([OBJECTS[0], None], {"suffix": ".csv"}),
        ([[{"box": [4, 6, 10, 8], "label": "weed"}, {"box": [20, 2, 9, 9], "label": "crop"}], []], {}),
        ([{"boxes": [[4, 6, 14, 14], [20, 2, 29, 11]], "labels": ["weed", "crop"]}, None], {"box_format": "xyxy"}),
    ],
)
def test_boxes_as_people_write_them(cells, options):
    data = load(cells, **options)
    assert list(data["objects"]) == [OBJECTS[0] | {"category": [1, 0]}, OBJECTS[1]]
    assert data.features["objects"]["category"].feature.names == ["crop", "weed"]
    again = load_domain_dataset(data, task="detection")
    assert (list(again["objects"]), again.features["objects"]) == (list(data["objects"]), data.features["objects"])


@pytest.mark.parametrize(
    ("boxes", "options", "message"),
    [
        ([[20, 2, 29, 11]], {}, "row 1: a box lies outside .* xyxy"),
        ([[20, 2, 9, 9]], {"box_format": "xyxy"}, "row 1: .* is box_format right"),
        ([[0.1, 0.2, 0.5, 0.5]], {}, "fractions"),
        ([[1, 2, 3]], {}, "four numbers"),
    ],
)
def test_a_wrong_format_is_named(boxes, options, message):
    with pytest.raises(UsageError, match=message):
        load([{"bbox": boxes, "category": ["weed"]}], **options)


def test_a_class_under_another_key_and_a_row_for_each_box_are_refused():
    with pytest.raises(UsageError, match=r"'species'.*may be the class"):
        load([{"bbox": [[1, 2, 3, 4]], "species": ["weed"]}])
    with pytest.raises(UsageError, match="all its boxes in one row"):
        load(OBJECTS, files=["a.png"] * 2)


def test_a_trained_detector_keeps_its_classes_by_name_and_its_head_holds_them():
    make_trainer(stand_ins.save_detector("base"), load(OBJECTS)).save_model("first")
    first = load_file("first/model.safetensors")["class_labels_classifier.weight"]
    swapped = make_trainer(
        "first", TASKS["detection"].labels.for_model(load(OBJECTS), ["weed", "crop"]), trainable="head"
    ).model
    assert torch.equal(swapped.class_labels_classifier.weight, first[[1, 0, 2]])
    trains = {name.partition(".")[0] for name, each in swapped.named_parameters() if each.requires_grad}
    assert trains == {"class_labels_classifier", "bbox_predictor"}
    others = make_trainer("first", load([OBJECTS[0] | {"category": ["crop", "grass"]}])).model
    assert not torch.equal(others.class_labels_classifier.weight, first)


def test_augmented_boxes_still_frame_their_objects():
    pixels = np.zeros((100, 160, 3), np.uint8)
    pixels[10:50, 100:156] = 255
    row = {"image": Image.fromarray(pixels), "objects": {"bbox": [[100, 10, 56, 40]], "category": [3]}}
    pipeline, sides = BoxPipeline(ImageFormat(64, (), ()), color=False), set()
    for rng in (None, *map(np.random.default_rng, range(30))):
        view, extra = pipeline.example(row, rng, {})
        (x, y, width, height), (down, across) = extra["labels"]["boxes"][0].numpy() * 64, np.nonzero(view[..., 0] > 127)
        frame = [across.min(), down.min(), across.max() + 1, down.max() + 1]
        assert frame == pytest.approx([x - width / 2, y - height / 2, x + width / 2, y + height / 2], abs=0.7)
        sides.add(bool(x < 32))
    assert sides == {True, False}


def image(true, found=()):
    """`found` holds a box and its score."""
    boxes = np.array([each[0] for each in found], float).reshape(-1, 4)
    true = np.array(true, float).reshape(-1, 4)
    return ImageBoxes(
        true, np.zeros(len(true), int), boxes, np.zeros(len(boxes), int), np.array([each[1] for each in found])
    )


A, B, ELSEWHERE, MOST_OF_A = [0, 0, 10, 10], [20, 0, 30, 10], [50, 50, 60, 60], [0, 0, 10, 6.2]


@pytest.mark.parametrize(
    ("true", "found", "accuracy"),
    [
        ([], [], 1),
        ([], [(A, 0.4)], 1),
        ([], [(A, 0.6)], 0),
        ([A], [], 0),
        ([A, B], [(MOST_OF_A, 0.9), (ELSEWHERE, 0.9)], 1 / 3),
        ([A, B], [(A, 0.9), (MOST_OF_A, 0.8), (B, 0.7)], 2 / 3),  # the second find of a box is a false alarm
    ],
)
def test_the_accuracy_of_wilds(true, found, accuracy):
    assert score_boxes([image(true, found)])["detection_accuracy"] == pytest.approx(accuracy)


def test_average_precision_by_hand():
    """By score: a false alarm, an exact find, and one that overlaps by 0.62."""
    scores = score_boxes([image([A], [(MOST_OF_A, 0.2)]), image([B], [(ELSEWHERE, 0.9), (B, 0.8)])])
    loose, strict = 2 / 3, 1 / 2 * 51 / 101
    assert [scores[key] for key in ("map_50", "map_75", "map")] == pytest.approx(
        [loose, strict, 0.3 * loose + 0.7 * strict]
    )


def test_every_box_of_a_crowded_image_counts():
    corners = np.array([[x, y, x + 8, y + 8] for x in range(0, 200, 10) for y in range(0, 100, 10)], dtype=np.float32)
    classes = np.zeros(200, dtype=int)
    scores = score_boxes([ImageBoxes(corners, classes, corners, classes, np.linspace(0.6, 1, 200))])
    assert scores == pytest.approx(dict.fromkeys(("map", "map_50", "map_75", "detection_accuracy"), 1))


@pytest.mark.parametrize("key", ["iscrowd", "difficult"])
def test_a_crowd_is_neither_a_target_nor_a_miss(key):
    cell = [{"bbox": [1, 1, 4, 4], "category": "weed"}, {"bbox": [10, 0, 20, 20], "category": "weed", key: 1}]
    data = TASKS["detection"].labels.for_model(load([cell], files=["a.png"]), ["weed"])
    detector = make_trainer(stand_ins.save_detector("base"), data).preparation.encoder
    labels = detector.example(data[0], None, {})[1]["labels"]
    assert len(labels["boxes"]) == 1

    def scores(*more):
        found = {"boxes": torch.tensor([[1.0, 1, 5, 5], *more]), "scores": torch.linspace(0.6, 0.9, 1 + len(more))}
        found["labels"] = torch.zeros(1 + len(more), dtype=int)
        processor = SimpleNamespace(post_process_object_detection=lambda *_: [found])
        return score_boxes(replace(detector, processor=processor).boxes_found([torch.zeros(1, 2)] * 2, [labels]))

    assert scores() == scores([12, 2, 16, 6]) == pytest.approx(dict.fromkeys(scores(), 1))
    assert scores([0, 10, 4, 14]) == pytest.approx(dict.fromkeys(scores(), 0.5))


def save_other_detector(kind, classes):
    backbone = {"embedding_size": 32, "hidden_sizes": [32] * 4, "depths": [1] * 4, "layer_type": "basic"}
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    sizes |= {"num_queries": 4, "id2label": dict(enumerate(classes))}
    if kind == "RTDetr":
        levels = transformers.RTDetrResNetConfig(**backbone, out_indices=[2, 3, 4])
        sizes |= {"encoder_hidden_dim": 32, "encoder_in_channels": [32] * 3, "decoder_in_channels": [32] * 3}
    else:
        levels = transformers.ResNetConfig(**backbone, out_indices=[1, 2, 3])
        sizes |= {"num_feature_levels": 3}
    config = getattr(transformers, f"{kind}Config")(backbone_config=levels, **sizes)
    getattr(transformers, f"{kind}ForObjectDetection")(config).save_pretrained("base")
    getattr(transformers, f"{kind}ImageProcessor")(size={"height": 64, "width": 64}).save_pretrained("base")
    return "base"


@pytest.mark.parametrize("classes", [["car", "bus"], ["car", "bus", "van"]])
def test_a_new_head_starts_at_the_detectors_prior(classes):
    model = make_trainer(save_other_detector("RTDetr", classes), load(OBJECTS)).model
    biases = [each for name, each in model.named_parameters() if re.search(r"(class_embed.\d|score_head).bias", name)]
    assert len(biases) == 3 and all(torch.allclose(each, -torch.tensor(2.0).log()) for each in biases)


@pytest.mark.parametrize(("kind", "merged"), [("DeformableDetr", True), ("DeformableDetr", False), ("RTDetr", True)])
def test_lora_on_a_detector_with_a_head_for_each_layer(kind, merged, train, cli):
    write_table("detection", "image")
    data = ["--dataset_name", "table.jsonl", "--task", "detection"]
    base = save_other_detector(kind, ["car"])
    train(
        *data,
        "--model_name_or_path",
        base,
        "--lora_r",
        2,
        "--merge_adapter",
        merged,
        "--freeze_batchnorm",
        "--test_domain",
        "site2",
        "--learning_rate",
        0.01,
    )
    cli("evaluate", *data, "--model_name_or_path", "run", "--batch_size", 8, "--output", "s.json")
    assert read_json("s.json")["test_site2_loss"] == pytest.approx(read_json("run/all_results.json")["test_loss"], 1e-3)
