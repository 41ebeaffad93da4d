import pytest
import torch
import transformers

from hf_dgsam import load_domain_dataset
from hf_dgsam.errors import UsageError
from tests.helpers import make_trainer, trained


def test_a_shorter_resnet_is_loaded_by_stock_code(models, image_folder):
    images = load_domain_dataset(image_folder)
    (trainer := trained(str(models["timm"]), images, max_steps=1, drop_last_stage=True)).save_model("saved")
    stock, pixels = transformers.AutoModelForImageClassification.from_pretrained("saved"), torch.randn(2, 3, 32, 32)
    assert not len(stock.timm_model.layer4)
    torch.testing.assert_close(stock(pixels).logits, trainer.model.eval()(pixels).logits)


def test_the_new_head_of_a_trained_model_must_not_stay_random(models, image_folder):
    images = load_domain_dataset(image_folder)
    trained(str(models["timm"]), images, max_steps=1).save_model("saved")
    with pytest.raises(UsageError, match="the new head would stay random"):
        make_trainer("saved", images, drop_last_stage=True, trainable="none", temperature=2.0, output_dir="again")


def test_other_models_are_refused(models, image_folder):
    with pytest.raises(UsageError, match="drop_last_stage needs a timm ResNet"):
        make_trainer(str(models["vit"]), load_domain_dataset(image_folder), drop_last_stage=True)
