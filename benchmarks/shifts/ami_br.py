"""Atypical and normal mitoses (Bertram et al. 2025), from github.com/DeepMicroscopy/AMi-Br."""

import shutil
from bisect import bisect_left
from pathlib import Path

import pandas as pd
from PIL import Image

from .converting import run_from_command_line

LAST_SLIDES = {"MIDOG21": (50, 100), "TUPAC16": (23, 48)}
"""The numbers after which a collection's slides come from another scanner or centre."""
CENTRAL_64_PIXELS = (32, 32, 96, 96)


def convert(clone: Path, data_dir: Path) -> None:
    """`ami_br.csv` has the centres of the patches, and `ami_br_whole.csv` the patches as they are."""
    for folder in ("ami_br", "ami_br_whole"):
        (data_dir / folder).mkdir(exist_ok=True)
    rows = []
    for row in pd.read_csv(clone / "AMI-BR.csv").itertuples():
        label, name = "atypical" if row.majority_atypical else "normal", f"{row.dataset}_{row.uid}.png"
        with Image.open(clone / "patches" / label / name) as patch:
            patch.convert("RGB").crop(CENTRAL_64_PIXELS).save(data_dir / "ami_br" / name)
        shutil.copyfile(clone / "patches" / label / name, data_dir / "ami_br_whole" / name)
        slide = int(Path(row.slide).stem.partition("_")[0])
        domain = f"{row.dataset.lower()}_{'abc'[bisect_left(LAST_SLIDES[row.dataset], slide)]}"
        rows.append({"image": f"ami_br/{name}", "label": label, "domain": domain, "slide": f"{row.dataset}_{slide}"})
    (table := pd.DataFrame(rows)).to_csv(data_dir / "ami_br.csv", index=False)
    whole = table.assign(image=table["image"].str.replace("ami_br/", "ami_br_whole/"))
    whole.to_csv(data_dir / "ami_br_whole.csv", index=False)


if __name__ == "__main__":
    run_from_command_line(convert, __doc__)
