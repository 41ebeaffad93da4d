"""The `mask` column: each row's file, with the codes in it and the class of each."""

import json
from collections import Counter, defaultdict
from itertools import chain, compress
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa

from ...common.names import find_name
from ...common.types import Row
from ...data.tables.categories import Encoded
from ...data.tables.columns import arrow_column, read_domains
from ...data.tables.raw import ColumnNames, RawData, ReadingOptions
from ...data.tables.rows import Rows
from ...errors import first_few, require
from ...modalities.pixels.image_files import absolute_paths, image_paths, stored_cells
from ...modalities.pixels.images import file_bytes, image_size
from ...modalities.pixels.verify import Verdict, content_digest, file_check, verify_images
from ..classes import class_lists, numbering_in
from ..structured import PartLabels, as_column
from .masks import GREY, IGNORED, Code, codes_in, read_mask

SMALL_NUMBERS = 40
"""Class numbers, and not grey levels, lie below this, or leave few gaps."""
NEAR_WHITE = 240
EDGE_SHARE = 0.02
"""Of the black or the white pixels, whichever are fewer."""


class Masks(PartLabels):
    column = "mask"
    usual_columns = ("mask", "masks", "mask_path", "annotation", "segmentation", "label")
    file_columns = ("mask",)

    def encode(self, raw: RawData, column: str, options: ReadingOptions) -> Encoded:
        cells, verdicts = _checked_cells(raw, column)
        faults = [
            f"{raw.locate(row)}: {Path(cells[row]['path'] or 'its mask').name} ({each.problem})"
            for row, each in enumerate(verdicts)
            if each.problem
        ]
        listed = first_few(faults, 5)
        require(not faults, f"{len(faults)} of the masks in {raw.origin} cannot be used: {listed}. Fix them.")
        found = [[Code(*code) for code in json.loads(each.values)] for each in verdicts]
        trained = raw.trained.mask_colours if raw.trained else {}
        known = {int(colour[1:], 16): name for name, colour in trained.items()}
        colours = {code.colour for codes in found for code in codes}
        # A model's colours keep their classes, however a file numbers them.
        has_known_colours = colours <= known.keys() or (known and not any(name.isdecimal() for name in known.values()))
        by_colour = bool(has_known_colours) or _are_colours(found)
        names = (
            {each: known.get(each, f"#{each:06x}") for each in sorted(colours)}
            if by_colour
            else _name_numbers(raw, found)
        )
        classes = list(dict.fromkeys(names.values()))
        require(
            len(classes) < IGNORED,
            f"The masks in {raw.origin} hold {len(classes):,} classes, above the limit of {IGNORED - 1}. If each "
            "object has a value of its own, give all objects of a class the same one.",
        )
        pairs = ((code.value(by_colour), code.colour) for code in chain.from_iterable(found))
        shown = {names[value]: colour for value, colour in pairs if value in names}
        if not by_colour and IGNORED in names and not any(colour % GREY for colour in colours):
            shown = {name: GREY * (IGNORED if name == names[IGNORED] else int(name)) for name in classes}
        if (IGNORED in names or any(each % GREY for each in shown.values())) and len(set(shown.values())) == len(shown):
            raw.facts["mask_colours"] = {name: f"#{colour:06x}" for name, colour in shown.items()}
        for row, (cell, verdict, codes) in enumerate(zip(cells, verdicts, found, strict=True)):
            own = sorted({code.value(by_colour) for code in codes} & names.keys())
            require(own, f"{raw.where(row)}: every pixel of the mask is {IGNORED}, which is ignored. Remove the row.")
            cell |= {"digest": verdict.digest, "size": list(verdict.shape)[::-1], "by_colour": by_colour, "codes": own}
            cell["category"] = [classes.index(names[code]) for code in own]
        return as_column(cells, _mask_feature(classes))

    def check_loaded(self, raw: RawData, dataset: datasets.Dataset, raw_rows: np.ndarray) -> None:
        require("image" in dataset.column_names, f"{raw.origin} has no images to go with its masks. Set image_column.")
        images, sizes = stored_cells(dataset, "image"), arrow_column(dataset, "mask", "size").to_pylist()
        faults = [
            f"{raw.locate(int(row))} (image {own[0]} × {own[1]}, mask {size[0]} × {size[1]})"
            for row, cell, size in zip(raw_rows, images, sizes, strict=True)
            if (own := image_size(cell)) != tuple(size)
        ]
        require(
            not faults,
            f"{len(faults)} of the masks in {raw.origin} differ in size from their images: {first_few(faults, 5)}. "
            "Resize them by nearest neighbour.",
        )
        codes = arrow_column(dataset, "mask", "codes").to_pylist()
        for name, rows in read_domains(dataset, "domain").rows().items():
            # Its 255 was ignored, since other domains hold other values.
            is_empty = all(codes[row] == [0] for row in rows) and any(own != [0] for own in codes)
            require(
                not (is_empty and any(_has_ignored(dataset, int(row)) for row in rows[:50])),
                f"The masks of {name!r} hold only 0 and 255, and those of other domains hold class numbers, beside "
                "which 255 is ignored. Save them all in one way.",
            )

    def arrange(self, raw: RawData, names: ColumnNames) -> ColumnNames:
        """The masks of rows that are to be predicted are not read."""
        if names.optional and (masks := self.find(raw, names)):
            raw.dataset = raw.dataset.remove_columns(masks)
        return names

    def check_repeated_file(self, raw: RawData, path: str, rows: tuple[int, int], labels: pa.Array) -> None:
        super().check_repeated_file(raw, path, rows, labels.field("digest"))

    def to_bytes(self, dataset: Rows) -> bytes:
        return "".join(arrow_column(dataset, "mask", "digest").to_pylist()).encode()

    def for_model(self, dataset: datasets.Dataset, outputs: list[str]) -> datasets.Dataset:
        classes, cells = self.classes(dataset) or [], arrow_column(dataset, "mask").to_pylist()
        require(
            len(outputs) == 2
            or classes != ["0", "1"]
            or not any(IGNORED in cell["codes"] and not cell["by_colour"] for cell in cells),
            f"The masks hold only 0 and 255, and the model has {len(outputs)} classes. Save them as class numbers.",
        )
        are_places = all(each.isdecimal() and int(each) < len(outputs) for each in classes)
        if are_places and not any(find_name(each, outputs) for each in classes):  # the model's classes have names
            return self.renumbered(dataset, np.array(classes, dtype=int), outputs)
        present = {number for cell in cells for number in cell["category"]}
        return self.renumbered(dataset, numbering_in(outputs, classes, present), outputs)

    def renumbered(self, dataset: datasets.Dataset, numbering: np.ndarray, classes: list[str]) -> datasets.Dataset:
        """The pixels of the other classes are ignored."""
        cells = arrow_column(dataset, "mask").to_pylist()
        for cell in cells:
            numbers = numbering[cell["category"]]
            is_kept = numbers >= 0
            require(
                is_kept.any(), f"The mask {cell['path'] or ''} shows no class of the source domains. Remove its row."
            )
            cell |= {"codes": list(compress(cell["codes"], is_kept)), "category": numbers[is_kept].tolist()}
        return self.replaced(dataset, *as_column(cells, _mask_feature(classes)))


def _has_ignored(dataset: datasets.Dataset, row: int) -> bool:
    cell = dataset.select_columns(["mask"])[row]["mask"]
    return not cell["by_colour"] and bool(np.any(read_mask(file_bytes(cell)).numbers == IGNORED))


def _mask_feature(classes: list[str]) -> Row:
    whole = datasets.List(datasets.Value("int32"))
    return {
        "path": datasets.Value("string"),
        "bytes": datasets.Value("binary"),
        "digest": datasets.Value("string"),
        "size": whole,
        "by_colour": datasets.Value("bool"),
        "codes": whole,
        "category": class_lists(classes),
    }


@file_check
def _check(cell: str | Row) -> Verdict:
    mask = read_mask(content := file_bytes(cell))
    return Verdict(digest=content_digest(content), shape=mask.colours.shape, values=json.dumps(codes_in(mask)))


def _checked_cells(raw: RawData, column: str) -> tuple[list[Row], list[Verdict]]:
    feature = raw.dataset.features[column]
    if not isinstance(feature, dict) and (paths := image_paths(raw, column)) is not None:
        files = absolute_paths(raw, paths)
        verdicts = verify_images(files, f"{raw.origin} as masks", False, _check)
        return [{"path": file, "bytes": None} for file in files], verdicts
    cells = [cell or {"path": "", "bytes": None} for cell in arrow_column(raw.dataset, column).to_pylist()]
    return cells, list(map(_check, cells))


def _name_numbers(raw: RawData, found: list[list[Code]]) -> dict[int, str]:
    """The class of each value. One that is left out is ignored."""
    pixels: Counter[int] = Counter()
    for code in chain.from_iterable(found):
        pixels[code.value(by_colour=False)] += code.pixels
    others, solid = pixels.keys() - {0, IGNORED}, {code.number for codes in found for code in codes if code.is_solid}
    are_small = max(others, default=0) < max(SMALL_NUMBERS, 3 * len(others))
    are_few = sum(pixels[each] for each in others) < EDGE_SHARE * min(pixels[0], pixels[IGNORED])
    # As where some files have one bit, and others eight.
    is_mixed = others == {1} and not any({1, IGNORED} <= {code.number for code in codes} for codes in found)
    # A rare value that fills an area is a class, unless greys near white show that the edges were smoothed.
    are_edges = are_few and max(others) > NEAR_WHITE if others & solid else are_few or not are_small
    if not others or (IGNORED in pixels and (is_mixed or (are_edges and max(others) < IGNORED))):
        raw.reasons.append("The masks are black and white, so they hold two classes.")
        return {each: str(int(each > 127 or (is_mixed and each))) for each in sorted({0, IGNORED, *others})}
    ignores = IGNORED in pixels and are_small
    raw.reasons.append(
        f"Each value in the masks is a class{f', but {IGNORED} is ignored beside small numbers' * ignores}."
    )
    return {each: str(each) for each in sorted(pixels) if not (ignores and each == IGNORED)}


def _are_colours(found: list[list[Code]]) -> bool:
    """Also if the palettes disagree, as when a program has chosen each file's own."""
    colours = defaultdict(set)
    for number, colour, *_ in chain.from_iterable(found):
        if number is None or colour % GREY or number == 0:
            colours[number].add(colour)
    return None in colours or any(len(own) > 1 for own in colours.values())
