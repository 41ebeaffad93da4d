"""One table or several, in any format. Names stay text: `NA` is a domain, and `01` is not `1`."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...common.names import find_name, loose_key
from ...common.text_files import read_text
from ...common.types import Row
from ...errors import UsageError, first_few, require
from ...modalities.pixels.images import is_image_name, require_no_scans
from ...tasks import DETECTION, TAGGING
from ..tables.numbers import MISSING, DoubtfulNumber, is_number, parse_column
from ..tables.raw import TABLE_OPTIONS, ColumnNames, RawData, ReadingOptions, dataset_from
from .conll import CONLL_SUFFIXES, has_header, is_conll, read_sentences
from .json_rows import read_records
from .layout import is_split_name
from .text_cells import below_header, read_delimited, read_workbook

logger = logging.getLogger(__name__)

WORKBOOKS, JSON_FILES = (".xlsx", ".xlsm"), (".jsonl", ".ndjson", ".json")
LABEL_FOLDERS = ("annotation", "annotations", "ann", "anns", "labels")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *WORKBOOKS, *JSON_FILES, ".parquet", *CONLL_SUFFIXES)
MAX_TABLES = 100_000


@dataclass
class Sheet:
    """One file's rows."""

    path: Path
    table: pa.Table
    row_numbers: Sequence[int]
    is_text: bool = False
    """Whether its numbers have yet to be told from its words."""
    comma_is_likely: bool = False
    is_list: bool = False
    task: str | None = None
    """The one that its format shows."""


def read_tables(paths: Sequence[Path], names: ColumnNames, options: ReadingOptions) -> RawData:
    require(len(paths) <= MAX_TABLES, f"{len(paths):,} tables are above the limit of {MAX_TABLES:,}. Join them first.")
    is_binary = all(path.suffix.lower() in (*WORKBOOKS, ".parquet") for path in paths)
    options.require_only("this table", *TABLE_OPTIONS, *([] if is_binary else ["encoding"]))
    sheets = [read_sheet(path, names, options) for path in paths]
    root = Path(os.path.commonpath([os.path.abspath(path.parent) for path in paths])) if paths[1:] else paths[0].parent
    files = [Path(os.path.relpath(path, root)) for path in paths]
    if all(sheet.is_list for sheet in sheets):
        _name_classes_after_folders(sheets)
    if len(sheets) > 1 or sheets[0].is_list:
        _add_columns_from_file_names(sheets, files, names)
    starts = np.cumsum([0, *(len(sheet.table) for sheet in sheets)])

    def locate(row: int) -> str:
        place = int(np.searchsorted(starts, row, side="right")) - 1
        return f"{f'{files[place]}, ' if paths[1:] else ''}row {sheets[place].row_numbers[row - starts[place]]}"

    raw = RawData(dataset_from(_joined(sheets)), str(root if paths[1:] else paths[0]), locate, options.data_dir or root)
    raw.task, raw.is_untyped = sheets[0].task, paths[0].suffix.lower() != ".parquet"
    raw.reasons += [f"The files' format shows the task {raw.task}."] * bool(raw.task and not options.task)
    raw.comma_is_likely = all(sheet.comma_is_likely for sheet in sheets)
    if options.data_dir is None and any(file.parent.name for file in files):
        raw.subfolders = [
            file.parent.as_posix() for file, sheet in zip(files, sheets, strict=True) for _ in sheet.row_numbers
        ]
    if all(sheet.is_text for sheet in sheets):
        _find_numbers(raw, names, options.decimal_mark)
    return raw


def read_sheet(path: Path, names: ColumnNames, options: ReadingOptions) -> Sheet:
    suffix = path.suffix.lower()
    require(path.is_file(), f"There is no file {path}.")
    require_no_scans([path.name], path)
    require(suffix in SUFFIXES, f"Cannot read {path}. Give a folder, a .zip, or a table ({', '.join(SUFFIXES)}).")
    if suffix == ".parquet":
        try:
            table = pq.read_table(path)
        except pa.ArrowException as error:
            raise UsageError(f"{path} is not a readable Parquet file: {error}") from error
        return Sheet(path, table, range(1, len(table) + 1))
    trained = names.trained.columns.values() if names.trained else ()
    wanted = {loose_key(name) for name in (*names.named(), *trained) if name}
    if suffix in WORKBOOKS:
        return Sheet(path, *below_header(path, read_workbook(path, wanted), wanted, "", names.optional), is_text=True)
    text = read_text(path, options.encoding)
    if suffix in JSON_FILES:
        records, is_of_boxes = read_records(path, text, options.data_dir)
        return _from_records(path, records, names, DETECTION.name if is_of_boxes else None)
    may_be_conll = options.task == TAGGING.name and suffix in (".txt", ".tsv", ".tab")
    may_be_conll = may_be_conll and not has_header(text, names, wanted)
    if may_be_conll and names.optional and not is_conll(text):
        lines = {number: {"words": line.split()} for number, line in enumerate(text.splitlines(), 1) if line.strip()}
        return _from_records(path, lines, names, TAGGING.name)
    if may_be_conll or suffix in CONLL_SUFFIXES:
        return _from_records(path, read_sentences(path, text, names), names, TAGGING.name)
    if suffix == ".txt" and (listed := read_list(text)):
        numbers, images, labels = zip(*listed, strict=True)
        return Sheet(path, pa.table({"image": images, "label": labels}), numbers, is_text=True, is_list=True)
    rows, delimiter = read_delimited(path, text, wanted)
    table, row_numbers = below_header(path, rows, wanted, delimiter, names.optional)
    return Sheet(path, table, row_numbers, is_text=True, comma_is_likely=delimiter == ";")


def read_list(text: str) -> list[tuple[int, str, str]] | None:
    """Each line's number, path and label, if all lines are `<image path> <label>`."""
    lines = [(number, line.strip().rsplit(None, 1)) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    if not lines or not all(len(cells) == 2 and is_image_name(cells[0]) for _, cells in lines):
        return None
    return [(number, path.replace("\\", "/"), label) for number, (path, label) in lines]


def _from_records(path: Path, records: dict[int, Row], names: ColumnNames, task: str | None) -> Sheet:
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    as_text, arrays = _text_columns(keys, names), {}
    for key in keys:
        values = [record.get(key) for record in records.values()]
        if key in as_text and not any(isinstance(value, list | dict) for value in values):
            values = ["" if value is None or value != value else str(value) for value in values]
        try:
            arrays[key] = pa.array(values)
        except (pa.ArrowException, OverflowError) as error:
            raise UsageError(
                f"{path}: {key!r} holds values of several kinds ({error}). Use one kind in every row."
            ) from None
    return Sheet(path, pa.table(arrays), list(records), task=task)


def _add_columns_from_file_names(sheets: list[Sheet], files: list[Path], names: ColumnNames) -> None:
    """A file such as `york_train.csv` gives its rows the domain `york` and the split `train`, where no column does."""
    stems, splits = map(list, zip(*map(_stem_and_split, files), strict=True))
    if sheets[0].task:
        splits = [next(filter(is_split_name, file.parent.parts), own) for file, own in zip(files, splits, strict=True)]
    domains, names = _domains_of_files(files, stems, sheets[0].task), names.as_trained(sheets[0].table.column_names)
    is_lacking = names.domain == "domain" and not any(find_name("domain", each.table.column_names) for each in sheets)
    named_by_file = is_lacking and all(domains)
    if named_by_file:
        shown = first_few(sorted(set(domains)))
        logger.warning("No table has a column 'domain', so the files' names are the domains: %s.", shown)
    for sheet, domain, split in zip(sheets, domains, splits, strict=True):
        if named_by_file:
            sheet.table = sheet.table.append_column("domain", pa.repeat(domain, len(sheet.table)))
        if any(splits) and not find_name("split", sheet.table.column_names):
            sheet.table = sheet.table.append_column("split", pa.repeat(split or "unsplit", len(sheet.table)))


def _domains_of_files(files: list[Path], stems: list[str], task: str | None) -> list[str]:
    """Empty where a file names none."""
    folders, is_one_stem = [file.parent.as_posix() if file.parent.name else "" for file in files], len(set(stems)) == 1
    if task is None:
        paths = [f"{folder}/{stem}".strip("/") for folder, stem in zip(folders, stems, strict=True)]
        return folders if is_one_stem and any(folders) else paths
    # CoNLL and COCO have many files to a domain, or a folder for the annotations.
    if any(highest := list(map(_highest_folder, files))):
        return [folder or stem for folder, stem in zip(highest, stems, strict=True)]
    # Such as instances_train and instances_val.
    return [""] * len(files) if is_one_stem and (any(folders) or task == DETECTION.name) else stems


def _highest_folder(file: Path) -> str:
    return next((e for e in file.parent.parts if not (is_split_name(e) or e.lower() in LABEL_FOLDERS)), "")


def _stem_and_split(file: Path) -> tuple[str, str]:
    stem = file.stem.removesuffix("_kfold")
    last, first = re.fullmatch(r"(?:(.*)[_\-. ])?([^\W_]+)", stem), re.fullmatch(r"([^\W_]+)[_\-. ](.+)", stem)
    if last and is_split_name(last[2]):
        return last[1] or "", last[2]
    return (first[2], first[1]) if first and is_split_name(first[1]) else (file.stem, "")


def _name_classes_after_folders(sheets: list[Sheet]) -> None:
    """For all lists or for none, so that one class never has two names. Lists often number the classes differently."""
    folders = [[PurePosixPath(path).parent.name for path in sheet.table["image"].to_pylist()] for sheet in sheets]
    classes = {name for own in folders if len(set(own)) > 1 for name in own}
    for sheet, own in zip(sheets, folders, strict=True):
        labels = sheet.table["label"].to_pylist()
        is_one_to_one = len(set(zip(own, labels, strict=True))) == len(set(own)) == len(set(labels))
        if not (is_one_to_one and all(own) and all(map(str.isdigit, labels)) and own[0] in classes):
            return
    logger.info("Each label number has a folder of its own, so the classes are named after the folders.")
    for sheet, own in zip(sheets, folders, strict=True):
        sheet.table = sheet.table.set_column(1, "label", pa.array(own))


def _joined(sheets: list[Sheet]) -> pa.Table:
    first, *rest = sheets
    if first.task == DETECTION.name:  # each tool adds fields of its own to an image
        shared = set.intersection(*(set(sheet.table.column_names) for sheet in sheets)) | {"domain"}
        for sheet in sheets:
            sheet.table = sheet.table.select([name for name in sheet.table.column_names if name in shared])
    columns, tables = first.table.column_names, [first.table]
    for sheet in rest:
        own = [find_name(name, columns) or name for name in sheet.table.column_names]
        require(
            sorted(own) == sorted(columns),
            f"{sheet.path} has the columns {own}, but {first.path} has {columns}. Give tables with the same columns.",
        )
        tables.append(sheet.table.rename_columns(own).select(columns))
    try:
        return pa.concat_tables(tables, promote_options="permissive") if rest else first.table
    except pa.ArrowException as error:
        raise UsageError(f"The tables hold different kinds of values ({error}). Save them in one format.") from None


def _text_columns(present: list[str], names: ColumnNames) -> set[str | None]:
    names = names.as_trained(present)
    return {find_name(name, present) for name in (*names.named(), names.text or "text", names.text_pair or "text_pair")}


def _find_numbers(raw: RawData, names: ColumnNames, mark: str | None) -> None:
    """A further column holds numbers if all its values are. Leading zeros and long runs of digits mark identifiers."""
    table = raw.dataset.data.table
    for name in set(table.column_names) - _text_columns(table.column_names, names):
        encoded = table[name].combine_chunks().dictionary_encode()
        texts, ids = [text.strip() for text in encoded.dictionary.to_pylist()], encoded.indices.to_numpy()
        given = np.array([text.lower() not in MISSING for text in texts])
        is_word = given & ~np.array([is_number(text) for text in texts])
        if 0 < 2 * is_word[ids].sum() < given[ids].sum() and not names.trained:
            row = int(is_word[ids].argmax())
            word = texts[ids[row]]
            logger.warning("%s: %r is not a number, so the column %r is read as text.", raw.where(row), word, name)
        if is_word.any() or not given.any() or any(re.fullmatch(r"0[0-9]+|[0-9]{16,}", text) for text in texts):
            continue
        try:
            numbers = parse_column(texts, mark, raw.comma_is_likely)
        except DoubtfulNumber as doubt:
            where = raw.where(int(np.argmax(ids == doubt.place)))
            logger.warning("%s: the column %r is read as text. %s", where, name, doubt)
            continue
        whole = all(number is None or text.lstrip("+-").isdigit() for text, number in zip(texts, numbers, strict=True))
        values = pa.array(
            [n if n is None or not whole else int(n) for n in numbers], pa.int64() if whole else pa.float64()
        )
        # A saved model's predictions repeat the column, where `250.10` must not become `250.1`.
        if not names.trained or ["" if each is None else str(each) for each in values.to_pylist()] == texts:
            table = table.set_column(table.column_names.index(name), name, values.take(ids))
    raw.dataset = dataset_from(table.replace_schema_metadata())
