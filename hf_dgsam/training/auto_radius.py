"""`rho: auto`: the radius at which one ascent changes the gradient by a set share of its size."""

import logging
import statistics
from itertools import chain, islice

from ..common.compat import without_accelerates_autocast
from ..common.randomness import forked_random
from ..engine.batches import Inputs
from ..engine.vectors import EPSILON, Vector
from ..engine.weights import Weights
from ..errors import require
from ..inputs.loaders import TrainingRows, to_device
from ..models.batchnorm import evaluation_mode
from .plan import RunPlan
from .resume import on_first_rank

logger = logging.getLogger(__name__)

TARGET_CHANGE = 0.3
BLOCKS, REFINEMENTS = 6, 3
FIRST_RADIUS, LOWEST, HIGHEST = 0.05, 1e-4, 10.0


def find_radius(run: RunPlan) -> float:
    """Measured on the first training blocks, at the starting weights and without dropout. The same on every rank."""
    task, rows = run.task, TrainingRows(run.reader, run.sampler.seed)
    batches = (rows.__getitems__(batch)["blocks"].values() for batch in run.sampler.pooled().batches_from(0))
    blocks = [run.pipeline.finish(to_device(block, run.args)) for block in islice(chain.from_iterable(batches), BLOCKS)]
    weights = Weights(task.model, pools_gradients=False)

    def gradient(block: Inputs) -> Vector:
        return weights.take_gradient(lambda: task.forward(task.model, block).loss.backward())[0]

    def change(block: Inputs, radius: float) -> float:
        before = gradient(block)
        weights.perturb(before, radius / (before.norm() + EPSILON))
        try:
            return float((gradient(block) - before).norm() / (before.norm() + EPSILON))
        finally:
            weights.restore()

    radius = FIRST_RADIUS
    # In float32, since half precision would add its rounding to the change.
    with evaluation_mode(task.model), without_accelerates_autocast(task.model), forked_random(run.args.device):
        for layer in task.live_batchnorm:
            layer.training = True
        with task.statistics_paused(True):
            for _ in range(REFINEMENTS):  # the change is close to proportional to the radius
                measured = statistics.median(change(block, radius) for block in blocks)
                require(measured > 0, "rho=auto found no change in the gradient to measure. Give rho a number.")
                radius = min(HIGHEST, max(LOWEST, radius * TARGET_CHANGE / measured))
    radius = on_first_rank(lambda: float(f"{radius:.2g}"), run.args.process_index)
    logger.info(
        "rho=auto gives %g, at which one ascent changes the gradient by about %.0f%%.", radius, 100 * TARGET_CHANGE
    )
    return radius
