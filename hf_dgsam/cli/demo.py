from argparse import Namespace
from itertools import count
from pathlib import Path

from ..common.formatting import percent
from ..experiments.demo import HELD_OUT, demo_trainer, rotated_digits, train_and_score
from .printing import print_table, quiet_libraries
from .progress import shorten_progress

METHODS = ("erm", "dgsam")


def run(arguments: Namespace) -> None:
    quiet_libraries()
    folders = (Path("runs", "demo" if number == 1 else f"demo-{number}") for number in count(1))
    output_dir = arguments.output_dir or next(folder for folder in folders if not folder.exists())
    splits = rotated_digits()
    scores = {}
    for method in METHODS:
        print(
            f"Training a small ViT with {method.upper()} on {len(splits['train'])} rotated digits; {HELD_OUT} "
            "is held out.",
            flush=True,
        )
        trainer = demo_trainer(method, splits, output_dir / method, arguments.max_steps)
        shorten_progress(trainer)
        scores[method] = train_and_score(trainer, splits["test"])

    rows = [
        [split, domain, *(percent(scores[method][prefix][domain]["accuracy"]) for method in METHODS)]
        for prefix, split in (("eval", "validation"), ("test", "held out"))
        for domain in scores[METHODS[0]][prefix]
    ]
    print_table(["split", "domain", *(method.upper() for method in METHODS)], rows, "Accuracy (%)", text_columns=2)
    print(f"\nThis is one seed and {len(splits['test'])} held-out rows, which is too little to rank the methods.")
    print(f"The models are saved in {output_dir}.")
