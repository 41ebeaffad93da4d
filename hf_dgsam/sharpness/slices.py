"""The loss along chosen directions, for plotting."""

from itertools import product

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from ..common.types import Json
from ..errors import require
from .estimators import unit
from .landscape import Landscape

SURFACE = 4


def _direction(landscape: Landscape, number: int) -> Tensor:
    """A random direction with filter normalisation: each filter has the norm of the model's own. Biases are 0."""
    direction = landscape.random(SURFACE, number)
    for name, piece in landscape.split(direction).items():
        if piece.ndim < 2:
            piece.zero_()
        else:
            filters, weights = piece.flatten(1), landscape.parameters[name].flatten(1)
            filters *= weights.norm(dim=1, keepdim=True) / filters.norm(dim=1, keepdim=True)
    return direction


def loss_surfaces(landscape: Landscape, points: int, radius: float) -> Json:
    """Each domain's rise in loss on a grid along two random directions, which all domains share."""
    require(points >= 2 and radius > 0, "A surface needs 2 or more points along each direction, and a radius above 0.")
    first, second = _direction(landscape, 0), _direction(landscape, 1)
    steps = np.linspace(-radius, radius, points).tolist()
    base = {domain: landscape.loss([domain]) for domain in landscape.domains}
    rises = {domain: np.zeros((points, points)) for domain in base}
    for row, column in tqdm(list(product(range(points), repeat=2)), "Loss surface", leave=False):
        offset = steps[column] * first + steps[row] * second
        for domain, rise in rises.items():
            rise[row, column] = landscape.loss([domain], offset) - base[domain]
    return {"steps": steps, "rises": {domain: rise.tolist() for domain, rise in rises.items()}}


def perturbation_paths(landscape: Landscape, rho: float) -> dict[str, dict[str, list[float]]]:
    """Each domain's rise in loss after each of S ascents: along the pooled gradient, or one domain's at a time."""
    domains = landscape.domains
    base = {domain: landscape.loss([domain]) for domain in domains}
    paths: dict[str, dict[str, list[float]]] = {}
    for name, schedule in {"pooled": [domains] * len(domains), "domain-wise": [[each] for each in domains]}.items():
        offset = landscape.weights * 0
        paths[name] = {domain: [0.0] for domain in domains}
        for ascended in schedule:
            offset += rho * unit(landscape.loss_and_gradient(ascended, offset)[1])
            for domain in domains:
                paths[name][domain].append(landscape.loss([domain], offset) - base[domain])
    return paths
