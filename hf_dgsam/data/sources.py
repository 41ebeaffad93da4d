"""`load_domain_dataset`: telling what a source is, and reading it."""

import codecs
import glob
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import datasets
import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from ..common.names import comma_joined, find_name, loose_key, match_name
from ..common.options import DataOptions
from ..errors import UsageError, first_few, require, unknown
from ..tasks import CLASSIFICATION, LOSS_ONLY, TASKS, find_task
from ..tasks.base import Task
from ..tasks.multi_label import MultiLabel
from .folder_source import read_folder, unread_tables
from .readers.archives import unpack
from .readers.benchmarks import BENCHMARKS, Benchmark, in_folder_order, read_benchmark_folder, standardize_benchmark
from .readers.folders import KINDS_OF_FILE, Listing
from .readers.frames import read_frame
from .readers.layout import is_test_name, split_key, warn_of_emptied_domains
from .readers.tables import SUFFIXES, read_tables
from .readers.wilds import WILDS, load_wilds
from .standardize import standardize
from .tables.categories import read_values
from .tables.columns import require_indexable
from .tables.provenance import with_provenance
from .tables.raw import GIVEN_SPLIT, TABLE_OPTIONS, AsTrained, ColumnNames, RawData, ReadingOptions, new_fingerprint

logger = logging.getLogger(__name__)

HUB_ID = re.compile(r"[\w\-][\w.\-]*/[\w.\-]+")

Stored: TypeAlias = datasets.Dataset | datasets.DatasetDict
Source: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Stored | pd.DataFrame


def load_domain_dataset(
    source: Source,
    *,
    domain_column: str | Sequence[str] = "domain",
    label_column: str | Sequence[str] | None = "label",
    task: str | Task | None = None,
    text_column: str | None = None,
    image_column: str | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    config_name: str | None = None,
    split: str | None = None,
    skip_unreadable: bool = False,
    check_images: bool = True,
    merge_names: bool = True,
    encoding: str | None = None,
    decimal_mark: str | None = None,
    layout: str | None = None,
    as_arrays: bool | None = None,
    channel_axis: str | None = None,
    box_format: str | None = None,
    audio_column: str | None = None,
    text_pair_column: str | None = None,
) -> datasets.Dataset:
    """One data set with the inputs, `label` and `domain`.

    Args:
        source: A benchmark's name, a folder or zip of `<domain>/<class>/<file>`, a table, several tables (as
            a folder, list or glob), a `save_to_disk` folder, a Hub id, a data set, or a pandas DataFrame.
        domain_column: The column that holds each row's site, camera or other domain. Several make one site
            together. With no such column, all rows are one site.
        text_column: The column of the texts, if it is not `text`.
        image_column: The column of the images or their paths, if there are several.
        label_column: None if the task has no label column. For multi-label data, it may be several 0/1 columns.
        task: "classification", "regression", "multi_label", "detection", "segmentation", "token_classification",
            or a `Task` of your own. By default the files' format decides, and fractional labels mean regression.
        data_dir: Where a benchmark lies on disk; or, for a table, the folder that its image paths start from.
        config_name: The configuration of a Hub data set.
        split: Take one split, by its name, its folders or a `split` column. By default all are joined.
        skip_unreadable: Leave out, and record, images that cannot be read, instead of refusing them.
        check_images: Decode each image file once now, so that none can fail during training.
        merge_names: Treat names that differ only in case, spacing or Unicode form as one.
        encoding: A text table's encoding, if it is neither Unicode nor Windows-1252.
        decimal_mark: "." or ",", where a table's numbers leave that open.
        layout: A folder's levels from the top down, such as "domain/split/class". `*` skips one.
        as_arrays: Read the files into an `array` column at their own scale, and not as RGB. By default, .npy and .npz
            files and TIFFs of more than four bands are.
        channel_axis: "first" or "last", where the arrays' shape leaves that open.
        box_format: For detection: "xywh", as in COCO and by default, or "xyxy".
        audio_column: The column of the recordings or their paths, if there are several, or a text too.
        text_pair_column: The column of a pair's second text, if it is not `text_pair`. With "", there is none.

    Returns:
        The rows. Classes and domains are `ClassLabel`s, and further columns are kept.

    Example:
        ```python
        dataset = load_domain_dataset("scans.csv", domain_column="hospital", label_column="diagnosis")
        ```
    """
    shared = {name: value for name, value in locals().items() if hasattr(DataOptions, name)}
    options = DataOptions(**shared, dataset_config_name=config_name, dataset_split=split)
    return load_data(options, comma_joined(domain_column), source=source)


def load_data(
    options: DataOptions,
    domain_column: str,
    *,
    optional_columns: bool = False,
    source: Source | None = None,
    trained: AsTrained | None = None,
) -> datasets.Dataset:
    """`source` takes the place of the options' `dataset_name`."""
    require(source is not None or options.dataset_name, "dataset_name is not set. Give --dataset_name.")
    task = LOSS_ONLY if options.task is None else find_task(options.task)
    for other in TASKS.values():
        for name in set(other.labels.reading_options) - set(task.labels.reading_options):
            require(not getattr(options, name), f"{name} needs task={other.name}. Set that too.")
    names = ColumnNames(domain_column, None, options.text_column, options.image_column, optional_columns)
    names = replace(names, audio=options.audio_column, text_pair=options.text_pair_column, trained=trained)
    reading = _checked(options, task)
    names = names.with_labels(options.label_column, isinstance(task, MultiLabel))
    return _load_source(str(options.dataset_name) if source is None else source, names, reading)


def _load_source(source: Source, names: ColumnNames, options: ReadingOptions) -> datasets.Dataset:
    if isinstance(source, list | tuple):
        are_paths = all(isinstance(each, str | os.PathLike) for each in source)
        require(source and are_paths, "A list must hold paths of tables.")
        raw = read_tables([Path(each).expanduser() for each in source], names, options)
        return with_provenance(_finish(raw, names, options), source=Path(raw.origin).resolve().name)
    if isinstance(source, pd.DataFrame):
        options.require_only("a DataFrame", *TABLE_OPTIONS)
        return _from_stored(read_frame(source), "The DataFrame", None, names, options)
    if not isinstance(source, str | os.PathLike):
        options.require_only("a data set", *TABLE_OPTIONS)
        return _from_stored(source, "The data set", None, names, options)

    name, path = os.fspath(source), Path(source).expanduser()
    require(name, "The data source is empty. Give a folder, a table, a Hub id or a benchmark's name.")
    if isinstance(source, str) and (options.data_dir is not None or not path.exists()):
        if benchmark := BENCHMARKS.get(loose_key(name)):
            return _load_benchmark(benchmark, names, options)
        if wilds := WILDS.get(loose_key(name)):
            return load_wilds(wilds, names, options)
    if path.exists():
        return with_provenance(_load_path(path, names, options), source=path.resolve().name)
    if matches := sorted(glob.glob(str(path), recursive=True)):
        return _load_source(matches, names, options)
    if not HUB_ID.fullmatch(name) or path.suffix.lower() in (*SUFFIXES, ".zip") or path.parent.is_dir():
        known = ", ".join([*(each.name for each in BENCHMARKS.values()), *(each.name for each in WILDS.values())])
        raise UsageError(f"There is no file or folder {name!r}. Give a path, a Hub id (owner/name), or one of {known}.")
    options.require_only("a Hub data set", *TABLE_OPTIONS, "config_name")
    dataset = _from_stored(_load_repository(name, options.config_name), name, None, names, options)
    return with_provenance(dataset, source=name, hub_id=name)


def _checked(options: DataOptions, task: Task) -> ReadingOptions:
    for name, valid in {"channel_axis": ["first", "last"], "box_format": ["xywh", "xyxy"]}.items():
        if getattr(options, name) not in (None, *valid):
            raise unknown(name, getattr(options, name), valid)
    require(options.decimal_mark in (None, ".", ","), f"decimal_mark must be . or , and not {options.decimal_mark!r}.")
    try:
        encoding = options.encoding and codecs.lookup(options.encoding).name
    except LookupError:
        raise UsageError(f"Unknown encoding {options.encoding!r}. Give a name such as cp1251 or shift_jis.") from None
    folder = None if options.data_dir is None else Path(options.data_dir).expanduser()
    require(folder is None or folder.exists(), f"data_dir {folder} does not exist.")
    shared = {name: value for name, value in vars(options).items() if hasattr(ReadingOptions, name)}
    shared |= {"task": task.name or None, "data_dir": folder, "encoding": encoding}
    shared["as_arrays"] = True if options.channel_axis else options.as_arrays
    shared["check_images"] = options.check_images or options.skip_unreadable  # skipping needs a look at each
    return ReadingOptions(**shared, config_name=options.dataset_config_name, split=options.dataset_split)


def _load_benchmark(benchmark: Benchmark, names: ColumnNames, options: ReadingOptions) -> datasets.Dataset:
    what, folder = f"the benchmark {benchmark.name}", options.data_dir
    unusable = names.chosen() + ([] if options.task in (None, CLASSIFICATION.name) else ["task"])
    require(not unusable, f"{first_few(unusable)} does not apply to {what}. Leave it out.")
    folder = unpack(folder) if folder is not None and folder.is_file() else folder
    if folder is not None and not _is_parquet_repository(folder):
        options.require_only(f"{what} in a folder", "data_dir", "layout")
        raw = read_benchmark_folder(benchmark, folder, options.layout)
    else:
        options.require_only(what, "data_dir", "split")
        repository = benchmark.hub_id if folder is None else str(folder)
        require(repository, f"No download of {benchmark.name} is known. {benchmark.how_to_get_it()}")
        stored = _load_repository(str(repository), None, f" Or use a copy on disk. {benchmark.how_to_get_it()}")
        raw = RawData(_join_splits(stored, options.split), str(repository))
    standardize_benchmark(benchmark, raw)
    raw.allows_truncated = True  # as in DomainBed, or the split would not be the papers'
    dataset = standardize(raw, ColumnNames(image="image"), replace(options, task=CLASSIFICATION.name))
    dataset = dataset if raw.from_folders else in_folder_order(dataset)
    dataset = dataset if names.label else dataset.remove_columns("label")
    return with_provenance(dataset, source=benchmark.name, hub_id=benchmark.hub_id, is_benchmark=True)


def _load_path(path: Path, names: ColumnNames, options: ReadingOptions) -> datasets.Dataset:
    if path.is_file() and path.suffix.lower() == ".zip":
        path = unpack(path)
    if path.is_file() and names.optional and any(is_kind(path.name) for is_kind in KINDS_OF_FILE):
        options.require_only("one image")
        return _finish(Listing(path.parent, [(path.name,)]).unlabelled(), names, options)
    if path.is_file() and path.suffix == ".arrow":
        options.require_only("a saved data set", *TABLE_OPTIONS)
        return _from_stored(_read_arrow(path), str(path), path.parent, names, options)
    if path.is_file():
        return _finish(read_tables([path], names, options), names, options)
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        options.require_only("a saved data set", *TABLE_OPTIONS)
        return _from_stored(datasets.load_from_disk(str(path)), str(path), path, names, options)
    if _is_parquet_repository(path):
        stations = sorted(path.glob("*.parquet"))
        if len(stations) > 1 and not names.chosen() and not find_name("domain", pq.read_schema(stations[0]).names):
            raw = read_tables(stations, names, options)
            raw.excluded += unread_tables(path, stations)
            return _finish(raw, names, options)
        options.require_only("a folder of Parquet files", *TABLE_OPTIONS, "config_name")
        return _from_stored(_load_repository(str(path), options.config_name), str(path), path, names, options)
    return _finish(read_folder(path, names, options), names, options)


def _read_arrow(path: Path) -> datasets.Dataset:
    try:
        return datasets.Dataset.from_file(str(path))
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {error}. Give an Arrow file that `datasets` wrote.") from error


def _from_stored(
    stored: Stored, origin: str, folder: Path | None, names: ColumnNames, options: ReadingOptions
) -> datasets.Dataset:
    """`split` names one of the stored splits or, if there is only one, a value of its `split` column."""
    whole = _join_splits(stored, None) if not isinstance(stored, dict) or len(stored) == 1 else None
    if whole is None or (isinstance(stored, dict) and not find_name("split", whole.column_names)):
        whole, options = _join_splits(stored, options.split), replace(options, split=None)
    return _finish(RawData(whole, origin, folder=options.data_dir or folder), names, options)


def _finish(raw: RawData, names: ColumnNames, options: ReadingOptions) -> datasets.Dataset:
    if raw.from_folders:  # whose reader has taken the split, and whose columns are ours
        kind = raw.dataset.column_names[0]
        ours = ColumnNames(optional=names.optional, **{kind: kind})
        dataset = standardize(raw, ours, replace(options, task=options.task or CLASSIFICATION.name))
        return dataset if names.label else dataset.remove_columns("label")
    if options.split is not None:
        column = find_name("split", raw.dataset.column_names)
        require(column, f"split is set, but {raw.origin} has no splits and no column 'split'. Leave it out.")
        values = read_values(raw, str(column))
        keys = [split_key(text) for text in values.texts]
        wanted = match_name(split_key(options.split), sorted(set(keys)), "split")
        rows = np.flatnonzero(np.array(keys)[values.ids] == wanted)
        if names.domain and (domain := find_name(names.domain, raw.dataset.column_names)):
            domains = read_values(raw, domain)
            emptied = np.setdiff1d(domains.ids, domains.ids[rows])
            warn_of_emptied_domains(options.split, [domains.texts[place] for place in emptied])
        raw.keep_rows(rows.tolist())
    return standardize(raw, names, options)


def _is_parquet_repository(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in ("*.parquet", "data/*.parquet", "data/*/*.parquet"))


def _load_repository(repository: str, config_name: str | None, advice: str = "") -> datasets.DatasetDict:
    try:
        return datasets.load_dataset(repository, config_name)
    except (OSError, RuntimeError, ValueError) as error:
        raise UsageError(
            f"Could not load the data set {repository!r}: {str(error).strip().splitlines()[0]} "
            f"Check the name and the connection, and run `hf auth login` if it is private.{advice}"
        ) from error


def _join_splits(stored: Stored, split: str | None) -> datasets.Dataset:
    if not isinstance(stored, dict):
        require_indexable(stored)
        require(
            isinstance(stored, datasets.Dataset),
            f"Cannot load a {type(stored).__name__}. Give a path, an id, a Dataset or a DataFrame.",
        )
        return stored
    if split is not None and split not in stored:
        raise unknown("split", split, stored)
    parts = [_join_splits(part, None) for name, part in stored.items() if split in (None, name)]
    if len(parts) == 1:
        return parts[0]
    logger.info("Joining the splits %s. Set split to take only one.", ", ".join(stored))
    whole, names = datasets.concatenate_datasets(parts), np.repeat(list(map(str, stored)), list(map(len, parts)))
    has_test = any(map(is_test_name, stored)) and GIVEN_SPLIT not in whole.column_names
    return whole.add_column(GIVEN_SPLIT, names.tolist(), new_fingerprint=new_fingerprint()) if has_test else whole
