"""`rho: auto`: the radius at which one ascent raises the loss by a set share of a blind guess's loss."""

import logging
from itertools import chain, islice

import numpy as np
import torch

from ..common.compat import without_accelerates_autocast
from ..common.memory import as_out_of_memory
from ..common.randomness import forked_random
from ..common.types import Inputs
from ..data.batching.loaders import TrainingRows, to_device
from ..engine.vectors import EPSILON
from ..engine.weights import Weights
from ..errors import require
from ..models.batchnorm import evaluation_mode
from ..models.forward import ModelRunner
from .notices import rounded_ascents
from .plan import RunPlan
from .resume import on_first_rank

logger = logging.getLogger(__name__)

TARGET_RISE = 0.12
BLOCKS = 8
RADII = 1e-4 * 2.0 ** np.arange(17)


def find_radius(run: RunPlan) -> float:
    """Measured on the first training blocks, at the present weights and without dropout. The same on every rank."""
    runner, rows = run.runner, TrainingRows(run.reader, run.sampler.seed)
    batches = (rows.__getitems__(batch)["blocks"].values() for batch in run.sampler.pooled().batches_from(0))
    blocks = [run.pipeline.finish(to_device(block, run.args)) for block in islice(chain.from_iterable(batches), BLOCKS)]
    # In float32, since half precision would add its rounding to the rise.
    with evaluation_mode(runner.model), without_accelerates_autocast(runner.model), forked_random(run.args.device):
        for layer in runner.live_batchnorm:
            layer.training = True
        with runner.statistics_paused(True):
            target = TARGET_RISE * _blind_loss(run, blocks)
            rises = np.mean([_rises(runner, block) for block in blocks], axis=0)
    radius = on_first_rank(lambda: _first_crossing(rises, target), run.args.process_index)
    logger.info("rho=auto gives %g, at which one ascent raises the loss by about %.2g.", radius, target)
    for notice in rounded_ascents(run.args, [radius]):
        logger.warning(notice)
    return radius


@torch.no_grad()
def _blind_loss(run: RunPlan, blocks: list[Inputs]) -> float:
    """The loss if every row got the mean logits. Unlike the model's own, it does not vanish as the model learns."""
    outputs = [run.runner.forward(run.runner.model, block) for block in blocks]
    if not run.plan.model.loss_follows_from_logits:
        return float(torch.stack([each.loss for each in outputs]).mean())
    logits, labels = torch.cat([each.logits for each in outputs]), [block[run.runner.label_key] for block in blocks]
    return float(run.runner.loss_from_logits(logits.mean(dim=0).expand_as(logits), torch.cat(labels)))


def _rises(runner: ModelRunner, block: Inputs) -> np.ndarray:
    """By how much an ascent of each of `RADII` raises the block's loss."""
    weights, losses = Weights(runner.model, pools_gradients=False), []
    gradient, _ = weights.take_gradient(lambda: runner.forward(runner.model, block).loss.backward())
    for radius in (0.0, *RADII.tolist()):
        weights.perturb(gradient, radius / (gradient.norm() + EPSILON))
        try:
            with torch.no_grad(), as_out_of_memory():
                losses.append(float(runner.forward(runner.model, block).loss))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError):  # a detector's matching refuses outputs that are not finite
            losses.append(np.inf)
        finally:
            weights.restore()
    return np.nan_to_num(np.array(losses[1:]) - losses[0], nan=np.inf)


def _first_crossing(rises: np.ndarray, target: float) -> float:
    """Between two radii, the rise is taken to follow a power law."""
    require(target > 0 and rises.max() > 0, "rho=auto found no rise in the loss to measure. Give rho a number.")
    end = int(np.argmax(rises >= target)) if rises.max() >= target else int(rises.argmax())
    pair = slice(max(0, end - 1), end + 1)
    radius = np.exp(np.interp(np.log(target), np.log(rises[pair].clip(min=1e-30)), np.log(RADII[pair])))
    return float(f"{radius:.2g}")
