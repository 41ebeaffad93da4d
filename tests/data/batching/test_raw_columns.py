"""A user's collator gets raw rows if it reads them, and prepared inputs otherwise."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from torch.utils.data import default_collate

from tests.helpers import flat, make_trainer, trained


def pixels(images):
    return torch.stack(
        [
            torch.tensor(np.array(image.resize((32, 32), Image.BILINEAR))).permute(2, 0, 1) / 127.5 - 1
            for image in images
        ]
    )


def labelled(pixel_values, rows):
    return {"pixel_values": pixel_values, "labels": torch.tensor([row["label"] for row in rows])}


COLLATORS = {
    "raw by name": lambda rows: labelled(pixels([row["image"] for row in rows]), rows),
    "raw by get": lambda rows: labelled(pixels([row.get("image") for row in rows]), rows),
    "raw transposed": lambda rows: labelled(
        pixels({key: [row[key] for row in rows] for key in rows[0]}["image"]), rows
    ),
    "prepared by name": lambda rows: labelled(torch.stack([row["pixel_values"] for row in rows]), rows),
    "prepared wholesale": lambda rows: labelled(default_collate(rows)["pixel_values"], rows),
}


@pytest.mark.parametrize("kind", COLLATORS)
def test_each_kind_of_collator_trains_on_the_same_pixels(kind, models, image_splits):
    plain = {"random_crop": False, "random_flip": False, "random_color": False, "learning_rate": 0.01}
    trainer = trained(models["vit"], image_splits["train"], {"data_collator": COLLATORS[kind]}, **plain)
    assert (trainer.preparation.encoder is None) == kind.startswith("raw")
    assert_close(
        flat(trainer.model), flat(trained(models["vit"], image_splits["train"], **plain).model), atol=1e-4, rtol=0
    )


def test_a_raw_collators_own_mistake_is_reported(models, image_splits):
    with pytest.raises(ValueError, match="'int' object is not iterable"):
        make_trainer(models["vit"], image_splits["train"], {"data_collator": lambda rows: list(rows[0]["image"].width)})
