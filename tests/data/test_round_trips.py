"""Random labels, written in each spelling of a format, are read back as they were."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
from PIL import Image

from hf_dgsam import load_domain_dataset
from hf_dgsam.data.tables.columns import named_values
from hf_dgsam.tasks.segmentation.masks import read_classes
from tests.data.test_declared import photo, tagged, write

pytestmark = pytest.mark.parametrize("seed", range(3))
NAMES = ["cell", "NA", "naïve T", "07", "a-b"]


@pytest.mark.parametrize(
    "spelling", ["{w} {t}", "{w}\t{t}", "{w} NN I-NP {t}", "{n}\t{w}\t{t}\t-\t-", "{n}\t{w}\t_\t{t}" + "\t_" * 6]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_tags(spelling, newline, seed):
    rng, words = np.random.default_rng(seed), ["1", "2", "#", '"', "é", "NA", "York", "O"]
    rows = [
        (["the", *rng.choice(words, size).tolist()], rng.choice(["O", "B-X", "I-X"], size + 1).tolist())
        for size in rng.integers(1, 6, 5)
    ]
    lines = ([spelling.format(n=n, w=w, t=t) for n, (w, t) in enumerate(zip(*row, strict=True), 1)] for row in rows)
    assert tagged(write("a.conll", (2 * newline).join(newline.join(each) for each in lines))) == rows


@pytest.mark.parametrize(
    "spelling", ["coco", "coco at twice the size", "yolo", "yolo polygon", "yolo pose", "voc", "corners"]
)
def test_boxes(spelling, seed):
    rng, rows, (width, height) = np.random.default_rng(seed), [], (80, 60)
    for row in range(4):
        photo(f"data/s{row % 2}/images/{row}.jpg", (width, height))
        rows.append([(rng.integers(2, 25, 4).tolist(), str(rng.choice(NAMES))) for _ in range(rng.integers(1, 4))])
    write("data/data.yaml", json.dumps({"names": NAMES} | ({"kpt_shape": [2, 2]} if "pose" in spelling else {})))
    source, options, scale = "data", {}, 1 + ("twice" in spelling)
    for row, boxes in enumerate(rows if spelling[0] in "yv" else ()):
        lines = []
        for (x, y, w, h), name in boxes:
            values = [x, y, x + w, y, x + w, y + h] if "polygon" in spelling else [x + w / 2, y + h / 2, w, h]
            values += [1, 2, 70, 50] * ("pose" in spelling)
            fractions = (np.reshape(values, (-1, 2)) / [width, height]).ravel()
            corners = f"<xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax>"
            voc = f"<object><name>{name}</name><bndbox>{corners}</bndbox></object>"
            lines.append(
                voc if spelling == "voc" else " ".join([str(NAMES.index(name)), *(f"{e:.6f}" for e in fractions)])
            )
        text = f"<a>{''.join(lines)}</a>" if spelling == "voc" else "\n".join(lines)
        write(f"data/s{row % 2}/labels/{row}.{'xml' if spelling == 'voc' else 'txt'}", text)
    for site in range(2 * spelling.startswith("coco")):
        own, size = range(site, 4, 2), {"width": scale * width, "height": scale * height}
        found = [(row, *each) for row in own for each in rows[row]]
        content = {
            "images": [{"id": row, "file_name": f"{row}.jpg", **size} for row in own],
            "annotations": [
                {"image_id": r, "bbox": [scale * e for e in b], "category_id": NAMES.index(n)} for r, b, n in found
            ],
            "categories": [{"id": number, "name": name} for number, name in enumerate(NAMES)],
        }
        write(f"data/s{site}/result.json", json.dumps(content))
    if spelling == "corners":
        cells = [json.dumps([{"box": [x, y, x + w, y + h], "label": n} for (x, y, w, h), n in own]) for own in rows]
        source = pd.DataFrame({"image": [f"data/s{row % 2}/images/{row}.jpg" for row in range(4)], "objects": cells})
        options = {"task": "detection", "box_format": "xyxy"}
    data = load_domain_dataset(source, **options)
    names = data.features["objects"]["category"].feature.names
    for path, own in zip(data["path"], data["objects"], strict=True):
        assert [(box, names[n]) for box, n in zip(own["bbox"], own["category"], strict=True)] == rows[
            int(Path(path).stem)
        ]


@pytest.mark.parametrize("spelling", ["numbers", "levels", "palette", "colours", "16 bits"])
def test_masks(spelling, seed):
    classes = np.random.default_rng(seed).permutation(np.arange(48) % 4).reshape(6, 8).repeat(5, 0).repeat(5, 1)
    colours = np.array([[0, 0, 0], [0, 0, 200], [0, 200, 0], [200, 0, 0]], np.uint8)
    values = {"levels": classes * 85, "colours": colours[classes]}.get(spelling, classes)
    image = Image.fromarray(values.astype(np.uint16 if spelling == "16 bits" else np.uint8))
    if spelling == "palette":
        image.putpalette(colours.tobytes())
    photo("data/a/images/x.jpg")
    image.save(write("data/a/masks/x_mask.png", b""))
    assert (read_classes(load_domain_dataset("data")[0]["mask"]) == classes).all()


@pytest.mark.parametrize(
    "spelling", ["csv", "semicolons", "tsv", "utf-16", "cp1252", "xlsx", "jsonl", "json", "parquet"]
)
def test_tables(spelling, seed):
    rng = np.random.default_rng(seed)
    texts = [" ".join(rng.choice(["a,b", '"q"', "é;", "x", "=1"], 3)) + f" {row}" for row in range(20)]
    frame = pd.DataFrame(
        {"text": ["t " + each for each in texts], "label": rng.choice(NAMES, 20), "domain": rng.choice(NAMES, 20)}
    )
    path = f"t.{spelling if spelling in ('tsv', 'xlsx', 'jsonl', 'json', 'parquet') else 'csv'}"
    if spelling in ("xlsx", "parquet"):
        (frame.to_excel if spelling == "xlsx" else frame.to_parquet)(path, index=False)
    elif "json" in spelling:
        frame.to_json(path, orient="records", lines=spelling == "jsonl")
    else:
        encoding = spelling if spelling in ("utf-16", "cp1252") else "utf-8-sig"
        frame.to_csv(path, index=False, sep={"semicolons": ";", "tsv": "\t"}.get(spelling, ","), encoding=encoding)
    data = load_domain_dataset(path)
    assert {name: named_values(data, name) for name in frame} == frame.to_dict("list")


@pytest.mark.parametrize("spelling", ["{d}/{c}", "all/{d}/{c}", "{d}/train/{c}", "{d}/{c}/p{d}{n}", "list"])
def test_folders(spelling, seed):
    rng, expected, lines = np.random.default_rng(seed), {}, {"a": [], "b": []}
    for row, label in enumerate(rng.permutation(NAMES * 4)):
        for site in lines:
            folder = ("{d}/{c}" if spelling == "list" else spelling).format(d=site, c=label, n=row)
            photo(f"data/{folder}/{row}.png", (4, 4))
            expected[f"{folder}/{row}.png"] = (site, label)
            lines[site].append(f"{folder}/{row}.png {NAMES.index(label)}")
    lists = [write(f"data/{site}.txt", "\n".join(own)) for site, own in lines.items() if spelling == "list"]
    data = load_domain_dataset(lists or "data")
    assert {
        p: tuple(own) for p, *own in zip(*(named_values(data, e) for e in ("path", "domain", "label")), strict=True)
    } == expected


@pytest.mark.parametrize("columns", [("offset", "duration"), ("start", "end"), ("onset", "offset")])
@pytest.mark.parametrize("kind", ["wav", "flac"])
def test_parts_of_recordings(columns, kind, seed):
    rng = np.random.default_rng(seed)
    soundfile.write(f"all.{kind}", whole := rng.integers(-9999, 9999, 8000).astype(np.int16), 8000)
    starts, lengths = rng.permutation(50)[:4] * 80, rng.integers(5, 40, 4) * 80
    times = [starts / 8000, (lengths if "duration" in columns else starts + lengths) / 8000]
    pd.DataFrame({"file": f"all.{kind}", "label": NAMES[:4], **dict(zip(columns, times, strict=True))}).to_csv("t.csv")
    for file, start, length in zip(load_domain_dataset("t.csv")["audio"], starts, lengths, strict=True):
        assert (soundfile.read(file)[0] * 2**15 == whole[start : start + length]).all()
