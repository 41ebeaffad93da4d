"""`fit` with no download: scikit-learn's handwritten digits, rotated into eleven domains."""

import io
from pathlib import Path

import datasets
import numpy as np
from PIL import Image

from ..common.cache import use_entry
from .sources import load_domain_dataset
from .tables.provenance import with_provenance

ANGLES = tuple(range(0, 31, 3))
HELD_OUT = "30_degrees"
SIZE = 16


def rotated_digits() -> datasets.Dataset:
    """Each digit is in one domain only, so a new domain has new handwriting as well as a new angle."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    angles = np.random.default_rng(0).permutation(np.resize(ANGLES, len(digits.target)))
    images = []
    for pixels, angle in zip(digits.images, angles, strict=True):
        image = Image.fromarray((pixels * 255 / 16).astype(np.uint8)).resize((SIZE, SIZE), Image.Resampling.BILINEAR)
        image.rotate(angle, Image.Resampling.BILINEAR).save(content := io.BytesIO(), format="BMP")
        images.append({"bytes": content.getvalue(), "path": None})
    columns = {"image": images, "label": digits.target, "domain": [f"{angle}_degrees" for angle in angles]}
    dataset = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    return with_provenance(load_domain_dataset(dataset, task="classification"), source="rotated digits")


def untrained_vit() -> Path:
    """A small ViT with random weights, which stands in for a pretrained one."""
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor, set_seed

    set_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 128}
    config = ViTConfig(image_size=SIZE, patch_size=8, initializer_range=0.1, **sizes)
    folder = use_entry("demo", "untrained-vit")
    ViTForImageClassification(config).save_pretrained(folder)
    ViTImageProcessor(size={"height": SIZE, "width": SIZE}).save_pretrained(folder)
    return folder
