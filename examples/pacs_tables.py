"""Make two tables from a folder of PACS, or of a part of it, to try docs/scoring.md on.

python examples/pacs_tables.py PACS_FOLDER
"""

import csv
import sys
from pathlib import Path

LABELS = {
    "dog": "alive|animal|pet",
    "elephant": "alive|animal",
    "giraffe": "alive|animal",
    "horse": "alive|animal",
    "person": "alive",
    "guitar": "made",
    "house": "made",
}


def write_tables(folder: Path) -> None:
    """In `sites.csv` one row in seven or so is a horse. In `tags.csv` a row has one to three labels."""
    files = sorted(path.resolve() for path in folder.glob("*/*/*") if path.parent.name in LABELS)
    for name, column, label_of in (
        ("sites.csv", "finding", lambda kind: "horse" if kind == "horse" else "other"),
        ("tags.csv", "tags", LABELS.get),
    ):
        with open(name, "x", newline="", encoding="utf-8") as file:
            rows = [(path, path.parent.parent.name, label_of(path.parent.name)) for path in files]
            csv.writer(file).writerows([("file", "site", column), *rows])
        print(f"Wrote {name}, with {len(rows)} rows.")


if __name__ == "__main__":
    write_tables(Path(sys.argv[1]))
