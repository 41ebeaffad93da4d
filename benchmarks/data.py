"""The data path: augmentation, very large data sets, and loading a folder again."""

import io
import os
import resource
import tempfile
import time
import timeit
import tracemalloc
from pathlib import Path
from unittest.mock import patch

import cv2
import datasets
import numpy as np
import psutil
import pyarrow as pa
import torch
from PIL import Image

from hf_dgsam import DGConfig, DGTrainer, leave_one_domain_out, load_domain_dataset
from hf_dgsam.modalities.pixels.images import read_image
from hf_dgsam.modalities.pixels.transforms import ImagePipeline
from hf_dgsam.models import linear_probe
from hf_dgsam.models.linear_probe import Examples, LinearProbe
from hf_dgsam.models.vision import ImageFormat
from hf_dgsam.tasks import CLASSIFICATION

from .contenders import MEAN, STD, domainbed_transform
from .turns import ratio
from .workload import Workload, photo


def augmentation(rounds: int) -> None:
    """From a JPEG of PACS's size to normalised batches of 32, on one core."""
    content = photo(rng := np.random.default_rng(0))
    ours, theirs = ImagePipeline(ImageFormat(224, MEAN, STD)), domainbed_transform(224)

    def our_batch() -> None:
        ours.normalize(
            torch.from_numpy(np.stack([ours.augment(read_image({"bytes": content}), rng) for _ in range(32)]))
        )

    def their_batch() -> None:
        torch.stack([theirs(Image.open(io.BytesIO(content)).convert("RGB")) for _ in range(32)])

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    seconds = [[timeit.timeit(batch, number=5) for batch in (their_batch, our_batch)] for _ in range(1 + rounds)]
    torch.set_num_threads(threads)
    print(f"\nAugmenting on one core, DomainBed's time / ours: {ratio(*zip(*seconds[1:], strict=True))}", flush=True)


def _first_batch(dataset: datasets.Dataset, model: torch.nn.Module, folder: str) -> float:
    started = time.perf_counter()
    splits = leave_one_domain_out(dataset, "domain_0")
    args = DGConfig(folder, image_size=32, freeze_batchnorm=True)
    next(
        iter(
            DGTrainer(
                model, args, train_dataset=splits["train"], eval_dataset=splits["validation"]
            ).get_train_dataloader()
        )
    )
    return time.perf_counter() - started


def scale() -> None:
    print("\nFrom a loaded data set, through the split and DGTrainer, to the first batch")
    model = Workload("resnet18", Path(), 1, bf16=False).model()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "image.jpg").write_bytes(photo(np.random.default_rng(0), 32))
        for rows in (586_575, 5_865_750):
            paths = pa.repeat(str(Path(folder, "image.jpg")), rows)
            images = pa.StructArray.from_arrays([pa.nulls(rows, pa.binary()), paths], ["bytes", "path"])
            rng = np.random.default_rng(0)
            table = pa.table(
                {"image": images, "label": rng.integers(7, size=rows), "domain": rng.integers(6, size=rows)}
            )
            features = {"image": datasets.Image(), "label": datasets.ClassLabel(num_classes=7)}
            features["domain"] = datasets.ClassLabel(names=[f"domain_{number}" for number in range(6)])
            dataset = datasets.Dataset(
                table, datasets.DatasetInfo(features=datasets.Features(features)), fingerprint="0"
            )
            seconds = _first_batch(dataset, model, folder)
            tracemalloc.start()
            _first_batch(dataset, model, folder)
            peak = tracemalloc.get_traced_memory()[1] / 2**20
            tracemalloc.stop()
            print(
                f"  {rows:>9,} rows: {seconds:.2f} s, {peak:.0f} MiB of Python and NumPy memory at the peak", flush=True
            )


def folder_reload() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HF_DGSAM_CACHE"] = str(Path(folder, "cache"))
        content = photo(np.random.default_rng(0))
        for number in range(9991):
            path = Path(folder, "data", f"domain_{number % 4}", f"class_{number % 7}", f"{number}.jpg")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        print("\nLoading a folder of 9,991 images")
        for attempt in ("first", "second"):
            started = time.perf_counter()
            load_domain_dataset(Path(folder, "data"))
            print(f"  {attempt} time: {time.perf_counter() - started:.2f} s", flush=True)


def probe_memory() -> None:
    """A probe's first iterations on synthetic features of DomainNet's size. Later ones need no more."""
    rows, width, classes = 586_575, 768, 345
    before = psutil.Process().memory_info().rss
    examples = Examples(torch.randn(rows, width), torch.randint(classes, (rows,)), torch.full((rows,), 1 / rows))
    with patch.object(linear_probe, "MAX_ITERATIONS", 3):
        LinearProbe(examples, classes, CLASSIFICATION.row_losses, has_classes=True, has_bias=True).fit(1e-3)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    print(
        f"\nA probe's peak memory ÷ its features' {examples.features.nbytes / 2**30:.2f} GiB: "
        f"{peak / examples.features.nbytes:.2f}"
    )
