from functools import partial

import pytest
import torch
from torch.testing import assert_close
from transformers import Trainer, TrainingArguments

from tests import reference, stand_ins
from tests.helpers import LEARNING_RATE, Net, count_calls, flat, logged, make_trainer, trained, vector_data

# Each case, and the same rule without its distinctive term.
CASES = [
    ("sam", {}, {"rho": 0}),
    ("sam", {"rho": 0.4}, {"rho": 0.05}),
    ("dgsam", {}, {"rho": 0}),
    ("dgsam", {"scale": "mean"}, {}),
    ("dgsam", {"shuffle": False}, {}),
    ("dgsam", {"reuse_gradients": False}, {}),
    ("dgsam", {"reuse_gradients": False, "scale": "mean", "rho": 0.3}, {"reuse_gradients": False, "rho": 0.3}),
    ("asam", {}, {"eta": 0}),
    ("gsam", {}, {"alpha": 0}),
    ("sagm", {}, {"alpha": 0}),
    ("disam", {}, {"variance_weight": 0}),
    ("gam", {}, {"gamma": 0}),
    ("andmask", {}, {"tau": 0}),
]


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize(("method", "options", "ablated"), CASES, ids=str)
def test_update_equals_the_formula(method, options, ablated, accumulation):
    weights = flat(trained(method=method, method_kwargs=options, gradient_accumulation_steps=accumulation).model)
    expected, without = (
        reference.descend(partial(getattr(reference, method), **each), vector_data(), accumulation=accumulation)
        for each in (options, ablated)
    )
    assert_close(weights, expected, rtol=0, atol=1e-11)
    assert (weights - without).abs().max() > 1e-8


def test_sync_perturbation_changes_nothing_in_one_process():
    weights = flat(trained(method_kwargs={"sync_perturbation": True}).model)
    assert_close(weights, reference.descend(reference.dgsam, vector_data()), rtol=0, atol=1e-11)


def test_domains_per_step_takes_the_place_of_s():
    data = vector_data([6] * 7)
    trainer = make_trainer(data=data, domains_per_step=2, max_steps=6)
    calls = count_calls(trainer.model)
    trainer.train()
    assert len(calls) == 6 * 3
    assert_close(
        flat(trainer.model), reference.descend(reference.dgsam, data, 6, domains_per_step=2), rtol=0, atol=1e-11
    )


def test_gsam_radius_follows_the_learning_rate():
    theta, batches = flat(Net()), reference.micro_batches(vector_data())
    for fraction in (1, 2 / 3, 1 / 3):
        theta = theta - LEARNING_RATE * fraction * reference.gsam(theta, next(batches), rho=0.1 + 0.3 * fraction)
    trainer = trained(method="gsam", rho=0.4, method_kwargs={"rho_min": 0.1}, lr_scheduler_type="linear")
    assert_close(flat(trainer.model), theta, rtol=0, atol=1e-11)


def test_only_the_final_gradient_is_clipped():
    expected = reference.descend(lambda *args: 0.01 * reference.u(reference.dgsam(*args)), vector_data())
    assert_close(flat(trained(max_grad_norm=0.01).model), expected, rtol=0, atol=1e-8)


def test_logged_losses_are_those_of_the_first_passes():
    theta, losses = flat(Net()), {}
    for domain, batch in next(reference.micro_batches(vector_data())).items():
        losses[domain] = reference.loss(theta, batch).item()
        theta = theta + 0.5 * reference.u(reference.grad(reference.loss, theta, batch))
    trainer = trained(rho=0.5, max_steps=1, logging_steps=1)
    assert logged(trainer, "loss") == pytest.approx([sum(losses.values()) / 3])
    assert [logged(trainer, f"loss_d{domain}")[0] for domain in losses] == pytest.approx(list(losses.values()))


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("build", [stand_ins.vit, stand_ins.resnet])
def test_erm_equals_a_stock_trainer_on_the_same_batches(build, accumulation):
    def model():
        torch.manual_seed(0)
        return build(num_labels=3).double()

    images = torch.randn(24, 3, 32, 32, dtype=torch.float64)
    rows = [{"pixel_values": image, "labels": i % 3, "domain": i // 8} for i, image in enumerate(images)]
    shared = {"max_steps": 2, "gradient_accumulation_steps": accumulation, "optim": "adamw_torch", "weight_decay": 0.1}
    shared |= {
        "learning_rate": 1e-3,
        "max_grad_norm": 1.0,
        "lr_scheduler_type": "linear",
        "save_strategy": "no",
        "use_cpu": True,
    }
    ours = make_trainer(model(), rows, method="erm", per_domain_batch_size=2, **shared)
    order = [row for batch in ours.setup.sampler for row in batch]
    ours.train()

    class Stock(Trainer):
        def _get_train_sampler(self, *args):
            return order

        def compute_loss(self, model, inputs, **_):
            return model.eval()(**inputs).loss  # frozen BatchNorm, and a per-row mean

    stock = Stock(model(), TrainingArguments("stock", per_device_train_batch_size=6, **shared), train_dataset=rows)
    stock.model_accepts_loss_kwargs = False
    stock.train()
    assert (flat(stock.model) - flat(model())).abs().max() > 1e-3
    assert_close(flat(ours.model), flat(stock.model), rtol=0, atol=1e-7)
