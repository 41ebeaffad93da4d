"""Masks as a task's labels."""

import datasets
import numpy as np
import pyarrow as pa

from ...common.names import find_name
from ...common.types import Row
from ...data.tables.categories import Encoded
from ...data.tables.columns import arrow_column, read_domains, undecoded
from ...data.tables.raw import ColumnNames, RawData, ReadingOptions, new_fingerprint
from ...data.tables.rows import Rows
from ...errors import first_few, require
from ...modalities.pixels.images import file_bytes, image_size
from ..classes import numbering_in
from ..structured import PartLabels
from .column import as_column, encode_masks
from .masks import IGNORED, read_mask


class Masks(PartLabels):
    column = "mask"
    usual_columns = ("mask", "masks", "mask_path", "annotation", "segmentation", "label")
    file_columns = ("mask",)

    def encode(self, raw: RawData, column: str, options: ReadingOptions) -> Encoded:
        return encode_masks(raw, column)

    def check_loaded(self, raw: RawData, dataset: datasets.Dataset, raw_rows: np.ndarray) -> None:
        require("image" in dataset.column_names, f"{raw.origin} has no images to go with its masks. Set image_column.")
        stored = undecoded(dataset.select_columns(["image"]))
        images = (cell for batch in stored.iter(256) for cell in batch["image"])
        faults = [
            f"{raw.locate(int(row))} (image {own[0]} × {own[1]}, mask {size[0]} × {size[1]})"
            for row, cell, size in zip(raw_rows, images, arrow_column(dataset, "mask", "size").to_pylist(), strict=True)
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
            numbering = np.array(classes, dtype=int)
        else:
            numbering = numbering_in(outputs, classes, {number for cell in cells for number in cell["category"]})
        return _with_masks(dataset, [e | {"category": numbering[e["category"]].tolist()} for e in cells], outputs)

    def with_only_classes(self, dataset: datasets.Dataset, is_kept: np.ndarray) -> datasets.Dataset:
        """The pixels of the other classes are ignored."""
        cells, numbers = arrow_column(dataset, "mask").to_pylist(), (is_kept.cumsum() - 1).tolist()
        for cell in cells:
            pairs = [(code, own) for code, own in zip(cell["codes"], cell["category"], strict=True) if is_kept[own]]
            require(pairs, f"The mask {cell['path'] or ''} shows no class of the source domains. Remove its row.")
            cell |= {"codes": [code for code, _ in pairs], "category": [numbers[own] for _, own in pairs]}
        return _with_masks(dataset, cells, np.array(self.classes(dataset))[is_kept].tolist())


def _has_ignored(dataset: datasets.Dataset, row: int) -> bool:
    cell = dataset.select_columns(["mask"])[row]["mask"]
    return not cell["by_colour"] and bool(np.any(read_mask(file_bytes(cell)).numbers == IGNORED))


def _with_masks(dataset: datasets.Dataset, cells: list[Row], classes: list[str]) -> datasets.Dataset:
    column, feature = as_column(cells, classes)
    return dataset.remove_columns("mask").add_column("mask", column, feature=feature, new_fingerprint=new_fingerprint())
