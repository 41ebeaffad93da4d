from argparse import Namespace
from dataclasses import fields

import datasets

from ..common.options import DataOptions
from ..data.sources import load_data
from ..experiments.saved.model import only_domains, reading_options
from .printing import quiet_libraries


def load_from_flags(
    arguments: Namespace, model: str | None = None, *, optional_columns: bool = False
) -> datasets.Dataset:
    """For a saved `model`, the data is read as for its training, unless a flag says otherwise."""
    quiet_libraries()
    given = {each.name: getattr(arguments, each.name) for each in fields(DataOptions)}
    if model is not None:
        stored = reading_options(model, given["task"], needs_labels=not optional_columns)
        given |= {name: value for name, value in stored.items() if given[name] is None}
    needs_domain = model is None or optional_columns
    dataset = load_data(
        DataOptions(**given), arguments.domain_column, optional_columns=optional_columns, needs_domain=needs_domain
    )
    return only_domains(dataset, getattr(arguments, "domains", None))
