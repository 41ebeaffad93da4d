"""How far the source sites' images lie from each other, and the strength of augmentation that follows."""

from dataclasses import dataclass
from itertools import combinations

import datasets
import numpy as np
from PIL import Image

from ..modalities import IMAGES, modality_of
from ..tasks import task_of_data
from ..tasks.classification import Classification
from .sampling import rare_classes_first
from .tables.columns import read_domains, read_labels, undecoded

MOST_ROWS, MOST_SITES, MOST_CLASSES, FEWEST_ROWS = 480, 12, 20, 10
SIDE = 32
NEAR, FAR = 0.9, 1.3
"""The distances at which augmentation starts, and at which it has its full strength."""
TELLS_THE_LABEL = 0.7
"""A share of the label's variance. Two classes of equal size are then told apart in 94 rows of 100."""


@dataclass(frozen=True)
class Trait:
    """Colour, or the size of what an image shows."""

    distance: float
    """The spread between sites over that within a site, for rows with the same label."""
    is_label: bool


@dataclass(frozen=True)
class SiteSpread:
    colour: Trait
    size: Trait

    @property
    def strength(self) -> float:
        """Sites that differ in one way are a few of those that differ in others too, so the larger distance counts."""
        return round(min(max((max(self.colour.distance, self.size.distance) - NEAR) / (FAR - NEAR), 0), 1), 1)

    def augmentation(self) -> dict[str, float]:
        """Recipe fields. A trait that tells the label is spared the mild changes too."""
        traits = {("stain_strength", "random_stain"): self.colour, ("zoom_strength", "random_crop"): self.size}
        spared = {mild: False for (_, mild), trait in traits.items() if trait.is_label}
        return spared | {name: self.strength for (name, _), own in traits.items() if self.strength and not own.is_label}

    def describe(self) -> str:
        varies = f"varies at strength {self.strength:g}" if self.strength else "varies only mildly"
        each = [
            f"{name} tells the label, so {change} stays as it is" if trait.is_label else f"{change} {varies}"
            for name, change, trait in (("colour", "stain", self.colour), ("size", "zoom", self.size))
        ]
        return (
            f"The sites lie {self.colour.distance:.1f} apart in colour and {self.size.distance:.1f} in size, where 1 "
            f"is the spread within a site: {'; '.join(each)}."
        )


def measure_spread(sources: datasets.Dataset) -> SiteSpread | None:
    """None unless the rows are pictures from several sites, each with a label that can be checked against them."""
    modality, task, rng = modality_of(sources), task_of_data(sources), np.random.default_rng(0)
    if not (modality is IMAGES and task.row_losses):
        return None
    by_site = [rows for rows in read_domains(sources, "domain").rows().values() if len(rows) >= FEWEST_ROWS]
    if len(by_site) < 2:
        return None
    by_site = [by_site[place] for place in rng.permutation(len(by_site))[:MOST_SITES]]
    classes, stored = task.labels.matrix(sources), undecoded(sources)
    parts = [rare_classes_first(rng.permutation(rows), classes)[: MOST_ROWS // len(by_site)] for rows in by_site]
    rows, sites = np.concatenate(parts), np.repeat(np.arange(len(parts)), list(map(len, parts)))
    labels = np.asarray(read_labels(sources))[rows, None] if classes is None else classes[rows]
    labels = labels[:, np.argsort(-labels.sum(axis=0), kind="stable")[:MOST_CLASSES]].astype(float)
    measured = zip(*(colour_and_size(IMAGES.picture(stored[row])) for row in rows.tolist()), strict=True)
    colour, size = (_trait(np.array(values), sites, labels, isinstance(task, Classification)) for values in measured)
    return SiteSpread(colour, size)


def colour_and_size(picture: Image.Image) -> tuple[np.ndarray, np.ndarray]:
    """The colours of the background and of what stands out from it; and the latter's extent and coarseness."""
    pixels = np.asarray(picture.resize((SIDE, SIDE), Image.Resampling.BILINEAR)) / 255
    edge = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    background = np.median(edge, axis=0)
    weights = np.square(pixels - background).sum(axis=2) + 1e-9
    foreground = np.average(pixels, axis=(0, 1), weights=weights)
    area = weights.sum() ** 2 / np.square(weights).sum()
    slope = sum(np.square(np.diff(pixels, axis=axis)).mean() for axis in (0, 1))
    coarseness = (pixels.var(axis=(0, 1)).mean() + 1e-9) / (slope + 1e-9)
    return np.concatenate([background, foreground]), np.log([area, coarseness]) / 2


def _residuals(values: np.ndarray, given: np.ndarray) -> np.ndarray:
    design = np.column_stack([given, np.ones(len(given))])
    return values - design @ np.linalg.lstsq(design, values)[0]


def _trait(values: np.ndarray, sites: np.ndarray, labels: np.ndarray, has_one_class_per_row: bool) -> Trait:
    """What the labels explain is taken out first, so that another class mix is no distance."""
    rest, sizes = _residuals(values, labels), np.bincount(sites)
    offsets = np.stack([rest[sites == site].mean(axis=0) for site in range(len(sizes))])
    within = (rest - offsets[sites]).var(axis=0).sum() + 1e-6
    between = offsets.var(axis=0, ddof=1).sum() - within * np.mean(1 / sizes)
    centred, columns = values - offsets[sites], range(labels.shape[1])
    if has_one_class_per_row:
        contrasts = [(labels[:, [one, other]].any(axis=1), one) for one, other in combinations(columns, 2)]
    else:
        contrasts = [(np.ones(len(labels), bool), one) for one in columns]
    is_label = any(_explained_share(centred[rows], labels[rows, one]) > TELLS_THE_LABEL for rows, one in contrasts)
    return Trait(float(np.sqrt(max(between, 0) / within)), is_label)


def _explained_share(values: np.ndarray, target: np.ndarray) -> float:
    """Adjusted R²."""
    if len(target) < 2 * FEWEST_ROWS or not target.var():
        return 0.0
    return 1 - _residuals(target, values).var() / target.var() * (len(target) - 1) / (len(target) - 1 - values.shape[1])
