from argparse import Namespace

from ..common.formatting import number
from ..data.audit import SHORTCUT_THRESHOLD, audit, describe_rows, draw_contact_sheet
from ..errors import first_few, require
from ..results.score_table import MOST_DOMAINS
from .data_flags import load_from_flags
from .printing import print_table

MOST_DUPLICATES = 100


def run(arguments: Namespace) -> None:
    require(arguments.image_size > 0, "image_size must be 1 or more.")
    arguments.skip_unreadable = True  # they are to be listed, not refused
    dataset = load_from_flags(arguments)
    found = audit(dataset)
    print(f"{len(dataset)} rows in {len(found.rows)} domains. Columns: {', '.join(dataset.column_names)}.")
    if len(found.rows) > MOST_DOMAINS:
        sizes = sorted(found.rows.values())
        print(
            f"A domain has {sizes[0]} to {sizes[-1]} rows, and {sizes[len(sizes) // 2]} at the median. "
            "Set domains_per_step to train."
        )
        rows = [
            [name, str(sum(each.values())), str(sum(map(bool, each.values())))]
            for name, each in found.labels.counts.items()
        ]
        print_table(["class", "rows", "domains"], rows)
    elif found.labels.counts:
        rows = [
            [name, *map(str, counts.values())] for name, counts in (*found.labels.counts.items(), ("(all)", found.rows))
        ]
        print_table(["class", *found.rows], rows)
    else:
        rows = [
            [name, str(count), *map(number, found.labels.targets.get(name, (None, None)))]
            for name, count in found.rows.items()
        ]
        print_table(["domain", "rows", "mean target", "SD"], rows)

    _section("Skipped files", [f"{entry['path']}: {entry['reason']}" for entry in found.excluded])
    _section("Duplicates", [" = ".join(group) for group in describe_rows(dataset, found.duplicates)], MOST_DUPLICATES)
    _section(
        "Classes missing from a domain",
        [f"{d}: {first_few(names)}" for d, names in found.missing_classes.items()],
        MOST_DOMAINS,
    )
    if found.labels.domain_explains >= SHORTCUT_THRESHOLD:
        print(
            f"\nWarning: the domain alone predicts the label. Knowing it removes {found.labels.domain_explains:.0%} "
            f"of the {'errors of a blind guess' if found.labels.counts else 'variance'}, so a model can score well by "
            "recognising the domain."
        )
    if draw_contact_sheet(dataset, arguments.image_size, arguments.contact_sheet):
        print(f"\nWhat the model will see: {arguments.contact_sheet}")


def _section(title: str, lines: list[str], most: int | None = None) -> None:
    shown = lines[:most] + ["..."] * (len(lines[:most]) < len(lines))
    print(f"\n{title}: {len(lines) or 'none'}", *(f"  {line}" for line in shown), sep="\n")
