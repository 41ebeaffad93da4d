from argparse import Namespace
from itertools import count
from pathlib import Path

from ..common.types import Fields
from ..data.rotated_digits import HELD_OUT, rotated_digits, untrained_vit
from ..fitting.main import fit
from .fit import print_fit
from .printing import quiet_libraries

FIELDS: Fields = {"random_crop": False, "random_flip": False, "random_color": False, "per_device_eval_batch_size": 128}
FIELDS |= {"random_stain": False, "learning_rate": 3e-3, "head_learning_rate": 3e-3, "domains_per_step": 4}
FIELDS |= {"per_device_train_batch_size": 48, "bf16": False, "join_domains": True}


def run(arguments: Namespace) -> None:
    quiet_libraries()
    folders = (Path("runs", "demo" if number == 1 else f"demo-{number}") for number in count(1))
    output_dir = arguments.output_dir or next(folder for folder in folders if not folder.exists())
    print(f"Fitting a small ViT to handwritten digits at ten angles. Another, {HELD_OUT}, is held out.", flush=True)
    own = {"models": [untrained_vit()], "max_steps": arguments.max_steps, "test_domain": HELD_OUT}
    result = fit(rotated_digits(), output_dir, **own, **FIELDS)
    print_fit(result, output_dir)
    print("On your own data: hf-dgsam fit my_images --output_dir model")
