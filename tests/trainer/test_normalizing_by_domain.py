import pytest
import torch
from torch.testing import assert_close

from hf_dgsam.steps import STEP_RULES
from tests import reference
from tests.helpers import LEARNING_RATE, Net, flat, make_trainer, trained, vector_data


@pytest.mark.parametrize("method", sorted(STEP_RULES.keys() - {"sdt"}))
def test_no_step_rule_normalises_two_domains_together(method):
    data = vector_data([8, 8, 8])
    options = {"start": 0, "tries": 2} if method == "gga" else {}
    domain_of = {tuple(row["x"]): row["domain"] for row in data}
    trainer, batches = make_trainer(Net(batchnorm=True), data, method=method, method_kwargs=options, max_steps=1), []
    trainer.model.body.register_forward_pre_hook(lambda own, inputs: batches.extend(inputs * own.training))
    trainer.train()
    assert batches and {len({domain_of[tuple(row)] for row in each.tolist()}) for each in batches} == {1}


@pytest.mark.parametrize("by_domain", [None, False])
def test_the_update_is_that_of_a_pass_for_each_block(by_domain):
    model = trained(Net(batchnorm=True), method="erm", max_steps=1, normalize_by_domain=by_domain).model
    expected, blocks = Net(batchnorm=True), list(next(reference.micro_batches(vector_data())).values())
    blocks = blocks if by_domain is None else [map(torch.cat, zip(*blocks, strict=True))]
    sum(expected(*each)["loss"] / len(blocks) for each in blocks).backward()
    assert_close(flat(model), torch.cat([(p - LEARNING_RATE * p.grad).flatten() for p in expected.parameters()]))


def test_the_stored_variance_has_the_differences_between_domains():
    model = trained(Net(batchnorm=True), data := vector_data([4, 4, 4]), method="erm").model
    hidden = model.body(torch.tensor(data["x"][:]).double()).detach()
    assert_close((model.norm.running_mean, model.norm.running_var), (hidden.mean(0), hidden.var(0, correction=0)))


def test_where_the_domain_tells_the_label_the_statistics_stay_pooled():
    data = vector_data([12, 12, 12]).map(lambda row: {"label": int(row["domain"][1])})
    by_default, pooled = (
        trained(Net(batchnorm=True), data, method="erm", normalize_by_domain=e) for e in (None, False)
    )
    assert_close(flat(by_default.model), flat(pooled.model))
