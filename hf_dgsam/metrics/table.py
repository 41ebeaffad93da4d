"""Every metric that the package knows, with its direction, range and unit."""

import enum
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ..common.formatting import number, percent

RECALL = "recall_"
"""Followed by a class's name."""
ERROR_WORDS = re.compile(
    r"\w*(loss|error)|err|[rn]{0,2}ms[el]e?|(med|n)?mae|[sw]?mape|nll|[em]ce|brier|[wctpe]er|perplexity|ppl|entropy|std|"
    r"distance|hausdorff|hd|divergence|deviance|fid|lpips|f[pn]r|cost|runtime|latency"
)
SCORE_WORDS = re.compile(
    r"acc(uracy)?|f\d+|fbeta|precision|recall|sensitivity|specificity|[pn]pv|t[pn]r|auc|auroc|auprc|m?ap|m?iou|dice|"
    r"jaccard|r2|\w*(bleu|rouge|pearson|spearman|corr)\w*|chrf|meteor|kappa|mcc|match|em|ndcg|mrr|psnr|ssim"
)


class Scale(enum.Enum):
    """A metric's range, which decides how its approximate intervals are made."""

    SHARE = "from 0 to 1"
    POSITIVE = "from 0 up"
    CORRELATION = "from -1 to 1"


class Role(enum.Flag):
    """What a metric is the default for. Of those that a run has, the first in the table counts."""

    NONE = 0
    CHOOSES = enum.auto()
    """Choosing a checkpoint or a trial."""
    REPORTS = enum.auto()
    """The table of a sweep."""
    RANKS = enum.auto()
    """Ranking the domains in a table of scores, and showing an interval there."""
    ALL = CHOOSES | REPORTS | RANKS


@dataclass(frozen=True)
class Metric:
    """A score's name and properties. A `Task` computes its value.

    Args:
        name: As in the keys `eval_<domain>_<name>`.
        meaning: One plain sentence.
        lower_is_better: The direction, which decides the worst domain and the best checkpoint.
        scale: The range of its values.
        roles: What it is the default for.
        is_percent: Whether tables show it in percent.
        averages_classes: Whether a rare class counts like a common one, and so makes the score less certain.
        title: Its name in a plot's title, if that is not `name`.

    Example:
        `Metric("mae", "The mean absolute error.", lower_is_better=True, scale=Scale.POSITIVE, roles=Role.ALL)`
    """

    name: str
    meaning: str = ""
    lower_is_better: bool = False
    scale: Scale = Scale.SHARE
    roles: Role = Role.NONE
    is_percent: bool = False
    averages_classes: bool = False
    title: str = ""

    @property
    def sign(self) -> int:
        """The factor that makes higher better."""
        return -1 if self.lower_is_better else 1

    @property
    def words(self) -> str:
        """Its name in a sentence."""
        return self.title or self.name.replace("_", " ").replace("f1", "F1")

    def show(self, value: float | None) -> str:
        """The value with its unit."""
        if value is None or math.isnan(value) or (self.scale is Scale.POSITIVE and not self.is_percent):
            return number(value)
        return f"{percent(value)}%" if self.is_percent else f"{value:.3f}"

    def show_change(self, value: float) -> str:
        """A difference, with its sign. For a percentage, in points."""
        return "n/a" if math.isnan(value) else f"{100 * value:+.1f}" if self.is_percent else f"{value:+.3g}"


MICRO_F1 = Metric("micro_f1", "F1 over all pairs of row and label.", roles=Role.CHOOSES | Role.REPORTS, is_percent=True)
ENTITY_F1 = Metric(
    "entity_f1",
    "F1 over entities, which count only if their kind and all their words are right.",
    roles=Role.ALL,
    is_percent=True,
)
ACCURACY = Metric(
    "accuracy", "The share of rows that are wholly right or, for tags, of words.", roles=Role.ALL, is_percent=True
)
BALANCED_ACCURACY = Metric(
    "balanced_accuracy", "The mean recall of the classes.", is_percent=True, averages_classes=True
)
MACRO_F1 = Metric("macro_f1", "The mean F1 of the classes.", is_percent=True, averages_classes=True)
AUROC = Metric("auroc", "How often a positive row outranks a negative one.", averages_classes=True, title="AUROC")
AVERAGE_PRECISION = Metric("average_precision", "The area under the precision-recall curve.", averages_classes=True)
SENSITIVITY = Metric("sensitivity", "The share of the positive rows that are found.", is_percent=True)
SPECIFICITY = Metric("specificity", "The share of the negative rows that are called negative.", is_percent=True)
PRECISION = Metric("precision", "The share of the rows called positive that are so.", is_percent=True)
ECE = Metric("ece", "The mean gap between confidence and accuracy.", True, title="calibration error")
MSE = Metric(
    "mse", "The mean squared error.", True, Scale.POSITIVE, Role.CHOOSES | Role.RANKS, title="mean squared error"
)
PEARSON = Metric(
    "pearson", "The correlation with the target.", False, Scale.CORRELATION, Role.REPORTS, title="correlation"
)
MAP = Metric("map", "COCO's mean average precision, at overlaps of 0.5 to 0.95.", roles=Role.CHOOSES | Role.REPORTS)
MAP_50 = Metric("map_50", "The mean average precision at an overlap of 0.5.")
MAP_75 = Metric("map_75", "The mean average precision at an overlap of 0.75.")
DETECTION_ACCURACY = Metric("detection_accuracy", "Boxes found, among those found, missed or false.", is_percent=True)
IOU = Metric(
    "iou",
    "The pixels that a class has in both masks over those that it has in either; the mean of the classes.",
    roles=Role.ALL,
    title="IoU",
)
DICE = Metric("dice", "F1 over each class's pixels; the mean of the classes.", title="Dice")
EXACT_MATCH = Metric("exact_match", "The share of generated texts that equal their target.")
ROUGE_L = Metric("rouge_l", "The F1 of the longest common subsequence of words.")
LOSS = Metric("loss", "The model's loss.", True, Scale.POSITIVE)

METRICS = {each.name: each for each in tuple(globals().values()) if isinstance(each, Metric)}
"""In the order above. A task of the user's adds its own."""
BUILT_IN_METRICS = frozenset(METRICS)
OPERATING_POINT = (SENSITIVITY.name, SPECIFICITY.name, PRECISION.name)
"""Of two classes, at the threshold in use."""


def known_to_be_error(key: str) -> bool | None:
    """Whether lower is better for a metric, or for a flat key such as `eval_york_mse`. None if nothing says."""
    if RECALL in key and not key.endswith("_std"):
        return False
    if listed := [each for name, each in METRICS.items() if f"_{key}".endswith(f"_{name}")]:
        return max(listed, key=lambda each: len(each.name)).lower_is_better and "neg" not in key.split("_")
    words = re.findall(r"[a-z0-9]+", key.lower())
    for word in reversed(words):  # a domain's name comes first, and may be any word
        if SCORE_WORDS.fullmatch(word):
            return False
        if ERROR_WORDS.fullmatch(word.rstrip("0123456789")):
            return "neg" not in words  # as scikit-learn negates them
    return None


def metric_named(name: str, stated: Mapping[str, bool] | None = None) -> Metric:
    """Outside the table, the direction is what the user has `stated`, or else follows from the name."""
    return METRICS.get(name) or Metric(name, lower_is_better=(stated or {}).get(name, bool(known_to_be_error(name))))


def default_metric(available: Collection[str], role: Role = Role.CHOOSES) -> str:
    return next((name for name, each in METRICS.items() if role in each.roles and name in available), LOSS.name)
