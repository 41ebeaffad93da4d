import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, TrainerCallback

from hf_dgsam import GradientMaskingCallback
from tests import reference
from tests.helpers import Net, Trajectory, count_calls, flat, logged, make_trainer, trained, vector_data

SDT = {"method": "sdt", "averaging": "none"}


@pytest.mark.parametrize("sampling", ["full", "paper"])
def test_update_equals_the_formula(sampling):
    options, drawn = {"intervals": 2, "sampling": sampling}, {"intervals": 2, "full_batches": sampling == "full"}
    weights = flat(trained(**SDT, method_kwargs=options, max_steps=8).model)
    expected = reference.descend(reference.sdt, vector_data(), 8, load_other_domains=True, **drawn)
    assert_close(weights, expected, rtol=0, atol=1e-11)
    unmasked = flat(trained(**SDT, method_kwargs=options | {"masking": False}, max_steps=8).model)
    assert_close(unmasked, reference.descend(reference.erm, vector_data(), 8, **drawn), rtol=0, atol=1e-11)
    assert (weights - unmasked).abs().max() > 1e-3


def test_under_adam_spurious_weights_only_shrink_and_the_rest_step_as_unmasked():
    class Moments(TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer=None, **kwargs):
            states = [optimizer.state.get(p, {}) for p in trainer.model.parameters()]
            moments.append(
                [torch.cat([s[key].flatten() for s in states]) if states[0] else 0 for key in ("exp_avg", "exp_avg_sq")]
            )

    moments, path = [], Trajectory()
    settings = {"optim": "adamw_torch", "learning_rate": 0.05, "max_steps": 60, "logging_steps": 1}
    trainer = make_trainer(
        trainer={"callbacks": [path, Moments()]}, **SDT, method_kwargs={"intervals": 5, "sampling": "paper"}, **settings
    )
    trainer.train()

    batches, would_have_grown = reference.micro_batches(vector_data(), intervals=5, load_other_domains=True), 0
    for step, (m, v) in enumerate(moments, start=1):
        before, after = path.weights[step - 1 : step + 1]
        g, *others = (reference.grad(reference.loss, before, batch) for batch in next(batches).values())
        spurious = (g * sum(others) <= 0) & (torch.arange(len(g)) >= reference.HEAD.start)
        m, v = (0.9 * m + 0.1 * g) / (1 - 0.9**step), (0.999 * v + 0.001 * g**2) / (1 - 0.999**step)
        unmasked = before - 0.05 * m / (v.sqrt() + 1e-8)
        assert_close(after[~spurious], unmasked[~spurious], rtol=0, atol=1e-10)
        assert (after[spurious].abs() <= before[spurious].abs()).all()
        assert (after[spurious] * before[spurious] >= 0).all()
        assert logged(trainer, "masked_fraction")[step - 1] == pytest.approx(spurious.sum().item() / 21)
        would_have_grown += (unmasked.abs() > before.abs())[spurious].sum()
    assert would_have_grown > 50
    assert logged(trainer, "active_domain") == [update // 5 % 3 for update in range(60)]


@pytest.mark.parametrize("averaging", [None, "none"])
@pytest.mark.parametrize("masking", [True, False])
def test_the_four_variants_of_table_6(masking, averaging):
    path = Trajectory()
    trainer = make_trainer(
        trainer={"callbacks": [path]},
        method="sdt",
        method_kwargs={"masking": masking},
        averaging=averaging,
        max_steps=8,
    )
    calls = count_calls(trainer.model)
    trainer.train()
    assert calls == ([False, False, True] if masking else [True]) * 8
    assert_close(flat(trainer.model), path.weights[-1] if averaging else torch.stack(path.weights[2:]).mean(0))


def test_by_default_an_update_has_erms_rows_and_the_domains_take_turns():
    trainer, rows = make_trainer(**SDT, max_steps=6, logging_steps=1), []
    trainer.model.register_forward_hook(lambda own, _, out: rows.extend([len(out["logits"])] * own.training))
    trainer.train()
    assert rows == [3 * 4] * 6 and logged(trainer, "active_domain") == [0, 1, 2] * 2


def test_other_domains_build_no_graph_through_the_backbone():
    trainer, graphs = make_trainer(**SDT), []
    trainer.model.body.register_forward_hook(lambda _, __, output: graphs.append(output.requires_grad))
    trainer.train()
    assert graphs == [False, False, True] * 3


@pytest.mark.parametrize(
    ("updates", "expected"),
    [(25000, [[0, 100], [1000, 200], [4000, 400]]), (800, [[0, 10], [100, 20], [400, 40]])],
)
def test_the_papers_schedule_shrinks_with_a_short_run(updates, expected):
    assert (
        make_trainer(**SDT, method_kwargs={"sampling": "paper"}, max_steps=updates).setup.sampler.intervals == expected
    )


def test_diagnostics_equal_their_definitions():
    trainer = trained(method="erm", log_head_gradients=True, max_steps=1, logging_steps=1)
    batches = next(reference.micro_batches(vector_data()))
    g = [reference.grad(reference.loss, flat(Net()), batch)[reference.HEAD] for batch in batches.values()]
    products = sum(g[i] @ g[j] for i in range(3) for j in range(3) if i != j)
    assert logged(trainer, "head_gradient_inner_product") == pytest.approx([products.item()])
    assert logged(trainer, "head_gradient_variance") == pytest.approx(
        [sum((e - sum(g) / 3).square().sum() for e in g).item() / 3]
    )
    assert torch.equal(flat(trainer.model), flat(trained(method="erm", max_steps=1).model))


def test_refusals(models):
    class EndsInNorm(Net):
        def __init__(self):
            super().__init__()
            self.head = torch.nn.Sequential(self.head, torch.nn.LayerNorm(3).double())

    with pytest.raises(ValueError, match=r"ends in an nn\.Linear"):
        make_trainer(EndsInNorm(), **SDT)
    with pytest.raises(ValueError, match="d2 would never train"):
        make_trainer(**SDT, method_kwargs={"intervals": 5}, max_steps=10)
    with pytest.raises(ValueError, match="start at update 0"):
        make_trainer(**SDT, method_kwargs={"intervals": [[5, 1]]})
    with pytest.raises(ValueError, match='only method="sdt"'):
        make_trainer(trainer={"callbacks": [GradientMaskingCallback()]})
    tokens = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7], "domain": index % 2} for index in range(4)]
    with pytest.raises(ValueError, match="tied"):
        make_trainer(AutoModelForCausalLM.from_pretrained(models["gpt"]), tokens, **SDT)


def test_sites_whose_classes_differ_are_refused_unless_the_papers_sampling_is_asked_for():
    data = vector_data().map(lambda row: {"label": int(row["domain"][1])})
    with pytest.raises(ValueError, match="mixed too differently"):
        make_trainer(data=data, **SDT)
    assert trained(data=data, **SDT, method_kwargs={"sampling": "paper"}).state.global_step == 3
