"""Settings that `fit` passes to its final training."""

import pytest
import torch
from safetensors.torch import load_file

from hf_dgsam import load_domain_dataset
from hf_dgsam.errors import UsageError
from tests.helpers import Net, make_trainer, trained, vector_data


def test_a_given_temperature_divides_the_logits():
    torch.manual_seed(0)
    plain, x = trained().model, torch.tensor(vector_data()[:5]["x"], dtype=torch.float64)
    torch.manual_seed(0)
    torch.testing.assert_close(trained(temperature=4).model(x)["logits"], plain(x)["logits"] / 4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": 2, "calibrate": True}, "only one of the two"),
        ({"thresholds": {"a": 0.5}, "choose_thresholds": True}, "only one of them"),
        ({"thresholds": '{"a": 50}'}, "between 0 and 1"),
        ({"thresholds": {"no such class": 0.5}}, "class in thresholds"),
    ],
)
def test_a_calibration_that_cannot_apply_is_refused(settings, message, models, text_table):
    with pytest.raises(UsageError, match=message):
        make_trainer(models["text"], load_domain_dataset(text_table), **settings)


def test_a_probe_of_a_sample_equals_that_of_a_run_on_those_rows_alone(train):
    probe = ("--head_init", "probe", "--trainable", "none", "--probe_penalty", 1, "--validation_fraction", 0)
    heads = []
    for name, more in {"a": ("--probe_rows_per_domain", 6), "b": ("--max_rows_per_domain", 6), "c": ()}.items():
        train(*probe, *more, "--output_dir", name)
        heads.append(load_file(f"{name}/model.safetensors")["classifier.weight"])
    torch.testing.assert_close(heads[0], heads[1], atol=1e-4, rtol=1e-3)
    assert not torch.allclose(heads[0], heads[2], atol=1e-3)


def test_batchnorm_is_renewed_on_as_many_batches_as_asked():
    model = trained(Net(batchnorm=True), averaging="swa", freeze_batchnorm=False, batchnorm_batches=7).model
    assert [int(each) for name, each in model.named_buffers() if name.endswith("num_batches_tracked")] == [7]
