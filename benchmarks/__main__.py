import argparse
import os
import platform
from dataclasses import replace
from functools import partial

import torch

from . import data
from .contenders import DEVICE, Workload
from .memory import peak_mebibytes
from .profile import arithmetic
from .timing import interleave, report

ROWS = 32 if DEVICE == "cuda" else 8


def update_times(model: str, rounds: int) -> None:
    work = Workload(model, ROWS)
    contenders = {method.upper(): work.ours(method) for method in ("erm", "dgsam", "sdt")}
    contenders |= {"stock Trainer": work.stock_trainer, "pytorch_optimizer SAM": work.library_sam}
    ratios = [("DGSAM", "ERM"), ("DGSAM", "pytorch_optimizer SAM"), ("SDT", "ERM"), ("ERM", "stock Trainer")]
    if model != "vit":
        contenders |= {"DomainBed-style ERM": work.domainbed_erm, "DGSAM untuned": work.ours("dgsam", tune_model=False)}
        ratios += [("DGSAM", "DomainBed-style ERM"), ("SDT", "DomainBed-style ERM"), ("DGSAM", "DGSAM untuned")]
    report(f"One update of {model}, 3 x {ROWS} images of 224 px", interleave(contenders, rounds), ratios)


def small_images(rounds: int) -> None:
    work = Workload("resnet18", 16, image_size=64, bf16=True)
    seconds = interleave({method.upper(): work.ours(method) for method in ("erm", "sam", "dgsam", "sdt")}, 3 * rounds)
    report(
        "One update of resnet18 in bf16, 3 x 16 images of 64 px",
        seconds,
        [(name, "ERM") for name in ("SAM", "DGSAM", "SDT")],
    )


def memory(_: int) -> None:
    ours, theirs = (peak_mebibytes(Workload("resnet50", 32), name) for name in ("dgsam", "domainbed_erm"))
    print(
        f"\nPeak memory of resnet50, 3 x 32 images\n  DGSAM {ours:.0f} MiB / DomainBed-style ERM {theirs:.0f} "
        f"MiB: {ours / theirs:.2f}"
    )


def many_domains(rounds: int) -> None:
    few = Workload("resnet18", ROWS, image_size=112, domains=5, domains_per_step=5)
    many = replace(few, domains=50)
    seconds = interleave({"5 of 50": many.ours("dgsam"), "5 of 5": few.ours("dgsam")}, 2 * rounds)
    report("One DGSAM update of resnet18 at 112 px, by domains drawn", seconds, [("5 of 50", "5 of 5")])
    peaks = [peak_mebibytes(work, "dgsam") for work in (many, few)]
    print(f"  peak memory {peaks[0]:.0f} MiB / {peaks[1]:.0f} MiB: {peaks[0] / peaks[1]:.2f}", flush=True)


BENCHMARKS = {
    "resnet50": partial(update_times, "resnet50"),
    "vit": partial(update_times, "vit"),
    "small_images": small_images,
    "profile": arithmetic,
    "memory": memory,
    "many_domains": many_domains,
    "augmentation": data.augmentation,
    "scale": lambda _: data.scale(),
    "folder": lambda _: data.folder_reload(),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Run on an otherwise idle machine.")
    parser.add_argument("--only", nargs="+", choices=list(BENCHMARKS), default=list(BENCHMARKS))
    parser.add_argument("--rounds", type=int, default=5, help="Timed turns of each contender, after one to warm up.")
    arguments = parser.parse_args()
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else f"{os.cpu_count()} {platform.machine()} cores"
    print(f"{device}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    for name in arguments.only:
        BENCHMARKS[name](arguments.rounds)


if __name__ == "__main__":
    main()
