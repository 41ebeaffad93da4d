"""Nuclei of white blood cells at four laboratories (Banik, Saha and Kim 2020). README.md names the repository."""

import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from .converting import run_from_command_line

DARKEST_NUCLEUS = 205
"""The nucleus is 255 and the cytoplasm 128 or 155. Some masks have smoothed edges."""


def convert(clone: Path, data_dir: Path) -> None:
    """`nuclei/<laboratory>/images` and `masks`, in which the nucleus is 255 and all else 0."""
    source = clone / "wbc_nucleus_seg_localz" / "Datasets"
    for mask in sorted(source.glob("Ground Truth/*/*.png")):
        name, site = mask.stem.replace("_Mask", ""), data_dir / "nuclei" / mask.parent.name
        for image in source.glob(f"Input/{site.name}/{name}.*"):
            for folder in ("images", "masks"):
                (site / folder).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(image, site / "images" / image.name)
            with Image.open(mask) as levels:
                nucleus = np.asarray(levels.convert("L")) >= DARKEST_NUCLEUS
            Image.fromarray(nucleus.astype(np.uint8) * 255).save(site / "masks" / f"{name}.png")


if __name__ == "__main__":
    run_from_command_line(convert, __doc__)
