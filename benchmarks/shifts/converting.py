"""What the scripts that convert a repository's data have in common."""

import argparse
from collections.abc import Callable
from pathlib import Path

import datasets
import numpy as np


def run_from_command_line(convert: Callable[[Path, Path], None], description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("clone", type=Path, help="a clone of the data's repository")
    parser.add_argument("data_dir", type=Path, help="the folder for the study's data")
    arguments = parser.parse_args()
    arguments.data_dir.mkdir(parents=True, exist_ok=True)
    convert(arguments.clone, arguments.data_dir)


def write_signals(path: Path, signals: list[np.ndarray], labels: list[str], domains: list[str]) -> None:
    """Each signal is [channels, time]."""
    if not signals:
        raise SystemExit("The clone holds none of the expected files. Give the top folder of the repository.")
    text = datasets.Value("string")
    features = datasets.Features(signal=datasets.Array2D(signals[0].shape, "float32"), label=text, domain=text)
    columns = {"signal": np.stack(signals), "label": labels, "domain": domains}
    datasets.Dataset.from_dict(columns, features).to_parquet(path)
