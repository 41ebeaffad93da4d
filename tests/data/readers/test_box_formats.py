import json
from pathlib import Path

import pytest
from PIL import Image

from hf_dgsam import load_domain_dataset
from hf_dgsam.errors import UsageError

SITES, WIDTH, HEIGHT = ("north", "south"), 100, 50
BOXES = {"a": [("cat", 10, 10, 20, 30), ("dog", 0, 0, 100, 50)], "b": [], "c": [("dog", 33, 7, 11, 13)]}


def coco(site, crowd=False):
    found = [(number, box) for number, boxes in enumerate(BOXES.values()) for box in boxes]
    content = {
        "images": [{"id": number, "file_name": f"{name}.png"} for number, name in enumerate(BOXES)][::-1],
        "categories": [{"id": 7, "name": "dog"}, {"id": 3, "name": "cat"}],
        "annotations": [
            {
                "image_id": image,
                "category_id": 3 if name == "cat" else 7,
                "bbox": box,
                "iscrowd": int(crowd and name == "cat"),
            }
            for image, (name, *box) in found
        ],
    }
    (site / "annotations.json").write_text(json.dumps(content))


def yolo(site, crowd=False):
    (site.parent / "data.yaml").write_text("names:\n  0: dog\n  1: cat\n")
    (site / "labels").mkdir()
    for name, boxes in BOXES.items():
        rows = [
            f"{int(kind == 'cat')} {(x + w / 2) / WIDTH:.6f} {(y + h / 2) / HEIGHT:.6f} "
            f"{w / WIDTH:.6f} {h / HEIGHT:.6f}\r\n"
            for kind, x, y, w, h in boxes
        ]
        if rows or site.name == "north":  # no file, or an empty one
            (site / "labels" / f"{name}.txt").write_text("".join(rows))


def voc(site, crowd=False):
    (site / "Annotations").mkdir()
    part = "<part><name>ear</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>"
    for name, boxes in BOXES.items():
        objects = [
            f"<object>{part}<name>{kind}</name><difficult>{int(crowd and kind == 'cat')}</difficult><bndbox>"
            f"<xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>"
            for kind, x, y, w, h in boxes
        ]
        (site / "Annotations" / f"{name}.xml").write_text(f"<annotation>{''.join(objects)}</annotation>")


def write(annotate, crowd=False):
    for site in (Path("data", name) for name in SITES):
        (site / "images").mkdir(parents=True)
        for name in BOXES:
            Image.new("RGB", (WIDTH, HEIGHT)).save(site / "images" / f"{name}.png")
        annotate(site, crowd)
    return "data"


@pytest.mark.parametrize(("annotate", "crowd"), [(coco, False), (yolo, False), (voc, False), (coco, True), (voc, True)])
def test_every_format_gives_the_same_rows(annotate, crowd):
    dataset = load_domain_dataset(write(annotate, crowd))
    classes, sites = dataset.features["objects"]["category"].feature.names, dataset.features["domain"].names
    assert classes == ["cat", "dog"]
    for row, (site, name) in zip(dataset, [(site, name) for site in SITES for name in BOXES], strict=True):
        objects = row["objects"]
        assert sites[row["domain"]] == site and row["path"].endswith(f"images/{name}.png")
        assert [(classes[kind], *box) for kind, box in zip(objects["category"], objects["bbox"], strict=True)] == BOXES[
            name
        ]
        assert any(objects.get("iscrowd", ())) == (crowd and name == "a")


@pytest.mark.parametrize(
    ("annotate", "file", "text", "message"),
    [
        (yolo, "labels/c.txt", "0 33 7 11 13", r"c\.txt, row 1: .* fractions"),
        (yolo, "labels/c.txt", "2 .5 .5 .1 .1", "has no number 2"),
        (voc, "Annotations/c.xml", "<annotation><object>", r"c\.xml is not a whole"),
        (coco, "annotations.json", '{"images": [{}], "annotations": [], "categories": []}', "not a whole COCO file"),
    ],
)
def test_a_bad_file_is_named(annotate, file, text, message):
    Path(write(annotate), "south", file).write_text(text)
    with pytest.raises(UsageError, match=message):
        load_domain_dataset("data")
