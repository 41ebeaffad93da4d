"""DINOv2 with `trainable=last:1` and no augmentation, where the frozen blocks run once per image for all runs."""

from pathlib import Path

import datasets
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm.auto import trange

from hf_dgsam import DGConfig, DGTrainer
from hf_dgsam.common.memory import keeping_freed_memory

ROWS_PER_PASS = 8


class LastBlock(nn.Module):
    """What lies above the frozen blocks of a `Dinov2ForImageClassification`."""

    def __init__(self, whole: nn.Module) -> None:
        super().__init__()
        self.block, self.norm, self.classifier = (
            whole.dinov2.encoder.layer[-1],
            whole.dinov2.layernorm,
            whole.classifier,
        )

    def forward(self, tokens: Tensor, labels: Tensor) -> dict[str, Tensor]:
        tokens = self.norm(self.block(tokens))
        logits = self.classifier(torch.cat([tokens[:, 0], tokens[:, 1:].mean(dim=1)], dim=1))
        return {"loss": functional.cross_entropy(logits, labels), "logits": logits}


@torch.no_grad()
def split_model(name: str, dataset: datasets.Dataset, folder: Path) -> tuple[LastBlock, np.ndarray]:
    """The top of the model, and its input for each row. Those are kept in `folder`, and a stopped call continues."""
    trainer = DGTrainer(name, DGConfig(str(folder), use_cpu=True, method="erm"), train_dataset=dataset)
    backbone, reader = trainer.model.dinov2.eval(), trainer.reader_for(dataset)

    def frozen_part(rows: range) -> np.ndarray:
        tokens = backbone.embeddings(reader.read_finished(rows)["pixel_values"])
        for block in backbone.encoder.layer[:-1]:
            tokens = block(tokens)
        return tokens.numpy()

    path, shape = folder / "tokens.npy", (len(dataset), *frozen_part(range(1)).shape[1:])
    stored = np.lib.format.open_memmap(path, "r+" if path.exists() else "w+", np.float32, shape)
    with keeping_freed_memory():
        for start in trange(0, len(dataset), ROWS_PER_PASS, desc="Frozen blocks"):
            rows = range(start, min(start + ROWS_PER_PASS, len(dataset)))
            if not stored[rows[-1], -1].any():
                stored[rows] = frozen_part(rows)
    if not np.allclose(stored[-1], frozen_part(range(len(dataset))[-1:])[0], rtol=1e-2, atol=1e-2):
        raise SystemExit(f"{path} is of another model or other data. Give another folder.")
    return LastBlock(trainer.model), stored
