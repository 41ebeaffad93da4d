"""The papers' formulas for `helpers.Net`, on one flat float64 vector. Nothing here uses the package's training code."""

from itertools import combinations, count, groupby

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


def cosines(theta, batches):
    return [u(a) @ u(b) for a, b in combinations([grad(loss, theta, batch) for batch in batches.values()], 2)]


def draws(*keys):
    return torch.Generator().manual_seed(int(np.random.SeedSequence([42, *keys]).generate_state(1, np.uint64)[0]))


def by_tensor(draw, generator):
    return torch.cat([draw(size, generator=generator, dtype=torch.float64) for size in SIZES])


def gga_search(theta, batches, update, radius, tries):
    best, w, generator = theta, theta, draws(update)
    for _ in range(tries):
        w = w + radius * (2 * by_tensor(torch.rand, generator) - 1) * (torch.arange(len(theta)) < HEAD.start)
        if min(cosines(w, batches)) > min(cosines(best, batches)) and pooled(w, batches) < pooled(best, batches) + 0.1:
            best, w = w, theta
    return best


def gga_l(theta, batches, update, gamma=1e-3):
    return erm(theta, batches) + gamma * (1 - np.mean(cosines(theta, batches))) * by_tensor(torch.randn, draws(update))


def genie(gradients, beta=0.95, drop=0.4):
    """The direction after this list of gradients. Its draws go by tensor, the two weights before the two biases."""
    t, g = len(gradients), torch.stack(gradients)
    shares = torch.tensor([beta ** (t - 1 - step) for step in range(t)], dtype=torch.float64)
    shares /= shares.sum()
    m, kappa = shares @ g, shares.square().sum()
    variance = shares @ (g - m).square() / (1 - kappa) if t > 1 else torch.full_like(m, 1e-8)
    w, q = torch.tanh((1 / variance).clamp(max=10)), 1 / (1 + kappa * variance / (m**2 + 1e-8))
    pieces = []
    for place, own_w, own_q, own_m in zip((0, 2, 1, 3), *(each.split(SIZES) for each in (w, q, m)), strict=True):
        options = {"generator": draws(t, place), "dtype": torch.float64}
        xi, kept = torch.randn(len(own_m), **options), torch.rand(len(own_m), **options) >= drop
        a = (own_w * own_q * own_m.abs()).sum() / own_w.sum()
        pieces.append(kept * (own_w * own_q * own_m + (1 - own_w) * a * xi) / (1 - drop))
    return torch.cat(pieces)


def lookbehind(theta, micro_batches, step, rho=0.05, k=2, alpha="adaptive"):
    """The next weights. `step(weights, gradient)` is the base optimizer."""
    probes, phis = [theta] * len(micro_batches), [theta]
    for _ in range(k):
        probes = [p + rho * u(erm(p, batches)) for p, batches in zip(probes, micro_batches, strict=True)]
        phis.append(step(phis[-1], sum(map(erm, probes, micro_batches)) / len(probes)))
    first, whole = (phis[1] - theta).split(SIZES), (phis[-1] - theta).split(SIZES)
    shares = [
        (1 + a @ b / a.norm() / b.norm()) / 2 if alpha == "adaptive" else alpha
        for a, b in zip(first, whole, strict=True)
    ]
    return theta + torch.cat([share * piece for share, piece in zip(shares, whole, strict=True)])


def sagnet_losses(theta, style_head, batches, keys):
    """Those of the three updates. `keys` are the update and the micro-batch."""
    x, y = (torch.cat(part) for part in zip(*batches.values(), strict=True))
    z = features(theta, x)
    mu, v = z.mean(1, keepdim=True), z.var(1, keepdim=True)
    plain, rngs = (z - mu) / (v + 1e-5).sqrt(), [np.random.default_rng([42, *keys, stage]) for stage in range(3)]
    pi = [rng.permutation(len(y)) for rng in rngs]
    a = torch.tensor(rngs[0].random(len(y)))[:, None]
    restyled = plain * (a * v + (1 - a) * v[pi[0]] + 1e-5).sqrt() + a * mu + (1 - a) * mu[pi[0]]
    style = [
        (plain[each].detach() * (v + 1e-5).sqrt() + mu) @ style_head[:18].view(3, 6).T + style_head[18:]
        for each in pi[1:]
    ]
    return cross_entropy(head(theta, restyled), y), cross_entropy(style[0], y), -style[1].log_softmax(1).mean()


def sgd(theta, g):
    return theta - LEARNING_RATE * g


class Adam:
    """With a step count for each weight, so that a step can leave some out."""

    def __init__(self):
        self.m = self.v = self.t = 0.0

    def __call__(self, theta, g, moves=True):
        moves = torch.as_tensor(moves).expand_as(g).double()
        self.t = self.t + moves
        self.m, self.v = self.m + moves * 0.1 * (g - self.m), self.v + moves * 0.001 * (g**2 - self.v)
        return theta - moves * LEARNING_RATE * self.m / (1 - 0.9**self.t) / (
            (self.v / (1 - 0.999**self.t)).sqrt() + 1e-8
        )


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
            blocks = [list(rows) for _, rows in groupby(batch, names.__getitem__)]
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


def late(direction, erm_updates, per_update=1):
    """ERM's direction for the first updates, and then `direction`. It is called `per_update` times an update."""
    calls = count()
    return lambda theta, batches: (erm if next(calls) < erm_updates * per_update else direction)(theta, batches)


def with_state(name, data, updates=3, accumulation=1, ranks=1, uses_adam=True, **options):
    """The weights of a method that is more than one direction for each micro-batch. Lookbehind and SagNet use Adam."""
    theta, adam, style_adam, gradients = flat(Net()), Adam(), Adam(), []
    torch.manual_seed(42)
    style_head = flat(torch.nn.Linear(6, 3, dtype=torch.float64))
    streams = [
        micro_batches(data, gradient_accumulation_steps=accumulation, rank=rank, world_size=ranks)
        for rank in range(ranks)
    ]
    for update in range(updates):
        rows = [(place, next(stream)) for place in range(accumulation) for stream in streams]

        def sagnet(theta, style_head, stage, update=update, rows=rows):
            return sum(sagnet_losses(theta, style_head, each, (update, place))[stage] for place, each in rows) / len(
                rows
            )

        if name == "lookbehind":
            theta = lookbehind(theta, [batches for _, batches in rows], adam if uses_adam else sgd, **options)
        elif name == "sagnet":
            theta = adam(theta, grad(sagnet, theta, style_head, 0))
            style_head = style_adam(style_head, grad(lambda own, theta=theta: sagnet(theta, own, 1), style_head))
            in_backbone = torch.arange(len(theta)) < HEAD.start
            theta = adam(theta, options["adversarial_weight"] * grad(sagnet, theta, style_head, 2), in_backbone)
        elif name == "gga_l":
            theta = theta - LEARNING_RATE * sum(gga_l(theta, each, update, **options) for _, each in rows) / len(rows)
        else:
            if name == "gga" and options.get("start", 100) <= update <= options["end"]:
                first = [batches for place, batches in rows if place == 0]
                joined = {d: [torch.cat(part) for part in zip(*(b[d] for b in first), strict=True)] for d in first[0]}
                theta = gga_search(theta, joined, update, options["radius"], options["tries"])
            gradients.append(sum(erm(theta, batches) for _, batches in rows) / len(rows))
            theta = theta - LEARNING_RATE * (genie(gradients, **options) if name == "genie" else gradients[-1])
    return theta


STATEFUL_CASES = [
    ("gga", {"radius": 0.05, "start": 1, "end": 1, "tries": 12}),
    ("gga", {"radius": 0.3, "start": 0, "end": 9, "tries": 6}),  # so wide that the loss rejects some
    ("gga_l", {"gamma": 0.1}),
    ("genie", {}),
    ("genie", {"beta": 0.5, "drop": 0.1}),
    ("lookbehind", {}),
    ("lookbehind", {"k": 3, "alpha": 0.5, "rho": 0.3}),
    ("sagnet", {"adversarial_weight": 0.5}),
]


def settings_of(name, options):
    """For the trainer that `with_state` mirrors."""
    kind = "objective" if name == "sagnet" else "method"
    optim = "adamw_torch" if name in ("lookbehind", "sagnet") else "sgd"
    return {"method": "erm", kind: name, f"{kind}_kwargs": options, "optim": optim}


def at_defaults(method, data, **options):
    """The weights after SGD, for any rule but SDT."""
    if method in dict(STATEFUL_CASES):
        return with_state(method, data, uses_adam=False, **options)
    return descend(globals()[method], data, **options)
