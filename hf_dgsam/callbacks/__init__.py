"""Callbacks that act around the optimizer step: masking, weight averaging, warm start and diagnostics."""

from .averaging import AveragingCallback, EMACallback, SWACallback
from .head_gradients import GradientMaskingCallback
from .swad import SWADCallback

AVERAGING: dict[str, type[AveragingCallback]] = {kind.name: kind for kind in (SWACallback, SWADCallback, EMACallback)}

__all__ = ["AVERAGING", "AveragingCallback", "GradientMaskingCallback", "SWACallback", "SWADCallback"]
