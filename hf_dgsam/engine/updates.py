"""`GradientEngine`: turns what a step rule hands in for each micro-batch into one checked gradient per update."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.utils import get_total_norm

from ..errors import NonFiniteError
from ..models.forward import Task
from .batches import Batches, Inputs, LossOfBatches
from .finiteness import Witnesses
from .logs import RunningLogs
from .passes import Passes, Workspace
from .reduction import Ranks
from .weights import Weights

# A scaler halves its scale on each overflow, so after this many in a row the scale is not the cause.
MAX_OVERFLOWS_IN_A_ROW = 40


class GradientEngine:
    def __init__(self, accelerator: Accelerator, task: Task, objective: LossOfBatches, domains: list[str], seed: int):
        self.task, self.domains = task, domains
        self._accelerator, self._seed = accelerator, seed
        self.weights, ranks = Weights(task.model), Ranks(accelerator)
        logs = RunningLogs(ranks, accelerator.device)
        self._space = Workspace(accelerator, task, objective, domains, self.weights, ranks, logs, self.weights.names)
        self.log, self.take_logs = logs.add, logs.take
        self.update_skipped = False
        self._micro_batch = self._overflows_in_a_row = 0

    @property
    def averages(self) -> dict[str, list[Tensor]]:
        """What `Passes.average` was given on this update, averaged over micro-batches and ranks."""
        return self._space.averages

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
            self._space.averages, self._space.witnesses = {}, Witnesses()
        self.weights.refresh()
        seed = (self._seed, update, self._micro_batch)
        batches = Batches(blocks, domains, update, micro_batches, self._space.ranks.mean, seed, self.task, model)
        passes = Passes(self._space, batches, learning_rate_fraction)
        try:
            yield passes
        finally:
            passes.restore()
        self._micro_batch += 1
        if self._accelerator.sync_gradients:
            self._micro_batch = 0
            self._finish_update(passes)

    def _finish_update(self, passes: Passes) -> None:
        parameters = passes.parameters
        if not passes.reduced:
            if all(parameter.grad is None for parameter in parameters):
                raise RuntimeError("The step rule gave no gradient. It must call passes.add() or passes.finish().")
            next(p.grad for p in parameters if p.grad is not None).mul_(self._space.witnesses.one_or_nan())
            self._space.ranks.average_gradients(parameters)
        for tensors in self.averages.values():
            self._space.ranks.average_in_place(tensors)

        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        # The gradient is the same on every rank by now, so they all decide alike.
        self.update_skipped = not get_total_norm(gradients).isfinite().item()
        self._overflows_in_a_row = self._overflows_in_a_row + 1 if self.update_skipped else 0
        if self._accelerator.scaler is not None:
            self.log("skipped_fraction", float(self.update_skipped))
        if not self.update_skipped:
            return
        if self._accelerator.scaler is not None and self._overflows_in_a_row < MAX_OVERFLOWS_IN_A_ROW:
            gradients[0].fill_(torch.nan)  # the norm alone may have overflowed, which the scaler would not see
            return
        for parameter in parameters:
            parameter.grad = None
        raise NonFiniteError(
            f"The loss or its gradient is not finite at step {passes.update + 1}, on domain {self._culprit(passes)}. "
            "The weights are those of the step before. Look for NaN in that domain's inputs and labels, "
            "or lower learning_rate or rho."
        )

    def _culprit(self, passes: Passes) -> str:
        suspects = torch.zeros(len(self.domains), device=self._accelerator.device)
        suspects[self._space.witnesses.first_suspects()] = 1
        domains = self._space.ranks.mean(suspects).nonzero().flatten().tolist() or passes.last_domains
        return " or ".join(repr(self.domains[domain]) for domain in domains)
