"""Zoom, rotation and stain, and the rule that sets their strength."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageDraw
from scipy import ndimage

from hf_dgsam import load_domain_dataset
from hf_dgsam.data.site_spread import measure_spread
from hf_dgsam.modalities.pixels.batch_augmentation import apply_stains, apply_views, draw_stain, draw_view
from tests import stand_ins
from tests.helpers import make_trainer

STRONG = {"random_rotation": True, "zoom_strength": 1, "random_color": False, "per_domain_batch_size": 8}


def test_a_stain_mixes_optical_densities():
    rng = np.random.default_rng(0)
    pixels, stain = rng.integers(1, 256, (4, 5, 3)), draw_stain(rng, 1)
    expected = [np.exp(-(stain[:, :3] @ -np.log(each / 255) + stain[:, 3])) for each in pixels.reshape(-1, 3)]
    found = apply_stains(torch.tensor(pixels[None], dtype=torch.uint8), torch.from_numpy(stain[None]))
    assert found.reshape(-1, 3).numpy() == pytest.approx(255 * np.clip(expected, 0, 1), abs=0.01)


def test_a_view_is_scipys_affine_transform():
    rng = np.random.default_rng(0)
    image, view = rng.random((16, 16), np.float32), draw_view(rng, 1, True, 1, 1 / 16)
    matrix = view[::-1, 1::-1]  # SciPy has rows first
    expected = ndimage.affine_transform(
        image, matrix, 7.5 + 8 * view[::-1, 2] - matrix @ [7.5, 7.5], order=1, mode="reflect"
    )
    found = apply_views(torch.from_numpy(image)[None, None], torch.from_numpy(view)[None], 16)
    assert found[0, 0].numpy() == pytest.approx(expected, abs=1e-4)


def discs(draw, rows=60):
    """`draw` gives the background, and the disc's colour and radius, from the site and the label."""
    rng, table = np.random.default_rng(0), []
    for site, row in np.ndindex(3, rows):
        label = int(rng.random() < (0.15, 0.5, 0.85)[site])
        background, colour, radius = draw(site, label)
        background, colour = (tuple((each + rng.normal(0, 8, 3)).astype(int)) for each in (background, colour))
        ImageDraw.Draw(image := Image.new("RGB", (32, 32), background)).circle(
            (16, 16), radius * rng.uniform(0.9, 1.1), colour
        )
        image.save(name := f"{site}-{row}.png")
        table.append((name, label, f"site{site}"))
    return load_domain_dataset(pd.DataFrame(table, columns=["image", "label", "domain"]))


GREY, RED, GREEN, CASTS = (
    (200, 200, 200),
    (180, 40, 40),
    (40, 180, 40),
    [(230, 220, 110), (200, 200, 200), (120, 180, 240)],
)


@pytest.mark.parametrize(
    ("draw", "expected"),
    [
        (lambda site, label: (GREY, RED, 8), {}),
        (lambda site, label: (CASTS[site], RED, 8), {"stain_strength": 1, "zoom_strength": 1}),
        (lambda site, label: (GREY, RED, 5 + 3 * site), {"stain_strength": 1, "zoom_strength": 1}),
        (lambda site, label: (GREY, [RED, GREEN][label], 8), {"random_stain": False}),
        (lambda site, label: (GREY, [RED, GREEN][label], 5 + 3 * site), {"random_stain": False, "zoom_strength": 1}),
        (lambda site, label: (CASTS[site], RED, 6 + 5 * label), {"random_crop": False, "stain_strength": 1}),
    ],
    ids=["alike", "colour differs", "size differs", "only the class mix", "colour is the label", "size is the label"],
)
def test_the_strength_follows_from_the_sites_and_spares_what_tells_the_label(draw, expected):
    assert measure_spread(discs(draw)).augmentation() == expected


def training_batch(base, task, label):
    (image := Image.new("RGB", (64, 64))).paste(Image.new("RGB", (24, 16), "white"), (26, 16), label("shape"))
    for name in (names := [f"{row}.png" for row in range(8)]):
        image.save(name)
    rows = pd.DataFrame({"image": names, "label": [label("cell")] * 8, "domain": "a"})
    trainer, seen = (
        make_trainer(base, load_domain_dataset(rows, task=task), method="erm", max_steps=1, image_size=64, **STRONG),
        [],
    )
    trainer.model.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs), with_kwargs=True)
    trainer.train()
    pixels = seen[-1]["pixel_values"][:, 0]
    return pixels > (pixels.max() + pixels.min()) / 2, seen[-1]["labels"]


def test_masks_follow_the_view(models):
    (mask := Image.new("L", (64, 64))).paste(1, (26, 16, 50, 32))
    mask.save("mask.png")
    is_white, masks = training_batch(models["resnet"], "segmentation", {"shape": None, "cell": "mask.png"}.get)
    assert (is_white == (masks == 1)).float().mean() > 0.99 and len(masks.sum(dim=(1, 2)).unique()) > 4


def test_boxes_follow_the_view():
    ImageDraw.Draw(oval := Image.new("L", (24, 16))).ellipse((0, 0, 23, 15), 255)
    cell = {"bbox": [[26, 16, 24, 16]], "category": ["egg"]}
    is_white, labels = training_batch(stand_ins.save_detector("base"), "detection", {"shape": oval, "cell": cell}.get)
    whole = [(own, each) for own, each in zip(is_white, labels, strict=True) if own.sum() == own[1:-1, 1:-1].sum() > 0]
    for own, each in whole:
        places = own.nonzero().flip(1).float()
        low, high = places.amin(0), places.amax(0) + 1
        torch.testing.assert_close(64 * each["boxes"][0], torch.cat([(low + high) / 2, high - low]), atol=2.5, rtol=0)
    assert len(whole) > 3
