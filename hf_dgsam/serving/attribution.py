"""What a model looked at: the pixels, or the words, that move its answer most."""

from collections.abc import Callable

import datasets
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur

from ..common.types import Row
from ..data.tables.provenance import read_provenance, with_provenance
from ..modalities import IMAGES, TEXTS
from ..modalities.image import THUMBNAIL_SIDE
from ..modalities.pixels.images import data_url
from ..models.batchnorm import evaluation_mode
from ..models.forward import find_logits
from ..tasks.classification import Classification
from .model import SavedModel

STEPS, SMOOTHING = 4, 1 / 24
"""Along the path from a blank image; and the blur of the map, as a share of its side."""
MOST_WORDS, LEAST_MARKED = 60, 0.25
HEAT = np.array([255, 60, 0])


def _evidence(saved: SavedModel, logits: Tensor) -> Callable[[Tensor], Tensor]:
    """For the answer that these logits of one row give: how strongly other logits give it."""
    if not isinstance(saved.task, Classification):
        return lambda others: others[:, int(logits.argmax())]
    answer = saved.task.describe(logits.detach().cpu(), saved.outputs())["prediction"]
    return lambda others: others[:, saved.classes.index(answer)] - others.mean(dim=1)


def heat_map(saved: SavedModel, row: datasets.Dataset) -> tuple[np.ndarray, np.ndarray] | None:
    """The image as the model sees it, in grey, and its integrated gradients (Sundararajan et al. 2017), both 0 to 1."""
    inputs = saved.reader_for(saved.inputs_of(row)).read_finished([0])
    if list(inputs) != ["pixel_values"] or inputs["pixel_values"].ndim != 4:
        return None
    pixels = inputs["pixel_values"].to(next(saved.model.parameters()))
    blank = pixels.flatten(2).median(dim=2).values[..., None, None]
    shares = torch.tensor([*((step + 0.5) / STEPS for step in range(STEPS)), 1]).to(pixels)
    path = (blank + shares[:, None, None, None] * (pixels - blank)).requires_grad_()
    with evaluation_mode(saved.model), torch.enable_grad():
        logits = torch.as_tensor(find_logits(saved.model(pixel_values=path)))
        (gradients,) = torch.autograd.grad(_evidence(saved, logits[-1])(logits[:-1]).sum(), path)
    share = (gradients.sum(dim=0) * (pixels - blank)[0]).sum(dim=0, keepdim=True).float()
    width = max(0.5, SMOOTHING * min(share.shape[1:]))
    # Unsigned, since a transformer's normalisation flips the sign along the path.
    heat, grey = gaussian_blur(share.abs(), 2 * round(2 * width) + 1, width)[0], pixels[0].mean(dim=0)
    return _stretched(grey), _stretched(heat)


def _stretched(values: Tensor) -> np.ndarray:
    return ((values - values.min()) / (values.max() - values.min()).clamp(min=1e-12)).float().cpu().numpy()


def word_weights(saved: SavedModel, row: datasets.Dataset) -> list[tuple[str, float]]:
    """The first words, each with how much the answer weakens without it, from 0 to 1."""
    inputs = saved.inputs_of(row).with_format(None)[0]
    words = inputs["text"].split()
    texts = [" ".join(words[:place] + words[place + 1 :]) for place in range(min(len(words), MOST_WORDS))]
    variants = datasets.Dataset.from_list([inputs | {"text": each} for each in (inputs["text"], *texts)])
    seen = saved.run(with_provenance(variants, **read_provenance(row)), 16)
    logits = torch.cat([torch.as_tensor(find_logits(each.logits)) for each in seen])
    evidence = _evidence(saved, logits[0])(logits)
    falls = evidence[0] - evidence[1:]
    falls = falls.clamp(min=0) if saved.task.labels.are_classes else falls.abs()
    weights = (falls / max([1e-12, *falls.tolist()])).tolist()
    return [*zip(words, weights, strict=False), *[("…", 0.0)] * (len(words) > MOST_WORDS)]


def looked_at(saved: SavedModel, row: datasets.Dataset) -> Row:
    """For a page: a `heat` map as a data URL, or `marked` words."""
    if saved.modality is TEXTS:
        return {"marked": [(word, round(own, 2) * (own >= LEAST_MARKED)) for word, own in word_weights(saved, row)]}
    if saved.modality is not IMAGES or (found := heat_map(saved, row)) is None:
        return {}
    grey, heat = (each[..., None] for each in found)
    image = Image.fromarray((200 * grey * (1 - 0.8 * heat) + 0.8 * heat * HEAT).astype(np.uint8))
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    return {"heat": data_url(image, "jpeg")}
