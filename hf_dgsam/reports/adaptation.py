"""`adapt.json` in words: for the terminal, and for the adapted model's card."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from huggingface_hub import ModelCardData

from ..common.formatting import markdown_text, percent
from ..common.recipe_files import dump_yaml
from ..common.types import Json
from ..common.version import SIGNATURE, VERSION
from ..engine.evaluation.site_statistics import FEWEST_ROWS, LEAST_DIVERSITY
from ..errors import first_few
from ..metrics.activations import FAR
from ..metrics.table import metric_named
from .grid import Grid

Adaptation = Json
"""The content of `adapt.json`."""

NEEDS_LABELS = {
    "no_batchnorm": "This model has no BatchNorm, so adapting it needs labels.",
    "no_profile": "This model has no measurements of its source sites, which `fit` and `train` store if they have "
    f"{FEWEST_ROWS} rows. Without them, adapting needs labels.",
    "several_sites": "The rows are of several sites, which share no statistics. Choose one with --domains.",
}
"""The outcomes of `SiteStatistics` that say nothing about the site."""


def without_labels(statistics: Mapping[str, object]) -> Adaptation:
    unknown = dict.fromkeys(("metric", "before", "after", "intervals", "gain", "gain_interval", "penalty", "set_size"))
    empty = {"rows": 0, "is_weighted": False, "recall": {}, "missing_classes": [], "operating_points": {}}
    return {"statistics": dict(statistics), "changed": statistics["outcome"] == "adapted", **unknown, **empty}


def _describe_statistics(found: Json) -> Iterator[str]:
    outcome, rows = found["outcome"], found["rows"]
    if outcome == "few_rows":
        yield f"BatchNorm was left as it is: {rows} rows are too few for a site's statistics, which need {FEWEST_ROWS}."
    if found["distance"] is None:
        return
    distance = f"its distance from the source sites is {found['distance']:.2f}, where {FAR} is far"
    if outcome == "near":
        yield f"BatchNorm was left as it is. The site is near, or differs only in its mix of classes: {distance}."
    elif outcome == "skewed":
        yield (
            f"BatchNorm was left as it is. The site is far ({distance}), but its rows seem to be mostly of one class, "
            f"which its statistics would erase: they vary {found['diversity']:.2f} times as much as a source site's, "
            f"and would need {LEAST_DIVERSITY}. Label some rows or, if you know that the classes are "
            "mixed much as at the source sites, set has_all_classes."
        )
    else:
        yield f"BatchNorm now has the site's statistics, from {rows} rows: {distance}."
        if found["moved_classes"]:
            yield "The head's classes were moved towards the clusters that these rows form."


def describe_adaptation(found: Adaptation) -> Iterator[str]:
    yield from _describe_statistics(found["statistics"])
    if not found["rows"]:
        yield "Without labels nothing shows the score here. `hf-dgsam predict --to_label 30` chooses rows to label."
        return
    metric = metric_named(found["metric"])

    def score(name: str) -> str:
        return f"{metric.show(found[name])} (95% interval: {' to '.join(map(metric.show, found['intervals'][name]))})"

    ends = " to ".join(map(metric.show_change, found["gain_interval"] or ())) or "unknown"
    change = f"{metric.show_change(found['gain'])}{' points' * metric.is_percent} (95% interval: {ends})"
    weighted = ", weighted for how they were chosen" * found["is_weighted"]
    yield f"Before: on these {found['rows']} labelled rows{weighted}, {metric.name} was {score('before')}."
    if found["penalty"] is not None:
        yield f"After: by cross-validation it is {score('after')}, a change of {change}. The model was corrected."
    elif found["changed"]:
        yield f"After: it is {score('after')}. The labels changed nothing more, since they show no clear further gain."
    else:
        yield "After: the same, since the model was left unchanged. These labels show no clear gain. More may."
    if found["missing_classes"]:
        yield f"No row has {first_few(found['missing_classes'])}. The model still predicts such classes, untested here."
    if (size := found["set_size"]) is not None:
        yield f"Its prediction sets are now calibrated on these rows. For 90%, their mean size is {size:.3g}."


def recall_table(found: Adaptation) -> Grid:
    rows = [
        [name, str(own["rows"]), percent(own["before"]), percent(own["after"])] for name, own in found["recall"].items()
    ]
    notes = ["Rows count by their sampling_weight."] * found["is_weighted"]
    return Grid("", ["Class", "Labelled rows", "Recall before", "After"], rows, notes)


def adaptation_card(name: str, output_dir: Path, found: Adaptation, hide_names: bool) -> str:
    is_local = Path(name).exists()
    data = ModelCardData(base_model=None if is_local else name, library_name="transformers", tags=["hf_dgsam"])
    base = name if not is_local else "A model" if hide_names else Path(name).resolve().name
    parts = [
        f"---\n{dump_yaml(data.to_dict())}---",
        f"# {markdown_text(output_dir.absolute().name)}",
        f"{markdown_text(base)}, adapted to one site with `hf-dgsam adapt`. "
        "That model's card gives its training, use, limits and licence. Its scores at other sites may no longer hold.",
        " ".join(map(markdown_text, describe_adaptation(found))),
        recall_table(found).markdown_cells() if found["recall"] else "",
        f"{SIGNATURE} {VERSION}.\n",
    ]
    return "\n\n".join(filter(None, parts))
