from argparse import Namespace
from itertools import count
from pathlib import Path

from ..common.recipe_files import Fields
from ..experiments.fit.demo import HELD_OUT, rotated_digits, write_ladder
from ..experiments.fit.main import fit
from .fit import print_fit
from .printing import quiet_libraries

SECONDS_PER_UPDATE = 0.32
FIELDS: Fields = {"random_crop": False, "random_flip": False, "random_color": False, "per_device_eval_batch_size": 128}
FIELDS |= {"bf16": False, "join_domains": True}  # for so small a model, the number of calls is what costs time


def run(arguments: Namespace) -> None:
    quiet_libraries()
    folders = (Path("runs", "demo" if number == 1 else f"demo-{number}") for number in count(1))
    output_dir = arguments.output_dir or next(folder for folder in folders if not folder.exists())
    print(f"Fitting a small ViT to handwritten digits at ten angles. Another, {HELD_OUT}, is held out.", flush=True)
    ladder = write_ladder(arguments.max_steps)
    limit = max(60, SECONDS_PER_UPDATE * arguments.max_steps)
    result = fit(rotated_digits(), output_dir, limit, test_domain=HELD_OUT, ladder=ladder, **FIELDS)
    print_fit(result, output_dir)
    print("On your own data: hf-dgsam fit my_images --output_dir model")
