"""The benchmark's data sets, and how a contender's predictions are scored. AutoGluon's environment imports it too."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from sklearn.metrics import accuracy_score, balanced_accuracy_score, roc_auc_score

POSITIVE_CLASS = "atypical"
OF_CLASSES = {"accuracy": accuracy_score, "balanced_accuracy": balanced_accuracy_score}


@dataclass(frozen=True)
class Problem:
    source: str
    """In the data folder."""
    metric: str
    minutes: float
    held_out: tuple[str, ...]


DISASTERS = (
    (
        *("2012_Italy_earthquakes", "2013_Alberta_floods", "2013_Boston_bombings"),
        *("2013_Singapore_haze", "2013_Spain_train_crash", "2013_Typhoon_Yolanda"),
    ),
    (
        *("2012_Colorado_wildfires", "2012_Philipinnes_floods", "2013_Australia_bushfire"),
        *("2013_Colorado_floods", "2013_Lac_Megantic_train_crash", "2013_Queensland_floods"),
        *("2013_Savar_building_collapse",),
    ),
    (
        *("2012_Costa_Rica_earthquake", "2012_Typhoon_Pablo", "2013_Bohol_earthquake"),
        *("2013_Glasgow_helicopter_crash", "2013_Manila_floods", "2013_Russia_meteor"),
        *("2013_West_Texas_explosion",),
    ),
    (
        *("2012_Guatemala_earthquake", "2012_Venezuela_refinery", "2013_Brazil_nightclub_fire"),
        *("2013_LA_airport_shootings", "2013_NY_train_crash", "2013_Sardinia_floods"),
    ),
)
PROBLEMS = {
    **{
        f"blood-{site}": Problem("blood", "balanced_accuracy", 5, (site,))
        for site in ("bccd", "cellavision", "jtsc", "pbc")
    },
    **{f"ami_br-{x}": Problem("ami_br_whole.csv", "auroc", 10, (f"midog21_{x}", f"tupac16_{x}")) for x in "abc"},
    **{f"crisislex-{n}": Problem("crisislex.csv", "accuracy", 6, own) for n, own in enumerate(DISASTERS, start=1)},
    **{
        f"pacs-{domain}": Problem("PACS", "accuracy", 10, (domain,))
        for domain in ("art_painting", "cartoon", "photo", "sketch")
    },
}

Contender = Callable[[pd.DataFrame, pd.DataFrame, float, Path], pd.DataFrame]
"""From the source rows, the held-out rows without labels, the seconds and a folder, to each class's probability."""


def _read(source: Path) -> pd.DataFrame:
    if source.is_file():
        return pd.read_csv(source)
    rows = [(path, path.parts[-3], path.parts[-2]) for path in sorted(source.glob("*/*/*.*"))]
    return pd.DataFrame(rows, columns=["image", "domain", "label"])


def run_from_command_line(contender: Contender) -> None:
    """Writes each held-out domain's score to `held_out.json` in the folder."""
    name, data_dir, seconds, folder = sys.argv[1:]
    problem = PROBLEMS[name]
    table = _read(Path(data_dir, problem.source))
    if "image" in table:
        table["image"] = [str(Path(data_dir, each)) for each in table["image"]]
    is_held_out = table["domain"].isin(problem.held_out)
    sources, held_out = (table[rows].reset_index(drop=True) for rows in (~is_held_out, is_held_out))
    probabilities = contender(sources, held_out.drop(columns="label"), float(seconds), Path(folder))
    scores = {
        domain: roc_auc_score(rows["label"] == POSITIVE_CLASS, probabilities.loc[rows.index, POSITIVE_CLASS])
        if problem.metric == "auroc"
        else OF_CLASSES[problem.metric](rows["label"], probabilities.loc[rows.index].idxmax(axis=1))
        for domain, rows in held_out.groupby("domain")
    }
    Path(folder, "held_out.json").write_text(json.dumps(scores))
