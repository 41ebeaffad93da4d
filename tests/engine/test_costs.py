"""The host's work in an update: operator calls, reads of the device, walks of the model, and fresh buffers."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import Trainer, TrainerCallback, TrainingArguments, ViTConfig, ViTForImageClassification

from benchmarks.counts import Counts
from hf_dgsam import StepRule
from hf_dgsam.engine import updates, vectors
from tests import reference, stand_ins
from tests.helpers import RULES_FOR_SHORT_RUNS, Net, flat, make_trainer, trained, vector_data

pytestmark = pytest.mark.slow

DEFAULTS = {"max_steps": 4, "bf16": True, "optim": "adamw_torch_fused", "max_grad_norm": 1.0, "logging_strategy": "no"}


@pytest.fixture(autouse=True, params=["cpu", "accelerator"])
def storage(request, monkeypatch):
    monkeypatch.setattr(updates, "should_pool_gradients", lambda device: request.param == "accelerator")


# GENIE's draws go by a tensor's place in the optimizer, which the unused layer would shift.
@pytest.mark.parametrize("method", [name for name in RULES_FOR_SHORT_RUNS if name not in ("sdt", "genie")])
def test_either_storage_gives_the_formula(method):
    model = Net()
    model.unused = nn.Linear(2, 2, dtype=torch.float32)
    trained(model, method=method, gradient_accumulation_steps=2)
    expected = reference.at_defaults(method, vector_data(), accumulation=2)
    assert_close(flat(model)[: len(expected)], expected, rtol=0, atol=1e-11)


def deep_vit():
    sizes = stand_ins.SMALL | {"num_hidden_layers": 12}
    return ViTForImageClassification(ViTConfig(image_size=32, patch_size=16, num_labels=3, **sizes))


class ThirdUpdate(TrainerCallback):
    """Keeps a context open for one whole update."""

    def __init__(self, context):
        self.context = context

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 2:
            self.context.__enter__()
        elif state.global_step == 3:
            self.context.__exit__(None, None, None)


def counted(data, **settings):
    counts = Counts()
    trained(deep_vit(), data, {"callbacks": [ThirdUpdate(counts)]}, join_domains=True, **DEFAULTS | settings)
    return counts


@pytest.mark.parametrize(("method", "most"), [("erm", 1.10), ("sam", 2.20), ("dgsam", 4.20), ("sdt", 1.70)])
def test_operator_calls_against_the_stock_trainer(method, most, image_splits):
    rows, stock = [{"pixel_values": torch.rand(3, 32, 32), "labels": 0}] * 48, Counts()
    args = TrainingArguments("stock", per_device_train_batch_size=12, use_cpu=True, save_strategy="no", **DEFAULTS)
    Trainer(deep_vit(), args, train_dataset=rows, callbacks=[ThirdUpdate(stock)]).train()
    assert stock.reads == 2
    assert counted(image_splits["train"], method=method).operators / stock.operators <= most


@pytest.mark.parametrize(
    "settings",
    [*({"method": name} for name in RULES_FOR_SHORT_RUNS if name != "lookbehind"), {"log_head_gradients": True}],
    ids=str,
)
def test_the_host_reads_nothing_but_when_logging(settings, image_splits):
    assert counted(image_splits["train"], averaging="swa", **settings).reads == 0


def test_logging_does_read(image_splits):
    assert counted(image_splits["train"], logging_strategy="steps", logging_steps=1).reads > 0


def test_evaluation_reads_once_for_a_domain_and_moves_bytes(models, image_splits, monkeypatch):
    from hf_dgsam.data.batching import loaders

    trainer, moved, real = (
        make_trainer(models["vit"], image_splits["train"], per_device_eval_batch_size=2),
        [],
        loaders.to_device,
    )
    monkeypatch.setattr(loaders, "to_device", lambda inputs, args: (moved.append(inputs), real(inputs, args))[1])
    with Counts() as counts:
        trainer.score(image_splits["train"])
    assert counts.reads == 3 and len(moved) == 18
    assert {value.dtype for inputs in moved for value in inputs.values()} == {torch.uint8, torch.int64}


@pytest.mark.parametrize("method", ["dgsam", "sdt"])
def test_the_model_is_walked_no_more_often_than_trainer_does_it(method, models, text_table, monkeypatch):
    from hf_dgsam import load_domain_dataset

    @contextmanager
    def noting_walks():
        with monkeypatch.context() as patch:
            for name in ("train", "named_modules"):
                real = getattr(trainer.model, name)
                patch.setattr(
                    trainer.model, name, lambda *a, name=name, real=real, **k: (walks.append(name), real(*a, **k))[1]
                )
            yield

    walks, extra = [], {"callbacks": [ThirdUpdate(noting_walks())]}
    trainer = make_trainer(
        models["text"], load_domain_dataset(text_table), extra, method=method, max_steps=4, max_grad_norm=1.0
    )
    trainer.train()
    assert walks == ["named_modules"] * 2, "clipping and zero_grad"


def test_a_mode_that_a_callback_changed_is_set_again():
    class Meddler(TrainerCallback):
        def on_step_end(self, args, state, control, model=None, **kwargs):
            model.dropout.eval()

    assert torch.equal(flat(trained(Net(0.5), trainer={"callbacks": [Meddler()]}).model), flat(trained(Net(0.5)).model))


@pytest.mark.parametrize(("method", "most"), [("erm", 0), ("sam", 2), ("dgsam", 3), ("gsam", 6), ("gam", 11)])
def test_buffers_are_reused_across_passes_and_updates(method, most, monkeypatch):
    made, real = [], vectors.Buffer
    monkeypatch.setattr(vectors, "Buffer", lambda parameters: (made.append(1), real(parameters))[1])
    trained(method=method, max_steps=12, gradient_accumulation_steps=2)
    assert bool(most) <= len(made) <= most


def test_what_a_rule_keeps_is_never_overwritten():
    kept = []

    class Hoarder(StepRule):
        def step(self, passes):
            whole, tensor = passes.gradient(), passes.gradient().tensors[0]
            kept.append((whole, whole.borrowed[0].clone(), tensor, tensor.clone()))
            passes.add(passes.gradient() * 1.0)

    trained(trainer={"method": Hoarder()})
    assert all(
        torch.equal(whole.tensors[0], first) and torch.equal(tensor, second) for whole, first, tensor, second in kept
    )
