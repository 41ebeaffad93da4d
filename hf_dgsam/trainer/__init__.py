"""The subclasses of `Trainer`."""

from .base import DGTrainer

__all__ = ["DGTrainer"]
