"""The check for non-finite values as it runs on a GPU, where the host learns the verdict one update late."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from hf_dgsam.engine.finiteness import Readback
from tests.helpers import Net, Trajectory, flat, logged, make_trainer, same_state, use_scaler, vector_data

pytestmark = pytest.mark.slow

FUSED = {"optim": "adamw_torch_fused", "averaging": "swa", "averaging_kwargs": {"start": 0}, "logging_strategy": "no"}


@pytest.fixture
def lagging(monkeypatch):
    return lambda: monkeypatch.setattr(Readback, "can_lag", staticmethod(lambda device: True))


def spoil_update(trainer, number):
    def spoil(module, inputs, output):
        return output * torch.inf if trainer.state.global_step == number - 1 and torch.is_grad_enabled() else None

    trainer.model.head.register_forward_hook(spoil)
    return trainer


@pytest.mark.parametrize("method", ["erm", "dgsam", "sdt"])
@pytest.mark.parametrize(
    ("settings", "stops_at"),
    [
        ({}, 3),
        ({"max_steps": 3}, 3),
        ({"save_strategy": "steps", "save_steps": 1}, 3),
        ({"eval_strategy": "steps", "eval_steps": 3}, 3),
        ({"optim": "adamw_torch"}, 2),  # which cannot skip by itself, so the host reads at once
    ],
    ids=str,
)
def test_a_bad_update_reaches_no_weight_moment_average_or_file(method, settings, stops_at, lagging):
    def build(**more):
        own = {"method_kwargs": {"intervals": 1}} if method == "sdt" else {}
        extra = {"eval_dataset": vector_data(), "callbacks": [paths.setdefault(len(paths), Trajectory())]}
        return make_trainer(trainer=extra, method=method, **FUSED | {"max_steps": 6} | own | settings | more)

    paths = {}
    build().train()
    lagging()
    trainer = spoil_update(build(output_dir="run"), 3)
    domain = trainer.setup.sampler.schedule(2)[1 if method == "sdt" else 0][0]
    with pytest.raises(FloatingPointError, match=rf"step 3, on domain 'd{domain}'\."):
        trainer.train()
    good = paths[0].weights
    assert trainer.state.global_step == stops_at and torch.equal(flat(trainer.model), good[2])
    assert all(
        state["step"] == 2 and state["exp_avg_sq"].isfinite().all() for state in trainer.optimizer.state.values()
    )
    mean, _ = trainer.method.averaging.result()
    assert_close(torch.cat([each.flatten() for each in mean.tensors]), (good[1] + good[2]) / 2)
    assert not Path("run/checkpoint-3").exists() and not hasattr(trainer.optimizer.optimizer, "found_inf")


@pytest.mark.parametrize(
    "settings", [{"method": "sdt"}, {"averaging": "ema"}, {"averaging": "swad", "averaging_kwargs": {}}], ids=str
)
@pytest.mark.parametrize("fp16", [False, True])
def test_reading_late_changes_nothing(settings, fp16, lagging):
    def run(folder, resume=None):
        every = {"eval_strategy": "steps", "eval_steps": 4, "save_strategy": "steps", "save_steps": 5, "max_steps": 11}
        every |= {"logging_strategy": "steps", "logging_steps": 11, "output_dir": folder, "fp16": fp16}
        trainer = make_trainer(
            Net(0.2, dtype=torch.float32), trainer={"eval_dataset": vector_data()}, **FUSED | every | settings
        )
        (spoil_update(use_scaler(trainer), 3) if fp16 else trainer).train(resume)
        return trainer

    at_once = run("at_once")
    lagging()
    late = run("late")
    for key in ("eval_loss", "skipped_fraction", "masked_fraction"):
        assert logged(late, key) == logged(at_once, key)
    assert same_state(late.model, at_once.model) and same_state(run("late", "late/checkpoint-5").model, at_once.model)
