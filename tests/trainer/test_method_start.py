import json
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from hf_dgsam import DomainGroupedBatchSampler
from tests import reference
from tests.helpers import Net, Trajectory, count_calls, flat, logged, make_trainer, same_state, trained, vector_data

SAVING = {"max_steps": 8, "save_strategy": "steps", "save_steps": 1, "optim": "adamw_torch", "output_dir": "run"}


@pytest.mark.parametrize("method", ["dgsam", "sam", "asam", "gam", "andmask"])
def test_it_equals_erm_followed_by_the_rule(method):
    weights = flat(trained(method=method, method_start=0.4, max_steps=5, gradient_accumulation_steps=2).model)
    rule = getattr(reference, method)
    for erm_updates in (1, 2, 3):
        expected = reference.descend(reference.late(rule, erm_updates, 2), vector_data(), 5, accumulation=2)
        assert torch.allclose(weights, expected, rtol=0, atol=1e-11) == (erm_updates == 2)


def test_sdt_trains_all_domains_first_and_then_takes_them_in_turn():
    settings = {"method_kwargs": {"intervals": 2}, "averaging": "none", "max_steps": 9, "logging_steps": 1}
    trainer = trained(method="sdt", method_start=1 / 3, **settings)
    sampling = {"intervals": 2, "load_other_domains": True, "intervals_start": 3, "full_batches": True}
    expected = reference.descend(reference.late(reference.sdt, 3), vector_data(), 9, **sampling)
    assert_close(flat(trainer.model), expected, rtol=0, atol=1e-11)
    assert logged(trainer, "active_domain") == [0, 0, 1, 1, 2, 2] and len(logged(trainer, "masked_fraction")) == 6


def test_a_late_schedule_goes_on_through_each_domains_rows():
    domains = ["a"] * 12 + ["b"] * 12
    batches = DomainGroupedBatchSampler(domains, 2, intervals=1, intervals_start=4).batches_from(0)
    assert Counter(row for _ in range(8) for row in next(batches)) == Counter(range(24))


@pytest.mark.parametrize("method", ["lookbehind", "sdt", "gga_l"])
def test_the_first_updates_are_erms_own(method):
    paths = {name: Trajectory() for name in ("erm", method)}
    for name, path in paths.items():
        trained(trainer={"callbacks": [path]}, method=name, method_start=0.5, max_steps=6, optim="adamw_torch")
    same = [torch.equal(*pair) for pair in zip(paths["erm"].weights, paths[method].weights, strict=True)]
    assert same == [True] * 4 + [False] * 3


def test_a_share_is_not_rounded_up_by_floating_point():
    trainer = make_trainer(method="sam", method_start=0.28, max_steps=25)
    calls = count_calls(trainer.model)
    trainer.train()
    assert len(calls) == 3 * (7 + 2 * 18)


@pytest.mark.parametrize("settings", [{"rho": "auto"}, {"method": "sdt"}, {"method": "lookbehind"}])
def test_it_resumes_exactly_before_at_and_after_the_start(settings):
    settings = settings | SAVING | {"method_start": 0.5}
    model = trained(Net(dropout=0.2), **settings).model
    for step in (2, 4, 6):
        (resumed := make_trainer(Net(dropout=0.2), **settings)).train(f"run/checkpoint-{step}")
        assert same_state(resumed.model, model)


def test_a_checkpoint_keeps_its_start():
    trained(**SAVING, method_start=0.5)
    with pytest.raises(ValueError, match="max_steps was 8 and is now 16"):
        make_trainer(**SAVING | {"max_steps": 16}, method_start=0.5).train("run/checkpoint-2")
    state = json.loads((path := Path("run/checkpoint-2/dg_state.json")).read_text())
    del state["state"]["signature"]["method_start"]  # as in a checkpoint of an earlier release
    path.write_text(json.dumps(state))
    with pytest.raises(ValueError, match=r"method_start was 0 and is now 0\.5"):
        make_trainer(**SAVING, method_start=0.5).train("run/checkpoint-2")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method_start": 1}, "below 1"),
        ({"method_start": 0.9}, "leaves none of the 3 updates"),
        ({"method_start": 0.5, "method": "genie"}, "genie is an optimizer"),
        ({"method_start": 0.5, "method": "sdt"}, "d1, d2 would never train in 1 updates"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(**settings)


def test_the_jump_in_dgsams_scale_is_named(caplog):
    make_trainer(method_start=0.5, method_kwargs={"scale": "mean"})
    assert not caplog.text
    make_trainer(method_start=0.5)
    assert "3 times as large" in caplog.text
