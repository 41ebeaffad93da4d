"""`site_reference.json`: what a model needs at a new site, beside its weights. It holds no row of the data."""

import hashlib
import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from ..common.files import file_digest, read_json, write_json
from ..errors import require
from ..metrics.activations import BatchNormProfile
from ..metrics.coverage import covering_cuts
from ..metrics.distance import FeatureProfile

logger = logging.getLogger(__name__)

REFERENCE_FILE = "site_reference.json"
FORMAT_VERSION = 1
REQUIRED_KEYS = ("cuts", "calibrated_on", "features", "traits", "metric", "domains", "columns", "weights")
COVERAGES = (*(step / 100 for step in range(1, 100)), 0.995, 0.999)
Basis = Literal["left_out", "short_runs", "validation", "local"]
DOUBTS = {
    "validation": "The sets are calibrated on validation rows of the source domains, so at a new site they cover too "
    "little, often by far. `hf-dgsam fit` calibrates on left-out sites, and `hf-dgsam adapt` on local labels.",
    "short_runs": "The sets are calibrated on runs that were far shorter than the model's own, so their coverage is "
    "rough. A longer time_limit mends that, and so does `hf-dgsam adapt` with local labels.",
}


@dataclass(frozen=True)
class Reference:
    cuts: list[float | None] = field(default_factory=list)
    """For each of `COVERAGES`, the largest misfit that a set takes in. None where the rows were too few."""
    calibrated_on: Basis | None = None
    features: FeatureProfile | None = None
    traits: dict[str, list[float]] = field(default_factory=dict)
    """The lowest and the highest of the source domains' medians."""
    metric: str | None = None
    """What `fit` judged by."""
    domains: list[str] = field(default_factory=list)
    """Those that the model, or a local one that it started from, trained on."""
    columns: dict[str, str] = field(default_factory=dict)
    """What the training data called its columns, by role."""
    batchnorm: BatchNormProfile | None = None
    class_shares: dict[str, float] = field(default_factory=dict)
    """The mean over the source domains."""
    cuts_if_adapted: list[float | None] = field(default_factory=list)
    """Like `cuts`, of left-out sites after `adapt` without labels."""
    weights: str = ""
    """A digest. Beside other weights, the file counts as absent."""

    def calibrated(self, misfits: Sequence[np.ndarray], basis: Basis) -> "Reference":
        """`misfits` are by domain."""
        cuts = [cut if math.isfinite(cut) else None for cut in covering_cuts(misfits, COVERAGES)]
        return replace(self, cuts=cuts, calibrated_on=basis)

    def cut_for(self, coverage: float) -> float:
        """Warns if the sets are not to be trusted."""
        require_coverage(coverage)
        require(
            self.cuts,
            f"The model has no calibration for prediction sets: {REFERENCE_FILE} is missing, is of other weights, or "
            "was made without validation rows. Make the model with `hf-dgsam fit` or `hf-dgsam train`, or calibrate "
            "it on labelled rows with `hf-dgsam adapt`.",
        )
        if doubt := DOUBTS.get(str(self.calibrated_on)):
            logger.warning(doubt)
        cut = self.cuts[int(np.searchsorted(COVERAGES, coverage - 1e-9))]
        if cut is None:
            logger.warning("Too few rows calibrated the model for a coverage of %g, so nothing is ruled out.", coverage)
        return math.inf if cut is None else cut

    def without_names(self) -> "Reference":
        return replace(self, domains=[], columns={})


def require_coverage(coverage: float) -> None:
    require(
        0 < coverage <= COVERAGES[-1], f"coverage is a share of up to {COVERAGES[-1]}, such as 0.9, not {coverage}."
    )


def digest_of_weights(folder: Path) -> str:
    digests = (file_digest(path) for path in sorted(folder.glob("*.safetensors")))
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def write_reference(folder: Path, reference: Reference) -> None:
    """One that is not yet tied to any weights is tied to the folder's."""
    tied = replace(reference, weights=reference.weights or digest_of_weights(folder))
    write_json(folder / REFERENCE_FILE, {"format_version": FORMAT_VERSION, **asdict(tied)})


def read_reference(folder: Path, weights: Path | None = None) -> Reference | None:
    """None unless it belongs to the weights, which by default are in the same folder."""
    if not (path := folder / REFERENCE_FILE).is_file():
        return None
    stored = read_json(path, "Restore it, or delete it.", REQUIRED_KEYS, FORMAT_VERSION)
    if stored["weights"] != digest_of_weights(weights or folder):
        return None
    stored["features"] = stored["features"] and FeatureProfile(**stored["features"])
    stored["batchnorm"] = stored.get("batchnorm") and BatchNormProfile(**stored["batchnorm"])
    return Reference(**{key: stored[key] for key in vars(Reference()) if key in stored})
