"""Giving a model's BatchNorm layers a new site's statistics, with no labels. It follows AdaBN (Li et al. 2016).

AdaBN makes each layer's normalised input have mean 0 and variance 1. Here it gets the mean and variance that it has
in an average source site, which also suits a model that trained with augmentation or with frozen statistics.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import datasets
import numpy as np
import torch
from torch import Tensor, nn

from ...common.compat import BatchNorm
from ...metrics.activations import FAR, Activations, BatchNormProfile
from ...metrics.site_classes import site_discriminant
from ...models.batchnorm import batchnorm_layers, by_channel
from ...models.forward import find_logits
from ...models.labels import stored_thresholds
from ...tasks.classification import Classification
from ...tasks.structured import StructuredTask
from .head_inputs import LinearHead, linear_head_of
from .loop import Evaluator

FEWEST_ROWS, MOST_ROWS = 32, 256
PASSES = 4
"""Over a site's rows: for its distance, its diversity, its statistics and its classes."""
LEAST_DIVERSITY, DIVERSITY_SHARE = 0.5, 2 / 3
"""Of a site that mixes its classes, where a source site has 1; and the layers that are matched to measure it."""
EARLY_SHARE = 1 / 3
"""Of the layers. Their statistics hardly depend on the classes."""
LEAST_VARIANCE = 1e-3
"""Added to both sides of a ratio of variances, so that a channel that is dead on both stays as it is."""

Outcome = Literal["adapted", "no_batchnorm", "no_profile", "several_sites", "few_rows", "near", "skewed"]


class SiteStatistics(NamedTuple):
    """What became of a site's statistics. The model has them only if the outcome is `adapted`."""

    outcome: Outcome
    rows: int
    distance: float | None = None
    diversity: float | None = None
    moved_classes: bool = False


@dataclass(frozen=True)
class BatchNormModel:
    model: nn.Module
    evaluator: Evaluator

    def profile(self, rows: datasets.Dataset, sites: np.ndarray) -> BatchNormProfile | None:
        """Of a sample of the source sites."""
        if not batchnorm_layers(self.model) or len(rows) < FEWEST_ROWS:
            return None
        if len((seen := self._watch(rows)).means) != len(rows):  # the layers see parts of rows
            return None
        classes = _predicted_classes(seen.logits, len(rows))
        return BatchNormProfile.of(seen, sites, classes, isinstance(self.evaluator.task, Classification))

    def adapt(
        self, site: datasets.Dataset, profile: BatchNormProfile | None, has_all_classes: bool = False
    ) -> SiteStatistics:
        """Change the model's statistics, if the site is far, and its rows are enough and of mixed classes."""
        if not batchnorm_layers(self.model):
            return SiteStatistics("no_batchnorm", len(site))
        if not describes(profile, self.model) or profile is None:
            return SiteStatistics("no_profile", len(site))
        if len(site) < FEWEST_ROWS:
            return SiteStatistics("few_rows", len(site))
        rows = site.select(np.random.default_rng(0).permutation(len(site))[:MOST_ROWS], keep_in_memory=True)
        found = SiteStatistics("near", len(rows), profile.distance(self._watch(rows).moments()[0], len(rows)))
        if (found.distance or 0) < FAR:
            return found
        if not profile.directions:  # nothing shows the site's class mix, so only the early layers change
            self._match(rows, profile, EARLY_SHARE)
            return found._replace(outcome="adapted")
        with restoring_statistics(self.model):  # the last layers' statistics would spread even one class over all
            diversity = profile.diversity(self._match(rows, profile, DIVERSITY_SHARE))
        found = found._replace(diversity=diversity)
        if diversity < LEAST_DIVERSITY and not has_all_classes:
            return found._replace(outcome="skewed")
        self._match(rows, profile)
        head = linear_head_of(self.evaluator, self.model, rows)
        return found._replace(outcome="adapted", moved_classes=head is not None and self._move_classes(head))

    @torch.no_grad()
    def _move_classes(self, head: LinearHead) -> bool:
        """The head becomes the mean of itself and the site's discriminant, unless a threshold rests on its scale."""
        layer = head.layer
        if not isinstance(self.evaluator.task, Classification) or layer.bias is None or stored_thresholds(self.model):
            return False
        if (found := site_discriminant(head.features, head.logits)) is not None:
            for own, other in zip((layer.weight, layer.bias), found, strict=True):
                own.lerp_(torch.from_numpy(other).to(own), 0.5)
        return found is not None

    def _logits(self, rows: datasets.Dataset) -> np.ndarray:
        """With no column, if a row has many."""
        found = (find_logits(logits) for _, logits in self.evaluator.logits_of(rows))
        is_table = not isinstance(self.evaluator.task, StructuredTask)
        return np.concatenate(
            [each.double().numpy() if is_table and each.ndim == 2 else np.zeros((len(each), 0)) for each in found]  # type: ignore[union-attr, arg-type]
        )

    def _watch(self, rows: datasets.Dataset) -> Activations:
        with watching_batchnorm(self.model) as take:
            logits = self._logits(rows)
            return Activations(*take(), logits if logits.size else None)

    def _match(self, rows: datasets.Dataset, profile: BatchNormProfile, share: float = 1.0) -> np.ndarray:
        """Change the first `share` of the layers, in one pass, and return its logits.

        Each layer takes the statistics of all that it has seen, before it normalises a batch.
        """
        layers = batchnorm_layers(self.model)
        changing = layers[: max(1, round(share * len(layers)))]
        wanted, ends = torch.tensor([profile.mean, profile.variance]), accumulate(each.num_features for each in layers)
        with ExitStack() as hooks:
            for layer, end in zip(changing, ends, strict=False):
                target = wanted[:, end - layer.num_features : end].to(layer.running_mean)
                hooks.enter_context(layer.register_forward_pre_hook(_MomentMatcher(layer, target)))
            return self._logits(rows)


def describes(profile: BatchNormProfile | None, model: nn.Module) -> bool:
    return profile is not None and len(profile.mean) == sum(each.num_features for each in batchnorm_layers(model))


class _MomentMatcher:
    """A hook that gives one layer's normalised input a `target` mean and variance."""

    def __init__(self, layer: Any, target: Tensor) -> None:
        self._target, self._floor = target, LEAST_VARIANCE * (layer.running_var + layer.eps)
        self._batches: list[Tensor] = []

    def __call__(self, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        values = by_channel(inputs[0])
        variance, mean = torch.var_mean(values, dim=(0, 2), correction=0)
        self._batches.append(torch.stack([torch.full_like(mean, values[:, 0].numel()), mean, variance]))
        counts, means, variances = torch.stack(self._batches, dim=1)
        shares = counts / counts.sum(dim=0)
        mean = (shares * means).sum(dim=0)
        variance = (shares * (variances + (means - mean).square())).sum(dim=0)
        scale = (variance + self._floor) / (self._target[1] + LEAST_VARIANCE)
        layer.running_var.copy_((scale - layer.eps).clamp(min=0))
        layer.running_mean.copy_(mean - self._target[0] * (layer.running_var + layer.eps).sqrt())


@contextmanager
def restoring_statistics(model: nn.Module) -> Iterator[None]:
    """After the block, BatchNorm and the head are as they were."""
    linear = [each.data for layer in model.modules() if isinstance(layer, nn.Linear) for each in layer.parameters()]
    buffers = [each for layer in batchnorm_layers(model) for each in layer.buffers(recurse=False)]
    saved = [(each, each.clone()) for each in ([*buffers, *linear] if buffers else [])]
    try:
        yield
    finally:
        for buffer, value in saved:
            buffer.copy_(value)


@contextmanager
def watching_batchnorm(model: nn.Module) -> Iterator[Callable[[], tuple[np.ndarray, np.ndarray]]]:
    """The yielded function gives the `means` and `squares` of `Activations`, for the rows since its last call."""
    seen: dict[BatchNorm, list[Tensor]] = {layer: [] for layer in batchnorm_layers(model)}

    def note(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        variance, mean = torch.var_mean(by_channel(inputs[0]), dim=2, correction=0)
        scale = layer.running_var + layer.eps
        mean = (mean - layer.running_mean) / scale.sqrt()
        seen[layer].append(torch.stack([mean, mean.square() + variance / scale]))

    def take() -> tuple[np.ndarray, np.ndarray]:
        found = {layer: torch.cat(own, dim=1).cpu() for layer, own in seen.items() if own}
        rows = min((own.shape[1] for own in found.values()), default=0)
        # A layer that never runs, such as an auxiliary head's, is the same everywhere.
        parts = [found[each][:, :rows] if each in found else torch.zeros(2, rows, each.num_features) for each in seen]
        for own in seen.values():
            own.clear()
        means, squares = torch.cat([torch.zeros(2, rows, 0), *parts], dim=2).double().numpy()
        return means, squares

    with ExitStack() as hooks:
        for layer in seen:
            hooks.enter_context(layer.register_forward_pre_hook(note))
        yield take


def _predicted_classes(logits: np.ndarray | None, rows: int) -> np.ndarray:
    """For a number, its third of the range."""
    if logits is None:
        return np.zeros(rows, int)
    return logits.argmax(axis=1) if logits.shape[1] > 1 else 3 * logits[:, 0].argsort().argsort() // rows
