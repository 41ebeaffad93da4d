import csv
import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from hf_dgsam import load_domain_dataset
from hf_dgsam.errors import UsageError
from hf_dgsam.models.vision import ImageFormat
from hf_dgsam.tasks import TASKS
from hf_dgsam.tasks.detection.pipeline import BoxPipeline, ImageBoxes
from hf_dgsam.tasks.detection.scores import score_boxes
from tests import stand_ins
from tests.helpers import make_trainer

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
        "first", TASKS["detection"].for_model(load(OBJECTS), ["weed", "crop"]), trainable="head"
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
