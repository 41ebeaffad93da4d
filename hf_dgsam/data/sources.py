"""`load_domain_dataset`: telling what a source is, and reading it."""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import datasets

from ..common.names import loose_key
from ..errors import UsageError, require, unknown
from .columns import require_indexable
from .provenance import with_provenance
from .raw import ColumnNames, RawData
from .readers import tables
from .readers.archives import unpack
from .readers.benchmarks import BENCHMARKS, Benchmark, in_folder_order, read_benchmark_folder, standardize_benchmark
from .readers.folders import is_clutter, list_folder, list_images
from .standardize import ReadingRules, standardize

logger = logging.getLogger(__name__)

Source: TypeAlias = str | os.PathLike[str] | datasets.Dataset | datasets.DatasetDict


def load_domain_dataset(
    source: Source,
    *,
    domain_column: str = "domain",
    label_column: str | None = "label",
    task: str | None = None,
    text_column: str | None = None,
    image_column: str | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    config_name: str | None = None,
    split: str | None = None,
    skip_unreadable: bool = False,
    check_images: bool = True,
    merge_names: bool = True,
) -> datasets.Dataset:
    """One data set with the inputs, `label` and `domain`.

    Args:
        source: A benchmark's name, a folder or zip of `<domain>/<class>/<file>`, a table, a `save_to_disk` folder,
            a Hub id, or a data set.
        label_column: None if the task has no label column.
        task: "classification" or "regression". By default, fractional labels mean regression.
        data_dir: Where a benchmark lies on disk; or, for a table, the folder that its image paths start from.
        config_name: The configuration of a Hub data set.
        split: Take one split of a source that has several. By default all are joined.
        skip_unreadable: Leave out, and record, images that cannot be read, instead of refusing them.
        check_images: Decode each image file once now, so that none can fail during training.
        merge_names: Treat names that differ only in case, spacing or Unicode form as one.
    """
    names = ColumnNames(domain_column, label_column, text_column, image_column)
    rules = ReadingRules(task, merge_names, check_images, skip_unreadable)
    return load_source(source, names, rules, data_dir=data_dir, config_name=config_name, split=split)


def load_source(
    source: Source,
    names: ColumnNames,
    rules: ReadingRules,
    *,
    data_dir: str | os.PathLike[str] | None = None,
    config_name: str | None = None,
    split: str | None = None,
) -> datasets.Dataset:
    if rules.task not in (None, "classification", "regression"):
        raise unknown("task", rules.task, ["classification", "regression"])
    folder = None if data_dir is None else Path(data_dir).expanduser()
    require(folder is None or folder.exists(), f"data_dir {folder} does not exist.")
    if not isinstance(source, str | os.PathLike):
        return standardize(RawData(_join_splits(source, split), "The data set", folder=folder), names, rules)

    name, path = os.fspath(source), Path(source).expanduser()
    require(name, "The data source is empty. Give a folder, a table, a Hub id or a benchmark's name.")
    benchmark = BENCHMARKS.get(loose_key(name)) if isinstance(source, str) else None
    if benchmark is not None and (folder is not None or not path.exists()):
        return _load_benchmark(benchmark, folder, replace(rules, task="classification"), split)
    if path.exists():
        raw = _read_path(path, names, config_name, split)
        raw.folder = folder or raw.folder
        # A folder has no columns for the user to name.
        names = ColumnNames(optional=names.optional) if raw.from_folders else names
        rules = replace(rules, task=rules.task or "classification") if raw.from_folders else rules
        return with_provenance(standardize(raw, names, rules), source=path.resolve().name)
    if (
        not re.fullmatch(r"[\w\-][\w.\-]*/[\w.\-]+", name)
        or path.suffix.lower() in (*tables.SUFFIXES, ".zip")
        or path.parent.is_dir()
    ):
        known = ", ".join(each.name for each in BENCHMARKS.values())
        raise UsageError(f"There is no file or folder {name!r}. Give a path, a Hub id (owner/name), or one of {known}.")
    raw = RawData(_join_splits(_load_repository(name, config_name), split), name, folder=folder)
    return with_provenance(standardize(raw, names, rules), source=name, hub_id=name)


def _load_benchmark(
    benchmark: Benchmark, data_dir: Path | None, rules: ReadingRules, split: str | None
) -> datasets.Dataset:
    if data_dir is not None and data_dir.is_file():
        data_dir = unpack(data_dir)
    if data_dir is not None and not _is_parquet_repository(data_dir):
        raw = read_benchmark_folder(benchmark, data_dir)
    else:
        repository = benchmark.hub_id if data_dir is None else str(data_dir)
        require(repository, f"No download of {benchmark.name} is known. {benchmark.how_to_get_it()}")
        stored = _load_repository(str(repository), None, f" Or use a copy on disk. {benchmark.how_to_get_it()}")
        raw = RawData(_join_splits(stored, split), str(repository))
    standardize_benchmark(benchmark, raw)
    dataset = standardize(raw, ColumnNames(image="image"), rules)
    dataset = dataset if raw.from_folders else in_folder_order(dataset)
    return with_provenance(dataset, source=benchmark.name, hub_id=benchmark.hub_id)


def _read_path(path: Path, names: ColumnNames, config_name: str | None, split: str | None) -> RawData:
    if path.is_file() and path.suffix.lower() == ".zip":
        path = unpack(path)
    if path.is_file():
        require(
            path.suffix.lower() in tables.SUFFIXES,
            f"Cannot read {path}. Give a folder, a .zip, or a table ({', '.join(tables.SUFFIXES)}).",
        )
        return tables.read_table(path, names)
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return RawData(_join_splits(datasets.load_from_disk(str(path)), split), str(path), folder=path)
    if _is_parquet_repository(path):
        return RawData(_join_splits(_load_repository(str(path), config_name), split), str(path), folder=path)
    try:
        return list_folder(path).raw()
    except UsageError:
        found = [
            p for p in (*path.glob("*"), *path.glob("*/*")) if p.suffix.lower() in (".csv", ".tsv", ".xlsx", ".jsonl")
        ]
        found = [p for p in found if not any(map(is_clutter, p.relative_to(path).parts))]
        if len(found) == 1:
            logger.info("Reading the table %s, since the folder is not laid out by domain and class.", found[0].name)
            return tables.read_table(found[0], names)
        if names.optional:
            return list_images(path)
        raise


def _is_parquet_repository(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in ("*.parquet", "data/*.parquet", "data/*/*.parquet"))


def _load_repository(repository: str, config_name: str | None, advice: str = "") -> Any:
    try:
        return datasets.load_dataset(repository, config_name)
    except (OSError, RuntimeError, ValueError) as error:
        raise UsageError(
            f"Could not load the data set {repository!r}: {str(error).strip().splitlines()[0]} "
            f"Check the name and the connection, and run `hf auth login` if it is private.{advice}"
        ) from error


def _join_splits(stored: Any, split: str | None) -> datasets.Dataset:
    if not isinstance(stored, dict):
        require_indexable(stored)
        require(
            isinstance(stored, datasets.Dataset),
            f"Cannot load a {type(stored).__name__}. Give a path, an id or a Dataset.",
        )
        return stored
    if split is not None and split not in stored:
        raise unknown("split", split, stored)
    parts = [_join_splits(part, None) for name, part in stored.items() if split in (None, name)]
    if len(parts) == 1:
        return parts[0]
    logger.info("Joining the splits %s. Set split to take only one.", ", ".join(stored))
    return datasets.concatenate_datasets(parts)
