"""The main job with no download: scikit-learn's handwritten digits, rotated into four domains."""

import io
from pathlib import Path

import datasets
import numpy as np
from PIL import Image
from sklearn.datasets import load_digits
from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor, set_seed

from ..common.files import write_json
from ..config import DGConfig
from ..data.sources import load_domain_dataset
from ..data.splits import leave_one_domain_out
from ..evaluation.metrics import Scores
from ..trainer import DGTrainer
from ..training.output_dir import RunFolder

ANGLES = (0, 15, 30, 45)
HELD_OUT = "45_degrees"
SIZE = 16


def rotated_digits() -> datasets.DatasetDict:
    """Each digit is in one domain only, so the held-out domain has new handwriting as well as a new angle."""
    digits = load_digits()
    angles = np.random.default_rng(0).permutation(np.resize(ANGLES, len(digits.target)))
    images = []
    for pixels, angle in zip(digits.images, angles, strict=True):
        image = Image.fromarray((pixels * 255 / 16).astype(np.uint8)).resize((SIZE, SIZE), Image.Resampling.BILINEAR)
        image.rotate(angle, Image.Resampling.BILINEAR).save(content := io.BytesIO(), format="BMP")
        images.append({"bytes": content.getvalue(), "path": None})
    columns = {"image": images, "label": digits.target, "domain": [f"{angle}_degrees" for angle in angles]}
    dataset = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    return leave_one_domain_out(load_domain_dataset(dataset, task="classification"), HELD_OUT)


def demo_trainer(method: str, splits: datasets.DatasetDict, output_dir: Path, updates: int) -> DGTrainer:
    set_seed(0)  # every method starts from the same weights
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}
    model = ViTForImageClassification(
        ViTConfig(image_size=SIZE, patch_size=4, num_labels=10, initializer_range=0.1, **sizes)
    )
    args = DGConfig(
        str(output_dir),
        method=method,
        max_steps=updates,
        learning_rate=3e-3,
        warmup_steps=0.1,
        random_crop=False,
        random_flip=False,
        random_color=False,
        per_device_eval_batch_size=128,
        save_strategy="no",
        logging_strategy="no",
    )
    processor = ViTImageProcessor(size={"height": SIZE, "width": SIZE})
    return DGTrainer(
        model, args, train_dataset=splits["train"], eval_dataset=splits["validation"], processing_class=processor
    )


def train_and_score(trainer: DGTrainer, held_out: datasets.Dataset) -> dict[str, Scores]:
    trainer.train()
    trainer.evaluate()
    trainer.evaluate(held_out, metric_key_prefix="test")
    with RunFolder(trainer.args.output_dir).publishing(guarded=True) as staging:
        trainer.export(staging)
        write_json(staging / "all_results.json", trainer.run_record().flat_scores())
    return trainer.scores
