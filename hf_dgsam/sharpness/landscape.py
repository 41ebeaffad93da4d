"""A model's loss in each domain, as a function of an offset from its weights. The model is never written to."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..common.compat import without_accelerates_autocast
from ..common.memory import is_out_of_memory
from ..common.randomness import forked_random
from ..data.batching.collate import RowReader
from ..data.batching.loaders import chunks
from ..data.tables.columns import read_domains
from ..data.tables.rows import Rows, RowsByDomain
from ..errors import NonFiniteError, UsageError, require
from ..models.batchnorm import evaluation_mode
from ..models.forward import ignores_problem_type, takes_labels
from ..models.labels import label_names, require_same_numbering
from ..tasks import class_names, declared_task
from ..tasks.setup import usual_loss


class Landscape:
    """The loss, gradient and Hessian products of a mean over domains. Vectors are flat, over trainable parameters."""

    def __init__(
        self,
        model: nn.Module,
        dataset: RowsByDomain,
        reader_for: Callable[[Rows], RowReader],
        max_rows: int,
        batch_size: int,
        seed: int,
        domain_column: str = "domain",
        compute_loss_func: Callable[..., Tensor] | None = None,
    ) -> None:
        require(min(max_rows, batch_size) > 0, "max_rows and batch_size must be above 0.")
        require(seed >= 0, "seed must be 0 or more.")
        self.model, self.seed, self._loss_func = model, seed, compute_loss_func
        first = next(iter(dataset.values()), None) if isinstance(dataset, Mapping) else dataset
        self._task = declared_task(first, getattr(model, "config", None))
        self._takes_labels = takes_labels(model) and not ignores_problem_type(model) and self._task.is_built_in
        self.parameters = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
        require(
            self.parameters, "No parameter requires a gradient, so there is no direction to measure. Unfreeze some."
        )
        require(
            all(p.dtype in (torch.float32, torch.float64) for p in self.parameters.values()),
            "Half-precision weights round a perturbation away. Call model.float() first.",
        )
        self.weights = torch.cat([parameter.flatten() for parameter in self.parameters.values()])

        self._batches: dict[str, tuple[RowReader, list[list[int]]]] = {}
        for name, part in dataset.items() if isinstance(dataset, Mapping) else [(None, dataset)]:
            subject = "The data set" if name is None else f"The domain {name!r}"
            require(len(part), f"{subject} has no rows to measure on. Leave it out.")
            require_same_numbering(label_names(model), class_names(part))
            reader = reader_for(part)
            by_domain = read_domains(part, domain_column).rows() if name is None else {name: np.arange(len(part))}
            for domain, rows in by_domain.items():
                sample = np.sort(np.random.default_rng(seed).permutation(rows)[:max_rows])
                self._batches[str(domain)] = (reader, chunks(sample, batch_size))
        require(self._batches, "There is no domain to measure.")
        self.domains = list(self._batches)

    def rows(self, domain: str) -> int:
        return sum(map(len, self._batches[domain][1]))

    def random(self, *stream: int) -> Tensor:
        """A standard normal vector that depends only on the seed and `stream`."""
        state = np.random.SeedSequence([self.seed, len(stream), *stream]).generate_state(1)
        return torch.randn(len(self.weights), generator=torch.Generator().manual_seed(int(state[0]))).to(self.weights)

    def split(self, vector: Tensor) -> dict[str, Tensor]:
        pieces = vector.split([parameter.numel() for parameter in self.parameters.values()])
        return {name: piece.view(p.shape) for (name, p), piece in zip(self.parameters.items(), pieces, strict=True)}

    def loss(self, domains: Sequence[str], offset: Tensor | float = 0.0) -> float:
        with self._measuring(gradients=False):
            return sum(loss.item() * share for loss, share in self._losses(domains, self.weights + offset))

    def loss_and_gradient(self, domains: Sequence[str], offset: Tensor | float = 0.0) -> tuple[float, Tensor]:
        total = 0.0
        with self._measuring(gradients=True):
            point = (self.weights + offset).requires_grad_()
            for loss, share in self._losses(domains, point):
                (loss * share).backward()
                total += loss.item() * share
        return total, _finite_gradient(point, domains)

    def hessian_times(self, domains: Sequence[str], vector: Tensor) -> Tensor:
        with self._measuring(gradients=True):
            point = self.weights.detach().requires_grad_()
            for loss, share in self._losses(domains, point):
                try:
                    (gradient,) = torch.autograd.grad(loss * share, point, create_graph=True)
                    if gradient.requires_grad:
                        # Not autograd.grad, which would silently skip an operation that has no second derivative.
                        gradient.backward(vector)
                except RuntimeError as error:
                    if is_out_of_memory(error):
                        raise
                    raise UsageError(
                        f"Found no second derivative of this model ({error}). Measure it without torch.compile, fused "
                        'kernels or custom autograd functions; for Transformers, attn_implementation="eager".'
                    ) from error
        return _finite_gradient(point, domains)

    def _losses(self, domains: Sequence[str], point: Tensor) -> Iterator[tuple[Tensor, float]]:
        """Each batch's loss, and its share in the mean over `domains`."""
        for domain in domains:
            reader, batches = self._batches[domain]
            for rows in batches:
                with forked_random(seed=self.seed + rows[0]):  # a random transform must give one fixed sample
                    inputs = send_to_device(dict(reader.read_finished(rows)), point.device)
                labels = inputs.pop("labels", None) if self._loss_func or not self._takes_labels else None
                outputs = torch.func.functional_call(self.model, self.split(point), kwargs=inputs)
                if self._loss_func:
                    loss = self._loss_func(outputs, labels, num_items_in_batch=len(rows))
                elif labels is not None:
                    loss = usual_loss(self._task, outputs, labels)
                else:
                    loss = _own_loss(outputs)
                if not loss.isfinite():
                    raise NonFiniteError(
                        f"The loss is not finite in domain {domain!r}. Look for NaN in its rows and in the "
                        "weights, or lower rho."
                    )
                yield loss, len(rows) / self.rows(domain) / len(domains)

    @contextmanager
    def _measuring(self, gradients: bool) -> Iterator[None]:
        with (
            without_accelerates_autocast(self.model),
            evaluation_mode(self.model),
            sdpa_kernel(SDPBackend.MATH),  # fused attention kernels have no second derivative
            torch.set_grad_enabled(gradients),
        ):
            yield


def _own_loss(outputs: object) -> Tensor:
    if isinstance(outputs, Mapping):
        loss: object = outputs.get("loss")
    else:
        loss = outputs[0] if isinstance(outputs, tuple | list) else outputs
    if not isinstance(loss, Tensor) or loss.ndim:
        raise UsageError("The model returned no loss. Give the data its labels, or pass compute_loss_func.")
    return loss


def _finite_gradient(point: Tensor, domains: Sequence[str]) -> Tensor:
    if point.grad is None:
        return torch.zeros_like(point, requires_grad=False)
    if not point.grad.isfinite().all():
        raise NonFiniteError(
            f"A derivative of the loss is not finite in {list(domains)}. Look for a kink or an overflow in the model."
        )
    return point.grad
