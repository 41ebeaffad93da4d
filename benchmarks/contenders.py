"""Training loops to compare. All use Adam, frozen BatchNorm and images that are already tensors."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import timm
import torch
from transformers import (
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    ViTConfig,
    ViTForImageClassification,
)

from hf_dgsam import DGConfig, DGTrainer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CLASSES = 7
Pause = Callable[[], None]


class FrozenStatistics(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.network = timm.create_model(name, num_classes=CLASSES, zero_init_last=False)
        for name, parameter in self.network.named_parameters():
            if name.endswith(("bn2.weight", "bn3.weight")):
                parameter.data.fill_(0.3)  # keeps random weights' activations in range

    def train(self, mode: bool = True) -> "FrozenStatistics":
        super().train(mode)
        for module in self.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.eval()
        return self

    def forward(self, pixel_values: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = self.network(pixel_values)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


class _AfterUpdate(TrainerCallback):
    def __init__(self, pause: Pause) -> None:
        self.pause = pause

    def on_step_end(self, *_: object, **__: object) -> None:
        self.pause()


@dataclass
class Workload:
    model_name: str
    rows_per_domain: int
    image_size: int = 224
    domains: int = 3
    domains_per_step: int = 3
    bf16: bool = False

    def model(self) -> torch.nn.Module:
        if self.model_name == "vit":
            return ViTForImageClassification(ViTConfig(image_size=self.image_size, num_labels=CLASSES)).to(DEVICE)
        return FrozenStatistics(self.model_name).to(DEVICE)

    def rows(self) -> list[dict]:
        images = torch.randn(8, 3, self.image_size, self.image_size)
        count = 20 * self.domains * self.rows_per_domain
        return [
            {"pixel_values": images[i % 8], "labels": i % CLASSES, "domain": i % self.domains} for i in range(count)
        ]

    def _joined_batch(self, rows: list[dict]) -> dict[str, torch.Tensor]:
        rows = rows[: self.domains_per_step * self.rows_per_domain]
        pixels, labels = (
            torch.stack([row["pixel_values"] for row in rows]),
            torch.tensor([row["labels"] for row in rows]),
        )
        return {"pixel_values": pixels.to(DEVICE), "labels": labels.to(DEVICE)}

    def _settings(self, folder: str) -> dict:
        quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "use_cpu": DEVICE == "cpu"}
        return {
            "output_dir": folder,
            "max_steps": 8000,
            "learning_rate": 1e-5,
            "max_grad_norm": 0,
            "bf16": self.bf16,
            **quiet,
        }

    def domainbed_erm(self, pause: Pause) -> None:
        model, rows = self.model().train(), self.rows()
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
        while True:
            loss = model(**self._joined_batch(rows))["loss"]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loss.item()
            pause()

    def library_sam(self, pause: Pause) -> None:
        from pytorch_optimizer import SAM

        model, rows = self.model().train(), self.rows()
        optimizer = SAM(model.parameters(), torch.optim.Adam, rho=0.05, lr=1e-5)
        while True:
            batch = self._joined_batch(rows)
            model(**batch)["loss"].backward()
            optimizer.first_step(zero_grad=True)
            model(**batch)["loss"].backward()
            optimizer.second_step(zero_grad=True)
            pause()

    def stock_trainer(self, pause: Pause) -> None:
        with tempfile.TemporaryDirectory() as folder:
            batch = self.domains_per_step * self.rows_per_domain
            args = TrainingArguments(per_device_train_batch_size=batch, **self._settings(folder))
            Trainer(self.model(), args, train_dataset=self.rows(), callbacks=[_AfterUpdate(pause)]).train()

    def ours(self, method: str, **settings: object) -> Callable[[Pause], None]:
        def run(pause: Pause) -> None:
            with tempfile.TemporaryDirectory() as folder:
                args = DGConfig(
                    method=method,
                    averaging="none",
                    per_domain_batch_size=self.rows_per_domain,
                    domains_per_step=self.domains_per_step,
                    freeze_batchnorm=True,
                    coupled_weight_decay=True,
                    **self._settings(folder),
                    **settings,
                )
                trainer = DGTrainer(self.model(), args, train_dataset=self.rows(), callbacks=[_AfterUpdate(pause)])
                trainer.remove_callback(PrinterCallback)
                trainer.train()

        return run
