"""The five benchmarks: where they are, and the one spelling of their domains."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...common.names import loose_key
from ...common.text_files import read_text
from ...errors import UsageError, require
from ..tables.categories import read_values
from ..tables.columns import arrow_column
from ..tables.raw import RawData, new_fingerprint
from .folders import Entry, Listing, is_clutter, walk
from .tables import read_list

logger = logging.getLogger(__name__)

LIST_FILE = re.compile(r"(.+?)_(train|crossval|test)(_kfold)?\.txt")


@dataclass(frozen=True)
class Benchmark:
    name: str
    rows: int
    classes: int
    domains: tuple[str, ...]
    folders: tuple[str, ...]
    hub_id: str | None = None
    aliases: dict[str, str] = field(default_factory=dict)

    def domain_named(self, name: str) -> str | None:
        return ({loose_key(domain): domain for domain in self.domains} | self.aliases).get(loose_key(name))

    def how_to_get_it(self) -> str:
        return (
            "See domainbed/scripts/download.py in github.com/facebookresearch/DomainBed. It now fetches only "
            "TerraIncognita (24,330 images, not the papers' 24,788), and names the sources of the others. Put the "
            f"images in DIR/{self.folders[0]}/{self.domains[0]}/<class>/ and so on, and set data_dir to DIR."
        )


BENCHMARKS = {
    loose_key(benchmark.name): benchmark
    for benchmark in (
        Benchmark("pacs", 9991, 7, ("art_painting", "cartoon", "photo", "sketch"), ("PACS", "kfold"), "flwrlabs/pacs"),
        Benchmark(
            "vlcs",
            10729,
            5,
            ("Caltech101", "LabelMe", "SUN09", "VOC2007"),
            ("VLCS",),
            aliases={"caltech": "Caltech101", "sun": "SUN09", "pascal": "VOC2007"},
        ),
        Benchmark(
            "office_home",
            15588,
            65,
            ("Art", "Clipart", "Product", "Real World"),
            ("office_home", "OfficeHomeDataset_10072016"),
            "flwrlabs/office-home",
        ),
        Benchmark(
            "terra_incognita",
            24788,
            10,
            ("location_100", "location_38", "location_43", "location_46"),
            ("terra_incognita",),
        ),
        Benchmark(
            "domain_net",
            586575,
            345,
            ("clipart", "infograph", "painting", "quickdraw", "real", "sketch"),
            ("domain_net",),
            "wltjr1007/DomainNet",
        ),
    )
}


def _subfolders(folder: Path) -> list[Path]:
    return sorted(child for child in folder.iterdir() if child.is_dir() and not is_clutter(child.name))


def _find_root(benchmark: Benchmark, data_dir: Path) -> Path:
    """The folder that holds the domains. Its siblings may be other benchmarks, which share names like `sketch`."""
    level = [data_dir]
    for _ in range(4):
        for folder in level:
            if sum(benchmark.domain_named(child.name) is not None for child in _subfolders(folder)) > 1:
                return folder
        children = [child for folder in level for child in _subfolders(folder)]
        known = [child for child in children if loose_key(child.name) in map(loose_key, benchmark.folders)]
        level = known or children[:50]
    raise UsageError(f"{data_dir} holds no copy of {benchmark.name}. {benchmark.how_to_get_it()}")


def read_benchmark_folder(benchmark: Benchmark, data_dir: Path, layout: str | None) -> RawData:
    root = _find_root(benchmark, data_dir)
    listing = Listing(root, list(walk(str(root))))
    listing.read_layout(layout)
    entries, listing.entries = listing.entries, []
    for entry in entries:
        if benchmark.domain_named(entry.domain):
            listing.entries.append(entry)
        else:
            listing.exclude(entry.path, f"not in a domain of {benchmark.name}")
    require(listing.entries, f"{root} holds no images of {benchmark.name}. {benchmark.how_to_get_it()}")
    _follow_list_files(benchmark, listing, data_dir)
    return listing.labelled()


def _follow_list_files(benchmark: Benchmark, listing: Listing, data_dir: Path) -> None:
    """The official lists, where present, say which files belong. Their label numbers are not used."""
    homes = {listing.root, *([listing.root.parent] if listing.root != data_dir else [])}
    others = {loose_key(folder) for other in BENCHMARKS.values() for folder in other.folders}
    homes |= {sub for home in homes for sub in _subfolders(home) if loose_key(sub.name) not in others}
    listed: set[Entry] = set()
    on_disk: dict[tuple[str | None, str, str], list[Entry]] = defaultdict(list)
    for entry in listing.entries:
        on_disk[benchmark.domain_named(entry.domain), entry.label, entry.path.rpartition("/")[2]].append(entry)
    for path in (path for home in homes for path in home.glob("*.txt")):
        match = LIST_FILE.fullmatch(path.name)
        if not match or not benchmark.domain_named(match[1]) or bool(match[3]) != (benchmark.name == "pacs"):
            continue
        lines = read_list(read_text(path))
        require(lines, f"{path} is no list of '<domain>/<class>/<file> <label>' lines. Repair it, or move it away.")
        for number, image, _ in lines or []:
            listed.update(_listed_entries(benchmark, image.split("/"), on_disk, f"{path}, row {number}"))
    if not listed:
        return
    covered = {entry.domain for entry in listed}
    for entry in listing.entries:
        if entry.domain in covered and entry not in listed:
            listing.exclude(entry.path, "not in the official lists")
    listing.entries = sorted([*listed, *(entry for entry in listing.entries if entry.domain not in covered)])


def _listed_entries(
    benchmark: Benchmark, parts: list[str], on_disk: Mapping[tuple[str | None, str, str], list[Entry]], where: str
) -> list[Entry]:
    """A line may hold the path on its author's disk, and a split folder between domain and class."""
    start = next((place for place in reversed(range(len(parts) - 2)) if benchmark.domain_named(parts[place])), None)
    if start is None:
        raise UsageError(f"{where}: the path names no domain of {benchmark.name}. Correct it, or move the list away.")
    as_listed = Entry(parts[start], parts[-2], "/".join(parts[start:]))
    namesakes = on_disk.get((benchmark.domain_named(parts[start]), parts[-2], parts[-1]), [])
    return [as_listed] if as_listed in namesakes or not namesakes else namesakes


def standardize_benchmark(benchmark: Benchmark, raw: RawData) -> None:
    """Give every copy the same names and, where file names are known, DomainBed's order of rows."""
    dataset, columns = raw.dataset, {}
    for column in ("domain", "label"):
        require(column in dataset.features, f"{raw.origin} has no column {column!r}, so it is not {benchmark.name}.")
        values = read_values(raw, column)
        texts = [benchmark.domain_named(text) or text for text in values.texts] if column == "domain" else values.texts
        columns[column] = pa.array(texts).take(values.ids)
    raw.dataset = dataset.remove_columns(list(columns))
    for column, array in columns.items():
        raw.dataset = raw.dataset.add_column(column, array, new_fingerprint=new_fingerprint())

    found = (len(dataset), len(columns["label"].unique()), sorted(columns["domain"].unique().to_pylist()))
    if found != (benchmark.rows, benchmark.classes, sorted(benchmark.domains)):
        logger.warning(
            "This copy of %s has %d rows, %d classes and the domains %s; the papers' has %d rows, %d classes and %s. "
            "Results may not be comparable.",
            *(benchmark.name, *found, benchmark.rows, benchmark.classes, list(benchmark.domains)),
        )


def in_folder_order(dataset: datasets.Dataset) -> datasets.Dataset:
    """Sort a Hub copy by domain, class and file name, so that it splits as a folder copy does."""
    has_paths = "image_path" in dataset.column_names
    files = arrow_column(dataset, "image_path") if has_paths else arrow_column(dataset, "image", "path")
    if files.null_count:
        logger.warning("This copy has no file names, so its validation rows need not be DomainBed's.")
        return dataset
    classes = pa.array(dataset.features["label"].names).take(arrow_column(dataset, "label"))
    names = pc.replace_substring_regex(files, ".*/", "")
    keys = pa.table({"domain": arrow_column(dataset, "domain"), "class": classes, "file": names})
    order = pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names]).to_numpy()
    return dataset.select(order.astype(np.int64), keep_in_memory=True)
