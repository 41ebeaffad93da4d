"""Whether rows without labels differ from a model's source domains. It never guesses a score."""

import logging
from collections import Counter
from collections.abc import Iterator

import datasets
import numpy as np

from ..common.types import Row
from ..data.tables.columns import Domains, domains_or_one
from ..engine.evaluation.head_inputs import Seen
from ..engine.evaluation.site_statistics import FEWEST_ROWS, describes, watching_batchnorm
from ..errors import first_few
from ..metrics.activations import FAR
from ..tasks.classes import RowClasses
from ..tasks.classification import Classification
from ..tasks.label_cells import SEPARATOR
from ..trainer.profile import typical_traits
from .model import SavedModel

logger = logging.getLogger(__name__)

PLAIN_FACTOR = 1.5
"""A median differs plainly if it is this many times the sources' highest, or the lowest is this many times it."""


def sites_of(dataset: datasets.Dataset) -> Domains:
    """One, if the rows name none that could be read."""
    has_domains = hasattr(dataset.features.get("domain"), "names")
    return domains_or_one(dataset, "domain") if has_domains else Domains([""], np.zeros(len(dataset), int))


class NewDataCheck:
    """It predicts the rows, and keeps only sums of what it sees."""

    def __init__(self, saved: SavedModel, dataset: datasets.Dataset) -> None:
        self.saved, self.dataset, self._sites = saved, dataset, sites_of(dataset)
        features, batchnorm = saved.reference.features, saved.reference.batchnorm
        self._batchnorm = batchnorm if describes(batchnorm, saved.model) else None
        self._residuals, self._activations = (
            np.zeros((len(self._sites.names), len(each.mean) if each else 0)) for each in (features, self._batchnorm)
        )
        self._predicted: Counter[str] = Counter()
        self._answered = 0

    def predict(self, batch_size: int, coverage: float | None, warns: bool = True) -> Iterator[Row]:
        """After the last row, it warns if the rows are unlike the model's source domains."""
        saved = self.saved
        with watching_batchnorm(saved.model) as take_activations:

            def add(seen: Seen) -> None:
                sites, means = self._sites.ids[seen.rows], take_activations()[0]
                if (profile := saved.reference.features) and seen.features is not None:
                    np.add.at(self._residuals, sites, profile.residuals(seen.features, seen.classes))
                if self._batchnorm and len(means) >= len(sites):
                    np.add.at(self._activations, sites, means[-len(sites) :])

            for record in saved.predict(self.dataset, batch_size, coverage, add):
                if isinstance(saved.task, RowClasses) and (name := record["prediction"]):
                    self._predicted.update([name] if isinstance(saved.task, Classification) else name.split(SEPARATOR))
                self._answered += record["prediction"] is not None
                yield record
        for warning in self._warnings() if warns else ():
            logger.warning(warning)

    def class_mix(self) -> dict[str, tuple[float, float]]:
        """Each class's share of the predictions, and of an average source site's labels."""
        shares = self.saved.reference.class_shares
        return {name: (self._predicted[name] / max(1, self._answered), share) for name, share in shares.items()}

    def _warnings(self) -> Iterator[str]:
        reference, far, adaptable, plain = self.saved.reference, [], [], dict[str, list[str]]()
        for place, (name, rows) in enumerate(self._sites.rows().items()):
            where, count = f" in {name}" if len(self._sites.names) > 1 else "", len(rows)
            if self._batchnorm and count >= FEWEST_ROWS and not self.saved.has_trained_on([name]):
                distance = self._batchnorm.distance(self._activations[place] / count, count)
                adaptable += [f"{distance:.2f}{where}"] if distance >= FAR else []
            if reference.features and (further := reference.features.distance_if_far(self._residuals[place], count)):
                far.append(f"{further:.2f}{where}")
            for trait, value in typical_traits(self.dataset, rows).items():
                low, high = reference.traits.get(trait, (value, value))
                if not low / PLAIN_FACTOR <= value <= high * PLAIN_FACTOR:
                    plain.setdefault(trait, []).append(f"{value:g}{where}")
        for trait, found in plain.items():
            known = " to ".join(dict.fromkeys(f"{each:g}" for each in reference.traits[trait]))
            yield f"The typical {trait} differs: {first_few(found, 5)}, against {known} in the source domains."
        if adaptable:
            yield (
                f"These rows lie far from the source domains: their distance is {first_few(adaptable, 5)}, and "
                f"{FAR} is far. The model's scores may not hold here. Run `hf-dgsam adapt` on them; it needs no labels."
            )
        elif reference.features and far:
            yield (
                "These rows lie further from the source domains than those lie from each other: the distance of their "
                f"features is {first_few(far, 5)}, against at most {reference.features.widest:.2f}. The model's "
                "scores may not hold here. Label 30 rows or more, and run `hf-dgsam adapt`, which measures it too."
            )
