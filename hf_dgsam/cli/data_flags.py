from argparse import Namespace
from typing import Any

import datasets

from ..serving.reading import READING_OPTIONS, load_for_model
from .printing import quiet_libraries


def reading_flags(arguments: Namespace) -> dict[str, Any]:
    """Those that the user gave."""
    return {name: value for name in READING_OPTIONS if (value := getattr(arguments, name, None)) is not None}


def load_from_flags(arguments: Namespace, model: str, *, needs_labels: bool = True) -> datasets.Dataset:
    quiet_libraries()
    return load_for_model(model, None, reading_flags(arguments), needs_labels=needs_labels)
