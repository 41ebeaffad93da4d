"""The papers' formulas for `helpers.Net`, on one flat float64 vector. Nothing here uses the package's training code."""

from itertools import combinations

import numpy as np
import torch

from hf_dgsam import DomainGroupedBatchSampler
from tests.helpers import LEARNING_RATE, Net, flat

SIZES = [24, 6, 18, 3]
HEAD = slice(30, None)


def features(theta, x):
    w, b, _, _ = theta.split(SIZES)
    return torch.tanh(x @ w.view(6, 4).T + b)


def head(theta, z):
    _, _, w, b = theta.split(SIZES)
    return z @ w.view(3, 6).T + b


def cross_entropy(logits, y):
    return (logits.logsumexp(1) - logits[torch.arange(len(y)), y]).mean()


def loss(theta, batch):
    return cross_entropy(head(theta, features(theta, batch[0])), batch[1])


def pooled(theta, batches):
    return sum(loss(theta, batch) for batch in batches.values()) / len(batches)


def grad(function, theta, *args):
    theta = theta.detach().requires_grad_()
    return torch.autograd.grad(function(theta, *args), theta)[0]


def u(v):
    return v / (v.norm() + 1e-12)


def across(a, b):
    return a - (a @ b) / (b @ b) * b


def erm(theta, batches):
    return grad(pooled, theta, batches)


def sam(theta, batches, rho=0.05):
    return erm(theta + rho * u(erm(theta, batches)), batches)


def dgsam(theta, batches, rho=0.05, scale="paper", shuffle=True, reuse_gradients=True, term=loss):
    order = [batches[domain] for domain in (batches if shuffle else sorted(batches))]
    s, gradients = len(order), []
    for batch in order:
        gradients.append(grad(term, theta, batch))
        theta = theta + rho * u(gradients[-1])
    if not reuse_gradients:
        return sum(grad(term, theta, batch) for batch in order) / (1 if scale == "paper" else s)
    return (sum(gradients) + grad(term, theta, order[0])) * (s if scale == "paper" else 1) / (s + 1)


def sdt(theta, batches):
    active, *others = (grad(loss, theta, batch) for batch in batches.values())
    spurious = (active * torch.stack(others).mean(0) <= 0) & (torch.arange(len(theta)) >= HEAD.start)
    moved = theta - LEARNING_RATE * torch.where(spurious, theta.sign() * active.abs(), active)
    return (theta - torch.where(spurious & (moved * theta < 0), 0, moved)) / LEARNING_RATE


def asam(theta, batches, rho=0.5, eta=0.01):
    is_weight = torch.cat([torch.full((size,), place % 2 == 0) for place, size in enumerate(SIZES)])
    t, g = torch.where(is_weight, theta.abs() + eta, 1.0), erm(theta, batches)
    return erm(theta + rho * t**2 * g / (t * g).norm(), batches)


def gsam(theta, batches, rho=0.05, alpha=0.001):
    perturbed = sam(theta, batches, rho)
    return perturbed - alpha * across(erm(theta, batches), perturbed)


def sagm(theta, batches, rho=0.05, alpha=0.001):
    g = erm(theta, batches)
    return (g + erm(theta + rho * u(g) - alpha * g, batches)) / 2


def variance(theta, batches):
    return sum((loss(theta, batch) - pooled(theta, batches)) ** 2 for batch in batches.values()) / len(batches)


def disam(theta, batches, rho=0.05, variance_weight=0.1):
    return erm(theta + rho * u(erm(theta, batches) - variance_weight * grad(variance, theta, batches)), batches)


def gam(theta, batches, rho=0.2, rho_prime=0.02, alpha=0.6, beta=0.5, gamma=0.03):
    g0 = erm(theta, batches)
    g1 = erm(theta + rho_prime * u(g0), batches)
    theta2 = theta + rho * u(g1 - g0)
    g2 = erm(theta2, batches)
    g3 = erm(theta2 + rho_prime * u(g2), batches)
    plus, minus = alpha * g1 + (1 - alpha) * g3, beta * g0 + (1 - beta) * g2
    return plus - gamma * across(minus, plus)


def andmask(theta, batches, tau=1.0):
    g = torch.stack([grad(loss, theta, batch) for batch in batches.values()])
    masks = (g.sign().mean(0).abs() >= tau).double().split(SIZES)
    return torch.cat([mask / (mask.mean() + 1e-10) for mask in masks]) * g.mean(0)


def coral_distance(a, b):
    d = a.shape[1]
    return (a.mean(0) - b.mean(0)).square().sum() / d + (a.T.cov() - b.T.cov()).square().sum() / d**2


def coral(theta, batches, gamma=1.0):
    pairs = list(combinations([features(theta, x) for x, _ in batches.values()], 2))
    return pooled(theta, batches) + gamma * sum(coral_distance(a, b) for a, b in pairs) / len(pairs)


def irm_penalty(theta, batch):
    """By its definition: derivatives of the two halves' losses with respect to a scale on the logits."""
    scale = torch.ones((), dtype=torch.float64, requires_grad=True)
    logits, y = head(theta, features(theta, batch[0])) * scale, batch[1]
    even, odd = (torch.autograd.grad(cross_entropy(logits[k::2], y[k::2]), scale, create_graph=True)[0] for k in (0, 1))
    return even * odd


def rsc(theta, batches):
    x, y = (torch.cat(part) for part in zip(*batches.values(), strict=True))
    z, rows = features(theta, x), torch.arange(len(y))
    free = z.detach().requires_grad_()
    influence = torch.autograd.grad(head(theta.detach(), free)[rows, y].sum(), free)[0].numpy()
    mask = torch.tensor(influence < np.percentile(influence, 100 * 2 / 3, axis=1, keepdims=True))
    fall = (head(theta, z).softmax(1) - head(theta, z * mask).softmax(1))[rows, y].detach().numpy()
    mask[torch.tensor(fall < np.percentile(fall, 100 * 2 / 3))] = True
    return cross_entropy(head(theta, z * mask), y)


def micro_batches(data, size=4, **sampler_options):
    """Without end: {domain: (x, y)} for each micro-batch, in the update's order."""
    x, y, names = torch.tensor(data["x"][:]).double(), torch.tensor(data["label"][:]), data["domain"][:]
    sampler = DomainGroupedBatchSampler(names, size, seed=42, **sampler_options)
    for epoch in range(1000):
        sampler.set_epoch(epoch)
        for batch in sampler:
            blocks = [batch[start : start + size] for start in range(0, len(batch), size)]
            yield {sorted(set(names)).index(names[rows[0]]): (x[rows], y[rows]) for rows in blocks}


def descend(direction, data, updates=3, accumulation=1, ranks=1, **options):
    """The weights after plain SGD on the mean direction over micro-batches and ranks."""
    theta = flat(Net())
    streams = [
        micro_batches(data, gradient_accumulation_steps=accumulation, rank=rank, world_size=ranks, **options)
        for rank in range(ranks)
    ]
    for _ in range(updates):
        directions = [direction(theta, next(stream)) for _ in range(accumulation) for stream in streams]
        theta = theta - LEARNING_RATE * sum(directions) / len(directions)
    return theta
