from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageClassification, AutoModelForObjectDetection

from hf_dgsam.models.loading import load_for_training, load_trained
from tests import stand_ins
from tests.helpers import Net, flat, make_trainer, trained
from tests.tasks.test_detection import save_other_detector

HEADS = {
    "vit": "classifier",
    "resnet": "classifier.1",
    "dinov2": "classifier",
    "timm": "timm_model.fc",
    "timm_vit": "timm_model.head",
}


@pytest.mark.parametrize("kind", HEADS)
def test_saved_model_reloads_with_its_head_names_size_and_score(kind, models, image_splits):
    extra = {"eval_dataset": image_splits["validation"]}
    trainer = trained(
        models[kind], image_splits["train"], extra, image_size=48, head_dropout=0.3, averaging="swa", learning_rate=0.01
    )
    assert trainer.setup.plan.model.head_name == HEADS[kind]
    trainer.save_model("saved")
    reloaded, report = AutoModelForImageClassification.from_pretrained("saved", output_loading_info=True)
    assert not any(report.values())
    assert list(reloaded.config.id2label.values()) == list(stand_ins.CLASSES)
    assert torch.equal(flat(reloaded), flat(trainer.model))
    again = make_trainer(reloaded, image_splits["train"], extra)
    assert again.preparation.encoder.format == trainer.preparation.encoder.format
    assert again.preparation.encoder.format.size == 48
    assert again.evaluate()["eval_loss"] == trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize(("kind", "size", "mean"), [("vit", 32, 0.5), ("dinov2", 32, 0.48145466), ("timm", 32, 0.4)])
def test_size_and_normalisation_are_the_models_own(kind, size, mean, models, image_splits):
    images = make_trainer(models[kind], image_splits["train"]).preparation.encoder.format
    assert (images.size, images.mean[0]) == (size, mean)


def test_position_embeddings_are_interpolated_and_not_drawn_again(models, image_splits):
    stored = AutoModelForImageClassification.from_pretrained(models["vit"]).vit.embeddings
    expected = stored.interpolate_pos_encoding(torch.zeros(1, 65, 16), 64, 64)
    resized = make_trainer(models["vit"], image_splits["train"], image_size=64).model.vit.embeddings.position_embeddings
    assert torch.cosine_similarity(resized.flatten(), expected.flatten(), dim=0) > 0.99
    with pytest.raises(ValueError, match="patch size"):
        make_trainer(models["vit"], image_splits["train"], image_size=36)


def test_a_stored_head_is_reordered_by_name_or_replaced(image_splits):
    for folder, names in (("shuffled", ["house", "dog", "horse"]), ("other", ["a", "b", "c"])):
        (model := stand_ins.vit(id2label=dict(enumerate(names)))).save_pretrained(folder)
        head = make_trainer(folder, image_splits["train"]).model.classifier.weight
        if folder == "shuffled":
            assert torch.equal(head, model.classifier.weight[[1, 2, 0]])
            with pytest.raises(ValueError, match="another order"):
                make_trainer(model, image_splits["train"])
        else:
            assert not torch.isin(head, model.classifier.weight).any()


def test_a_head_that_several_layers_share_is_reordered_once():
    base = save_other_detector("DeformableDetr", ["car", "bus"])
    stored = AutoModelForObjectDetection.from_pretrained(base).class_embed[0].weight
    model, _ = load_for_training(base, AutoModelForObjectDetection, ["bus", "car"], lambda config: None)
    assert [torch.equal(layer.weight, stored.flip(0)) for layer in model.class_embed] == [True, True]


def test_a_model_object_gets_the_names_or_is_refused(image_splits):
    assert make_trainer(stand_ins.vit(num_labels=3), image_splits["train"]).model.config.label2id == {
        "dog": 0,
        "horse": 1,
        "house": 2,
    }
    with pytest.raises(ValueError, match="2 outputs for 3 classes"):
        make_trainer(stand_ins.vit(num_labels=2), image_splits["train"])


def test_a_checkpoint_that_lacks_a_tensor_is_refused(image_splits):
    stand_ins.vit().save_pretrained("holed")
    tensors = load_file("holed/model.safetensors")
    del tensors["vit.layernorm.weight"]
    save_file(tensors, "holed/model.safetensors", {"format": "pt"})
    for load in (
        lambda: make_trainer("holed", image_splits["train"]),
        lambda: load_trained("holed", AutoModelForImageClassification),
    ):
        with pytest.raises(ValueError, match=r"no weights for vit\.layernorm\.weight"):
            load()
    Path("empty").mkdir()
    with pytest.raises(ValueError, match="Could not load the model 'empty'"):
        make_trainer("empty", image_splits["train"])


def test_head_dropout_acts_in_training_only():
    trainer, seen = make_trainer(head_dropout=0.5, max_steps=20), {True: [], False: []}
    trainer.model.head.register_forward_hook(lambda head, inputs, _: seen[head.training].append(inputs[0].flatten()))
    trainer.train()
    trainer.evaluate(trainer.train_dataset)
    assert (torch.cat(seen[True]) == 0).float().mean().item() == pytest.approx(0.5, abs=0.05)
    assert (torch.cat(seen[False]) != 0).all()
    assert list(trainer.model.state_dict()) == list(Net().state_dict())
