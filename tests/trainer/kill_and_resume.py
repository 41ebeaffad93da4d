"""Trains a ViT once in one go, and once with SIGKILLs on the way. Each run is a fork, which spares the imports."""

import gc
import json
import os
import signal
import sys
from pathlib import Path

import torch
from transformers import TrainerCallback, ViTForImageClassification, ViTImageProcessor  # noqa: F401

from hf_dgsam import leave_one_domain_out, load_domain_dataset
from tests.helpers import make_trainer

METHODS = {
    "swad": {
        "method": "dgsam",
        "averaging": "swad",
        "averaging_kwargs": {"n_converge": 2, "n_tolerance": 3, "tolerance_ratio": 9.0},
    },
    "sdt": {"method": "sdt", "method_kwargs": {"intervals": 2}, "averaging_kwargs": {"start": 4, "threshold": 50.0}},
}
# With DGSAM an epoch is 4 updates, so the second kill resumes in the middle of the second one.
KILLS = [3, 7, "saving", 13]


def die():
    os.killpg(0, signal.SIGKILL)  # with the loader's workers


class Killer(TrainerCallback):
    def __init__(self, when):
        self.when = when

    def on_step_end(self, args, state, control, model=None, **kwargs):
        if state.global_step == self.when:
            die()
        if self.when == "saving" and state.global_step == 8:
            torch.save = lambda value, path: (Path(path).write_bytes(b"PK"), die())


def train(folder, settings, kill, resume):
    splits = leave_one_domain_out(load_domain_dataset(sys.argv[2]), "sketch")
    trainer = make_trainer(
        sys.argv[1],
        splits["train"],
        {"eval_dataset": splits["validation"], "callbacks": [Killer(kill)]},
        output_dir=folder,
        max_steps=14,
        per_domain_batch_size=3,
        optim="adamw_torch",
        learning_rate=0.01,
        head_dropout=0.2,
        dataloader_num_workers=1,
        eval_strategy="steps",
        eval_steps=3,
        save_strategy="steps",
        save_steps=2,
        save_total_limit=1,
        **settings,
    )
    # From update 10 on the validation loss is huge, which ends the averaging window.
    trainer.model.classifier.register_forward_hook(
        lambda head, _, out: -1e4 * out if trainer.state.global_step > 9 and not torch.is_grad_enabled() else None
    )
    trainer.train(resume)
    trainer.save_model()
    Path(folder, "outcome.json").write_text(json.dumps(trainer.method.averaging.outcome))


def in_child(*arguments):
    if (child := os.fork()) == 0:
        os.setpgid(0, 0)
        train(*arguments)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


if __name__ == "__main__":
    gc.freeze()
    for name, settings in METHODS.items():
        assert in_child(f"{name}-unbroken", settings, None, False) == 0
        for kill in KILLS:
            assert in_child(f"{name}-killed", settings, kill, kill != KILLS[0]) == -signal.SIGKILL
        assert in_child(f"{name}-killed", settings, None, True) == 0
