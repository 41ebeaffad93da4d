"""What an object detector needs beyond a classifier."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import PreTrainedModel

from ..common.compat import without_accelerates_state
from ..errors import require
from .adapters import without_adapter
from .labels import label_names, require_same_numbering, set_label_names
from .vision import BILINEAR, ImageFormat


def detector_processor(own: Any, images: ImageFormat) -> Any:
    """The model's own, which `pipeline` needs for its boxes, set to resize as the evaluation does."""
    settings = {"size": {"height": images.size, "width": images.size}, "resample": BILINEAR, "do_pad": False}
    return type(own).from_dict(copy.deepcopy(own.to_dict()) | settings)


def name_boxes(model: PreTrainedModel, classes: list[str]) -> None:
    """Give a user's model object the data's class names."""
    config = model.config
    require(
        config.num_labels == len(classes),
        f"The model has {config.num_labels} classes, and the data {len(classes)}. Pass its id instead of the object.",
    )
    require_same_numbering(label_names(model), classes)
    set_label_names(config, classes)


def _local_loss(loss_function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with without_accelerates_state():
        return loss_function(*args, **kwargs)


def use_local_box_count(model: PreTrainedModel) -> None:
    """DETR's loss sums the count of boxes over the ranks, and so would wait for ever where one has a batch fewer."""
    inner = without_adapter(model)
    if getattr(inner.loss_function, "func", None) is not _local_loss:
        inner.loss_function = partial(_local_loss, inner.loss_function)  # type: ignore[arg-type, assignment]
