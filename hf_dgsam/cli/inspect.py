"""The command `inspect`."""

from argparse import Namespace

import datasets

from ..common.formatting import number
from ..common.names import comma_joined
from ..common.options import DataOptions, MethodOptions
from ..common.outputs import writing
from ..common.recipe_files import read_recipe
from ..data.audit import SHORTCUT_THRESHOLD, audit, describe_rows
from ..data.baselines import find_shortcuts
from ..data.contact_sheet import draw_contact_sheet, draw_labels, shown_rows
from ..data.site_spread import SiteSpread, measure_spread
from ..data.sources import load_data
from ..data.tables.provenance import read_provenance
from ..errors import first_few, require
from ..fitting.rules import parts_for
from ..modalities import IMAGES, Modality, modality_of
from ..reports.grid import Grid
from ..reports.score_table import MOST_DOMAINS
from ..tasks import task_of_data
from ..tasks.structured import StructuredTask
from ..trainer.runs.recipe import check_fields
from .output import print_table

MOST_DUPLICATES = 100


def run_inspect(arguments: Namespace) -> None:
    require(arguments.image_size > 0, "image_size must be 1 or more.")
    arguments.skip_unreadable = True  # they are to be listed, not refused
    options = DataOptions(**{name: getattr(arguments, name) for name in vars(DataOptions())})
    dataset = load_data(options, comma_joined(arguments.domain_column))
    found = audit(dataset)
    print(f"{len(dataset)} rows in {len(found.rows)} domains. Columns: {', '.join(dataset.column_names)}.")
    for reason in read_provenance(dataset).get("reasons", ()):
        print(reason)
    counts, targets = found.labels.counts, found.labels.targets
    if len(found.rows) > MOST_DOMAINS:
        sizes = sorted(found.rows.values())
        print(
            f"A domain has {sizes[0]} to {sizes[-1]} rows, and {sizes[len(sizes) // 2]} at the median. "
            "Set domains_per_step to train."
        )
        rows = [[name, str(sum(own.values())), str(sum(map(bool, own.values())))] for name, own in counts.items()]
        print_table(Grid("", ["class", "rows", "domains"], rows))
    elif counts:
        rows = [[name, *map(str, own.values())] for name, own in (*counts.items(), ("(all)", found.rows))]
        print_table(Grid("", ["class", *found.rows], rows))
    else:
        rows = [[name, str(size), *map(number, targets.get(name, (None, None)))] for name, size in found.rows.items()]
        print_table(Grid("", ["domain", "rows", "mean target", "SD"], rows))

    _section("Skipped files", [f"{entry['path']}: {entry['reason']}" for entry in found.excluded])
    _section("Duplicates", [" = ".join(group) for group in describe_rows(dataset, found.duplicates)], MOST_DUPLICATES)
    missing = [f"{domain}: {first_few(names)}" for domain, names in found.missing_classes.items()]
    _section("Classes missing from a domain", missing, MOST_DOMAINS)
    if found.labels.domain_explains >= SHORTCUT_THRESHOLD:
        print(
            f"\nWarning: the domain alone predicts the label. Knowing it removes {found.labels.domain_explains:.0%} "
            f"of the {'errors of a blind guess' if counts else 'variance'}, so a model can score well by "
            "recognising the domain."
        )
    if spread := measure_spread(dataset):
        print(f"\n{spread.describe()}")
    for shortcut in find_shortcuts(dataset):
        print(f"\nWarning: {shortcut}")
    if (modality := modality_of(dataset)) and modality.name in dataset.column_names:
        _show_rows(arguments, dataset, modality, spread)


def _show_rows(arguments: Namespace, dataset: datasets.Dataset, modality: Modality, spread: SiteSpread | None) -> None:
    if modality is not IMAGES:
        _section("Rows as they were read", [f"{site}: {row['caption']}" for site, row in shown_rows(dataset, 1)])
    elif isinstance(task_of_data(dataset), StructuredTask) and not arguments.recipe:
        with writing(arguments.contact_sheet) as path:
            draw_labels(dataset, path)
        print(f"\nThe labels as they were read: {arguments.contact_sheet}")
    else:
        with writing(arguments.contact_sheet) as path:
            draw_contact_sheet(dataset, _recipes(arguments, dataset, spread), path)
        print(f"\nWhat the model will see: {arguments.contact_sheet}")
        if not arguments.recipe:
            print("fit also chooses a size, a crop and turns. To see those, give --recipe with its recipe.yaml.")


def _recipes(arguments: Namespace, dataset: datasets.Dataset, spread: SiteSpread | None) -> dict[str, MethodOptions]:
    if arguments.recipe:
        recipes = {"augmented": check_fields(read_recipe(arguments.recipe))}
    else:
        fixed = check_fields(parts_for(task_of_data(dataset).name, IMAGES.family)["recipe"])
        recipes = {"in train": {}, "in fit": fixed | (spread.augmentation() if spread else {})}
    size = {"image_size": arguments.image_size}
    return {
        caption: MethodOptions(**size | {key: own for key, own in fields.items() if hasattr(MethodOptions, key)})
        for caption, fields in recipes.items()
    }


def _section(title: str, lines: list[str], most: int | None = None) -> None:
    shown = [*lines[:most], "..."] if most and len(lines) > most else lines
    print(f"\n{title}: {len(lines) or 'none'}", *(f"  {line}" for line in shown), sep="\n")
