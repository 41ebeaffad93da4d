"""What an expert might write in plain PyTorch for each data set. The clock sets the schedule.

As for `fit`, the limit covers loading, and scoring the held-out rows.
"""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import timm
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel
from transformers import AutoModel, AutoTokenizer

from .problems import run_from_command_line

SIDE, SHIFT = 64, 4
TIMED_ROWS = 128


def progress(limit: float, score: Callable[[pd.DataFrame], Tensor], held_out: pd.DataFrame) -> Iterator[float]:
    """The share of the time for training that has passed."""
    score(held_out[:TIMED_ROWS])  # the first batches are slow
    began = time.time()
    score(held_out.sample(TIMED_ROWS, replace=True, random_state=0))
    scoring, started = (time.time() - began) * len(held_out) / TIMED_ROWS, time.time()
    end = psutil.Process().create_time() + limit - scoring
    while (share := (time.time() - started) / (end - started)) < 1:
        yield share


def tune_resnet(sources: pd.DataFrame, labels: Tensor, held_out: pd.DataFrame, seconds: float) -> Tensor:
    def decoded(table: pd.DataFrame) -> Tensor:
        images = (Image.open(path).convert("RGB").resize((side, side)) for path in table["image"])
        return torch.from_numpy(np.stack(list(map(np.asarray, images)))).movedim(3, 1) / 255

    def normalized(pixels: Tensor) -> Tensor:
        mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        return ((pixels - mean) / std).contiguous(memory_format=torch.channels_last)

    def centre(pixels: Tensor, down: int = 0, right: int = 0) -> Tensor:
        start = (pixels.shape[-1] - SIDE) // 2
        return pixels[..., start + down : start + down + SIDE, start + right : start + right + SIDE]

    def augmented(image: Tensor) -> Tensor:
        view = centre(image, *rng.integers(-SHIFT, SHIFT + 1, 2)).rot90(int(rng.integers(4)), (1, 2))
        view = view.flip(2) if rng.random() < 0.5 else view
        return view * (1 + 0.1 * torch.randn(3, 1, 1)) + 0.05 * torch.randn(3, 1, 1)

    counts = labels.bincount()
    side = 2 * SIDE if len(counts) == 2 else SIDE + 2 * SHIFT  # a mitosis fills half its patch, and a cell all of it
    images, rng = decoded(sources), np.random.default_rng(0)
    domains = list(sources.groupby("domain").indices.values())
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(counts))
    model = model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    average, weights = AveragedModel(model, use_buffers=True), counts.max() / counts

    @torch.no_grad()
    def score(table: pd.DataFrame) -> Tensor:
        return torch.cat([average.eval()(normalized(batch)) for batch in centre(decoded(table)).split(64)])

    for update, share in enumerate(progress(seconds, score, held_out), start=1):
        optimizer.param_groups[0]["lr"] = 1e-3 * min(1, update / 30)
        rows = np.concatenate([rng.choice(each, 8, replace=False) for each in domains])
        batch = normalized(torch.stack([augmented(images[row]) for row in rows]))
        functional.cross_entropy(model(batch), labels[rows], weights).backward()
        optimizer.step()
        optimizer.zero_grad()
        if share > 2 / 3:
            average.update_parameters(model)
    return score(held_out)


def tune_e5(sources: pd.DataFrame, labels: Tensor, held_out: pd.DataFrame, seconds: float) -> Tensor:
    tokenizer, encoder = (auto.from_pretrained("intfloat/e5-small-v2") for auto in (AutoTokenizer, AutoModel))
    encoder.embeddings.requires_grad_(False)
    head = torch.nn.Linear(encoder.config.hidden_size, int(labels.max()) + 1)

    def logits(texts: pd.Series) -> Tensor:
        inputs = tokenizer(list("query: " + texts), padding=True, truncation=True, max_length=64, return_tensors="pt")
        mask = inputs["attention_mask"][..., None]
        return head((encoder(**inputs).last_hidden_state * mask).sum(dim=1) / mask.sum(dim=1))

    @torch.no_grad()
    def score(table: pd.DataFrame) -> Tensor:
        encoder.eval()
        texts = table["text"].reset_index(drop=True).sort_values(key=lambda each: each.str.len())
        found = torch.cat([logits(texts[start : start + 16]) for start in range(0, len(texts), 16)])
        return found[texts.index.argsort()]

    optimizer = torch.optim.AdamW([{"params": each.parameters()} for each in (encoder, head)], fused=True)
    order = np.random.default_rng(0).permutation(len(sources))
    for update, share in enumerate(progress(seconds, score, held_out)):
        encoder.train()
        for group, rate in zip(optimizer.param_groups, (1e-4, 3e-3), strict=True):
            group["lr"] = rate * (1 - share)
        rows = order.take(range(16 * update, 16 * update + 16), mode="wrap")
        functional.cross_entropy(logits(sources["text"][rows]), labels[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return score(held_out)


def predict(sources: pd.DataFrame, held_out: pd.DataFrame, seconds: float, folder: Path) -> pd.DataFrame:
    torch.manual_seed(0)
    labels, classes = pd.factorize(sources["label"], sort=True)
    logits = (tune_resnet if "image" in sources else tune_e5)(sources, torch.from_numpy(labels), held_out, seconds)
    return pd.DataFrame(logits.softmax(dim=1).numpy(), columns=classes)


if __name__ == "__main__":
    run_from_command_line(predict)
