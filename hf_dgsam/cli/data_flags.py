from argparse import Namespace
from dataclasses import fields

import datasets

from ..common.options import DataOptions
from ..data.sources import load_data
from ..experiments.saved.model import only_domains
from .printing import quiet_libraries


def load_from_flags(arguments: Namespace, *, optional_columns: bool = False) -> datasets.Dataset:
    quiet_libraries()
    options = DataOptions(**{each.name: getattr(arguments, each.name) for each in fields(DataOptions)})
    dataset = load_data(options, arguments.domain_column, optional_columns=optional_columns)
    return only_domains(dataset, getattr(arguments, "domains", None))
