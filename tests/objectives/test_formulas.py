from itertools import count

import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from tests import reference as ref
from tests.helpers import LEARNING_RATE, Net, count_calls, flat, make_trainer, trained, vector_data


def check(trainer, direction, **options):
    expected = ref.descend(direction, vector_data(), **options)
    assert_close(flat(trainer.model), expected, rtol=0, atol=1e-11)
    plain = ref.descend(getattr(ref, trainer.args.method), vector_data(), **options)
    assert (expected - plain).abs().max() > 1e-6


def record_inputs(trainer):
    """A list that gains the model's input on each forward pass."""
    seen = []
    trainer.model.body.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    return seen


def mixtures(batches, blends):
    """Each domain's (blend, own labels, partner's labels, λ). λ is solved for from what the model was given."""
    order, mixed = list(batches), {}
    for domain, partner in zip(order, order[1:] + order[:1], strict=True):
        (x, y), (x2, y2), blend = batches[domain], batches[partner], blends.pop(0)
        share = ((blend - x2) * (x - x2)).sum() / (x - x2).square().sum()
        assert 0 < share < 1
        assert_close(blend, share * x + (1 - share) * x2, rtol=0, atol=1e-12)
        mixed[domain] = (blend, y, y2, share)
    return mixed


def mixed_loss(theta, mixture):
    x, y, y2, share = mixture
    return share * ref.loss(theta, (x, y)) + (1 - share) * ref.loss(theta, (x, y2))


def double_data():
    return [row | {"x": torch.tensor(row["x"], dtype=torch.float64)} for row in vector_data()]


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("name", ["coral", "rsc"])
def test_stateless_objectives(name, accumulation):
    trainer = trained(method="erm", objective=name, gradient_accumulation_steps=accumulation)
    check(trainer, lambda theta, batches: ref.grad(getattr(ref, name), theta, batches), accumulation=accumulation)


def test_sam_ascends_the_whole_objective():
    def direction(theta, batches):
        return ref.grad(ref.coral, theta + 0.05 * ref.u(ref.grad(ref.coral, theta, batches)), batches)

    check(trained(method="sam", objective="coral"), direction)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_mixup(accumulation):
    def direction(theta, batches):
        return sum(ref.grad(mixed_loss, theta, each) for each in mixtures(batches, blends).values()) / 3

    settings = {"objective": "mixup", "objective_kwargs": {"alpha": 2.0}, "gradient_accumulation_steps": accumulation}
    blends = record_inputs(trainer := make_trainer(data=double_data(), method="erm", **settings))
    trainer.train()
    check(trainer, direction, accumulation=accumulation)


def test_mixup_draws_a_fresh_share_from_the_beta_distribution():
    settings = {"objective_kwargs": {"alpha": 2.0}, "gradient_accumulation_steps": 2, "max_steps": 50}
    blends = record_inputs(trainer := make_trainer(data=double_data(), method="erm", objective="mixup", **settings))
    trainer.train()
    batches = ref.micro_batches(vector_data(), gradient_accumulation_steps=2)
    shares = [each[3].item() for _ in range(100) for each in mixtures(next(batches), blends).values()]
    assert len({round(share, 9) for share in shares}) == 300
    assert stats.kstest(shares, "beta", (2, 2)).pvalue > 0.01 > stats.kstest(shares, "uniform").pvalue


def vrex(theta, batches, weight):
    return ref.pooled(theta, batches) + weight * ref.variance(theta, batches)


def irm(theta, batches, weight):
    return ref.pooled(theta, batches) + weight * sum(ref.irm_penalty(theta, batch) for batch in batches.values()) / 3


@pytest.mark.parametrize(("formula", "weight"), [(vrex, 10), (irm, 100)])
def test_penalties_anneal_and_reset_adam(formula, weight):
    theta, batches = flat(Net()).requires_grad_(), ref.micro_batches(vector_data())
    for update in range(4):
        if update in (0, 2):
            adam = torch.optim.Adam([theta], lr=LEARNING_RATE)
        theta.grad = ref.grad(formula, theta, next(batches), 1 if update < 2 else weight)
        adam.step()
    settings = {"method": "erm", "optim": "adamw_torch", "max_steps": 4}
    trainer = trained(objective=formula.__name__, objective_kwargs={"anneal_updates": 2}, **settings)
    assert_close(flat(trainer.model), theta.detach(), rtol=0, atol=1e-9)
    assert (flat(trainer.model) - flat(trained(**settings).model)).abs().max() > 1e-3


def test_groupdro():
    q = torch.ones(3, dtype=torch.float64)

    def direction(theta, batches):
        for domain, batch in batches.items():
            q[domain] *= (0.5 * ref.loss(theta, batch)).exp()
        q.div_(q.sum())
        return sum(q[domain] * ref.grad(ref.loss, theta, batch) for domain, batch in batches.items())

    check(trained(method="erm", objective="groupdro", objective_kwargs={"eta": 0.5}), direction)


def test_dgsam_with_mixup_takes_s_plus_one_passes():
    def direction(theta, batches):
        mixed = mixtures(batches, blends)
        assert torch.equal(blends.pop(0), next(iter(mixed.values()))[0]), "the last pass repeats the first blend"
        return ref.dgsam(theta, mixed, term=mixed_loss)

    trainer = make_trainer(data=double_data(), objective="mixup", objective_kwargs={"alpha": 2.0})
    blends = record_inputs(trainer)
    trainer.train()
    assert len(blends) == 3 * 4
    check(trainer, direction)


def test_dgsam_with_coral_takes_s_plus_one_passes():
    latest, passes = {}, count()

    def term(theta, entry):
        domain, batch = entry
        z = ref.features(theta, batch[0])
        distances = [ref.coral_distance(z, other) for name, other in latest.items() if name != domain]
        if next(passes) % 4 < 3:
            latest[domain] = z.detach()
        return ref.loss(theta, batch) + (2 * sum(distances) / len(distances) if distances else 0)

    trainer = make_trainer(objective="coral")
    calls = count_calls(trainer.model)
    trainer.train()
    assert len(calls) == 3 * 4
    check(trainer, lambda theta, batches: ref.dgsam(theta, {d: (d, b) for d, b in batches.items()}, term=term))


def test_refusals(models, text_table):
    from hf_dgsam import load_domain_dataset

    class Weighted(Net):
        def forward(self, x, labels):
            logits = super().forward(x)["logits"]
            return {
                "loss": torch.nn.functional.cross_entropy(logits, labels, logits.new_tensor([1, 5, 9])),
                "logits": logits,
            }

    with pytest.raises(ValueError, match="Token ids cannot be blended"):
        make_trainer(models["text"], load_domain_dataset(text_table), objective="mixup")
    with pytest.raises(ValueError, match="per_domain_batch_size of 2"):
        make_trainer(objective="coral", per_domain_batch_size=1)
    with pytest.raises(ValueError, match="only one"):
        make_trainer(method="erm", objective="vrex", domains_per_step=1)
    with pytest.raises(ValueError, match="compute_loss_func"):
        make_trainer(Weighted(), objective="mixup")
