"""`site_reference.json`: what a model needs at a new site, beside its weights. It holds statistics, and no row."""

import hashlib
import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from ..common.files import file_digest, read_json, write_json
from ..errors import UsageError, require
from ..metrics.activations import BatchNormProfile
from ..metrics.coverage import covering_cuts
from ..metrics.distance import FeatureProfile

logger = logging.getLogger(__name__)

REFERENCE_FILE = "site_reference.json"
FORMAT_VERSION = 1
REQUIRED_KEYS = ("cuts", "calibrated_on", "features", "traits", "domains", "weights")
COVERAGES = (*(step / 100 for step in range(1, 100)), 0.995, 0.999)
Basis = Literal["left_out", "short_runs", "validation", "local"]


@dataclass(frozen=True)
class Reference:
    cuts: list[float | None] = field(default_factory=list)
    """For each of `COVERAGES`, the largest nonconformity score that a set takes in. None if the rows were too few."""
    calibrated_on: Basis | None = None
    features: FeatureProfile | None = None
    traits: dict[str, list[float]] = field(default_factory=dict)
    """The lowest and the highest of the source domains' medians."""
    domains: list[str] = field(default_factory=list)
    """Those that the model, or a local one that it started from, trained on."""
    batchnorm: BatchNormProfile | None = None
    class_shares: dict[str, float] = field(default_factory=dict)
    """The mean over the source domains."""
    cuts_if_adapted: list[float | None] = field(default_factory=list)
    """Like `cuts`, of left-out sites after `adapt` without labels."""
    local_sites: list[str] = field(default_factory=list)
    """Those whose labels calibrated it, if the rows named them."""
    weights: str = ""
    """A digest. Beside other weights, the file counts as absent."""

    def calibrated(self, nonconformity: Sequence[np.ndarray], basis: Basis) -> "Reference":
        """`nonconformity` are by domain."""
        return replace(self, cuts=stored_cuts(covering_cuts(nonconformity, COVERAGES)), calibrated_on=basis)

    def why_no_sets(self, at_source_sites: bool = False) -> str:
        """Empty if the cuts can be trusted."""
        if not self.cuts:
            return (
                f"The model has no calibration for prediction sets: {REFERENCE_FILE} is missing, is of other weights, "
                "or was made with no rows to calibrate on. Give `hf-dgsam fit` time for an estimate, or calibrate on "
                "labelled rows with `hf-dgsam adapt`."
            )
        if self.calibrated_on == "validation" and not at_source_sites:
            return (
                "The model's sets are calibrated on the sites that it trained on, and would cover too little "
                "elsewhere. `hf-dgsam fit` calibrates on left-out sites, and `hf-dgsam adapt` on local labels."
            )
        if self.calibrated_on == "short_runs":
            return (
                "The model's sets are calibrated on runs far shorter than its own, and may cover too little. "
                "Fit it anew, or calibrate on local labels with `hf-dgsam adapt`."
            )
        return ""

    def cut_for(self, coverage: float, at_source_sites: bool) -> float:
        require_coverage(coverage)
        if refusal := self.why_no_sets(at_source_sites):
            raise UsageError(refusal)
        cut = self.cuts[int(np.searchsorted(COVERAGES, coverage - 1e-9))]
        if cut is None:
            logger.warning("Too few rows calibrated the model for a coverage of %g, so nothing is ruled out.", coverage)
        return math.inf if cut is None else cut


def stored_cuts(cuts: Iterable[float]) -> list[float | None]:
    return [float(cut) if math.isfinite(cut) else None for cut in cuts]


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
