"""Training loops to compare, each with its usual loader and DomainBed's augmentation. All use Adam."""

import math
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import datasets
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from hf_dgsam import DGConfig, DGTrainer

from .turns import Clock
from .workload import DEVICE, Workload

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
WORKERS = max(1, (os.cpu_count() or 1) - 2)


def domainbed_transform(size: int) -> Callable[[Image.Image], Tensor]:
    geometry = [transforms.RandomResizedCrop(size, scale=(0.7, 1.0)), transforms.RandomHorizontalFlip()]
    colours = [transforms.ColorJitter(0.3, 0.3, 0.3, 0.3), transforms.RandomGrayscale()]
    return transforms.Compose([*geometry, *colours, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])


class PilRows(Dataset):
    def __init__(self, rows: list[dict], size: int) -> None:
        self.rows, self.transform = rows, domainbed_transform(size)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict:
        row = self.rows[index]
        return {"pixel_values": self.transform(Image.open(row["image"]).convert("RGB")), "labels": row["label"]}


def joined_batches(work: Workload, clock: Clock) -> Iterator[dict[str, Tensor]]:
    """As in DomainBed: an endless loader for each domain, whose blocks are joined on the device."""
    loaders = []
    for domain in range(work.domains_per_step):
        rows = PilRows([row for row in work.rows() if row["domain"] == domain], work.image_size)
        sampler = RandomSampler(rows, replacement=True, num_samples=10**9)
        workers = math.ceil(WORKERS / work.domains_per_step)
        loaders.append(iter(DataLoader(rows, work.rows_per_domain, sampler=sampler, num_workers=workers)))
    while True:
        with clock.waiting():
            blocks = [next(loader) for loader in loaders]
        yield {key: torch.cat([block[key].to(DEVICE) for block in blocks]) for key in blocks[0]}


def loss_of(model: nn.Module, batch: dict[str, Tensor], work: Workload) -> Tensor:
    with torch.autocast(DEVICE, torch.bfloat16, enabled=work.bf16):
        return model(**batch).loss


def domainbed_erm(work: Workload, clock: Clock) -> None:
    model = work.model().train()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    for batch in joined_batches(work, clock):
        loss = loss_of(model, batch, work)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
        clock.end_update()


def library_sam(work: Workload, clock: Clock) -> None:
    from pytorch_optimizer import SAM

    model = work.model().train()
    optimizer = SAM(model.parameters(), torch.optim.Adam, rho=0.05, lr=1e-5)
    for batch in joined_batches(work, clock):
        loss_of(model, batch, work).backward()
        optimizer.first_step(zero_grad=True)
        loss_of(model, batch, work).backward()
        optimizer.second_step(zero_grad=True)
        clock.end_update()


def train_timed(
    kind: type[Trainer], arguments: type[TrainingArguments], work: Workload, clock: Clock, rows: Any, **settings: Any
) -> None:
    class Timed(kind):
        def get_batch_samples(self, *args: Any) -> Any:
            with clock.waiting():
                return super().get_batch_samples(*args)

    class AfterUpdate(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            clock.end_update()

    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "use_cpu": DEVICE == "cpu"}
        args = arguments(folder, max_steps=8000, learning_rate=1e-5, bf16=work.bf16, **quiet, **settings)
        trainer = Timed(work.model(), args, train_dataset=rows, callbacks=[AfterUpdate()])
        trainer.remove_callback(PrinterCallback)
        trainer.train()


def stock_trainer(work: Workload, clock: Clock) -> None:
    settings = {"per_device_train_batch_size": work.batch_size, "dataloader_num_workers": WORKERS}
    train_timed(Trainer, TrainingArguments, work, clock, PilRows(work.rows(), work.image_size), **settings)


def ours(
    method: str, work: Workload, clock: Clock, ready_tensors: bool = False, threads: bool = True, **settings: Any
) -> None:
    """Default settings, but for the batch, averaging, which is off, and SDT's sampling, which is the paper's."""
    if ready_tensors:
        pixels = torch.randn(3, work.image_size, work.image_size)
        rows = [{"pixel_values": pixels, "labels": row["label"], "domain": row["domain"]} for row in work.rows()]
    else:
        rows = datasets.Dataset.from_list(work.rows()).cast_column("image", datasets.Image())
        rows = rows if threads else rows.with_transform(dict)  # a user's transform runs in the main thread
    settings |= {"per_domain_batch_size": work.rows_per_domain, "domains_per_step": work.domains_per_step}
    settings |= {"method": method, "averaging": "none", "freeze_batchnorm": True, "image_size": work.image_size}
    settings |= {"method_kwargs": {"sampling": "paper"}} if method == "sdt" else {}
    train_timed(DGTrainer, DGConfig, work, clock, rows, **settings)
