"""How far a domain's features lie from the source domains'. It needs no labels."""

import math
from dataclasses import dataclass, replace

import numpy as np

FEWEST_IN_A_MEAN = 10
"""No stored statistic is of fewer rows, and nor is a difference of two."""
MOST_CLASSES = 20
NOISE_MARGIN = 1.5


@dataclass(frozen=True)
class FeatureProfile:
    """Features are measured from the mean of their predicted class, so that another class mix is no distance."""

    mean: list[float]
    class_means: dict[str, list[float]]
    """By the output's number."""
    scale: list[float]
    rows: int
    widest: float
    """The largest distance of one source domain from the others, without the part that is due to sampling."""
    fewest_rows: int = 0
    """In any of the means. It is 0 where a release before this key did not keep to `FEWEST_IN_A_MEAN`."""

    @classmethod
    def around(cls, features: np.ndarray, classes: np.ndarray) -> "FeatureProfile":
        """Of a single domain."""
        means = {str(each): rounded(features[classes == each].mean(axis=0)) for each in common_classes(classes)}
        unscaled = cls(rounded(features.mean(axis=0)), means, [1.0], len(features), 0.0, FEWEST_IN_A_MEAN)
        return replace(unscaled, scale=rounded(steady_scale(unscaled.residuals(features, classes))))

    @classmethod
    def of(cls, features: np.ndarray, classes: np.ndarray, domains: np.ndarray) -> "FeatureProfile | None":
        """None unless two domains have enough rows."""
        sides = [own for each in np.unique(domains) if (own := domains == each).sum() >= FEWEST_IN_A_MEAN]
        if len(sides) < 2:
            return None
        residuals = (profile := cls.around(features, classes)).residuals(features, classes)
        gaps = [np.mean((residuals[own].mean(axis=0) - residuals[~own].mean(axis=0)) ** 2) for own in sides]
        squares = [gap - 1 / own.sum() - 1 / (~own).sum() for gap, own in zip(gaps, sides, strict=True)]
        return replace(profile, widest=math.sqrt(max(0, *squares)))

    def residuals(self, features: np.ndarray, classes: np.ndarray) -> np.ndarray:
        return (features - np.array([self.class_means.get(str(each), self.mean) for each in classes])) / self.scale

    def distance_if_far(self, sum_of_residuals: np.ndarray, rows: int) -> float | None:
        """The root mean square over the features of the mean residual, if neither the sources nor chance explain it."""
        distance, noise = math.sqrt(np.mean((sum_of_residuals / rows) ** 2)), math.sqrt(1 / rows + 1 / self.rows)
        return distance if distance > math.hypot(self.widest, noise) + NOISE_MARGIN * noise else None


def common_classes(classes: np.ndarray) -> list[int]:
    """Those whose mean may be stored beside that of all rows, from which the mean of the remaining rows follows."""
    sizes = np.bincount(classes)
    order = np.argsort(-sizes, kind="stable")[:MOST_CLASSES].tolist()
    common = [each for each in order if sizes[each] >= FEWEST_IN_A_MEAN]
    return common[:-1] if 0 < len(classes) - sizes[common].sum() < FEWEST_IN_A_MEAN else common


def steady_scale(values: np.ndarray) -> np.ndarray:
    """Each column's SD, raised a little: a feature that is nearly constant in a sample may not be so elsewhere."""
    variances = values.var(axis=0)
    return np.sqrt(variances + 0.1 * variances.mean() + 1e-12)


def rounded(values: np.ndarray) -> list[float]:
    return [float(f"{each:.5g}") for each in values]
