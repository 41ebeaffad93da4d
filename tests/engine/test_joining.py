"""`join_domains`: one pass where that gives the same loss, and several where it would not."""

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from hf_dgsam import DGConfig, load_domain_dataset
from tests import reference
from tests.helpers import Net, count_calls, flat, logged, make_trainer, trained, vector_data

PASSES = {"erm": 1, "sam": 2, "asam": 2, "gsam": 2, "sagm": 2, "disam": 2, "gam": 4, "dgsam": 4, "andmask": 3}


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("method", PASSES)
def test_a_joined_update_equals_the_formula(method, accumulation):
    trainer = make_trainer(method=method, join_domains=True, gradient_accumulation_steps=accumulation)
    calls = count_calls(trainer.model)
    trainer.train()
    assert len(calls) == 3 * accumulation * PASSES[method]
    expected = reference.descend(getattr(reference, method), vector_data(), accumulation=accumulation)
    assert_close(flat(trainer.model), expected, rtol=0, atol=1e-11)


def test_sdt_joins_the_other_domains():
    trainer = make_trainer(method="sdt", averaging="none", method_kwargs={"intervals": 1}, join_domains=True)
    calls = count_calls(trainer.model)
    trainer.train()
    assert calls == [False, True] * 3
    expected = reference.descend(reference.sdt, vector_data(), intervals=1, load_other_domains=True, full_batches=True)
    assert_close(flat(trainer.model), expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize("objective", ["coral", "mixup", "vrex", "groupdro", "irm", "rsc"])
def test_objectives_and_logs_are_the_same_joined_or_not(objective):
    joined, apart = (
        trained(method="sam", objective=objective, join_domains=on, logging_steps=1) for on in (True, False)
    )
    assert_close(flat(joined.model), flat(apart.model), rtol=0, atol=1e-10)
    assert logged(joined, "loss_d1") == pytest.approx(logged(apart, "loss_d1"))


class CentresItsBatch(Net):
    def forward(self, x, labels):
        return super().forward(x - x.mean(0) if self.training else x, labels)


class AuxiliaryLoss(Net):
    def forward(self, x, labels):
        outputs = super().forward(x, labels)
        return outputs | {"loss": outputs["loss"] + self.training * outputs["logits"].square().max()}


@pytest.mark.parametrize("build", [CentresItsBatch, AuxiliaryLoss])
def test_a_model_whose_loss_would_change_stays_apart(build, caplog):
    joined, apart = (trained(build(), method="erm", join_domains=on) for on in (True, False))
    assert torch.equal(flat(joined.model), flat(apart.model)) and "join_domains has no effect" in caplog.text


def test_text_with_other_padding_and_losses_per_token_stay_right(models, text_table):
    def weights(on, model, data):
        return flat(trained(model, data, method="sam", join_domains=on, max_steps=6).model)

    def without_dropout():
        return transformers.AutoModelForSequenceClassification.from_pretrained(
            models["text"], dropout=0, attention_dropout=0, seq_classif_dropout=0
        )

    texts, weights_of_text = load_domain_dataset(text_table), []
    for on in (True, False):
        torch.manual_seed(0)
        weights_of_text.append(weights(on, without_dropout(), texts))
    assert_close(*weights_of_text, rtol=0, atol=1e-4)
    tokens = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7 if row % 2 else -100], "domain": row % 2} for row in range(8)]
    assert torch.equal(
        *(weights(on, AutoModelForCausalLM.from_pretrained(models["gpt"]), tokens) for on in (True, False))
    )


def test_a_bad_row_in_a_joined_pass_is_named_by_its_domain():
    rows = [
        row | {"x": [torch.nan] * 4} if row["domain"] == "d1" and place > 20 else row
        for place, row in enumerate(vector_data())
    ]
    with pytest.raises(FloatingPointError, match=r"on domain 'd1'\."):
        trained(data=rows, method="sam", join_domains=True)


def test_the_setting_is_read_in_every_form():
    parser = transformers.HfArgumentParser(DGConfig)
    for words, value in ([], "auto"), (["--join_domains", "false"], False), (["--join_domains", "True"], True):
        assert parser.parse_args_into_dataclasses(words)[0].join_domains == value
    with pytest.raises(ValueError, match="auto, true, false"):
        DGConfig("out", join_domains="sometimes")
