"""Daily and Sports Activities (Barshan and Altun), from github.com/faris0007/Daily-and-Sports-Activity-Detection."""

from pathlib import Path

import numpy as np

from .converting import run_from_command_line, write_signals


def convert(clone: Path, data_dir: Path) -> None:
    files = sorted(clone.glob("data/a*/p*/s*.txt"))  # activity, person, five-second window
    readings = (np.loadtxt(file, delimiter=",", dtype=np.float32).T for file in files)
    windows = [(each[:, :-1:2] + each[:, 1::2]) / 2 for each in readings]  # 12.5 Hz, which halves a run's time
    activities, people = ([file.parts[level] for file in files] for level in (-3, -2))
    write_signals(data_dir / "dsads.parquet", windows, activities, people)


if __name__ == "__main__":
    run_from_command_line(convert, __doc__)
