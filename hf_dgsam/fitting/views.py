"""Choosing the crop and the augmentation of images, by linear probes of a small model's frozen features."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..common.memory import keeping_freed_memory
from ..common.types import Fields
from ..data.batching.loaders import chunks, to_device
from ..data.sampling import rare_classes_first
from ..models.batchnorm import evaluation_mode
from ..models.linear_probe import Examples, LinearProbe
from ..tasks import CLASSIFICATION
from ..tasks.base import Task
from .devices import build_trainer
from .problem import Problem

CLOSER_CROPS = (0.7, 0.5)
PENALTY, PARTS = 1.0, 4
CLEAR_GAIN, CLEAR_HARM = 1.0, 3.0
"""Standard errors. A frozen probe shows little of a crop's gain, and all the harm of a wrong turn."""
HARMFUL_RISE = 0.1
"""In a probe's loss."""
RECOGNISED_TURNS = 0.6
"""The accuracy in telling turned images from others above which they have an up."""
FEWEST_ROWS, MOST_ROWS = 200, 512

View = Callable[[Tensor], Tensor]
FeaturesOf = Callable[[View], Tensor]
"""The features of the same rows, each batch of pixels changed by a view."""


def central(share: float, size: int) -> View:
    def view(pixels: Tensor) -> Tensor:
        margin = round(pixels.shape[-1] * (1 - share) / 2)
        centre = pixels[..., margin : pixels.shape[-2] - margin, margin : pixels.shape[-1] - margin]
        return functional.interpolate(centre, size, mode="bilinear", antialias=True)

    return view


def _turned(pixels: Tensor) -> Tensor:
    return torch.stack([image.rot90(1 + row % 2, (1, 2)) for row, image in enumerate(pixels)])


def _predictions(task: Task, outputs: int, labels: Tensor, trained: Tensor, *scored: Tensor) -> list[Tensor]:
    """The logits of each table of features, each row's from a probe that did not train on it."""
    assert task.row_losses
    parts, logits = torch.arange(len(labels)) // 2 % PARTS, [torch.zeros(len(labels), outputs) for _ in scored]
    for part in range(PARTS):
        weights = (parts != part).double()
        examples = Examples(trained, labels, weights / weights.sum())
        probe = LinearProbe(examples, outputs, task.row_losses, has_classes=task.labels.are_classes, has_bias=True)
        head = probe.fit(PENALTY)
        for own, features in zip(logits, scored, strict=True):
            own[parts == part] = functional.linear(features[parts == part].double(), *head).float()
    return logits


def _standard_errors(differences: Tensor) -> float:
    """By how many the mean is above 0."""
    return float(differences.mean() / differences.std().clamp(min=1e-12)) * math.sqrt(len(differences))


def choose_view(features_of: FeaturesOf, labels: Tensor, task: Task, outputs: int, size: int, crops: bool) -> Fields:
    """A closer crop if it predicts the labels better, and the turns and flips that do not change them."""

    def losses(trained: Tensor, *scored: Tensor) -> list[Tensor]:
        assert task.row_losses
        return [task.row_losses(each, labels)[0] for each in _predictions(task, outputs, labels, trained, *scored)]

    features = {share: features_of(central(share, size)) for share in (1.0, *CLOSER_CROPS * crops)}
    loss = {share: losses(each, each)[0] for share, each in features.items()}
    better = [share for share in loss if _standard_errors(loss[1.0] - loss[share]) > CLEAR_GAIN]
    share = min(better, key=lambda each: loss[each].mean(), default=1.0)

    view, upright = central(share, size), features[share]
    turned = features_of(lambda pixels: _turned(view(pixels)))
    mirrored = features_of(lambda pixels: view(pixels).flip(-1))
    turns_harm, flips_harm = (
        _standard_errors(each - loss[share]) > CLEAR_HARM and each.mean() > (1 + HARMFUL_RISE) * loss[share].mean()
        for each in losses(upright, turned, mirrored)
    )
    both, is_turned = torch.stack([upright, turned], dim=1).flatten(0, 1), torch.arange(2 * len(labels)) % 2
    guesses = _predictions(CLASSIFICATION, 2, is_turned, both, both)[0].argmax(dim=1)
    has_up = (guesses == is_turned).float().mean() > RECOGNISED_TURNS
    chosen: Fields = {"random_turns": not (has_up or turns_harm), "random_flip": not flips_harm}
    return chosen | ({"center_crop": share} if share < 1 else {})


def find_view(recipe: Fields, problem: Problem, size: int, crops: bool) -> Fields:
    """As `choose_view`, on a sample in which rare classes are as frequent as they can be."""
    if not problem.task.row_losses or problem.rows() < FEWEST_ROWS:
        return {}
    rows = rare_classes_first(np.array(problem.shuffled(10 * MOST_ROWS)), problem.task.labels.matrix(problem.dataset))
    rows = np.random.default_rng(0).permutation(rows[:MOST_ROWS])
    trainer = build_trainer(recipe | {"image_size": 2 * size, "center_crop": None, "drop_last_stage": False}, problem)
    args, runner, reader = trainer.args, trainer.setup.runner, trainer.reader_for(problem.dataset)
    batches = [reader.read(batch) for batch in chunks(rows, 2 * args.per_device_eval_batch_size)]

    def features_of(view: View) -> Tensor:
        seen: list[Tensor] = []
        hook = runner.head.register_forward_pre_hook(lambda _, given: seen.append(given[0].float().cpu()))
        with hook, torch.no_grad(), evaluation_mode(runner.model), keeping_freed_memory():
            for batch in batches:
                inputs = trainer.preparation.finish(to_device(batch, args))
                runner.forward(runner.model, {**inputs, "pixel_values": view(inputs["pixel_values"])})
        return torch.cat(seen)

    labels = torch.cat([batch[runner.label_key] for batch in batches]).float()
    return choose_view(features_of, labels, problem.task, runner.head.out_features, size, crops)
