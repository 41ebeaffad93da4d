"""Domain generalization for the Hugging Face Trainer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .common.version import VERSION

if TYPE_CHECKING:
    from .callbacks import GradientMaskingCallback, SWACallback, SWADCallback
    from .config import DGConfig
    from .data.batching.sampler import DomainGroupedBatchSampler
    from .data.sources import load_domain_dataset
    from .data.splits import leave_one_domain_out
    from .fitting.main import fit
    from .fitting.result import FitResult
    from .objectives import Objective
    from .serving.adapt import adapt
    from .serving.predictor import Predictor
    from .sharpness.measure import measure_sharpness
    from .steps import StepRule
    from .trainer.base import DGTrainer
    from .trainer.seq2seq import Seq2SeqDGConfig, Seq2SeqDGTrainer

__version__ = VERSION
__all__ = [
    "DGConfig",
    "DGTrainer",
    "DomainGroupedBatchSampler",
    "FitResult",
    "GradientMaskingCallback",
    "Objective",
    "Predictor",
    "SWACallback",
    "SWADCallback",
    "Seq2SeqDGConfig",
    "Seq2SeqDGTrainer",
    "StepRule",
    "adapt",
    "fit",
    "leave_one_domain_out",
    "load_domain_dataset",
    "measure_sharpness",
]

# Imported on first use, so that `hf-dgsam --help` does not wait for torch.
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


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
