"""WILDS's PovertyMap and GlobalWheat, from the folders that its download leaves."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa

from ...errors import UsageError, first_few, require
from ..standardize import standardize
from ..tables.columns import arrow_column
from ..tables.provenance import with_provenance
from ..tables.raw import ColumnNames, RawData, ReadingOptions, dataset_from
from .tables import read_tables

COUNTRIES = {
    "A": ("angola", "cote_d_ivoire", "ethiopia", "mali", "rwanda"),
    "B": ("benin", "burkina_faso", "guinea", "sierra_leone", "tanzania"),
    "C": ("cameroon", "ghana", "malawi", "zimbabwe"),
    "D": ("democratic_republic_of_congo", "mozambique", "nigeria", "togo", "uganda"),
    "E": ("kenya", "lesotho", "senegal", "zambia"),
}
FOLD_SEED, IN_DOMAIN_ROWS = 541433, 1000
WHEAT_TABLES = {
    "train": "official_train.csv",
    "val": "official_val.csv",
    "test": "official_test.csv",
    "id_val": "fixed_train_val.csv",
    "id_test": "fixed_train_test.csv",
}


@dataclass(frozen=True)
class WildsBenchmark:
    name: str
    folder: str
    first_table: str
    read: Callable[[Path, ReadingOptions], datasets.Dataset]


def load_wilds(benchmark: WildsBenchmark, names: ColumnNames, options: ReadingOptions) -> datasets.Dataset:
    what = f"the benchmark {benchmark.name}"
    require(not names.chosen(), f"{first_few(names.chosen())} does not apply to {what}. Leave it out.")
    options.require_only(what, "data_dir")
    homes = [options.data_dir / benchmark.folder, options.data_dir] if options.data_dir else []
    root = next((home for home in homes if (home / benchmark.first_table).is_file()), None)
    if root is None:
        raise UsageError(
            f"No copy of {benchmark.name} was found. Download it from wilds.stanford.edu, and set data_dir to the "
            f"folder that holds {benchmark.folder}/{benchmark.first_table}."
        )
    dataset = benchmark.read(root, replace(options, data_dir=None))
    return with_provenance(dataset, source=benchmark.name, is_benchmark=True)


def _table(path: Path, columns: list[str], options: ReadingOptions) -> RawData:
    """The three columns are read as text."""
    require(path.is_file(), f"There is no {path}. Download the benchmark again.")
    raw = read_tables([path], ColumnNames(columns[0], columns[1], columns[2]), options)
    if missing := [name for name in columns if name not in raw.dataset.column_names]:
        raise UsageError(f"{path} has no column {first_few(missing)}. Download the benchmark again.")
    return raw


def _poverty_map(root: Path, options: ReadingOptions) -> datasets.Dataset:
    raw = _table(root / "dhs_metadata.csv", ["country", "wealthpooled", "urban"], options)
    countries, wealth, urban = (arrow_column(raw.dataset, name) for name in ("country", "wealthpooled", "urban"))
    is_urban = np.isin([text.strip().lower() for text in urban.to_pylist()], ["true", "1", "1.0"])
    columns = {
        "image": [f"images/landsat_poverty_img_{row}.npz" for row in range(len(countries))],
        "label": wealth,
        "domain": countries,
        "urban": np.where(is_urban, "urban", "rural"),
        **{f"fold_{fold.lower()}": _poverty_fold(np.array(countries.to_pylist()), fold) for fold in COUNTRIES},
    }
    raw.dataset = dataset_from(pa.table(columns))
    options = replace(options, task="regression", as_arrays=True, channel_axis="first")
    return standardize(raw, ColumnNames(image="image"), options)


def _poverty_fold(countries: np.ndarray, fold: str) -> list[str]:
    """It tests on one group of countries, and validates on the next."""
    letters, splits = list(COUNTRIES), np.full(len(countries), "train", dtype=object)
    splits[np.isin(countries, COUNTRIES[fold])] = "test"
    splits[np.isin(countries, COUNTRIES[letters[(letters.index(fold) + 1) % len(letters)]])] = "val"
    others = np.random.default_rng(FOLD_SEED + ord(fold)).permutation(np.flatnonzero(splits == "train"))
    aside = IN_DOMAIN_ROWS if len(others) > 2 * IN_DOMAIN_ROWS else len(others) // 10  # a part of the data still trains
    splits[others[:aside]], splits[others[aside : 2 * aside]] = "id_val", "id_test"
    return splits.tolist()


def _global_wheat(root: Path, options: ReadingOptions) -> datasets.Dataset:
    rows, places, official = [], [], set()
    for split, file in WHEAT_TABLES.items():
        if split.startswith("id_") and not (root / file).exists():
            continue
        table = _table(root / file, ["domain", "BoxesString", "image_name"], options)
        for number, row in enumerate(table.dataset):
            if split.startswith("id_") and row["image_name"] in official:
                continue
            official.add(row["image_name"])
            places.append(f"{file}, {table.locate(number)}")
            objects = _wheat_heads(row["BoxesString"], f"{root}, {places[-1]}")
            rows.append({"image": f"images/{row['image_name']}", "objects": objects})
            rows[-1] |= {"domain": f"session_{row['domain'].strip()}", "split": split}
    raw = RawData(dataset_from(pa.Table.from_pylist(rows)), str(root), places.__getitem__, root)
    return standardize(raw, ColumnNames(image="image"), replace(options, task="detection", box_format="xyxy"))


def _wheat_heads(text: str, where: str) -> str:
    try:
        boxes = [] if text.strip() == "no_box" else [list(map(float, box.split())) for box in text.split(";")]
    except ValueError:
        raise UsageError(
            f"{where}: BoxesString must be no_box, or four numbers to a box with ; between boxes."
        ) from None
    return json.dumps({"bbox": boxes, "category": ["wheat_head"] * len(boxes)})


WILDS = {
    "povertymap": WildsBenchmark("poverty_map", "poverty_v1.1", "dhs_metadata.csv", _poverty_map),
    "globalwheat": WildsBenchmark("global_wheat", "globalwheat_v1.1", WHEAT_TABLES["train"], _global_wheat),
}
