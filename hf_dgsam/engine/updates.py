"""`GradientEngine`: turns what a step rule hands in for each micro-batch into one checked gradient per update.

Whether an update was finite is decided on the device. Where the optimizer can skip a bad one by itself, the host reads
that verdict one update later, when the device has plenty of work queued, and before the optimizer steps again.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.utils import get_total_norm

from ..common.types import Inputs
from ..errors import NonFiniteError
from ..models.forward import ModelRunner
from .batches import Batches, LossOfBatches
from .finiteness import NanTracker, Readback, can_skip_on_device
from .passes import Passes
from .reduction import Ranks
from .replay import Replayer
from .weights import Weights, gradients_set_aside, should_pool_gradients

# A scaler lowers its scale on each overflow, so after this many in a row the scale is not the cause.
MAX_OVERFLOWS_IN_A_ROW = 30
USUAL_OVERFLOWS = 3
"""After these, the scale falls sixteenfold each time. Large targets need it to fall by up to 2^60."""


@dataclass
class UnreadUpdate:
    number: int
    is_bad: Readback
    nan_tracker: NanTracker
    last_domains: list[int]
    if_finite: list[Callable[[], None]] = field(default_factory=list)


class GradientEngine:
    def __init__(
        self,
        accelerator: Accelerator,
        optimizer: torch.optim.Optimizer,
        runner: ModelRunner,
        objective: LossOfBatches,
        domains: list[str],
        seed: int,
        cuda_graphs: bool,
    ) -> None:
        self.accelerator, self.runner, self.objective, self.domains = accelerator, runner, objective, domains
        self._optimizer, self._seed = optimizer, seed
        self.weights = Weights(runner.model, cuda_graphs or should_pool_gradients(accelerator.device))
        self.reduced_by_ddp = self.weights.names
        self.replayer = Replayer(self.weights, objective) if cuda_graphs else None
        self.ranks = Ranks(accelerator)
        self.mean_over_ranks = self.ranks.mean
        self.nan_tracker = NanTracker()
        self.averages: dict[str, list[Tensor]] = {}
        """What `Passes.average` was given on this update, averaged over micro-batches and ranks."""
        self._log_sums: dict[str, tuple[Tensor | float, int]] = {}
        skips_by_itself = accelerator.scaler is not None or can_skip_on_device(optimizer)
        self._reads_late = skips_by_itself and Readback.can_lag(accelerator.device)
        self._unread: UnreadUpdate | None = None
        self._micro_batch = self._overflows_in_a_row = 0

    @property
    def update_skipped(self) -> bool:
        """Whether the latest update overflowed. This waits for the device, which `if_finite` does not."""
        self.settle()
        return self._overflows_in_a_row > 0

    def if_finite(self, action: Callable[[], None]) -> None:
        """Do this once the latest update is known to be finite, and before the weights change again."""
        if self._unread is not None:
            self._unread.if_finite.append(action)
        elif not self._overflows_in_a_row:
            action()

    def extra_gradient(
        self, micro_batches: Sequence[Batches], loss_of: Callable[[Batches], Tensor], parameters: Sequence[Tensor]
    ) -> list[Tensor | None] | None:
        """For a further update by a callback: unscaled, averaged over micro-batches and ranks, and None on overflow."""
        scale = self.loss_scale()
        with gradients_set_aside(list(dict.fromkeys([*parameters, *self.weights.parameters]))):
            with self.runner.statistics_paused(True):
                for batches in micro_batches:
                    loss = loss_of(replace(batches))  # a copy holds no outputs of an earlier call
                    (loss * scale / len(micro_batches)).backward()
                    self.runner.prefix_cache.clear()
            self.ranks.average_gradients(parameters)
            gradients = [None if each.grad is None else each.grad / scale for each in parameters]
        if get_total_norm([each for each in gradients if each is not None]).isfinite():
            return gradients
        if self.accelerator.scaler is None:
            raise NonFiniteError("The gradient of a method's further update is not finite. Lower learning_rate.")
        return None

    def extra_step(self, gradients: Mapping[Tensor, Tensor | None], max_norm: float) -> None:
        """One more step of the run's optimizer, on these parameters alone. The schedule does not advance."""
        with gradients_set_aside(self.weights.parameters):
            for parameter, gradient in gradients.items():
                # Fused optimizers need the parameter's own memory layout.
                parameter.grad = None if gradient is None else torch.empty_like(parameter).copy_(gradient)
            if max_norm > 0:
                nn.utils.clip_grad_norm_(gradients.keys(), max_norm)
            self._optimizer.step()

    @property
    def parameters(self) -> list[Tensor]:
        """Those that train now."""
        return self.weights.parameters

    def loss_scale(self) -> Tensor | float:
        scaler = self.accelerator.scaler
        return 1.0 if scaler is None else scaler.scale(torch.ones((), device=self.accelerator.device))

    def log(self, key: str, value: Tensor | float, *, latest: bool = False) -> None:
        """Add a value to the next log line, which shows the mean since the last one (or only the `latest`)."""
        # A plain number stays on the host, since copying it to the device would wait.
        value = value.detach().float() if isinstance(value, Tensor) else float(value)
        total, count = (0.0, 0) if latest else self._log_sums.get(key, (0.0, 0))
        self._log_sums[key] = (value + total, count + 1)

    def take_logs(self) -> dict[str, float]:
        self.settle()
        sums, self._log_sums = dict(sorted(self._log_sums.items())), {}
        if not sums:
            return {}
        means = [torch.as_tensor(total / count, device=self.accelerator.device) for total, count in sums.values()]
        return dict(zip(sums, self.ranks.mean(torch.stack(means)).tolist(), strict=True))

    def close(self) -> None:
        vars(self._optimizer).pop("found_inf", None)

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
    ) -> Iterator[Passes]:
        """Whatever happens in the block, the weights are afterwards what they were before it."""
        if self._micro_batch == 0:
            self.averages, self.nan_tracker = {}, NanTracker()
        self.weights.refresh()
        seed = (self._seed, update, self._micro_batch)
        batches = Batches(blocks, domains, update, micro_batches, self.ranks.mean, seed, self.runner, model)
        passes = Passes(self, batches, learning_rate_fraction)
        try:
            yield passes
        finally:
            passes.restore()
            self.runner.prefix_cache.clear()
        self._micro_batch += 1
        if self.accelerator.sync_gradients:
            self._micro_batch = 0
            self._finish_update(passes)

    def _finish_update(self, passes: Passes) -> None:
        parameters = passes.parameters
        if not passes.reduced:
            first = next((p.grad for p in parameters if p.grad is not None), None)
            if first is None:
                raise RuntimeError("The step rule gave no gradient. It must call passes.add() or passes.finish().")
            first.mul_(self.nan_tracker.one_or_nan())
            self.ranks.average_gradients(parameters)
        for tensors in self.averages.values():
            self.ranks.average_in_place(tensors)

        # The gradient is the same on every rank by now, so they all decide alike.
        gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
        is_bad = ~get_total_norm(gradients).isfinite()
        if self.accelerator.scaler is not None:
            gradients[0].masked_fill_(is_bad, torch.nan)  # the norm alone may have overflowed, unseen by the scaler
        elif self._reads_late:
            vars(self._optimizer)["found_inf"] = is_bad.float()
        self.settle()
        self._unread = UnreadUpdate(passes.update + 1, Readback(is_bad), self.nan_tracker, passes.last_domains)
        if not self._reads_late:
            self.settle()

    def settle(self) -> None:
        """Raise if the latest update was not finite. Whatever evaluates or saves must call this first."""
        update, self._unread = self._unread, None
        if update is None:
            return
        is_bad, scaled = update.is_bad.value(), self.accelerator.scaler is not None
        self._overflows_in_a_row = self._overflows_in_a_row + 1 if is_bad else 0
        if scaled:
            self.log("skipped_fraction", is_bad)
            self.accelerator.scaler.set_backoff_factor(1 / 16 if self._overflows_in_a_row > USUAL_OVERFLOWS else 0.5)
        if not is_bad:
            for action in update.if_finite:
                action()
        elif not scaled or self._overflows_in_a_row >= MAX_OVERFLOWS_IN_A_ROW:
            self.runner.model.zero_grad()
            raise NonFiniteError(
                f"The loss or its gradient is not finite at step {update.number}, on domain {self._culprit(update)}. "
                "The weights are those of the step before. Look for NaN in that domain's inputs and labels, "
                "or lower learning_rate or rho."
            )

    def _culprit(self, update: UnreadUpdate) -> str:
        suspects = torch.zeros(len(self.domains), device=self.accelerator.device)
        suspects[update.nan_tracker.first_bad_domains()] = 1
        domains = self.ranks.mean(suspects).nonzero().flatten().tolist() or update.last_domains
        return " or ".join(repr(self.domains[domain]) for domain in domains)
