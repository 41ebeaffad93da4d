"""A small float64 network and data for it, and a short way to a trainer."""

import json
import tempfile
from pathlib import Path

import datasets
import numpy as np
import torch
from torch import nn
from transformers import PrinterCallback, TrainerCallback

from hf_dgsam import DGConfig, DGTrainer
from hf_dgsam.metrics.details import Details
from hf_dgsam.steps import STEP_RULES
from hf_dgsam.tasks.outputs import DomainOutputs, Outputs

REPOSITORY = Path(__file__).parent.parent
LEARNING_RATE = 0.1
RULES_FOR_SHORT_RUNS = [name for name in STEP_RULES if name != "gga"]
"""At its defaults, GGA needs over 100 updates."""


class Net(nn.Module):
    def __init__(self, dropout=0.0, batchnorm=False, dtype=torch.float64, outputs=3):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(4, 6, dtype=dtype), nn.Linear(6, outputs, dtype=dtype)
        self.norm = nn.BatchNorm1d(6, dtype=dtype) if batchnorm else nn.Identity()
        self.dropout = nn.Dropout(dropout)

    def forward(self, x, labels=None):
        logits = self.head(self.dropout(self.norm(self.body(x.to(self.body.weight.dtype))).tanh()))
        if labels is None:
            return {"logits": logits}
        if labels.is_floating_point():
            return {"loss": nn.functional.mse_loss(logits[:, 0], labels.to(logits.dtype)), "logits": logits}
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def vector_data(sizes=(12, 17, 9), seed=0):
    rng = np.random.default_rng(seed)
    domains = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    labels = rng.integers(3, size=len(domains))
    x = rng.normal(size=(len(domains), 4)) + np.eye(4)[labels] + 0.7 * (domains[:, None] % 3)
    return datasets.Dataset.from_dict(
        {"x": x.astype(np.float32), "label": labels, "domain": [f"d{d}" for d in domains]}
    )


def config(**overrides):
    settings = {
        "optim": "sgd",
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "max_steps": 3,
        "per_domain_batch_size": 4,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    return DGConfig(**{"output_dir": overrides.get("output_dir") or tempfile.mkdtemp(dir="."), **settings, **overrides})


def make_trainer(model=None, data=None, trainer=None, **settings):
    """`trainer` holds arguments for DGTrainer, and the rest go to DGConfig."""
    made = DGTrainer(
        Net() if model is None else model,
        config(**settings),
        train_dataset=vector_data() if data is None else data,
        **(trainer or {}),
    )
    made.remove_callback(PrinterCallback)
    return made


def trained(*args, **kwargs):
    trainer = make_trainer(*args, **kwargs)
    trainer.train()
    return trainer


def flat(model):
    return torch.cat([parameter.detach().flatten().cpu() for parameter in model.parameters()])


def same_state(first, second):
    return all(
        torch.equal(a, b) for a, b in zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    )


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def count_calls(module):
    """A list that gains the module's mode on each forward pass."""
    calls = []
    module.register_forward_hook(lambda module, *_: calls.append(module.training))
    return calls


def use_scaler(trainer, scale=1024.0):
    """fp16=True runs float32 on a CPU, so the real scaler is put in by hand."""
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    trainer.accelerator.native_amp = True
    return trainer


class Trajectory(TrainerCallback):
    """The weights before training and after each update."""

    def on_train_begin(self, args, state, control, model=None, **kwargs):
        self.weights = [flat(model)]

    def on_step_end(self, args, state, control, model=None, **kwargs):
        self.weights.append(flat(model))


def scored(task, logits, labels):
    rows = np.arange(len(labels))
    found = DomainOutputs("", rows, 0.0 * rows, np.array(logits, float), np.array(labels)[:, None], [])
    return task.score(found, Outputs(None), Details(len(rows)))


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))
