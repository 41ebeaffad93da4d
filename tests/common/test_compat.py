"""Each private name that `compat` relies on still does what we need of it."""

import inspect
from pathlib import Path

import datasets
import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from torch import nn

from hf_dgsam.common import compat
from tests import stand_ins
from tests.helpers import Net, trained, vector_data


def test_foreach_operations():
    a, b = [torch.tensor([-1.0, 2.0])], [torch.tensor([3.0, 5.0])]
    made = compat.foreach_add(a, b) + compat.foreach_sub(a, b) + compat.foreach_mul(a, b) + compat.foreach_sign(a)
    assert [each.tolist() for each in made] == [[2, 7], [-4, -3], [-3, 10], [-1, 1]]
    compat.foreach_add_(a, b, alpha=2)
    compat.foreach_mul_(a, 3)
    compat.foreach_lerp_(a, b, 0.5)
    compat.foreach_copy_(b, a)
    assert b[0].tolist() == [9, 20.5]
    compat.foreach_addcmul_(a, b, [torch.tensor(2.0)])
    compat.foreach_zero_(b)
    assert (a[0].tolist(), b[0].tolist()) == ([27, 61.5], [0, 0])


def test_batchnorm_covers_every_kind():
    assert all(issubclass(kind, compat.BatchNorm) for kind in (nn.BatchNorm1d, nn.BatchNorm3d, nn.SyncBatchNorm))


def test_selected_rows():
    assert compat.selected_rows(vector_data()) is None
    assert compat.selected_rows(vector_data().select([9, 2, 5]).select([2, 0])).to_pylist() == [5, 9]


def test_with_description_leaves_the_original_alone():
    data = vector_data()
    assert (compat.with_description(data, "new").select([1]).info.description, data.info.description) == ("new", "")


def test_is_compiled():
    assert compat.is_compiled(torch.compile(Net(), backend="eager")) and not compat.is_compiled(Net())


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_has_forward_hooks(register):
    with getattr(layer := nn.ReLU(), register)(print):
        assert compat.has_forward_hooks(layer)
    assert not compat.has_forward_hooks(layer)


def test_keys_left_unsaved():
    model = stand_ins.vit()
    model._keys_to_ignore_on_save = {"classifier.bias"}
    model.save_pretrained("saved")
    assert compat.keys_left_unsaved(model) == ["classifier.bias"]
    assert "classifier.bias" not in load_file("saved/model.safetensors")


def test_without_accelerates_autocast():
    model, x = Net(dtype=torch.float32), torch.rand(3, 4)
    exact = trained(Net(dtype=torch.float32), learning_rate=0).model(x)["logits"]
    trained(model, bf16=True, learning_rate=0)
    with compat.without_accelerates_autocast(model):
        assert torch.equal(model(x)["logits"], exact)
    assert not torch.equal(model(x)["logits"], exact)


def test_tokens_are_counted_inside_blocks():
    model = Net()
    model.main_input_name = "x"
    assert trained(model, include_num_input_tokens_seen="all").state.num_input_tokens_seen == 3 * 3 * 4 * 4


def test_with_feature_keeps_a_subclass_and_leaves_the_original_alone():
    class Loud(datasets.Value):
        pass

    data = vector_data()
    assert type(compat.with_feature(data, "domain", Loud("string")).select([1]).features["domain"]) is Loud
    assert type(data.features["domain"]) is datasets.Value


def test_forget_injected_adapter():
    model = stand_ins.vit()
    model.add_adapter(LoraConfig(r=2, target_modules=["q_proj"]))
    compat.forget_injected_adapter(model)
    model.save_pretrained("saved")
    assert Path("saved/model.safetensors").exists() and not Path("saved/adapter_config.json").exists()


def test_accelerates_state_can_be_hidden_from_a_detectors_loss():
    from accelerate import PartialState
    from transformers.loss.loss_for_object_detection import ImageLoss

    state = dict(vars(PartialState(cpu=True)))
    with compat.without_accelerates_state():
        assert not PartialState._shared_state and "PartialState._shared_state" in inspect.getsource(ImageLoss.forward)
    assert PartialState._shared_state == state != {}
