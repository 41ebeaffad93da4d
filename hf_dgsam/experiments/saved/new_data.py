"""Whether rows without labels differ from a model's source domains. It never guesses a score."""

from collections.abc import Iterator

import datasets
import numpy as np

from ...errors import first_few
from ...evaluation.head_inputs import Seen
from ...results.reference import Reference
from ...tables.columns import Domains, domains_or_one
from ..run.profile import typical_traits

PLAIN_FACTOR = 1.5
"""A median differs plainly if it is this many times the sources' highest, or the lowest is this many times it."""


class NewDataCheck:
    """It is shown each batch, and keeps only sums."""

    def __init__(self, reference: Reference, dataset: datasets.Dataset) -> None:
        self._reference, self._dataset = reference, dataset
        has_domains = hasattr(dataset.features.get("domain"), "names")  # else they could not be read
        self._domains = domains_or_one(dataset, "domain") if has_domains else Domains([""], np.zeros(len(dataset), int))
        self._sums = np.zeros((len(self._domains.names), len(reference.features.mean) if reference.features else 0))

    def add(self, seen: Seen) -> None:
        if (profile := self._reference.features) and seen.features is not None:
            np.add.at(self._sums, self._domains.ids[seen.rows], profile.residuals(seen.features, seen.classes))

    def warnings(self) -> Iterator[str]:
        profile, far, plain = self._reference.features, [], dict[str, list[str]]()
        for (name, rows), sums in zip(self._domains.rows().items(), self._sums, strict=True):
            where = f" in {name}" * (len(self._sums) > 1)
            if profile and (distance := profile.distance_if_far(sums, len(rows))):
                far.append(f"{distance:.2f}{where}")
            for trait, value in typical_traits(self._dataset, rows).items():
                low, high = self._reference.traits.get(trait, (value, value))
                if not low / PLAIN_FACTOR <= value <= high * PLAIN_FACTOR:
                    plain.setdefault(trait, []).append(f"{value:g}{where}")
        for trait, found in plain.items():
            known = " to ".join(dict.fromkeys(f"{each:g}" for each in self._reference.traits[trait]))
            yield f"The typical {trait} differs: {first_few(found, 5)}, against {known} in the source domains."
        if profile and far:
            yield (
                "These rows lie further from the source domains than those lie from each other: the distance of their "
                f"features is {first_few(far, 5)}, against at most {profile.widest:.2f}. The model's scores may not "
                "hold here. Label 30 rows or more, and run `hf-dgsam adapt`, which also measures the score."
            )
