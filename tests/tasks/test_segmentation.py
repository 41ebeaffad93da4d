import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image
from sklearn.metrics import f1_score, jaccard_score

from hf_dgsam import load_domain_dataset
from hf_dgsam.errors import UsageError
from hf_dgsam.models.loading import load_whole
from hf_dgsam.models.segmenters import upernet_on
from hf_dgsam.tasks.segmentation.masks import read_classes
from tests.helpers import make_trainer, read_json

COLOURS = np.array([[0, 0, 0], [0, 90, 250], [250, 30, 0]], dtype=np.uint8)


def with_palette(classes):
    image = Image.fromarray(classes)
    image.putpalette(COLOURS.tobytes())
    return image


def classes_of(number, count=3):
    blocks = np.random.default_rng(number).integers(count, size=(3, 4), dtype=np.uint8)
    return blocks.repeat(12 + number, axis=0).repeat(12, axis=1)


def write_masks(root="data", encode=Image.fromarray, count=3):
    """An image's colour shows its class."""
    for number in range(12):
        site, classes = Path(root, f"site{number // 4}"), classes_of(number, count)
        for folder, image in (("images", Image.fromarray(COLOURS[classes])), ("masks", encode(classes))):
            (site / folder).mkdir(parents=True, exist_ok=True)
            image.save(site / folder / f"{number:02}.png")
    return root


@pytest.mark.parametrize(
    ("encode", "names"),
    [
        (Image.fromarray, ["0", "1", "2"]),
        (lambda classes: Image.fromarray(classes.astype(np.uint16) * 300), ["0", "300", "600"]),
        (lambda classes: Image.fromarray(classes).convert("RGB"), ["0", "1", "2"]),
        (with_palette, ["0", "1", "2"]),
        (lambda classes: Image.fromarray(COLOURS[classes]), ["#000000", "#005afa", "#fa1e00"]),
        (lambda classes: Image.fromarray(COLOURS[classes]).convert("RGBA"), ["#000000", "#005afa", "#fa1e00"]),
        (lambda classes: Image.fromarray(classes * 255), ["0", "1"]),
        (lambda classes: Image.fromarray(classes.astype(bool)), ["0", "1"]),
    ],
)
def test_masks_load_alike_however_they_are_saved(encode, names):
    dataset = load_domain_dataset(write_masks(encode=encode, count=len(names)))
    assert dataset.features["mask"]["category"].feature.names == names
    assert dataset.features["domain"].names == ["site0", "site1", "site2"]
    assert all(np.array_equal(read_classes(cell), classes_of(n, len(names))) for n, cell in enumerate(dataset["mask"]))


def test_a_table_of_two_paths_equals_the_folders():
    folders = load_domain_dataset(write_masks())
    rows = [{"scan": path, "mask": path.replace("images", "masks"), "domain": path[:5]} for path in folders["path"]]
    pd.DataFrame(rows).to_csv("data/table.csv", index=False)
    assert list(load_domain_dataset("data/table.csv", task="segmentation")["mask"]) == list(folders["mask"])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (Path.unlink, "have no mask: site1/images/05.png"),
        (lambda path: Image.open(path).resize((9, 7)).save(path), r"05.png \(image 48 × 51, mask 9 × 7\)"),
        (lambda path: Image.open(path).save(path, "jpeg"), "05.png.*JPEG"),
        (lambda path: path.write_bytes(b"none"), "cannot be used.*05.png"),
        (lambda path: Image.fromarray(np.arange(2448, dtype=np.uint8).reshape(51, 48)).save(path), "smoothing"),
    ],
)
def test_a_bad_mask_is_named(spoil, message):
    spoil(Path(write_masks(), "site1/masks/05.png"))
    with pytest.raises(UsageError, match=message):
        load_domain_dataset("data")


def test_the_mask_moves_with_its_image_and_is_never_interpolated(models):
    dataset = load_domain_dataset(write_masks())
    trainer = make_trainer(models["resnet"], dataset, image_size=64, random_color=False, random_turns=True)
    reader, seen = trainer.reader_for(dataset), set()
    for seed in range(12):
        inputs = reader.read([seed % 2], [[seed]])
        pixels, labels = inputs["_pixels"][0].numpy().astype(int), inputs["labels"][0].numpy()
        is_pure = (pixels[..., None, :] == COLOURS).all(axis=-1)
        assert is_pure.any(axis=-1).mean() > 0.6
        assert np.array_equal(is_pure.argmax(axis=-1)[is_pure.any(axis=-1)], labels[is_pure.any(axis=-1)])
        seen.add(labels.tobytes())
    assert len(seen) == 12


@pytest.mark.parametrize("kind", ["resnet", "dinov2"])
def test_the_backbone_keeps_its_weights(kind, models):
    base = load_whole(models[kind])
    backbone = upernet_on(base, models[kind], 3)[0].backbone
    known = {tensor.numpy().tobytes() for tensor in base.state_dict().values()}
    assert all(tensor.numpy().tobytes() in known for tensor in backbone.state_dict().values())


def test_scores_and_written_masks_equal_those_of_the_stock_pipeline(models, cli, train):
    def with_ignored_row(classes):
        return Image.fromarray(np.where(np.arange(len(classes))[:, None] == 3, 255, classes).astype(np.uint8))

    data = ["--dataset_name", write_masks(encode=with_ignored_row)]
    settings = ["--max_steps", 25, "--method", "erm", "--learning_rate", 1e-2, "--random_color", "false"]
    train(*data, "--model_name_or_path", models["resnet"], "--test_domain", "site2", *settings)
    cli("predict", "--model_name_or_path", "run", *data, "--domains", "site2", "--output", "p.jsonl")
    stock, true, predicted = transformers.pipeline("image-segmentation", "run", device="cpu"), [], []
    for row in map(json.loads, Path("p.jsonl").read_text().splitlines()):
        found = sum(int(each["label"]) * (np.array(each["mask"]) > 0) for each in stock(f"data/{row['path']}"))
        assert np.array_equal(np.array(Image.open(row["prediction"])), found)
        mask = np.array(Image.open(f"data/{row['path'].replace('images', 'masks')}"))
        true, predicted = [*true, *mask[mask != 255]], [*predicted, *found[mask != 255]]
    scores = read_json("run/all_results.json")
    assert len(set(predicted)) == 3
    assert scores["test_iou"] == pytest.approx(jaccard_score(true, predicted, average="macro"), abs=2e-3)
    assert scores["test_dice"] == pytest.approx(f1_score(true, predicted, average="macro"), abs=2e-3)
    assert (
        "belongs to p.jsonl" in cli("predict", "--model_name_or_path", "run", *data, "--output", "p.csv", status=2).err
    )


def test_the_models_own_loss_is_the_tasks(models):
    dataset = load_domain_dataset(write_masks())
    trainer = make_trainer(models["resnet"], dataset)
    inputs = trainer.reader_for(dataset).read_finished([0, 1])
    output = trainer.model.eval()(**inputs)
    assert torch.allclose(output.loss, trainer.setup.task.loss(output.logits, inputs["labels"]))
