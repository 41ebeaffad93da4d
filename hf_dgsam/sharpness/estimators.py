"""The numerics, for any function of a flat vector."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

BREAKDOWN = 1e-6


def dot(first: Tensor, second: Tensor) -> float:
    return (first * second).sum().item()  # summed pairwise; BLAS loses digits over millions of float32 terms


def length(vector: Tensor) -> float:
    return dot(vector, vector) ** 0.5


def unit(vector: Tensor) -> Tensor:
    return vector / (length(vector) or 1.0)


def worst_offset(
    loss_and_gradient: Callable[[Tensor], tuple[float, Tensor]], noise: Tensor, rho: float, steps: int
) -> tuple[float, Tensor]:
    """The largest rise of the loss found within `rho`, and where, by projected ascent with backtracking."""
    offset = torch.zeros_like(noise)
    base, gradient = loss_and_gradient(offset)
    # Noise gets it away from a point where the gradient vanishes, or misses the sharpest direction.
    offset = rho * unit(unit(gradient) + 0.1 * unit(noise))
    best, gradient = loss_and_gradient(offset)
    stride = 16.0
    for _ in range(steps):
        candidate = offset + stride * rho * unit(gradient)
        candidate *= min(1.0, rho / (length(candidate) or 1.0))
        loss, slope = loss_and_gradient(candidate)
        if loss > best:
            best, gradient, offset = loss, slope, candidate
        else:
            stride /= 4
    return (best - base, offset) if best > base else (0.0, offset * 0)


def lanczos(times: Callable[[Tensor], Tensor], start: Tensor, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Approximate eigenvalues in rising order, and the share of the spectrum that each stands for.

    No basis is kept (SciPy's ARPACK would hold twenty model-sized vectors). Converged eigenvalues may then
    repeat, which changes neither the largest nor the density.
    """
    from scipy.linalg import eigh_tridiagonal

    previous, current = torch.zeros_like(start), unit(start)
    diagonal: list[float] = []
    beside = [0.0]
    for _ in range(steps):
        product = times(current).sub_(previous, alpha=beside[-1])
        diagonal.append(dot(product, current))
        beside.append(length(product.sub_(current, alpha=diagonal[-1])))
        if beside[-1] <= BREAKDOWN * max(map(abs, diagonal)):
            break
        previous, current = current, product.div_(beside[-1])
    values, vectors = eigh_tridiagonal(np.array(diagonal), np.array(beside[1 : len(diagonal)]))
    return values, vectors[0] ** 2
