import pytest
import torch

from hf_dgsam import DGConfig, Objective, StepRule
from hf_dgsam.callbacks import AVERAGING
from hf_dgsam.objectives import OBJECTIVES
from hf_dgsam.steps import STEP_RULES
from tests.helpers import Net, flat, make_trainer, same_state, trained, vector_data

JOINT_ONLY = {"vrex", "groupdro", "rsc", "sagnet"}
REFUSED = {
    "dgsam": JOINT_ONLY,
    "disam": {*JOINT_ONLY, "coral"},
    "andmask": {*JOINT_ONLY, "coral"},
    "gga": {*JOINT_ONLY, "coral"},
    "gga_l": {*JOINT_ONLY, "coral"},
    "sdt": {*JOINT_ONLY, "coral", "mixup"},
}


@pytest.mark.parametrize("method", STEP_RULES)
def test_every_pair_of_parts_trains_and_resumes_exactly_or_is_refused(method):
    """Averaging only watches the weights, so each rule tries one kind."""
    data, plain, kinds = vector_data(), {}, ["none", *AVERAGING]
    averaging = kinds[list(STEP_RULES).index(method) % len(kinds)]
    for objective in [None, *sorted(OBJECTIVES.keys() - {"miro"})]:
        settings = {
            "method": method,
            "objective": objective,
            "averaging": averaging,
            "output_dir": f"{objective}-{averaging}",
        }
        settings |= {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch"}
        settings |= {"objective_kwargs": {"anneal_updates": 2}} if objective in ("vrex", "irm") else {}
        settings |= {"method_kwargs": {"start": 1, "tries": 2, "radius": 0.05}} if method == "gga" else {}
        if averaging == "swad":
            settings |= {
                "eval_strategy": "steps",
                "eval_steps": 2,
                "per_device_eval_batch_size": 64,
                "prediction_loss_only": True,
            }
            settings["trainer"] = {"eval_dataset": data}
        if objective in REFUSED.get(method, ()):
            with pytest.raises(ValueError, match=f"{method} cannot be combined with {objective}: it "):
                make_trainer(data=data, **settings)
            continue
        model = trained(Net(dropout=0.2), data, **settings).model
        assert flat(model).isfinite().all() and not torch.equal(flat(model), flat(Net()))
        assert objective is None or not torch.equal(flat(model), plain[averaging]), "the objective had no effect"
        plain.setdefault(averaging, flat(model))
        resumed = make_trainer(Net(dropout=0.2), data, **settings)
        resumed.train(f"{settings['output_dir']}/checkpoint-2")
        assert same_state(resumed.model, model), settings


def test_every_registered_part_has_a_citation():
    assert all(part.citation for registry in (STEP_RULES, OBJECTIVES, AVERAGING) for part in registry.values())


def test_parts_can_be_objects():
    class Halved(StepRule):
        def step(self, passes):
            passes.add(passes.gradient(), 0.5)

    class Doubled(Objective):
        def domain_loss(self, batches, domain):
            return 2 * batches.forward(domain).loss

    trainer = trained(trainer={"method": Halved(), "objective": Doubled()})
    torch.testing.assert_close(flat(trainer.model), flat(trained(method="erm").model))
    assert trainer.method.describe()["method"] == "Halved"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "dgsm"}, "Did you mean 'dgsam'.*erm, sam"),
        ({"method_kwargs": {"shufle": False}}, "Valid: rho, scale, shuffle"),
        ({"method_kwargs": {"shuffle": "false"}}, "type bool"),
        ({"method_kwargs": {"scale": "sum"}}, "paper, mean"),
        ({"method_kwargs": "{broken"}, "JSON"),
        ({"objective": "mmd"}, "coral, mixup"),
        ({"objective_kwargs": {"gamma": 1}}, "objective_kwargs is set"),
        ({"averaging": "swa", "averaging_kwargs": {"start": -1}}, "start must be 0 or more"),
        ({"rho": -0.1}, "rho must be 0 or more"),
        ({"rho": float("nan")}, "rho must be 0 or more"),
        ({"rho": 0.1, "method_kwargs": {"rho": 0.2}}, "different radii"),
        ({"head_dropout": 1.0}, "below 1"),
        ({"max_steps": 0}, "no update"),
        ({"fsdp": True}, "FSDP shards"),
        ({"deepspeed": {"zero_optimization": {}}}, "DeepSpeed shards"),
        ({"accelerator_config": {"split_batches": True}}, "cut through"),
        ({"metric_for_best_model": "test_accuracy"}, "held-out"),
    ],
)
def test_bad_settings_are_refused_by_the_config(settings, message):
    with pytest.raises(ValueError, match=message):
        DGConfig("out", **settings)


def test_fsdp_from_the_launcher_is_refused(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(ValueError, match="FSDP"):
        DGConfig("out")


def test_the_token_is_never_printed():
    assert "hf_secret" not in repr(DGConfig("out", hub_token="hf_secret"))


def test_planning_again_keeps_the_parts_and_repeats_no_notice(caplog):
    trainer = make_trainer(data=vector_data([9]), averaging="swa")
    averaging = trainer.method.averaging
    trainer.train()
    assert averaging.outcome["applied"] and caplog.text.count("nothing to compare") == 1


@pytest.mark.parametrize("method", STEP_RULES)
def test_miro_combines_with_every_rule_and_resumes_exactly(method):
    from tests.trainer.test_fine_tuning import Blocks

    settings = {"method": method, "averaging": "ema", "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    settings |= {"method_kwargs": {"start": 1, "tries": 2}} if method == "gga" else {}
    model = trained(Blocks(), objective="miro", output_dir="run", gradient_accumulation_steps=2, **settings).model
    (
        resumed := make_trainer(Blocks(), objective="miro", output_dir="run", gradient_accumulation_steps=2, **settings)
    ).train("run/checkpoint-2")
    assert same_state(resumed.model, model) and not same_state(
        model, trained(Blocks(), gradient_accumulation_steps=2, **settings).model
    )
