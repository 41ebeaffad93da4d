"""`cuda_graphs`, with a stand-in for the graph. tests/test_gpu.py has the real one."""

import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from hf_dgsam import load_domain_dataset
from hf_dgsam.engine import cuda_graph
from tests import reference
from tests.engine.stand_in_graph import StandInGraph
from tests.helpers import (
    RULES_FOR_SHORT_RUNS,
    Net,
    config,
    count_calls,
    flat,
    logged,
    make_trainer,
    same_state,
    trained,
    use_scaler,
    vector_data,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def graphs(monkeypatch):
    monkeypatch.setattr(cuda_graph, "CudaGraph", StandInGraph)
    monkeypatch.setattr(StandInGraph, "replays", 0)


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("method", [name for name in RULES_FOR_SHORT_RUNS if name != "sdt"])
def test_a_replayed_update_equals_the_formula(method, joined, graphs):
    trainer = trained(method=method, cuda_graphs=True, join_domains=joined, gradient_accumulation_steps=2)
    expected = reference.at_defaults(method, vector_data(), accumulation=2)
    assert_close(flat(trainer.model), expected, rtol=0, atol=1e-11)
    assert StandInGraph.replays > 6


def test_the_model_runs_only_for_the_capture_and_its_check(graphs):
    trainer = make_trainer(cuda_graphs=True, max_steps=10)
    calls = count_calls(trainer.model)
    trainer.train()
    assert (len(calls), StandInGraph.replays) == (3, 1 + 10 * 4)


@pytest.mark.parametrize(
    "settings", [{"method": "sdt"}, {"warm_start_steps": 2}, {"bf16": True}, {"head_dropout": 0.3}], ids=str
)
@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_weights_logs_and_resume_equal_those_of_plain_passes(kind, settings, graphs, models, image_splits):
    def build(folder, on):
        saving = {"save_strategy": "steps", "save_steps": 3, "max_steps": 4, "logging_steps": 1, "learning_rate": 0.01}
        return make_trainer(
            models[kind], image_splits["train"], cuda_graphs=on, output_dir=folder, **saving, **settings
        )

    (plain := build("plain", False)).train()
    (replayed := build("run", True)).train()
    (resumed := build("run", True)).train("run/checkpoint-3")
    assert_close(flat(replayed.model), flat(plain.model), rtol=0, atol=5e-3 if "bf16" in settings else 1e-5)
    assert logged(replayed, "loss_photo") == pytest.approx(
        logged(plain, "loss_photo"), rel=0.05 if "bf16" in settings else 1e-4
    )
    assert same_state(resumed.model, replayed.model)


def test_the_loss_scale_and_an_overflow_reach_the_graph(graphs):
    def run(on):
        trainer = use_scaler(
            make_trainer(Net(dtype=torch.float32), fp16=True, cuda_graphs=on, max_steps=12, logging_steps=1), 2.0**22
        )
        trainer.train()
        return trainer

    replayed, plain = run(True), run(False)
    assert logged(replayed, "skipped_fraction")[0] == 1 and logged(replayed, "skipped_fraction")[-1] == 0
    assert logged(replayed, "skipped_fraction") == logged(plain, "skipped_fraction")
    assert_close(flat(replayed.model), flat(plain.model), rtol=0, atol=2e-3)


def test_a_non_finite_loss_is_named(graphs):
    rows = [row | {"x": [torch.nan] * 4} if row["domain"] == "d1" else row for row in vector_data()]
    with pytest.raises(FloatingPointError, match=r"step 1, on domain 'd1'\."):
        trained(data=rows, cuda_graphs=True)


@pytest.mark.parametrize(
    ("meddle", "reason"),
    [
        (lambda net, x: x / x.abs().max().item(), "needs the host"),
        (lambda net, x: x * random.random(), "random numbers on the host"),
        (lambda net, x: torch.from_numpy(np.tanh(x.numpy())), "differs from a plain one"),
        (lambda net, x: x * float(net.body.weight.detach().numpy().std() * 9) ** 4, "differs from a plain one"),
    ],
)
def test_a_model_that_cannot_be_replayed_is_refused_before_its_first_update(meddle, reason, graphs):
    class Meddling(Net):
        def forward(self, x, labels):
            return super().forward(meddle(self, x), labels)

    trainer = make_trainer(Meddling(), cuda_graphs=True)
    with pytest.raises(ValueError, match=reason):
        trainer.train()
    assert torch.equal(flat(trainer.model), flat(Net()))


def test_refusals_at_construction(graphs, models, text_table, monkeypatch):
    cases = {
        "coral runs Python": {"objective": "coral"},
        "live BatchNorm": {"model": Net(batchnorm=True)},
        "activation checkpointing": {"gradient_checkpointing": True},
        "raw text": {"model": models["text"], "data": load_domain_dataset(text_table)},
    }
    for reason, arguments in cases.items():
        with pytest.raises(ValueError, match=reason):
            make_trainer(cuda_graphs=True, **arguments)
    monkeypatch.setattr(StandInGraph, "works_on", lambda device: device.type == "cuda")
    with pytest.raises(ValueError, match="not on a CUDA device"):
        make_trainer(cuda_graphs=True)


@pytest.mark.parametrize(
    "setting",
    [
        {"torch_compile_mode": "reduce-overhead"},
        {"torch_compile_mode": "max-autotune"},
        {"torch_compile_backend": "cudagraphs"},
    ],
)
def test_the_compilers_own_graphs_are_refused(setting):
    with pytest.raises(ValueError, match="set cuda_graphs"):
        config(**setting)
