"""Masks, tags and recordings train with every step rule. An objective works, or is refused by name."""

import pytest
import torch

from hf_dgsam import load_domain_dataset
from hf_dgsam.errors import UsageError
from hf_dgsam.objectives import OBJECTIVES
from tests import stand_ins
from tests.helpers import RULES_FOR_SHORT_RUNS, flat, make_trainer
from tests.tasks.test_contract import write_table

KINDS = {"segmentation": "image", "token_classification": "text", "classification": "audio"}
REFUSED = {
    "segmentation": {"coral", "irm", "rsc", "sagnet"},
    "token_classification": {"coral", "irm", "mixup", "rsc", "sagnet"},
    "classification": set(),
}


@pytest.fixture(params=KINDS)
def problem(request, models):
    write_table(task := request.param, KINDS[task])
    base = {"image": models["resnet"], "text": models["text"]}.get(KINDS[task]) or stand_ins.save_listener("base")
    return task, base, load_domain_dataset("table.jsonl", task=task)


def weights_after(base, dataset, **settings):
    trainer = make_trainer(base, dataset, per_domain_batch_size=2, learning_rate=0.01, **settings)
    start = flat(trainer.model)
    trainer.train()
    weights = flat(trainer.model)
    assert weights.isfinite().all() and not torch.equal(start, weights)
    return weights


@pytest.mark.slow
def test_every_step_rule_trains(problem):
    for name in RULES_FOR_SHORT_RUNS:
        weights_after(*problem[1:], method=name)


@pytest.mark.slow
def test_an_objective_changes_the_training_or_is_refused_by_name(problem):
    plain, refused = weights_after(*problem[1:], method="erm"), set()
    for name in OBJECTIVES:
        try:
            assert not torch.equal(plain, weights_after(*problem[1:], method="erm", objective=name)), name
        except UsageError as error:
            assert name in str(error).lower().replace("-", "")
            refused.add(name)
    assert refused == REFUSED[problem[0]]
