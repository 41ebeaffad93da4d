"""`measure_sharpness`, and its report."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import SupportsFloat

import numpy as np
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..common.types import Json
from ..data.batching.collate import RowReader
from ..data.batching.prepare import reader_for_scoring
from ..data.tables.rows import Rows, RowsByDomain
from ..errors import require
from ..modalities.base import Collator
from ..models.processors import Processor
from .estimators import dot, lanczos, worst_offset
from .landscape import Landscape

MEASURES = ("zeroth_order", "hessian_trace", "top_eigenvalue")
ASCENT, TRACE, SPECTRUM = 1, 2, 3


@dataclass
class Sharpness:
    loss: float
    zeroth_order: float
    hessian_trace: float
    hessian_trace_error: float
    top_eigenvalue: float
    eigenvalues: list[float] = field(repr=False)
    """With `weights`, the spectral density as point masses that sum to 1."""
    weights: list[float] = field(repr=False)


@dataclass
class SharpnessReport:
    domains: dict[str, Sharpness]
    aggregated: Sharpness
    settings: Json

    @property
    def mean(self) -> dict[str, float]:
        return self._across_domains(np.mean)

    @property
    def std(self) -> dict[str, float]:
        """The population SD across domains."""
        return self._across_domains(np.std)

    def _across_domains(self, statistic: Callable[[list[float]], SupportsFloat]) -> dict[str, float]:
        return {name: float(statistic([getattr(each, name) for each in self.domains.values()])) for name in MEASURES}

    def to_dict(self) -> Json:
        return {**asdict(self), "mean": self.mean, "std": self.std}


def measure_sharpness(
    model: nn.Module,
    dataset: RowsByDomain,
    *,
    rho: float = 0.05,
    domain_column: str = "domain",
    max_rows: int = 512,
    batch_size: int = 32,
    probes: int = 32,
    lanczos_steps: int = 30,
    spectrum_probes: int = 1,
    ascent_steps: int = 20,
    seed: int = 0,
    processing_class: Processor | None = None,
    data_collator: Collator | None = None,
    compute_loss_func: Callable[..., Tensor] | None = None,
    progress: bool = True,
) -> SharpnessReport:
    """The sharpness of the loss in each domain, and of its unweighted mean over them. The model is not changed.

    Args:
        model: Its weights must be float32 or float64.
        dataset: A data set with a domain column, or a dictionary of data sets by domain.
        rho: The radius for zeroth-order sharpness.
        domain_column: The column of each row's domain.
        max_rows: Rows sampled, once, from each domain.
        batch_size: Rows per pass. It changes only the time and the memory.
        probes: Random vectors for the Hessian's trace.
        lanczos_steps: Iterations for the top eigenvalue and the density.
        spectrum_probes: Random starts for those iterations.
        ascent_steps: Steps of projected ascent, which estimate zeroth-order sharpness.
        seed: It decides the sample of rows, and every random vector.
        processing_class: As for `DGTrainer`.
        data_collator: As for `DGTrainer`.
        compute_loss_func: As for `DGTrainer`.
        progress: Whether to show a progress bar.

    Returns:
        A report with the measures by domain (`domains`) and of the domains' mean loss (`aggregated`), and their `mean`
            and `std` across domains.

    Example:
        ```python
        report = measure_sharpness(trainer.model, splits["train"], max_rows=128)
        print(report.mean["zeroth_order"], report.aggregated.zeroth_order)
        ```
    """

    def reader_for(rows: Rows) -> RowReader:
        return reader_for_scoring(model, rows, domain_column, processing_class, data_collator)

    landscape = Landscape(model, dataset, reader_for, max_rows, batch_size, seed, domain_column, compute_loss_func)
    return measure_landscape(landscape, rho, probes, lanczos_steps, spectrum_probes, ascent_steps, progress)


def measure_landscape(
    landscape: Landscape,
    rho: float,
    probes: int,
    lanczos_steps: int,
    spectrum_probes: int,
    ascent_steps: int,
    progress: bool,
) -> SharpnessReport:
    require(0 <= rho < math.inf, f"rho must be 0 or more, not {rho}.")
    counts = {"probes": probes, "lanczos_steps": lanczos_steps, "spectrum_probes": spectrum_probes}
    require(min(*counts.values(), ascent_steps) >= 1, "The numbers of probes and steps must be 1 or more.")
    domains = landscape.domains
    passes = len(domains) * (probes + 2 * (lanczos_steps * spectrum_probes + ascent_steps + 2))
    with tqdm(total=passes, desc="Measuring sharpness", unit="pass", disable=not progress, leave=False) as bar:

        def hessian_times(names: list[str], vector: Tensor) -> Tensor:
            bar.update(len(names))
            return landscape.hessian_times(names, vector)

        def loss_and_gradient(names: list[str], offset: Tensor) -> tuple[float, Tensor]:
            bar.update(len(names))
            return landscape.loss_and_gradient(names, offset)

        def measure(names: list[str], traces: np.ndarray) -> tuple[Sharpness, Tensor]:
            times = partial(hessian_times, names)
            runs = [lanczos(times, landscape.random(SPECTRUM, run), lanczos_steps) for run in range(spectrum_probes)]
            values, weights = (np.concatenate(part) for part in zip(*runs, strict=True))
            rise, offset = worst_offset(partial(loss_and_gradient, names), landscape.random(ASCENT), rho, ascent_steps)
            trace = float(traces.mean())
            error = float(traces.std(ddof=1)) / math.sqrt(probes) if probes > 1 else math.nan
            density = values.tolist(), (weights / spectrum_probes).tolist()
            return Sharpness(landscape.loss(names), rise, trace, error, float(values.max()), *density), offset

        # Every domain gets the same probes, so their mean is the estimate for the aggregated loss.
        traces = np.zeros((len(domains), probes))
        for probe in range(probes):
            signs = landscape.random(TRACE, probe).sign_()
            traces[:, probe] = [dot(signs, hessian_times([domain], signs)) for domain in domains]
        aggregated, pooled_offset = measure(domains, traces.mean(axis=0))
        by_domain = {}
        for domain, own_traces in zip(domains, traces, strict=True):
            by_domain[domain] = own = measure([domain], own_traces)[0]
            # The pooled loss's worst point is a candidate for each domain too.
            own.zeroth_order = max(own.zeroth_order, landscape.loss([domain], pooled_offset) - own.loss)

    rows = {domain: landscape.rows(domain) for domain in domains}
    settings: Json = {"rho": rho, **counts, "ascent_steps": ascent_steps, "seed": landscape.seed, "rows": rows}
    return SharpnessReport(by_domain, aggregated, settings)
