"""What every contender trains: a model with random weights, on real images from three domains."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from torch import nn
from transformers import ResNetConfig, ResNetForImageClassification, ViTConfig, ViTForImageClassification

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CLASSES = 7
PACS_SIDE = 227
NAMES = {"vit": "ViT-B/16", "resnet50": "ResNet-50", "resnet18": "ResNet-18", "small_vit": "a small ViT"}


def photo(rng: np.random.Generator, side: int = PACS_SIDE) -> bytes:
    """A JPEG of a random part of one of scikit-learn's two photographs."""
    pixels = load_sample_image(rng.choice(["china.jpg", "flower.jpg"]))
    top, left = (rng.integers(length - 300) for length in pixels.shape[:2])
    image = Image.fromarray(pixels[top : top + 300, left : left + 300]).resize((side, side))
    image.save(content := io.BytesIO(), format="JPEG")
    return content.getvalue()


def write_photos(folder: Path, count: int = 105) -> Path:
    rng = np.random.default_rng(0)
    for number in range(count):
        path = folder / f"domain_{number % 3}" / f"class_{number % CLASSES}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(photo(rng))
    return folder


@dataclass(frozen=True)
class Workload:
    model_name: str
    folder: Path
    rows_per_domain: int
    bf16: bool
    image_size: int = 224
    domains: int = 3
    domains_per_step: int = 3
    threads: int | None = None
    """For the model, if it is not to have all cores."""

    @property
    def batch_size(self) -> int:
        return self.domains_per_step * self.rows_per_domain

    def describe(self) -> str:
        precision = "bf16" if self.bf16 else "float32"
        return f"{NAMES[self.model_name]}, {self.domains_per_step} × {self.rows_per_domain}, {precision}"

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        if "vit" in self.model_name:
            small = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768, "patch_size": 56}
            small["num_hidden_layers"] = 4
            sizes = small if self.model_name == "small_vit" else {}
            return ViTForImageClassification(ViTConfig(image_size=self.image_size, num_labels=CLASSES, **sizes)).to(
                DEVICE
            )
        basic = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
        model = FrozenResNetForImageClassification(
            ResNetConfig(num_labels=CLASSES, **(basic if self.model_name == "resnet18" else {}))
        )
        for name, parameter in model.named_parameters():
            if name.endswith("normalization.weight"):
                parameter.data.fill_(0.7)  # keeps random weights' activations in range
        return model.to(DEVICE)

    def rows(self) -> list[dict]:
        """The folder's images, dealt to domains and classes, and repeated so that no epoch ends during a timing."""
        files = sorted(self.folder.glob("*/*/*"))
        return [
            {"image": str(files[row % len(files)]), "label": row % CLASSES, "domain": row % self.domains}
            for row in range(500 * self.batch_size)
        ]


class FrozenResNetForImageClassification(ResNetForImageClassification):
    """Transformers chooses the loss by the end of the class name."""

    def train(self, mode: bool = True) -> "FrozenResNetForImageClassification":
        """BatchNorm's statistics are frozen for every contender."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.training = False
        return self
