"""A picture of a few rows of each site, as they are scored and as training sees them."""

from collections.abc import Mapping
from pathlib import Path

import datasets
import numpy as np

from ..common.options import MethodOptions
from ..common.plotting import new_figure, plot_text, save_figure
from ..modalities import require_modality
from ..modalities.base import StoredBatch
from ..modalities.pixels.transforms import ImagePipeline, augmentations
from ..models.vision import ImageFormat
from ..tables.columns import read_domains, undecoded
from .audit import row_labels

MOST_SITES, SAMPLES = 12, 3


def seen_in_training(row: Mapping[str, object], options: MethodOptions, seed: int | None) -> np.ndarray:
    """By the trainer's own pipeline, between 0 and 1. Without a seed, as it is scored."""
    images = ImageFormat(options.image_size or 224, (0.0,) * 3, (1.0,) * 3, center_crop=options.center_crop or 1.0)
    pipeline = ImagePipeline(images, *augmentations(options))
    batch = StoredBatch([0], [dict(row)], [{}], None if seed is None else [[seed]], {"allows_truncated": True})
    return pipeline.finish(pipeline.encode(batch, None, []), [])["pixel_values"][0].movedim(0, -1).clamp(0, 1).numpy()


def draw_contact_sheet(dataset: datasets.Dataset, recipes: Mapping[str, MethodOptions], path: Path) -> None:
    """Each row is followed by a draw of each of the `recipes`, which go by their captions."""
    modality, stored, rng = require_modality(dataset), undecoded(dataset), np.random.default_rng(0)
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
            row = {"image": modality.picture(stored[index])}
            views = [("" if labels is None else str(labels[index]), seen_in_training(row, scored_as, None))]
            views += [(caption, seen_in_training(row, own, index)) for caption, own in recipes.items()]
            for (caption, pixels), axis in zip(views, free, strict=False):
                axis.imshow(pixels)
                axis.set_title(plot_text(caption)[:24], fontsize=9)
    save_figure(figure, path)
