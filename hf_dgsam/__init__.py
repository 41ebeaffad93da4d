"""Domain generalization for the Hugging Face Trainer."""

from importlib import import_module
from typing import TYPE_CHECKING

from .common.version import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from .callbacks import GradientMaskingCallback as GradientMaskingCallback
    from .callbacks import SWACallback as SWACallback
    from .callbacks import SWADCallback as SWADCallback
    from .config import DGConfig as DGConfig
    from .data.batching.sampler import DomainGroupedBatchSampler as DomainGroupedBatchSampler
    from .data.sources import load_domain_dataset as load_domain_dataset
    from .data.splits import leave_one_domain_out as leave_one_domain_out
    from .fitting.main import fit as fit
    from .fitting.result import FitResult as FitResult
    from .objectives import Objective as Objective
    from .serving.adapt import adapt as adapt
    from .serving.predictor import Predictor as Predictor
    from .sharpness.measure import measure_sharpness as measure_sharpness
    from .steps import StepRule as StepRule
    from .trainer.base import DGTrainer as DGTrainer
    from .trainer.seq2seq import Seq2SeqDGConfig as Seq2SeqDGConfig
    from .trainer.seq2seq import Seq2SeqDGTrainer as Seq2SeqDGTrainer
else:  # imported on first use, so that `hf-dgsam --help` does not wait for torch
    _HOMES = {
        "DGConfig": "config",
        "DGTrainer": "trainer.base",
        "DomainGroupedBatchSampler": "data.batching.sampler",
        "FitResult": "fitting.result",
        "GradientMaskingCallback": "callbacks",
        "Objective": "objectives",
        "Predictor": "serving.predictor",
        "SWACallback": "callbacks",
        "SWADCallback": "callbacks",
        "Seq2SeqDGConfig": "trainer.seq2seq",
        "Seq2SeqDGTrainer": "trainer.seq2seq",
        "StepRule": "steps",
        "adapt": "serving.adapt",
        "fit": "fitting.main",
        "leave_one_domain_out": "data.splits",
        "load_domain_dataset": "data.sources",
        "measure_sharpness": "sharpness.measure",
    }
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
