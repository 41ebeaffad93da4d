"""A picture of a few rows of each site, as they are scored and as training sees them."""

import base64
import io
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import datasets
import numpy as np
from PIL import Image

from ..common.options import MethodOptions
from ..common.plotting import new_figure, plot_text, save_figure
from ..common.types import Row
from ..modalities import IMAGES, require_modality
from ..modalities.base import StoredBatch
from ..modalities.pixels.transforms import ImagePipeline, augmentations
from ..models.vision import ImageFormat
from ..tasks import task_of_data
from ..tasks.outputs import Outputs
from .audit import row_labels
from .tables.columns import read_domains, undecoded

MOST_SITES, SAMPLES = 12, 3


def _as_model_sees(picture: Image.Image, options: MethodOptions, seed: int | None) -> np.ndarray:
    """By the trainer's own pipeline, between 0 and 1. Without a seed, as it is scored."""
    images = ImageFormat(options.image_size or 224, (0.0,) * 3, (1.0,) * 3, center_crop=options.center_crop or 1.0)
    pipeline = ImagePipeline(images, *augmentations(options))
    batch = StoredBatch([0], [{"image": picture}], [{}], None if seed is None else [[seed]], {"allows_truncated": True})
    return pipeline.finish(pipeline.encode(batch, None, []), [])["pixel_values"][0].movedim(0, -1).clamp(0, 1).numpy()


def draw_contact_sheet(dataset: datasets.Dataset, recipes: Mapping[str, MethodOptions], path: Path) -> None:
    """Each row is followed by a draw of each of the `recipes`, which go by their captions."""
    stored, rng = undecoded(dataset), np.random.default_rng(0)
    shown, labels = list(read_domains(dataset, "domain").rows().items())[:MOST_SITES], row_labels(dataset)
    scored_as = next(iter(recipes.values()))
    width = (1 + len(recipes)) * SAMPLES
    figure = new_figure(1.5 * width, 1.8 * len(shown))
    for (domain, rows), axes in zip(shown, figure.subplots(len(shown), width, squeeze=False), strict=True):
        for axis in axes:
            axis.set(xticks=[], yticks=[], frame_on=False)
        axes[0].set_ylabel(plot_text(domain))
        free = iter(axes)
        for index in rng.permutation(rows)[:SAMPLES].tolist():
            picture = IMAGES.picture(stored[index])
            views = [("" if labels is None else str(labels[index]), _as_model_sees(picture, scored_as, None))]
            views += [(caption, _as_model_sees(picture, own, index)) for caption, own in recipes.items()]
            for (caption, pixels), axis in zip(views, free, strict=False):
                axis.imshow(pixels)
                axis.set_title(plot_text(caption)[:24], fontsize=9)
    save_figure(figure, path)


def shown_rows(dataset: datasets.Dataset, most: int) -> Iterator[tuple[str, Row]]:
    """The first rows of each site, each with its masks, boxes or tags as they were read."""
    task, modality, stored = task_of_data(dataset), require_modality(dataset), undecoded(dataset)
    for site, rows in list(read_domains(dataset, "domain").rows().items())[:MOST_SITES]:
        for row in rows[:most].tolist():
            yield site, task.page.show(modality, stored[row], None, Outputs(task.labels.classes(dataset)))


def draw_labels(dataset: datasets.Dataset, path: Path) -> None:
    """Masks or boxes over their images."""
    shown = list(shown_rows(dataset, SAMPLES))
    figure = new_figure(2.6 * SAMPLES, 2.6 * (lines := math.ceil(len(shown) / SAMPLES)))
    for place, (site, row) in enumerate(shown, start=1):
        axis = figure.add_subplot(lines, SAMPLES, place, xticks=[], yticks=[], frame_on=False)
        axis.imshow(Image.open(io.BytesIO(base64.b64decode(row["images"]["true"].partition(",")[2]))))
        axis.set_title(plot_text(site)[:24], fontsize=9)
    save_figure(figure, path)
