import pytest
import torch
import transformers as hf
from torch.testing import assert_close

from tests import stand_ins
from tests.helpers import flat, make_trainer, trained
from tests.models.test_families import IMAGE_FAMILIES, TOWERS

ZERO_SHOT = {"head_init": "zero_shot", "trainable": "none"}


def save_towers(kind):
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "a", "photo", "of", ".", "drawn", *stand_ins.CLASSES, "[SEP]"]
    tokenizer = hf.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    text = TOWERS["text_config"] | {"eos_token_id": len(words) - 1, "max_position_embeddings": 12}
    family = hf.CLIPModel if kind == "clip" else hf.SiglipModel
    model = family(family.config_class(text_config=text, vision_config=TOWERS["vision_config"])).eval()
    model.logit_scale.data.fill_(2.0)
    for part in (model, tokenizer, IMAGE_FAMILIES[kind]()[1]):
        part.save_pretrained(kind)
    return model, tokenizer


@pytest.mark.parametrize("prompt", ["a photo of a {}.", "drawn {}"])
@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_the_logits_are_the_two_towers_up_to_one_factor_for_each_image(kind, prompt, image_splits):
    whole, tokenizer = save_towers(kind)
    trainer, rows = trained(kind, image_splits["train"], class_prompt=prompt, **ZERO_SHOT), image_splits["train"]
    trainer.save_model("saved")
    pixels = torch.cat([batch["pixel_values"] for batch in trainer.get_test_dataloader(rows)])
    tokens = tokenizer(
        [prompt.format(name) for name in stand_ins.CLASSES], padding="max_length", max_length=12, return_tensors="pt"
    )
    with torch.no_grad():
        ours = hf.AutoModelForImageClassification.from_pretrained("saved")(pixels).logits
        theirs = whole(
            tokens["input_ids"], pixels, tokens["attention_mask"] if kind == "clip" else None
        ).logits_per_image
    factors = ours.norm(dim=1) / theirs.norm(dim=1)
    assert_close(ours, factors[:, None] * theirs, rtol=1e-3, atol=1e-4)
    assert factors.mean().item() == pytest.approx(1, abs=1e-3)


def test_fine_tuning_interpolates_toward_the_zero_shot_model(image_splits):
    save_towers("clip")
    start, finished, mixed = (
        flat(trained("clip", image_splits["train"], **{"head_init": "zero_shot"} | more).model)
        for more in (ZERO_SHOT, {}, {"interpolate": 0.5})
    )
    assert_close(mixed, (start + finished) / 2)


def test_other_models_are_refused_with_one_that_would_work(models, image_splits):
    for model in (models["vit"], models["timm_vit"], stand_ins.vit(num_labels=3)):
        with pytest.raises(ValueError, match="such as openai/clip"):
            make_trainer(model, image_splits["train"], **ZERO_SHOT)


def test_a_tower_that_timm_computes_otherwise_is_refused(image_splits):
    model, processor = IMAGE_FAMILIES["dinov3"]()
    model.config.layer_norm_eps = 0.1
    for part in (model, processor):
        part.save_pretrained("odd")
    with pytest.raises(ValueError, match="timm cannot repeat"):
        make_trainer("odd", image_splits["train"])
