"""White blood cells from four laboratories. README.md names the three repositories, which one folder must hold."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from PIL import Image

from .converting import run_from_command_line

KINDS = ("neutrophil", "lymphocyte", "monocyte", "eosinophil")
"""In the order in which Zheng et al. number them."""
PBC_CELLS_OF_A_KIND = 200
LONGEST_SIDE = 256


def cells(clones: Path) -> Iterator[tuple[str, str, Path]]:
    """Each cell's laboratory, kind and file."""
    for kind in KINDS:
        for file in sorted(clones.glob(f"PBC_dataset/wbc/{kind}/[A-Z]*.jpg"))[:PBC_CELLS_OF_A_KIND]:
            yield "pbc", kind, file
        for file in sorted(clones.glob(f"BCCD/BCCD_cropped/{kind.title()}/*.jpg")):
            yield "bccd", kind, file
    source = clones / "segmentation_WBC"
    for number, laboratory in enumerate(("jtsc", "cellavision"), start=1):
        for image, kind in pd.read_csv(source / f"Class Labels of Dataset {number}.csv").to_numpy():
            if kind <= len(KINDS):
                yield laboratory, KINDS[kind - 1], source / f"Dataset {number}" / f"{image:03d}.bmp"


def convert(clones: Path, data_dir: Path) -> None:
    """`blood/<laboratory>/<kind>/`, and `blood.csv`, which lists the same files."""
    rows = []
    for laboratory, kind, file in cells(clones):
        (folder := data_dir / "blood" / laboratory / kind).mkdir(parents=True, exist_ok=True)
        with Image.open(file) as image:
            image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
            image.convert("RGB").save(path := folder / f"{file.stem}.png")
        rows.append({"image": path.relative_to(data_dir).as_posix(), "label": kind, "domain": laboratory})
    pd.DataFrame(rows).to_csv(data_dir / "blood.csv", index=False)


if __name__ == "__main__":
    run_from_command_line(convert, __doc__)
