"""The methods that keep a state, move the weights themselves, or step the optimizer more than once."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from hf_dgsam import DGConfig
from hf_dgsam.objectives import sagnet
from hf_dgsam.steps.genie import GENIEOptimizer
from tests import reference
from tests.helpers import Net, Trajectory, count_calls, flat, make_trainer, same_state, trained, use_scaler, vector_data

SEARCH = {"radius": 0.2, "start": 0, "end": 9, "tries": 8}
ONE_OF_EACH = list(dict(reference.STATEFUL_CASES).items())


def weights(**settings):
    return flat(trained(**settings).model)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize(("name", "options"), reference.STATEFUL_CASES, ids=str)
def test_the_weights_equal_the_formula(name, options, accumulation):
    settings = reference.settings_of(name, options) | {"gradient_accumulation_steps": accumulation}
    expected = reference.with_state(name, vector_data(), accumulation=accumulation, **options)
    assert_close(weights(**settings), expected, rtol=0, atol=1e-9)
    plain = weights(method="erm", optim=settings["optim"], gradient_accumulation_steps=accumulation)
    assert (expected - plain).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("settings", "same"),
    [
        ({"method": "gga", "method_kwargs": SEARCH | {"radius": 0}}, {}),
        ({"method": "gga_l", "method_kwargs": {"gamma": 0}}, {}),
        ({"method": "lookbehind", "method_kwargs": {"k": 1, "alpha": 1}}, {"method": "sam"}),
        ({"method": "lookbehind", "method_kwargs": {"k": 1}}, {"method": "sam"}),
        ({"method": "lookbehind", "method_kwargs": {"k": 3, "alpha": 0.5, "rho": 0}}, {"learning_rate": 0.15}),
    ],
    ids=str,
)
@pytest.mark.parametrize("more", [{}, {"lr_scheduler_type": "linear", "max_grad_norm": 0.1}])
def test_limit_cases(settings, same, more):
    assert_close(weights(**settings, **more), weights(**{"method": "erm"} | same, **more), rtol=0, atol=1e-11)


def test_gga_l_adds_no_noise_where_the_domains_are_the_same():
    rows = [row | {"domain": name} for name in "abc" for row in vector_data([4])]
    assert_close(weights(data=rows, method="gga_l", method_kwargs={"gamma": 1}), weights(data=rows, method="erm"))


def test_ggas_search_raises_the_agreement_and_leaves_the_head():
    start, batches = flat(Net()), next(reference.micro_batches(vector_data()))
    moved = weights(method="gga", method_kwargs=SEARCH | {"tries": 60}, learning_rate=0.0, max_steps=1)
    assert torch.equal(moved[reference.HEAD], start[reference.HEAD])
    assert min(reference.cosines(moved, batches)) > min(reference.cosines(start, batches))


def test_a_run_too_short_for_ggas_search_is_refused():
    with pytest.raises(ValueError, match="would be ERM"):
        trained(method="gga")


def test_genie_approaches_sgd_on_a_constant_gradient():
    parameter = torch.nn.Parameter(torch.zeros(3, dtype=torch.float64))
    parameter.grad = torch.tensor([1.0, -2.0, 0.1], dtype=torch.float64)
    optimizer = GENIEOptimizer([parameter], lr=0.015, beta=0.95, drop=0, seed=0)
    for _ in range(20):
        optimizer.step()
    assert_close(parameter.detach(), -20 * 0.015 * parameter.grad, rtol=1e-5, atol=0)


def test_genie_warns_of_a_rate_for_adam_and_refuses_another_optimizer(caplog):
    trained(method="genie", learning_rate=5e-5)
    assert "will hardly train" in caplog.text
    with pytest.raises(ValueError, match="genie chooses the optimizer"):
        make_trainer(
            model := Net(), trainer={"optimizers": (torch.optim.SGD(model.parameters()), None)}, method="genie"
        )


def test_sagnet_without_partners_or_adversary_is_erm(monkeypatch):
    monkeypatch.setattr(sagnet, "_draws", lambda batches, stage, like: (torch.arange(len(like)), 0.3))
    ours = weights(method="erm", objective="sagnet", objective_kwargs={"adversarial_weight": 0})
    assert_close(ours, weights(method="erm"), rtol=0, atol=1e-11)


def test_sagnets_style_head_is_checkpointed_and_not_shipped():
    trained(method="erm", objective="sagnet", save_strategy="steps", save_steps=3, output_dir="run").save_model()
    assert load_file("run/model.safetensors").keys() == Net().state_dict().keys()
    assert (3, 6) in {
        tuple(each.shape) for each in load_file(next(Path("run").glob("*/dg_state.safetensors"))).values()
    }


@pytest.mark.parametrize(
    ("settings", "forwards"),
    [
        ({"method": "gga_l"}, 3),
        ({"method": "genie"}, 3),
        ({"method": "lookbehind", "method_kwargs": {"k": 3}}, 4 * 3),
        ({"method": "erm", "objective": "sagnet"}, 3 * 3),
    ],
    ids=str,
)
def test_the_costs_in_the_manual(settings, forwards):
    trainer = make_trainer(**settings, max_steps=1)
    calls = count_calls(trainer.model)
    trainer.train()
    assert len(calls) == forwards


@pytest.mark.parametrize(("name", "options"), ONE_OF_EACH, ids=str)
def test_loss_scaling_changes_nothing_and_an_overflow_skips_the_whole_update(name, options):
    def path(scale=None, overflow=False):
        settings = reference.settings_of(name, options | {"start": 1} if name == "gga" else options)
        settings["optim"] = "sgd"  # Adam would hide a wrong scale
        trainer = make_trainer(
            Net(dtype=torch.float32), trainer={"callbacks": [steps := Trajectory()]}, **settings, fp16=True
        )
        calls = count_calls(trainer.model.head)
        if overflow:
            trainer.model.head.register_forward_hook(lambda _, given, out: out * torch.inf if len(calls) == 1 else out)
        (use_scaler(trainer, scale) if scale else trainer).train()
        return steps.weights

    assert_close(path(1024.0), path(), rtol=0, atol=1e-3)
    start, skipped, *_, end = path(1024.0, overflow=True)
    assert torch.equal(start, skipped) and end.isfinite().all() and not torch.equal(start, end)


@pytest.mark.parametrize(("name", "options"), ONE_OF_EACH, ids=str)
def test_on_a_real_architecture_in_bf16_with_frozen_blocks_and_exact_resume(name, options, models, image_splits):
    settings = reference.settings_of(name, options) | {"bf16": True, "trainable": "last:1", "learning_rate": 1e-3}
    settings |= {"output_dir": "run", "save_strategy": "steps", "save_steps": 2, "gradient_accumulation_steps": 2}
    settings |= {"optim": "adamw_torch_fused", "warm_start_steps": 1, "per_domain_batch_size": 2}
    whole = trained(models["resnet"], image_splits["train"], **settings).model
    (resumed := make_trainer(models["resnet"], image_splits["train"], **settings)).train("run/checkpoint-2")
    assert same_state(resumed.model, whole)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("gga", {"end": 5}),
        ("gga_l", {"gamma": -1}),
        ("genie", {"drop": 1}),
        ("lookbehind", {"k": 0}),
        ("lookbehind", {"alpha": "big"}),
    ],
)
def test_bad_options_are_refused(method, options):
    with pytest.raises(ValueError, match=f"{method}: .* must be"):
        DGConfig("out", method=method, method_kwargs=options)


@pytest.mark.parametrize("method", ["gga", "gga_l"])
def test_gga_needs_two_domains(method):
    with pytest.raises(ValueError, match="needs two or more"):
        make_trainer(method=method, domains_per_step=1)
