"""Every family of models, in a tiny random form, from its inputs to a stock `pipeline`."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import datasets
import pytest
import torch
import transformers as hf
from peft import LoraConfig
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from hf_dgsam import load_domain_dataset
from tests import stand_ins
from tests.helpers import make_trainer, read_json, same_state, trained
from tests.stand_ins import SMALL

pytestmark = pytest.mark.slow

SQUARE, CROPPING = (
    {"size": {"height": 32, "width": 32}},
    {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}},
)
PATCHES = {"image_size": 32, "patch_size": 8, **SMALL}
TOWERS = {"vision_config": PATCHES, "text_config": SMALL | {"vocab_size": 20}}
WORDS = {"vocab_size": 20, "max_position_embeddings": 12, "pad_token_id": 0, **SMALL}
EFFICIENT = {
    "image_size": 32,
    "width_coefficient": 0.1,
    "depth_coefficient": 0.1,
    "hidden_dim": 128,
    "initializer_range": 0.3,
}
IMAGE_FAMILIES = {
    "vit": lambda: (hf.ViTModel(hf.ViTConfig(**PATCHES)), hf.ViTImageProcessor(**SQUARE)),
    "deit": lambda: (
        hf.DeiTForImageClassification(hf.DeiTConfig(**PATCHES)),
        hf.DeiTImageProcessor(**SQUARE, crop_size=32),
    ),
    "distilled deit": lambda: (
        hf.DeiTForImageClassificationWithTeacher(hf.DeiTConfig(**PATCHES)),
        hf.DeiTImageProcessor(**SQUARE, crop_size=32),
    ),
    "beit": lambda: (
        hf.BeitForImageClassification(hf.BeitConfig(use_relative_position_bias=True, **PATCHES)),
        hf.BeitImageProcessor(**SQUARE, crop_size=32),
    ),
    "swin": lambda: (
        hf.SwinModel(hf.SwinConfig(image_size=32, embed_dim=8, depths=[2, 1], num_heads=[1, 2], window_size=2)),
        hf.ViTImageProcessor(**SQUARE),
    ),
    "convnext": lambda: (
        hf.ConvNextModel(hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])),
        hf.ConvNextImageProcessor(size={"shortest_edge": 32}),
    ),
    "resnet": lambda: (stand_ins.resnet(), hf.ConvNextImageProcessor(size={"shortest_edge": 32})),
    "efficientnet": lambda: (
        hf.EfficientNetModel(hf.EfficientNetConfig(**EFFICIENT)),
        hf.EfficientNetImageProcessor(**SQUARE, rescale_offset=True, rescale_factor=1 / 127.5),
    ),
    "mobilevit": lambda: (
        hf.MobileViTModel(
            hf.MobileViTConfig(image_size=64, hidden_sizes=[8, 8, 8], neck_hidden_sizes=[8] * 7, num_attention_heads=1)
        ),
        hf.MobileViTImageProcessor(size={"shortest_edge": 64}, crop_size=64),
    ),
    "dinov2": lambda: (hf.Dinov2Model(hf.Dinov2Config(**PATCHES)), hf.BitImageProcessor(**CROPPING)),
    "clip": lambda: (hf.CLIPModel(hf.CLIPConfig(**TOWERS)), hf.CLIPImageProcessor(**CROPPING)),
    "siglip": lambda: (hf.SiglipModel(hf.SiglipConfig(**TOWERS)), hf.SiglipImageProcessor(**SQUARE)),
    "siglip2": lambda: (
        hf.Siglip2Model(hf.Siglip2Config(**TOWERS | {"vision_config": SMALL | {"patch_size": 8, "num_patches": 16}})),
        hf.Siglip2ImageProcessor(patch_size=8, max_num_patches=16),
    ),
    "dinov3": lambda: (
        hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**PATCHES, num_register_tokens=2)),
        hf.DINOv3ViTImageProcessor(**SQUARE),
    ),
    "gated dinov3": lambda: (
        hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**PATCHES, use_gated_mlp=True, hidden_act="silu", num_register_tokens=2)),
        hf.DINOv3ViTImageProcessor(**SQUARE),
    ),
    "timm resnet": lambda: (stand_ins.timm_model("resnet10t", 32, channels=[8, 8, 16, 16], stem_width=8), None),
    "timm vit": lambda: (stand_ins.timm_model("vit_tiny_patch16_224", 32, img_size=32, embed_dim=24, depth=1), None),
    "timm convnext": lambda: (stand_ins.timm_model("convnext_atto", 32, depths=[1] * 4, dims=[8] * 4), None),
    "timm swin": lambda: (
        stand_ins.timm_model("swin_tiny_patch4_window7_224", 224, embed_dim=6, depths=[2, 1, 1, 1], num_heads=[1] * 4),
        None,
    ),
}
TEXT_FAMILIES = {
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**WORDS)),
    "roberta": lambda: hf.RobertaModel(hf.RobertaConfig(**WORDS | {"max_position_embeddings": 13})),
    "modernbert": lambda: hf.ModernBertForMaskedLM(
        hf.ModernBertConfig(**WORDS, bos_token_id=2, eos_token_id=3, cls_token_id=2, sep_token_id=3)
    ),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**WORDS)),
}
COLOUR = (250, 120, 10)
LONG_TEXT = "this is a good book " * 9


@pytest.fixture(scope="module", params=[*IMAGE_FAMILIES, *TEXT_FAMILIES])
def family(request, tmp_path_factory, models, image_folder, text_table):
    torch.manual_seed(0)
    folder, is_text = tmp_path_factory.mktemp("family"), request.param in TEXT_FAMILIES
    model, processor = (
        (TEXT_FAMILIES[request.param](), hf.AutoTokenizer.from_pretrained(models["text"]))
        if is_text
        else IMAGE_FAMILIES[request.param]()
    )
    for part in filter(None, (stand_ins.with_pretrained_statistics(model), processor)):
        part.save_pretrained(folder)
    data = load_domain_dataset(text_table if is_text else image_folder)
    return SimpleNamespace(name=request.param, folder=str(folder), is_text=is_text, data=data)


def one_row(family):
    """Of one colour, so that a crop or another resampling changes nothing."""
    own = {"text": [LONG_TEXT]} if family.is_text else {"image": [Image.new("RGB", (50, 40), COLOUR)]}
    return datasets.Dataset.from_dict({**own, "label": [0], "domain": ["a"]})


def test_our_inputs_equal_its_processors(family):
    ours = next(iter(make_trainer(family.folder, family.data).get_test_dataloader(one_row(family))))
    if family.is_text:
        assert (
            ours["input_ids"][0].tolist()
            == hf.AutoTokenizer.from_pretrained(family.folder)(LONG_TEXT, truncation=True, max_length=12)["input_ids"]
        )
    else:
        theirs = hf.AutoImageProcessor.from_pretrained(family.folder)(one_row(family)[0]["image"], return_tensors="pt")
        assert_close(ours["pixel_values"], theirs["pixel_values"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("lora", "resized"), [(False, False), (False, True), (True, True)], ids=["full", "other size", "lora"]
)
def test_it_trains_and_a_stock_pipeline_gives_its_logits(family, lora, resized):
    size = {"max_length": 6} if family.is_text else {"image_size": 96}
    extra = {"peft_config": LoraConfig(r=2, target_modules="all-linear")} if lora else {}
    settings = {
        "max_steps": 1,
        "per_domain_batch_size": 2,
        "domains_per_step": 2,
        "max_grad_norm": 1.0,
        **(size if resized else {}),
    }
    trainer = make_trainer(family.folder, family.data, extra, **settings)
    before = {name: parameter.clone() for name, parameter in trainer.model.named_parameters()}
    trainer.train()
    moved = [name for name, parameter in trainer.model.named_parameters() if not torch.equal(parameter, before[name])]
    assert any("lora_" in name for name in moved) if lora else len(moved) > 4
    trainer.save_model("saved")

    row = one_row(family) if family.is_text else family.data.select([7])
    pipeline = hf.pipeline(
        "text-classification" if family.is_text else "image-classification", model="saved", device="cpu"
    )
    options = {"truncation": True} if family.is_text else {}
    served = {
        each["label"]: each["score"]
        for each in pipeline(
            row[0]["text" if family.is_text else "image"], function_to_apply="none", top_k=9, **options
        )
    }
    expected = torch.tensor(trainer.predict(row).predictions[0])
    assert_close(
        torch.tensor([served[name] for name in family.data.features["label"].names]),
        expected,
        rtol=0.02,
        atol=0.02 * expected.abs().max().item(),
    )


def test_it_is_refused_without_a_part_of_its_backbone(family):
    shutil.copytree(family.folder, "holed")
    tensors = load_file("holed/model.safetensors")
    del tensors[
        next(
            name
            for name in tensors
            if "text_model" not in name
            and re.search(r"\b[01]\.|layer1", name)
            and name.endswith("weight")
            and "classifier" not in name
        )
    ]
    save_file(tensors, "holed/model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match="holds no weights for"):
        make_trainer("holed", family.data)


def test_it_fine_tunes_its_last_block_from_a_probe(family):
    data = family.data.select(range(0, 60, 3))
    settings = {"max_steps": 1, "per_domain_batch_size": 2, "domains_per_step": 2, "max_grad_norm": 1.0}
    trainer = trained(
        family.folder, data, head_init="probe", trainable="last:1", layer_decay=0.5, objective="miro", **settings
    )
    last, trains = trainer.setup.runner.stack.blocks[-1], [each.requires_grad for each in trainer.model.parameters()]
    assert all(each.requires_grad for each in last.parameters()) and not trains[0] and trains[-1]


def test_clip_without_its_vision_tower_is_refused(image_splits):
    IMAGE_FAMILIES["clip"]()[0].save_pretrained("clip")
    tensors = {
        name: tensor for name, tensor in load_file("clip/model.safetensors").items() if "vision_model" not in name
    }
    save_file(tensors, "clip/model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match="no weights for vision_model"):
        make_trainer("clip", image_splits["train"], image_size=32)


def test_a_processor_that_we_cannot_repeat_is_refused(image_splits):
    class Gamma(hf.ViTImageProcessor):
        def __call__(self, *args, **kwargs):
            return {"pixel_values": super().__call__(*args, **kwargs)["pixel_values"] ** 3}

    with pytest.raises(ValueError, match="cannot repeat"):
        make_trainer(stand_ins.vit(num_labels=3), image_splits["train"], {"processing_class": Gamma(**SQUARE)})


@pytest.mark.parametrize("own_head", [[], ["classifier"]])
def test_an_adapter_from_add_adapter_resumes_and_predicts(own_head, models, image_splits, image_folder, cli):
    def build():
        torch.manual_seed(0)
        model = hf.AutoModelForImageClassification.from_pretrained(
            models["vit"], num_labels=3, ignore_mismatched_sizes=True
        )
        model.add_adapter(LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=own_head))
        return make_trainer(model, image_splits["train"], output_dir="run", save_strategy="steps", save_steps=2)

    (first := build()).train()
    (resumed := build()).train("run/checkpoint-2")
    assert same_state(resumed.model, first.model)
    first.save_model()
    cli("predict", "--model_name_or_path", "run", "--dataset_name", image_folder / "sketch", "--output", "out.jsonl")
    scores = [json.loads(line)["score_dog"] for line in Path("out.jsonl").read_text().splitlines()]
    assert scores == pytest.approx(
        torch.tensor(first.predict(image_splits["test"]).predictions).softmax(1)[:, 0].tolist(), abs=2e-3
    )


def test_an_adapter_that_lacks_its_head_is_refused(models, image_folder, cli):
    model = hf.AutoModelForImageClassification.from_pretrained(
        models["vit"], num_labels=3, ignore_mismatched_sizes=True
    )
    model.add_adapter(LoraConfig(r=2, target_modules=["q_proj"]))
    for part in (model, model.config, hf.AutoImageProcessor.from_pretrained(models["vit"])):
        part.save_pretrained("adapter")
    assert (
        "weights for classifier.bias"
        in cli("predict", "--model_name_or_path", "adapter", "--dataset_name", image_folder, status=2).err
    )


def test_a_multi_label_model_predicts_with_sigmoids(image_folder, cli):
    model = stand_ins.vit(id2label=dict(enumerate("abc")), problem_type="multi_label_classification")
    model.classifier.weight.data.zero_()
    model.classifier.bias.data = torch.tensor([2.0, 2.0, -2.0])
    for part in (model, hf.ViTImageProcessor(**SQUARE)):
        part.save_pretrained("model")
    cli(
        "predict",
        "--model_name_or_path",
        "model",
        "--dataset_name",
        image_folder / "photo/dog/0.png",
        "--output",
        "out.jsonl",
    )
    row = read_json("out.jsonl")
    assert [row[f"score_{name}"] for name in "abc"] == pytest.approx([0.881, 0.881, 0.119], abs=1e-3) and row[
        "prediction"
    ] == "a|b"
