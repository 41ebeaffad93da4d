"""What every step rule gets for free: restoring, finiteness, precision, BatchNorm, checkpointing and compiling."""

import pytest
import torch
from peft import LoraConfig
from torch.testing import assert_close
from transformers import TrainerCallback

from tests import reference
from tests.helpers import (
    RULES_FOR_SHORT_RUNS,
    Net,
    Trajectory,
    flat,
    logged,
    make_trainer,
    trained,
    use_scaler,
    vector_data,
)

pytestmark = pytest.mark.slow

OBJECTIVES = ["coral", "mixup", "vrex", "groupdro", "irm", "rsc"]
EVERY_METHOD = [{"method": name} for name in RULES_FOR_SHORT_RUNS] + [
    {"method": "sam", "objective": name} for name in OBJECTIVES
]


def on_pass(trainer, number, action):
    """Apply `action` to the head's output on one forward pass of the run, counted from 0."""
    calls = []

    def hook(module, inputs, output):
        calls.append(1)
        return action(output) if len(calls) - 1 == number else None

    trainer.model.head.register_forward_hook(hook)


def overflow_backward(output):
    output.register_hook(lambda gradient: gradient * torch.inf)


@pytest.mark.parametrize(("method", "passes"), [("dgsam", 4), ("sam", 6), ("gam", 12)])
def test_weights_are_restored_bit_for_bit_when_a_pass_raises(method, passes):
    start = flat(Net(dtype=torch.float32))
    for number in range(passes):
        trainer = make_trainer(Net(dtype=torch.float32), method=method, rho=3.0)
        on_pass(trainer, number, lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            trainer.train()
        assert torch.equal(flat(trainer.model), start)
    assert torch.equal(flat(trained(Net(dtype=torch.float32), method=method, rho=3.0, learning_rate=0).model), start)


@pytest.mark.parametrize("method", [name for name in RULES_FOR_SHORT_RUNS if name != "gga_l"])  # whose noise stays
def test_a_zero_gradient_perturbs_nothing(method):
    trainer = make_trainer(method=method)
    trainer.model.head.register_forward_hook(lambda _, __, output: output * 0)
    trainer.train()
    assert torch.equal(flat(trainer.model), flat(Net()))


@pytest.mark.parametrize("method", RULES_FOR_SHORT_RUNS)
def test_a_non_finite_loss_names_the_step_and_the_domain(method):
    rows = [row | {"x": [torch.nan] * 4} if row["domain"] == "d1" else row for row in vector_data()]
    trainer = make_trainer(data=rows, method=method)
    with pytest.raises(FloatingPointError, match=r"step 1, on domain 'd1'\."):
        trainer.train()
    assert torch.equal(flat(trainer.model), flat(Net()))


@pytest.mark.parametrize("method", ["erm", "dgsam"])
def test_a_non_finite_gradient_under_a_finite_loss_stops_training(method):
    trainer = make_trainer(method=method)
    on_pass(trainer, 1, overflow_backward)
    with pytest.raises(FloatingPointError, match=rf"domain 'd{trainer.setup.sampler.schedule(0)[1][0]}'\."):
        trainer.train()


@pytest.mark.parametrize("settings", EVERY_METHOD, ids=str)
def test_fp16_with_a_scaler_and_clipping_follows_float32(settings):
    settings = settings | {"max_grad_norm": 0.3, "gradient_accumulation_steps": 2}
    expected = flat(trained(Net(dtype=torch.float32), **settings).model)
    trainer = use_scaler(make_trainer(Net(dtype=torch.float32), fp16=True, **settings))
    trainer.train()
    assert trainer.accelerator.scaler.get_scale() == 1024
    # The passes really run in half precision, where AND-mask can see a tiny gradient change sign.
    assert_close(flat(trainer.model), expected, rtol=0, atol=3e-3 if settings["method"] == "andmask" else 1e-4)


@pytest.mark.parametrize("fault", [overflow_backward, lambda output: output * torch.inf], ids=["backward", "forward"])
@pytest.mark.parametrize(
    ("settings", "passes"),
    [
        ({"method": "dgsam"}, 4),
        ({"method": "dgsam", "objective": "coral"}, 4),
        ({"method": "sdt"}, 3),
        ({"method": "andmask"}, 3),
        ({"method": "erm", "objective": "groupdro", "freeze_batchnorm": True}, 3),
    ],
    ids=str,
)
def test_an_overflow_in_any_pass_leaves_weights_mask_and_average_untouched(settings, passes, fault):
    for number in range(passes):
        path = Trajectory()
        common = {"fp16": True, "optim": "adamw_torch_fused", "averaging": "swa", "averaging_kwargs": {"start": 0}}
        model = Net(dtype=torch.float32, batchnorm=True)
        trainer = use_scaler(make_trainer(model, trainer={"callbacks": [path]}, logging_steps=1, **common, **settings))
        on_pass(trainer, passes + number, fault)
        trainer.train()
        _, first, second, third = path.weights
        assert torch.equal(second, first) and not torch.equal(third, second)
        assert_close(flat(model), (first + third) / 2)
        assert trainer.accelerator.scaler.get_scale() == 512
        assert logged(trainer, "skipped_fraction") == [0, 1, 0]
        assert len(logged(trainer, "masked_fraction")) == (2 if settings["method"] == "sdt" else 0)


def test_a_scaler_does_not_hide_a_loss_that_is_always_nan():
    rows = [row | {"x": [torch.nan] * 4} for row in vector_data()]
    with pytest.raises(FloatingPointError):
        use_scaler(make_trainer(Net(dtype=torch.float32), rows, fp16=True, max_steps=100)).train()


@pytest.mark.parametrize("settings", EVERY_METHOD, ids=str)
def test_bf16_follows_float32(settings):
    full, half = (flat(trained(Net(dtype=torch.float32), bf16=bf16, **settings).model) for bf16 in (False, True))
    distance = (full - flat(Net(dtype=torch.float32))).norm()
    assert 0 < (half - full).norm() < 0.25 * distance


def test_bf16_passes_see_the_perturbed_weights():
    half = flat(trained(Net(dtype=torch.float32), bf16=True, rho=1.0).model)
    full, unperturbed = (flat(trained(Net(dtype=torch.float32), rho=rho).model) for rho in (1.0, 0.0))
    assert (half - full).norm() < 0.1 * (half - unperturbed).norm()


@pytest.mark.parametrize(
    ("method", "updates_of_statistics"), [("dgsam", 3), ("erm", 1), ("sam", 1), ("gam", 1), ("sdt", 1)]
)
def test_live_batchnorm_moves_on_first_passes_only(method, updates_of_statistics):
    model = trained(Net(batchnorm=True), method=method, averaging="none", normalize_by_domain=False).model
    assert model.norm.num_batches_tracked == 3 * updates_of_statistics


def test_erm_with_pooled_batchnorm_normalises_the_joined_batch():
    expected = Net(batchnorm=True)
    x, y = (torch.cat(part) for part in zip(*next(reference.micro_batches(vector_data())).values(), strict=True))
    expected(x, y)["loss"].backward()
    torch.optim.SGD(expected.parameters(), lr=0.1).step()
    model = trained(Net(batchnorm=True), method="erm", max_steps=1, normalize_by_domain=False).model
    assert_close(model.state_dict(), expected.state_dict())


def test_pretrained_statistics_are_frozen_but_scales_train():
    model = Net(batchnorm=True)
    model.norm.running_mean += 0.5
    trained(model)
    assert (model.norm.running_mean == 0.5).all() and (model.norm.weight != 1).all()


def test_an_unused_parameter_is_left_alone():
    model = Net()
    model.spare = torch.nn.Parameter(torch.ones(2, dtype=torch.float64))
    trained(model, optim="adamw_torch", weight_decay=0.5)
    assert model.spare.tolist() == [1, 1]


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("method", ["dgsam", "sdt"])
def test_activation_checkpointing_changes_no_update(method, lora, models, image_splits):
    def weights(**settings):
        extra = {"peft_config": LoraConfig(r=2, target_modules="all-linear")} if lora else {}
        return flat(trained(models["vit"], image_splits["train"], extra, method=method, **settings).model)

    expected = weights()
    assert_close(weights(gradient_checkpointing=True), expected)
    reentrant = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
    if lora:
        with pytest.raises(ValueError, match="use_reentrant"):
            weights(**reentrant)
    else:
        assert_close(weights(**reentrant), expected)


@pytest.mark.parametrize("settings", [{"objective": "coral"}, {"method": "sdt"}, {"method": "gam"}], ids=str)
def test_compiling_changes_no_update(settings, models, image_splits):
    torch.compiler.reset()
    eager, compiled = (
        trained(models["resnet"], image_splits["train"], **settings, **extra)
        for extra in ({}, {"torch_compile_backend": "aot_eager"})
    )
    assert hasattr(compiled.model_wrapped, "_orig_mod")
    assert_close(flat(compiled.model), flat(eager.model), rtol=0, atol=1e-4)


def test_inductor_serves_every_rule_and_compiles_only_in_the_first_update():
    class NoMoreCompiling(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            torch.compiler.set_stance("fail_on_recompile")

    extra = {"eval_dataset": vector_data(), "callbacks": [NoMoreCompiling()]}
    for place, method in enumerate(RULES_FOR_SHORT_RUNS):
        torch.compiler.reset()
        joined = place % 2 == 0
        settings = {"method": method, "join_domains": joined, "eval_strategy": "steps", "eval_steps": 2, "max_steps": 4}
        try:
            compiled = trained(trainer=extra, torch_compile=True, **settings)
        finally:
            torch.compiler.set_stance("default")
        assert compiled.args.torch_compile_backend == "inductor" and hasattr(compiled.model_wrapped, "_orig_mod")
        assert_close(
            flat(compiled.model),
            flat(trained(trainer={"eval_dataset": vector_data()}, **settings).model),
            rtol=0,
            atol=1e-9,
        )


@pytest.mark.parametrize(
    ("settings", "warns"), [({"rho": 0.01, "bf16": True}, True), ({"bf16": True}, False), ({"rho": 0.01}, False)]
)
def test_a_small_radius_under_bf16_gets_a_warning(settings, warns, caplog):
    make_trainer(Net(dtype=torch.float32), **settings)
    assert ("largely rounding noise" in caplog.text) == warns
