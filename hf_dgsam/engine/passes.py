"""`Passes`: what a step rule works with. It hides loss scaling, accumulation and ranks from the rule."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from ..common.compat import foreach_copy_, foreach_mul_
from ..common.randomness import seeded_generator
from .batches import Batches, can_join
from .replay import Replayer
from .vectors import EPSILON, Vector, add_scaled
from .weights import gradients_set_aside

if TYPE_CHECKING:
    from .updates import GradientEngine


class Passes:
    """What a step rule is given for one micro-batch: it takes gradients, perturbs the weights, and adds its direction.

    Gradients are unscaled, of this micro-batch alone, and local to this rank.
    """

    def __init__(self, engine: "GradientEngine", batches: Batches, learning_rate_fraction: float) -> None:
        self._engine, self._batches = engine, batches
        self.names, self.parameters = engine.weights.names, engine.weights.parameters
        self.update = batches.update
        self.is_first_micro_batch = batches.seed[2] == 0
        self.learning_rate_fraction = learning_rate_fraction
        self.domains = batches.domains
        """The domains that train on this update, in a fresh random order. A rule may sort the list in place."""
        self.other_domains = [domain for domain in batches.blocks if domain not in batches.domains]
        self.log = engine.log
        self.reduced = False
        self.last_domains = self.domains
        self._finished = False
        self._visited: set[int] = set()
        self._used: set[int] = set()
        self._losses: list[Tensor] = []

    @property
    def weights(self) -> Vector:
        return Vector(parameter.detach() for parameter in self.parameters)

    def gradient(
        self, domain: int | None = None, *, combine: Callable[[Tensor], Tensor] | None = None, synchronize: bool = False
    ) -> Vector:
        """The gradient at the present weights, of one domain's loss or of the whole objective.

        `combine` turns the domains' losses into the loss instead. `synchronize` averages the result over ranks.
        """
        vector, used = self._engine.weights.take_gradient(lambda: self._backward(domain, 1.0, combine=combine))
        self._used.update(used)
        if synchronize and self._engine.ranks.count > 1:
            self._used.update(range(len(self.parameters)))  # another rank may have used what this one did not
            self._engine.ranks.average_in_place(vector.flats)
        return self._checked(vector, self.last_domains)

    def head_gradient(self, domain: int, *more: int) -> Vector:
        """The gradient in the final linear layer of the task's own loss, averaged over the given domains.

        The model runs in evaluation mode, and builds no graph below that layer.
        """
        engine, runner = self._engine, self._engine.runner
        domains = [domain, *more]
        joined = bool(more) and not runner.live_batchnorm and self._can_join(domains)
        batches = replace(self._batches, domains=domains, model=runner.model, joined=joined)
        with runner.head_only() as head, gradients_set_aside(head):
            losses = [batches.forward(each).loss for each in domains]
            (torch.stack(losses).mean() * engine.loss_scale()).backward(inputs=head)
            tensors = [torch.zeros_like(p) if p.grad is None else p.grad for p in head]
        for each, loss in batches.losses.items():
            engine.nan_tracker.add([each], loss)
        return self._checked(Vector(tensors), domains)

    @torch.no_grad()
    def loss(self) -> Tensor:
        """The whole objective at the present weights, with no gradient."""
        with self._pass(self.domains, self._can_join(self.domains), reduce=False) as batches:
            batches.model = self._engine.runner.model
            loss = self._engine.objective.joint_loss(batches)
            self._note_losses(batches, self.domains, loss)
        return loss

    def mean_over_ranks(self, value: Tensor) -> Tensor:
        """For a decision that every rank must make alike."""
        return self._engine.ranks.mean(value)

    def shared_generator(self) -> torch.Generator:
        """Random numbers on the weights' device that are the same on every rank and micro-batch of this update."""
        return seeded_generator(self.parameters[0].device, *self._batches.seed[:2])

    @property
    def in_head(self) -> list[bool]:
        """For each trainable parameter, whether it is the final linear layer's."""
        head = self._engine.runner.head
        own = set() if head is None else set(map(id, head.parameters()))
        return [id(parameter) in own for parameter in self.parameters]

    def perturb(self, direction: Vector, factor: float | Tensor = 1.0) -> None:
        """Move the weights by factor * direction, until `restore` or the end of the step."""
        self._engine.weights.perturb(direction, factor)

    def ascend(self, direction: Vector, radius: float) -> None:
        """Move the weights by `radius` along `direction`. A zero direction moves nothing."""
        self.perturb(direction, radius / (direction.norm() + EPSILON))

    def restore(self) -> None:
        """Return to the weights at which the step began, bit for bit."""
        self._engine.weights.restore()

    def keep(self) -> None:
        """Make the present weights last: `restore` returns to them, and the optimizer steps from them.

        Every rank must hold the same weights then.
        """
        kept = [each.detach().clone() for each in self.parameters]
        self.restore()
        self._engine.settle()  # an average may have yet to see the weights of the update before
        with torch.no_grad():
            foreach_copy_(self.parameters, kept)

    def add(self, direction: Vector, weight: float = 1.0) -> None:
        """Add weight * direction to the gradient that the optimizer will get."""
        self._require_unfinished()
        factor = self._engine.loss_scale() * (weight / self._batches.micro_batches)
        self._engine.weights.add_to_gradient(direction, factor, sorted(self._used))

    def finish(self, domain: int | None = None, weight: float = 1.0) -> None:
        """`add(gradient(domain), weight)` as the step's last act, overlapped with the reduction over ranks."""
        self._backward(domain, weight / self._batches.micro_batches, last=True)
        self._finished = True

    def average(self, key: str, vector: Vector) -> None:
        """Leave `vector`, averaged over micro-batches and ranks, in `engine.averages[key]` for a callback."""
        if key not in self._engine.averages:
            self._engine.averages[key] = [torch.zeros_like(tensor) for tensor in vector.borrowed]
        add_scaled(self._engine.averages[key], vector, 1 / self._batches.micro_batches)

    def for_later(self) -> Batches:
        """This micro-batch, for `engine.extra_gradient`."""
        joined = self._can_join(self.domains)
        return replace(self._batches, model=self._engine.runner.model, joined=joined, repeated=True)

    def reported_loss(self) -> Tensor:
        """This micro-batch's share of the logged loss: the mean over each domain's first pass."""
        return torch.stack(self._losses).mean().float() / self._batches.micro_batches

    def _backward(
        self, domain: int | None, weight: float, combine: Callable[[Tensor], Tensor] | None = None, last: bool = False
    ) -> None:
        self._require_unfinished()
        engine, objective = self._engine, self._engine.objective
        domains = self.domains if domain is None else [domain]
        self.last_domains = domains
        # DDP reduces only the parameters that were trainable when it wrapped the model.
        reduce = last and engine.accelerator.sync_gradients and self.names == engine.reduced_by_ddp
        # Ranks whose blocks are padded differently may differ in joining them, but must all reduce in one way.
        reduce = reduce and (objective.is_plain or domain is not None or not engine.runner.joins_domains)
        joined = domain is None and self._can_join(domains)

        if engine.replayer is not None and combine is None:
            for group in [domains] if joined else [[each] for each in domains]:
                self._replay(engine.replayer, group, weight * len(group) / len(domains))
        elif combine is not None:
            with self._pass(domains, joined, reduce=False) as batches:
                losses = torch.stack([objective.domain_loss(batches, each) for each in domains])
                self._differentiate(batches, domains, combine(losses), weight, reported=losses.mean())
        elif domain is None and (joined or not objective.separable):
            # DDP expects one forward for each backward, which only the plain joined loss is sure to give.
            with self._pass(domains, joined, reduce=reduce and objective.is_plain) as batches:
                self._differentiate(batches, domains, objective.joint_loss(batches), weight)
        else:
            for each in domains:
                with self._pass([each], False, reduce=reduce and each == domains[-1]) as batches:
                    self._differentiate(batches, [each], objective.domain_loss(batches, each), weight / len(domains))

    def _can_join(self, domains: list[int]) -> bool:
        return self._engine.runner.joins_domains and can_join([self._batches.blocks[each] for each in domains])

    def _replay(self, replayer: Replayer, domains: list[int], weight: float) -> None:
        with self._pass(domains, len(domains) > 1, reduce=False) as batches:
            losses, gradient, used = replayer.run(replace(batches, domains=domains), self._engine.loss_scale())
            batches.losses.update(zip(domains, losses, strict=True))
            self._note_losses(batches, domains, losses.mean())
            self._engine.weights.add_to_gradient(gradient, weight, used)
            self._note_gradient(domains)

    @contextmanager
    def _pass(self, domains: list[int], joined: bool, *, reduce: bool) -> Iterator[Batches]:
        repeated = self._visited.issuperset(domains)
        self._visited.update(domains)
        self.reduced = reduce
        synchronization = nullcontext() if reduce else self._engine.accelerator.no_sync(self._batches.model)
        with synchronization, self._engine.runner.statistics_paused(repeated):
            yield replace(self._batches, repeated=repeated, joined=joined)

    def _differentiate(
        self, batches: Batches, domains: list[int], loss: Tensor, weight: float, reported: Tensor | None = None
    ) -> None:
        self._note_losses(batches, domains, loss.detach(), reported)
        if self.reduced:
            loss = loss * self._engine.nan_tracker.one_or_nan()
        (loss * weight * self._engine.loss_scale()).backward()
        self._note_gradient(domains)

    def _note_losses(self, batches: Batches, domains: list[int], loss: Tensor, reported: Tensor | None = None) -> None:
        for domain, value in batches.losses.items():
            self._engine.nan_tracker.add([domain], value)
        self._engine.nan_tracker.add(domains, loss)
        if not batches.repeated:
            self._losses.append(loss if reported is None else reported.detach())
            for domain, value in batches.losses.items():
                self.log(f"loss_{self._engine.domains[domain]}", value)

    def _note_gradient(self, domains: list[int]) -> None:
        # NaN flows back to the first layer, so one small sum tells which domain brought it.
        if (first := self.parameters[0].grad) is not None and not self.reduced:
            self._engine.nan_tracker.add(domains, first.sum())

    def _checked(self, vector: Vector, domains: list[int]) -> Vector:
        if self._engine.accelerator.scaler is None:
            self._engine.nan_tracker.add(domains, vector.norm())
            return vector
        foreach_mul_(vector.flats, 1 / self._engine.loss_scale())
        self._engine.nan_tracker.add(domains, get_total_norm(vector.borrowed))
        # Training goes on after an overflow, so it must not reach BatchNorm through a perturbation.
        for tensor in vector.flats:
            tensor.nan_to_num_(0.0, 0.0, 0.0)
        return vector

    def _require_unfinished(self) -> None:
        if self._finished:
            raise RuntimeError("passes.finish() must be the last call of a step: the ranks have already been reduced.")
