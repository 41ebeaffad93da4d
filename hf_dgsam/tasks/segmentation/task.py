"""A class for each pixel."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from PIL import Image
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel

from ...common.files import without_local_paths
from ...common.names import find_name
from ...common.options import MethodOptions
from ...errors import UsageError, require
from ...metrics.details import Details, Mistake
from ...metrics.table import DICE, IOU
from ...modalities import IMAGES
from ...modalities.base import Architecture, Encoder, Modality, Prepared
from ...modalities.image import THUMBNAIL_SIDE, rgb_format
from ...modalities.pixels.images import data_url, image_size, read_image
from ...modalities.pixels.transforms import augmentations
from ...models.segmenters import segmenter_processor
from ...tables.categories import Encoded
from ...tables.columns import Domains, arrow_column
from ...tables.raw import ColumnNames, RawData, ReadingOptions, new_fingerprint
from ...tables.rows import Rows
from ..base import LabelSurvey
from ..classes import lists_as_matrix, numbering_in, survey_of_classes
from ..outputs import DomainOutputs, Outputs, PageWording
from ..parts import ClassesOfParts
from .column import as_column, encode_masks, require_matching_masks
from .masks import IGNORED, as_image, class_colours, read_classes
from .pipeline import MaskPipeline, enlarged, predicted_classes
from .scores import count_pixels, score_masks


class Segmentation(ClassesOfParts):
    """A mask for each image, with cross-entropy over the pixels as the loss."""

    name = "segmentation"
    metrics = (IOU, DICE)
    column = "mask"
    usual_columns = ("mask", "masks", "mask_path", "annotation", "segmentation", "label")
    modalities = (IMAGES,)
    model_kind = Architecture("ForSemanticSegmentation", "image-segmentation")
    has_label_files = True

    def arrange(self, raw: RawData, names: ColumnNames) -> ColumnNames:
        """The masks of rows that are to be predicted are not read."""
        if names.optional and (masks := self.find_labels(raw, names)):
            raw.dataset = raw.dataset.remove_columns(masks)
        return names

    def encode(self, raw: RawData, column: str, options: ReadingOptions) -> Encoded:
        return encode_masks(raw, column)

    def check_repeated_file(self, raw: RawData, path: str, rows: tuple[int, int], labels: pa.Array) -> None:
        super().check_repeated_file(raw, path, rows, labels.field("digest"))

    def check_loaded(self, raw: RawData, dataset: datasets.Dataset, raw_rows: np.ndarray) -> None:
        require("image" in dataset.column_names, f"{raw.origin} has no images to go with its masks. Set image_column.")
        require_matching_masks(raw, dataset, raw_rows)

    def classes(self, dataset: Any) -> list[str] | None:
        return dataset.features["mask"]["category"].feature.names if self.is_declared_for(dataset) else None

    def label_bytes(self, dataset: Rows) -> bytes:
        return "".join(arrow_column(dataset, "mask", "digest").to_pylist()).encode()

    def survey(self, dataset: datasets.Dataset, domains: Domains) -> LabelSurvey:
        """It counts the images that show each class."""
        classes = self.classes(dataset) or []
        matrix = lists_as_matrix(arrow_column(dataset, "mask", "category"), len(classes))
        return survey_of_classes(classes, matrix, domains, one_per_row=False)

    def configure(self, config: PreTrainedConfig) -> None:
        super().configure(config)
        if getattr(config, "use_auxiliary_head", False):
            config.use_auxiliary_head = False  # so that the loss follows from the logits

    def prepare(
        self,
        modality: Modality,
        model: PreTrainedModel,
        dataset: Rows,
        args: MethodOptions,
        processor: Any,
        trains: bool,
    ) -> Prepared:
        self.require_plain_loss(args)
        images = replace(rgb_format(model, processor, args.image_size), center_crop=1.0)
        model.dg_processor = own = segmenter_processor(images)
        return Prepared(MaskPipeline(images, *augmentations(args)), own)

    def for_model(self, dataset: datasets.Dataset, outputs: list[str]) -> datasets.Dataset:
        classes, cells = self.output_names(dataset), arrow_column(dataset, "mask").to_pylist()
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

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(enlarged(logits, labels.shape[1:]), labels, ignore_index=IGNORED)

    def suits(self, logits: Tensor, labels: Tensor) -> bool:
        return (logits.ndim, labels.ndim) == (4, 3)

    def row_outputs(
        self, logits: Any, labels: Any, rows: Iterable[Mapping[str, Any]], encoder: Encoder | None
    ) -> list[Any]:
        if not isinstance(encoder, MaskPipeline) or logits is None:
            return []
        masks = (read_classes(row["mask"]) for row in rows)
        pairs = zip(self.main(logits), masks, strict=True)
        return [count_pixels(predicted_classes(own, *true.shape), true) for own, true in pairs]

    def score(self, found: DomainOutputs, outputs: Outputs, details: Details) -> dict[str, float]:
        count = 1 + max(int(each[:, 0].max()) for each in found.items)
        return score_masks(found, outputs.names(count), details)

    def examples(self, found: DomainOutputs, outputs: Outputs) -> dict[str, Any]:
        raise UsageError("evaluate_modules would need every mask in memory. Leave it out, or use compute_metrics.")

    def predictions(
        self, logits: Any, rows: Iterable[Mapping[str, Any]], outputs: Outputs, encoder: Encoder
    ) -> list[dict[str, Any]]:
        names = outputs.names((scores := self.main(logits)).shape[1])
        masks = (predicted_classes(own, *image_size(row["image"])[::-1]) for own, row in zip(scores, rows, strict=True))
        return [{"prediction": as_image(mask, names, outputs.mask_colours or {})} for mask in masks]

    def show(self, modality: Modality, row: Mapping[str, Any], prediction: Any, outputs: Outputs) -> dict[str, Any]:
        """The image under its true mask, and under the predicted one."""
        image = read_image(row["image"], allow_truncated=True).copy()
        image.thumbnail((2 * THUMBNAIL_SIDE,) * 2)
        colours = np.full((256, 3), 255, dtype=np.uint8)
        colours[: len(outputs.classes or ())] = class_colours(outputs.classes or [])
        masks = {"true": Image.fromarray(colours[read_classes(row["mask"])])}
        if prediction is not None and prediction.mode == "L":
            greys = [int((outputs.mask_colours or {})[name][-2:], 16) for name in outputs.classes or ()]
            colours[greys] = class_colours(outputs.classes or [])
            prediction = Image.fromarray(colours[np.asarray(prediction)])
        masks |= {} if prediction is None else {"predicted": prediction.convert("RGB")}
        overlays = {
            name: data_url(Image.blend(image, mask.resize(image.size, Image.Resampling.NEAREST), 0.45), "jpeg")
            for name, mask in masks.items()
        }
        return {
            "images": {"image": data_url(image, "jpeg")} | overlays,
            "caption": without_local_paths(row.get("path")),
        }

    def page_wording(self, outputs: Outputs) -> PageWording:
        return PageWording("Worst masks", ["IoU and Dice pool each site's pixels, at the masks' own size."], "pixels")

    def caption(self, mistake: Mistake) -> dict[str, str]:
        return {"IoU": f"{1 - mistake.confidence:.3f}"}


def _with_masks(dataset: datasets.Dataset, cells: list[dict[str, Any]], classes: list[str]) -> datasets.Dataset:
    column, feature = as_column(cells, classes)
    return dataset.remove_columns("mask").add_column("mask", column, feature=feature, new_fingerprint=new_fingerprint())
