"""The only module that knows about loss scaling, accumulation and ranks.

`GradientEngine` lives for a run. It hands the step rule a `Passes` for each micro-batch.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ..errors import NonFiniteError
from ..models.forward import Task
from .batches import Batches, Inputs, can_join
from .vectors import EPSILON, Vector, add_scaled, total_norm

if TYPE_CHECKING:
    from ..objectives import Objective

# A scaler halves its scale on each overflow, so after this many in a row the scale is not the cause.
MAX_OVERFLOWS_IN_A_ROW = 40


class GradientEngine:
    def __init__(self, accelerator: Accelerator, task: Task, objective: "Objective", domains: list[str], seed: int):
        self.accelerator, self.task, self.objective, self.domains, self.seed = (
            accelerator,
            task,
            objective,
            domains,
            seed,
        )
        self.update_skipped = False
        self.averages: dict[str, list[Tensor]] = {}
        """What `Passes.average` was given on this update, averaged over micro-batches and ranks."""
        self._named_parameters = list(task.model.named_parameters())
        self._reduced_by_ddp = list(self.trainable())
        self._backup: dict[str, Tensor] = {}
        self._checks: list[tuple[list[int], Tensor]] = []
        self._logs: dict[str, tuple[Tensor, int]] = {}
        self._micro_batch = 0
        self._overflows_in_a_row = 0

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self._named_parameters if parameter.requires_grad}

    @contextmanager
    def micro_batch(
        self,
        model: nn.Module,
        blocks: dict[int, Inputs],
        domains: list[int],
        *,
        update: int,
        micro_batches: int,
        learning_rate_fraction: float,
    ) -> Iterator["Passes"]:
        """Whatever happens in the block, the weights are afterwards what they were before it."""
        if self._micro_batch == 0:
            self.averages, self._checks = {}, []
        seed = (self.seed, update, self._micro_batch)
        batches = Batches(blocks, domains, update, micro_batches, self._mean_over_ranks, seed, self.task, model)
        passes = Passes(self, batches, learning_rate_fraction)
        try:
            yield passes
        finally:
            passes.restore()
        self._micro_batch += 1
        if self.accelerator.sync_gradients:
            self._micro_batch = 0
            self._finish_update(passes)

    def log(self, key: str, value: Tensor | float, *, latest: bool = False) -> None:
        """Add a value to the next log line, which shows the mean since the last one (or only the `latest`)."""
        value = torch.as_tensor(value, device=self.accelerator.device).detach().float()
        total, count = (0.0, 0) if latest else self._logs.get(key, (0.0, 0))
        self._logs[key] = (value + total, count + 1)

    def take_logs(self) -> dict[str, float]:
        logs, self._logs = dict(sorted(self._logs.items())), {}
        if not logs:
            return {}
        means = self._mean_over_ranks(torch.stack([total / count for total, count in logs.values()]))
        return dict(zip(logs, means.tolist(), strict=True))

    def _finish_update(self, passes: "Passes") -> None:
        parameters = passes.parameters
        if not passes.reduced:
            if parameters[0].grad is None and all(parameter.grad is None for parameter in parameters):
                raise RuntimeError("The step rule gave no gradient. It must call passes.add() or passes.finish().")
            next(p.grad for p in parameters if p.grad is not None).mul_(self._one_or_nan())
            self._reduce_gradients(parameters)
        for tensors in self.averages.values():
            self._average_in_place(tensors)

        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        # The gradient is the same on every rank by now, so they all decide alike.
        self.update_skipped = not total_norm(gradients).isfinite().item()
        self._overflows_in_a_row = self._overflows_in_a_row + 1 if self.update_skipped else 0
        if self.accelerator.scaler is not None:
            self.log("skipped_fraction", float(self.update_skipped))
        if not self.update_skipped:
            return
        if self.accelerator.scaler is not None and self._overflows_in_a_row < MAX_OVERFLOWS_IN_A_ROW:
            gradients[0].fill_(torch.nan)  # the norm alone may have overflowed, which the scaler would not see
            return
        for parameter in parameters:
            parameter.grad = None
        raise NonFiniteError(
            f"The loss or its gradient is not finite at step {passes.update + 1}, on domain {self._culprit(passes)}. "
            "The weights are those of the step before. Look for NaN in that domain's inputs and labels, "
            "or lower learning_rate or rho."
        )

    def _culprit(self, passes: "Passes") -> str:
        suspects = torch.zeros(len(self.domains), device=self.accelerator.device)
        suspects[next((domains for domains, value in self._checks if not value.isfinite()), [])] = 1
        domains = self._mean_over_ranks(suspects).nonzero().flatten().tolist() or passes.last_domains
        return " or ".join(repr(self.domains[domain]) for domain in domains)

    def _one_or_nan(self) -> Tensor | float:
        """NaN if anything on this update was not finite. As a factor, it tells the scaler and the other ranks."""
        if not self._checks:
            return 1.0
        finite = torch.stack([value.float() for _, value in self._checks]).isfinite().all()
        return torch.where(finite, 1.0, torch.nan)

    def _loss_scale(self) -> Tensor | float:
        scaler = self.accelerator.scaler
        return 1.0 if scaler is None else scaler.scale(torch.ones((), device=self.accelerator.device))

    def _mean_over_ranks(self, tensor: Tensor) -> Tensor:
        return self.accelerator.reduce(tensor.detach(), "sum") / self.accelerator.num_processes

    def _average_in_place(self, tensors: list[Tensor]) -> None:
        if self.accelerator.num_processes > 1:
            flat = torch.cat([tensor.reshape(-1) for tensor in tensors]).div_(self.accelerator.num_processes)
            torch.distributed.all_reduce(flat)
            pieces = flat.split([tensor.numel() for tensor in tensors])
            torch._foreach_copy_(tensors, [piece.view(t.shape) for piece, t in zip(pieces, tensors, strict=True)])

    def _reduce_gradients(self, parameters: list[nn.Parameter]) -> None:
        if self.accelerator.num_processes == 1:
            return
        used = torch.tensor([float(p.grad is not None) for p in parameters], device=self.accelerator.device)
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        self._average_in_place([*gradients, used])
        for parameter, gradient, share in zip(parameters, gradients, used.tolist(), strict=True):
            parameter.grad = gradient if share else None


class Passes:
    """A step rule's means to take gradients, to move the weights for a while, and to hand in its direction.

    Gradients are plain: unscaled, of this micro-batch alone, and local to this rank.
    """

    def __init__(self, engine: GradientEngine, batches: Batches, learning_rate_fraction: float) -> None:
        self._engine, self._batches = engine, batches
        trainable = engine.trainable()
        self.names, self.parameters = list(trainable), list(trainable.values())
        self.update = batches.update
        self.learning_rate_fraction = learning_rate_fraction
        self.domains = batches.domains
        """The domains that train on this update, in a fresh random order. A rule may sort the list in place."""
        self.other_domains = [domain for domain in batches.blocks if domain not in batches.domains]
        self.log = engine.log
        self.reduced = False
        self.last_domains = self.domains
        self._finished = self._perturbed = False
        self._visited: set[int] = set()
        self._used: set[int] = set()
        self._losses: list[Tensor] = []

    @property
    def weights(self) -> Vector:
        return Vector(parameter.detach() for parameter in self.parameters)

    def gradient(
        self,
        domain: int | None = None,
        *,
        combine: Callable[[Tensor], Tensor] | None = None,
        synchronize: bool = False,
    ) -> Vector:
        """The gradient at the present weights, of one domain's loss or of the whole objective.

        `combine` turns the domains' losses into the loss instead. `synchronize` averages the result over ranks.
        """
        with _gradients_set_aside(self.parameters):
            self._backward(domain, 1.0, combine=combine)
            self._used.update(index for index, parameter in enumerate(self.parameters) if parameter.grad is not None)
            tensors = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        if synchronize and self._engine.accelerator.num_processes > 1:
            self._used.update(range(len(tensors)))  # another rank may have used what this one did not
            self._engine._average_in_place(tensors)
        return self._checked(tensors, self.last_domains)

    def head_gradient(self, domain: int) -> Vector:
        """The gradient of the task's own loss in the final linear layer: evaluation mode, no backbone graph."""
        task = self._engine.task
        with task.head_only() as head, _gradients_set_aside(head):
            loss = task.forward(task.model, self._batches.blocks[domain]).loss
            self._engine._checks.append(([domain], loss.detach()))
            (loss * self._engine._loss_scale()).backward(inputs=head)
            tensors = [torch.zeros_like(p) if p.grad is None else p.grad for p in head]
        return self._checked(tensors, [domain])

    def perturb(self, direction: Vector, factor: float | Tensor = 1.0) -> None:
        """Move the weights by factor * direction, until `restore` or the end of the step."""
        with torch.no_grad():
            if not self._perturbed:
                torch._foreach_copy_(self._backup(), self.weights.tensors)
                self._perturbed = True
            add_scaled(self.weights.tensors, direction.tensors, factor)

    def ascend(self, direction: Vector, radius: float) -> None:
        """Move the weights by `radius` along `direction`. A zero direction moves nothing."""
        self.perturb(direction, radius / (direction.norm() + EPSILON))

    def restore(self) -> None:
        """Return to the weights at which the step began, bit for bit."""
        if self._perturbed:
            torch._foreach_copy_(self.weights.tensors, self._backup())
            self._perturbed = False

    def add(self, direction: Vector, weight: float = 1.0) -> None:
        """Add weight * direction to the gradient that the optimizer will get."""
        self._require_unfinished()
        factor = self._engine._loss_scale() * (weight / self._batches.micro_batches)
        targets, sources = [], []
        # A parameter that no pass reached keeps no gradient, so that the optimizer leaves it alone.
        for index in sorted(self._used):
            parameter, tensor = self.parameters[index], direction.tensors[index]
            if parameter.grad is None:
                parameter.grad = torch.mul(tensor, factor, out=torch.empty_like(parameter, requires_grad=False))
            else:
                targets.append(parameter.grad)
                sources.append(tensor)
        if targets:
            add_scaled(targets, sources, factor)

    def finish(self, domain: int | None = None, weight: float = 1.0) -> None:
        """`add(gradient(domain), weight)` as the step's last act, overlapped with the reduction over ranks."""
        self._backward(domain, weight / self._batches.micro_batches, last=True)
        self._finished = True

    def average(self, key: str, vector: Vector) -> None:
        """Leave `vector`, averaged over micro-batches and ranks, in `engine.averages[key]` for a callback."""
        if key not in self._engine.averages:
            self._engine.averages[key] = [torch.zeros_like(tensor) for tensor in vector.tensors]
        add_scaled(self._engine.averages[key], vector.tensors, 1 / self._batches.micro_batches)

    def reported_loss(self) -> Tensor:
        """This micro-batch's share of the logged loss: the mean over each domain's first pass."""
        return torch.stack(self._losses).mean().float() / self._batches.micro_batches

    def _backward(
        self,
        domain: int | None,
        weight: float,
        *,
        combine: Callable[[Tensor], Tensor] | None = None,
        last: bool = False,
    ) -> None:
        self._require_unfinished()
        engine, objective = self._engine, self._engine.objective
        domains = self.domains if domain is None else [domain]
        self.last_domains = domains
        # DDP reduces only the parameters that were trainable when it wrapped the model.
        reduce = last and engine.accelerator.sync_gradients and self.names == engine._reduced_by_ddp
        # Live BatchNorm must see all domains in one batch, or it would normalise each domain by itself.
        joined = domain is None and engine.task.joins_domains and can_join([self._batches.blocks[d] for d in domains])

        if combine is not None:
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

    @contextmanager
    def _pass(self, domains: list[int], joined: bool, *, reduce: bool) -> Iterator[Batches]:
        repeated = self._visited.issuperset(domains)
        self._visited.update(domains)
        self.reduced = reduce
        synchronization: Any = nullcontext() if reduce else self._engine.accelerator.no_sync(self._batches.model)
        with synchronization, self._engine.task.statistics_paused(repeated):
            yield replace(self._batches, repeated=repeated, joined=joined, losses={}, _joined_outputs={})

    def _differentiate(
        self, batches: Batches, domains: list[int], loss: Tensor, weight: float, reported: Tensor | None = None
    ) -> None:
        engine = self._engine
        engine._checks += [([domain], value) for domain, value in batches.losses.items()]
        engine._checks.append((domains, loss.detach()))
        if not batches.repeated:
            self._losses.append((loss if reported is None else reported).detach())
            for domain, value in batches.losses.items():
                engine.log(f"loss_{engine.domains[domain]}", value)
        if self.reduced:
            loss = loss * engine._one_or_nan()
        (loss * weight * engine._loss_scale()).backward()
        # NaN flows back to the first layer, so one small sum tells which domain brought it.
        if (first := self.parameters[0].grad) is not None and not self.reduced:
            engine._checks.append((domains, first.sum()))

    def _checked(self, tensors: list[Tensor], domains: list[int]) -> Vector:
        scaled = self._engine.accelerator.scaler is not None
        if scaled:
            torch._foreach_mul_(tensors, 1 / self._engine._loss_scale())
        vector = Vector(tensors)
        self._engine._checks.append((domains, vector.norm()))
        if scaled:
            # Training goes on after an overflow, so it must not reach BatchNorm through a perturbation.
            return Vector(tensor.nan_to_num_(0.0, 0.0, 0.0) for tensor in tensors)
        return vector

    def _backup(self) -> list[Tensor]:
        backup = self._engine._backup
        for name, parameter in zip(self.names, self.parameters, strict=True):
            if name not in backup:
                backup[name] = torch.empty_like(parameter, requires_grad=False)
        return [backup[name] for name in self.names]

    def _require_unfinished(self) -> None:
        if self._finished:
            raise RuntimeError("passes.finish() must be the last call of a step: the ranks have already been reduced.")


@contextmanager
def _gradients_set_aside(parameters: list[nn.Parameter]) -> Iterator[None]:
    """Give `backward` empty slots. Unlike `autograd.grad`, it works with DDP and reentrant checkpointing."""
    accumulated = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in zip(parameters, accumulated, strict=True):
            parameter.grad = gradient
