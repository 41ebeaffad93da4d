import argparse
import os
import platform
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from hf_dgsam.common.formatting import markdown_table

from . import data
from .contenders import domainbed_erm, library_sam, ours, stock_trainer
from .turns import Measured, ratio, spread, take_turns
from .workload import DEVICE, Workload, write_photos

ON_GPU = DEVICE == "cuda"


def print_table(measured: dict[tuple[str, str], Measured], baselines: list[str]) -> None:
    header = ["Workload", "Trainer", "ms per update", *(f"÷ {name}" for name in baselines)]
    rows = [
        [
            *(workload, name, spread([1000 * seconds for seconds in each.seconds], 0)),
            *("" if other == name else ratio(each.seconds, measured[workload, other].seconds) for other in baselines),
            *(f"{each.gibibytes:.2f}", f"{each.waiting:.0%}"),
            *("" if count is None else str(count) for count in (each.operators, each.reads)),
        ]
        for (workload, name), each in measured.items()
    ]
    print(
        f"\n{markdown_table([*header, 'Peak GiB', 'Waiting for data', 'Operator calls', 'Reads'], rows, 2)}", flush=True
    )


def compare(entries: dict, arguments: argparse.Namespace, updates_per_turn: int) -> dict[tuple[str, str], Measured]:
    measured = take_turns(entries, arguments.rounds, updates_per_turn)
    return {(entries[name][1].describe(), name): each for name, each in measured.items()}


def updates(arguments: argparse.Namespace) -> None:
    contenders = {
        "DomainBed's ERM": domainbed_erm,
        "Stock Trainer": stock_trainer,
        "pytorch_optimizer's SAM": library_sam,
    }
    contenders |= {f"Our {method.upper()}": partial(ours, method) for method in ("erm", "dgsam", "sdt")}
    if ON_GPU:
        contenders["Our SAM"] = partial(ours, "sam")
    if arguments.graphs:
        contenders["Our DGSAM, replayed"] = partial(ours, "dgsam", cuda_graphs=True)
        contenders["Our DGSAM, compiled"] = partial(ours, "dgsam", torch_compile=True)
        contenders["Our DGSAM, compiled and replayed"] = partial(ours, "dgsam", torch_compile=True, cuda_graphs=True)
    contenders = {
        name: each for name, each in contenders.items() if not any(word in name.split() for word in arguments.without)
    }
    measured = {}
    for model in arguments.models:
        work = Workload(model, arguments.data, arguments.rows, arguments.precision == "bf16")
        measured |= compare({name: (each, work) for name, each in contenders.items()}, arguments, 30 if ON_GPU else 1)
    print_table(measured, [name for name in ("DomainBed's ERM", "Stock Trainer", "Our ERM") if name in contenders])


def loader(arguments: argparse.Namespace) -> None:
    """A model so small that preparing its images takes half as long as training on them, with one core left free."""
    work = Workload("small_vit", arguments.data, 8, bf16=False, threads=max(1, torch.get_num_threads() - 1))
    entries = {
        "Our ERM, ready tensors": (partial(ours, "erm", ready_tensors=True), work),
        "Our ERM, real images, no threads": (partial(ours, "erm", threads=False), work),
        "Our ERM, real images": (partial(ours, "erm"), work),
    }
    print_table(compare(entries, arguments, 20), ["Our ERM, ready tensors"])


def many_domains(arguments: argparse.Namespace) -> None:
    few = Workload("resnet18", arguments.data, arguments.rows, False, image_size=112, domains=5, domains_per_step=5)
    entries = {
        f"Our DGSAM, 5 of {count} domains": (partial(ours, "dgsam"), replace(few, domains=count)) for count in (5, 50)
    }
    print_table(compare(entries, arguments, 30 if ON_GPU else 1), ["Our DGSAM, 5 of 5 domains"])


BENCHMARKS = {
    "updates": updates,
    "loader": loader,
    "many_domains": many_domains,
    "augmentation": lambda arguments: data.augmentation(arguments.rounds),
    "scale": lambda _: data.scale(),
    "probe": lambda _: data.probe_memory(),
    "folder": lambda _: data.folder_reload(),
}


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Run on an otherwise idle machine.")
    parser.add_argument("--only", nargs="+", choices=list(BENCHMARKS), default=["updates"])
    parser.add_argument("--models", nargs="+", choices=["vit", "resnet50", "small_vit"], default=["vit", "resnet50"])
    parser.add_argument("--data", type=Path, help="Images as <domain>/<class>/<file>. Default: crops of two photos.")
    parser.add_argument("--rows", type=int, default=32 if ON_GPU else 8, help="Images per domain.")
    parser.add_argument("--precision", choices=["bf16", "float32"], default="bf16")
    parser.add_argument("--rounds", type=int, default=7, help="Timed turns of each contender, after two to warm up.")
    parser.add_argument("--graphs", action="store_true", help="Add DGSAM with cuda_graphs and with torch_compile.")
    parser.add_argument("--without", nargs="+", default=[], metavar="WORD", help="Leave out contenders, such as SAM.")
    arguments = parser.parse_args(words)
    device = torch.cuda.get_device_name() if ON_GPU else f"{os.cpu_count()} {platform.machine()} cores"
    print(f"{device}, torch {torch.__version__}, {arguments.rounds} rounds: median (lowest–highest)", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        arguments.data = arguments.data or write_photos(Path(scratch))
        for name in arguments.only:
            BENCHMARKS[name](arguments)


if __name__ == "__main__":
    main()
