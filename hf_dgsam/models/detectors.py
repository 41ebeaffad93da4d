"""What an object detector needs beyond a classifier."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from ..common.compat import without_accelerates_state
from .adapters import without_adapter
from .vision import BILINEAR, ImageFormat


def detector_processor(own: Any, images: ImageFormat) -> Any:
    """The model's own, which `pipeline` needs for its boxes, set to resize as the evaluation does."""
    settings = {"size": {"height": images.size, "width": images.size}, "resample": BILINEAR, "do_pad": False}
    return type(own).from_dict(copy.deepcopy(own.to_dict()) | settings)


def _local_loss(loss_function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        with without_accelerates_state():
            return loss_function(*args, **kwargs)
    except ValueError:  # the matcher's, if the outputs have overflowed
        outputs = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and each.is_floating_point()]
        if all(each.isfinite().all() for each in outputs):
            raise
        return sum(each.float().sum() for each in outputs) * math.nan, {}, None


def use_local_box_count(model: PreTrainedModel) -> None:
    """DETR's loss sums the count of boxes over the ranks, and so would wait for ever where one has a batch fewer."""
    inner = without_adapter(model)
    if getattr(inner.loss_function, "func", None) is not _local_loss:
        inner.loss_function = partial(_local_loss, inner.loss_function)  # type: ignore[arg-type, assignment]
