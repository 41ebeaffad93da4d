"""Tweets from 26 disasters (Olteanu, Vieweg and Castillo 2015), from github.com/sajao/CrisisLex."""

import csv
from pathlib import Path

import pandas as pd

from .converting import run_from_command_line


def convert(clone: Path, data_dir: Path) -> None:
    files = sorted(clone.glob("data/CrisisLexT26/*/*labeled.csv"))
    table = pd.concat(pd.read_csv(file, skipinitialspace=True).assign(domain=file.parent.name) for file in files)
    table = table.rename(columns={"Tweet Text": "text", "Information Type": "label"})[["text", "label", "domain"]]
    table = table[~table["label"].isin(["Not labeled", "Not applicable"])].drop_duplicates("text")
    table.to_csv(data_dir / "crisislex.csv", index=False, quoting=csv.QUOTE_ALL)  # some tweets hold a carriage return


if __name__ == "__main__":
    run_from_command_line(convert, __doc__)
