"""The `mask` column: each row's file, with the codes in it and the class of each."""

import json
import os
from collections import Counter, defaultdict
from itertools import chain
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from ...common.types import Row
from ...data.tables.categories import Encoded
from ...data.tables.columns import arrow_column
from ...data.tables.raw import RawData
from ...errors import first_few, require
from ...modalities.pixels.image_files import image_paths
from ...modalities.pixels.images import file_bytes
from ...modalities.pixels.verify import Verdict, content_digest, file_check, verify_images
from .masks import GREY, IGNORED, Code, codes_in, read_mask

SMALL_NUMBERS = 40
"""Class numbers, and not grey levels, lie below this, or leave few gaps."""
NEAR_WHITE = 240
EDGE_SHARE = 0.02
"""Of the black or the white pixels, whichever are fewer."""


def mask_feature(classes: list[str]) -> Row:
    whole = datasets.List(datasets.Value("int32"))
    return {
        "path": datasets.Value("string"),
        "bytes": datasets.Value("binary"),
        "digest": datasets.Value("string"),
        "size": whole,
        "by_colour": datasets.Value("bool"),
        "codes": whole,
        "category": datasets.List(datasets.ClassLabel(names=classes)),
    }


def as_column(cells: list[Row], classes: list[str]) -> Encoded:
    feature = mask_feature(classes)
    return pa.array(cells, datasets.Features(mask=feature).arrow_schema.field(0).type), feature


@file_check
def _check(cell: str | Row) -> Verdict:
    mask = read_mask(content := file_bytes(cell))
    return Verdict(digest=content_digest(content), shape=mask.colours.shape, values=json.dumps(codes_in(mask)))


def _stored_cells(raw: RawData, column: str) -> tuple[list[Row], list[Verdict]]:
    feature = raw.dataset.features[column]
    if not isinstance(feature, dict) and (paths := image_paths(raw, column)) is not None:
        files = [os.path.join(os.path.abspath(raw.folder or "."), path) for path in paths]
        verdicts = verify_images(files, f"{raw.origin} as masks", False, _check)
        return [{"path": file, "bytes": None} for file in files], verdicts
    cells = [cell or {"path": "", "bytes": None} for cell in arrow_column(raw.dataset, column).to_pylist()]
    return cells, list(map(_check, cells))


def encode_masks(raw: RawData, column: str) -> Encoded:
    cells, verdicts = _stored_cells(raw, column)
    faults = [
        f"{raw.locate(row)}: {Path(cells[row]['path'] or 'its mask').name} ({each.problem})"
        for row, each in enumerate(verdicts)
        if each.problem
    ]
    require(not faults, f"{len(faults)} of the masks in {raw.origin} cannot be used: {first_few(faults, 5)}. Fix them.")
    found = [[Code(*code) for code in json.loads(each.values)] for each in verdicts]
    known = {int(colour[1:], 16): name for name, colour in (raw.trained.mask_colours if raw.trained else {}).items()}
    colours = {code.colour for codes in found for code in codes}
    # A model's colours keep their classes, however a file numbers them.
    has_known_colours = colours <= known.keys() or (known and not any(name.isdecimal() for name in known.values()))
    by_colour = bool(has_known_colours) or _are_colours(found)
    names: dict[Any, str] = (
        {each: known.get(each, f"#{each:06x}") for each in sorted(colours)} if by_colour else _name_numbers(raw, found)
    )
    classes = list(dict.fromkeys(names.values()))
    require(
        len(classes) < IGNORED,
        f"The masks in {raw.origin} hold {len(classes):,} classes, above the limit of {IGNORED - 1}. If each object "
        "has a value of its own, give all objects of a class the same one.",
    )
    shown = {names[code[by_colour]]: code.colour for codes in found for code in codes if code[by_colour] in names}
    if not by_colour and IGNORED in names and not any(colour % GREY for colour in colours):
        shown = {name: GREY * (IGNORED if name == names[IGNORED] else int(name)) for name in classes}
    if (IGNORED in names or any(each % GREY for each in shown.values())) and len(set(shown.values())) == len(shown):
        raw.facts["mask_colours"] = {name: f"#{colour:06x}" for name, colour in shown.items()}
    for row, (cell, verdict, codes) in enumerate(zip(cells, verdicts, found, strict=True)):
        own: Any = sorted({code[by_colour] for code in codes} & names.keys())
        require(own, f"{raw.where(row)}: every pixel of the mask is {IGNORED}, which is ignored. Remove the row.")
        cell |= {"digest": verdict.digest, "size": list(verdict.shape)[::-1], "by_colour": by_colour, "codes": own}
        cell["category"] = [classes.index(names[code]) for code in own]
    return as_column(cells, classes)


def _name_numbers(raw: RawData, found: list[list[Code]]) -> dict[Any, str]:
    """The class of each value. One that is left out is ignored."""
    pixels: Counter[Any] = Counter()
    for code in chain.from_iterable(found):
        pixels[code.number] += code.pixels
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
