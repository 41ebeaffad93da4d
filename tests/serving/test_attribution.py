"""What the model looked at."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from hf_dgsam import load_domain_dataset
from hf_dgsam.serving.attribution import heat_map, word_weights
from hf_dgsam.serving.model import SavedModel
from tests.helpers import trained
from tests.stand_ins import WORDS, reviews

pytestmark = pytest.mark.slow
SIDE = 7


def planted(count, seed):
    """Noise, with a square whose colour is the class, and a green one that says nothing."""
    rng, rows = np.random.default_rng(seed), []
    for row in range(count):
        pixels = rng.integers(70, 180, (32, 32, 3))
        for colour in ((40, 230, 40), [(230, 40, 40), (40, 40, 230)][row % 2]):
            top, left = rng.integers(0, 32 - SIDE, 2)
            pixels[top : top + SIDE, left : left + SIDE] = colour
        rows.append((Image.fromarray(pixels.astype(np.uint8)), "ab"[row % 2], "xy"[row // 2 % 2], top, left))
    return load_domain_dataset(pd.DataFrame(rows, columns=["image", "label", "domain", "top", "left"]))


@pytest.mark.parametrize("kind", ["resnet", "vit"])
def test_the_peak_of_the_heat_map_lies_on_a_planted_square(kind, models, cli, request):
    if kind == "resnet":
        plain = {"random_crop": False, "random_color": False, "freeze_batchnorm": False, "optim": "adamw_torch"}
        trainer = trained(
            models[kind], planted(200, 0), learning_rate=5e-3, max_steps=120, per_domain_batch_size=16, **plain
        )
    else:  # a tiny one learns one colour, and names the other class wherever that is absent
        name = request.getfixturevalue("downloaded")("facebook/dinov2-small")
        probe = {"head_init": "probe", "trainable": "none", "probe_penalty": 0.1, "image_size": 112}
        trainer = trained(name, planted(90, 0), **probe)
    trainer.save_model("model")
    saved, hits = SavedModel.load("model", rows := planted(20, 1)), []
    for place, (top, left) in enumerate(zip(rows["top"], rows["left"], strict=True)):
        heat = heat_map(saved, rows.select([place]))[1]
        down, across = np.multiply(np.unravel_index(heat.argmax(), heat.shape), 32 / len(heat))
        hits.append(top <= down < top + SIDE and left <= across < left + SIDE)
    assert np.mean(hits) >= 0.9
    rows.select(range(8)).map(lambda row: {"label": 1 - row["label"]}).save_to_disk("swapped")
    cli("evaluate", "--model_name_or_path", "model", "--dataset_name", "swapped", "--html", "page.html")
    assert Path("page.html").read_text().count('class="heat"') >= 8


def test_the_word_that_decides_is_marked(models, cli):
    rng, fitted = np.random.default_rng(0), "model"
    texts = [" ".join(rng.choice(WORDS, rng.integers(3, 9), replace=False)) for _ in range(400)]
    rows = load_domain_dataset(
        pd.DataFrame({"text": texts, "label": ["sick" if "awful" in e else "healthy" for e in texts]})
    )
    settings = {
        "optim": "adamw_torch",
        "learning_rate": 5e-3,
        "max_steps": 150,
        "per_domain_batch_size": 32,
        "method": "erm",
    }
    trained(models["text"], rows, **settings).save_model(fitted)
    rows = load_domain_dataset(pd.DataFrame({"text": ["this book bad awful poor"], "label": ["healthy"]}))
    assert max(word_weights(SavedModel.load(fitted, rows), rows), key=lambda each: each[1]) == ("awful", 1)
    reviews(["new"], noise=0.3).assign(text=lambda own: own.text + " <b>").to_csv("new.csv")
    cli("evaluate", "--model_name_or_path", fitted, "--dataset_name", "new.csv", "--html", "page.html")
    assert "<mark style" in (page := Path("page.html").read_text()) and "&lt;b&gt;" in page and " <b></div>" not in page
