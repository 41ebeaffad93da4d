"""A class for each pixel."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from PIL import Image
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel

from ...common.files import without_local_paths
from ...common.options import MethodOptions
from ...common.types import Row
from ...errors import UsageError
from ...metrics.details import Details, Mistake
from ...metrics.table import DICE, IOU
from ...modalities import IMAGES
from ...modalities.base import Architecture, Encoder, Modality, Prepared
from ...modalities.image import THUMBNAIL_SIDE, rgb_format
from ...modalities.pixels.images import data_url, image_size, read_image
from ...modalities.pixels.transforms import augmentations
from ...models.processors import Processor
from ...models.vision import segmenter_processor
from ..outputs import DomainOutputs, Logits, Outputs, main_logits
from ..page import Page
from ..structured import PartModel, StructuredTask
from .labels import Masks
from .masks import IGNORED, as_image, class_colours, read_classes
from .pipeline import MaskPipeline, enlarged, predicted_classes
from .scores import count_pixels, score_masks


class Segmenter(PartModel):
    own_architecture = Architecture("ForSemanticSegmentation", "image-segmentation")

    def configure(self, config: PreTrainedConfig) -> None:
        super().configure(config)
        if getattr(config, "use_auxiliary_head", False):
            config.use_auxiliary_head = False  # so that the loss follows from the logits

    def encoder(self, model: PreTrainedModel, args: MethodOptions, processor: Processor | None) -> Prepared:
        images = replace(rgb_format(model, processor, args.image_size), center_crop=1.0)
        model.dg_processor = own = segmenter_processor(images)
        return Prepared(MaskPipeline(images, *augmentations(args)), own)


class MaskPage(Page):
    def show(self, modality: Modality, row: Row, prediction: Image.Image | None, outputs: Outputs) -> Row:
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

    def caption(self, mistake: Mistake) -> dict[str, str]:
        return {"IoU": f"{1 - mistake.confidence:.3f}"}


class Segmentation(StructuredTask):
    """A mask for each image, with cross-entropy over the pixels as the loss."""

    name = "segmentation"
    metrics = (IOU, DICE)
    labels = Masks()
    model = Segmenter(modalities=(IMAGES,))
    page = MaskPage("Worst masks", "IoU and Dice pool each site's pixels, at the masks' own size.", "pixels")

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(enlarged(logits, labels.shape[1:]), labels, ignore_index=IGNORED)

    def suits(self, logits: Tensor, labels: Tensor) -> bool:
        return (logits.ndim, labels.ndim) == (4, 3)

    def row_outputs(
        self, logits: Logits, labels: object, rows: Iterable[Row], encoder: Encoder | None
    ) -> list[np.ndarray]:
        if not isinstance(encoder, MaskPipeline) or logits is None:
            return []
        masks = (read_classes(row["mask"]) for row in rows)
        pairs = zip(main_logits(logits), masks, strict=True)
        return [count_pixels(predicted_classes(own, *true.shape), true) for own, true in pairs]

    def score(self, found: DomainOutputs, outputs: Outputs, details: Details) -> dict[str, float]:
        count = 1 + max(int(each[:, 0].max()) for each in found.items)
        return score_masks(found, outputs.names(count), details)

    def examples(self, found: DomainOutputs, outputs: Outputs) -> Row:
        raise UsageError("evaluate_modules would need every mask in memory. Leave it out, or use compute_metrics.")

    def predictions(self, logits: Logits, rows: Iterable[Row], outputs: Outputs, encoder: Encoder) -> list[Row]:
        names = outputs.names((scores := main_logits(logits)).shape[1])
        masks = (predicted_classes(own, *image_size(row["image"])[::-1]) for own, row in zip(scores, rows, strict=True))
        return [{"prediction": as_image(mask, names, outputs.mask_colours or {})} for mask in masks]
