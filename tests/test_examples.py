import runpy
from pathlib import Path

import pytest
import torch
import transformers

from hf_dgsam import DGConfig, DGTrainer, leave_one_domain_out, load_domain_dataset
from tests import stand_ins
from tests.helpers import REPOSITORY


def example(name):
    return runpy.run_path(str(REPOSITORY / "examples" / f"{name}.py"))


@pytest.mark.slow
def test_sdts_table_1():
    table = example("sdt_linear")["main"]("figure.png")
    assert table == {"erm": pytest.approx((0.97, 0.57)), "sdt": pytest.approx((0.93, 0.93))}
    assert Path("figure.png").stat().st_size > 10_000


def test_the_toy_loss_has_a_fake_flat_minimum():
    toy = example("fake_flat_minimum")
    true, fake = (centre + torch.tensor([0, 0.1]) for centre in toy["MINIMA"].values())
    assert toy["loss"](true, 0).item() == pytest.approx(toy["loss"](fake, 0).item(), abs=1e-6)
    assert toy["loss"](fake, 1) > toy["loss"](true, 1) + 0.25
    assert toy["main"]("figure.png", 2, 1)["SGD"] == {"truly flat": 1, "fake flat": 1}


def test_language_modelling_lowers_the_held_out_loss(models, text_table):
    before, after = example("language_modelling")["main"](str(text_table), "toy", models["gpt"], "15")
    assert after < before


@pytest.fixture
def two_blocks():
    torch.manual_seed(0)
    sizes = {"image_size": 32, "patch_size": 8, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes, initializer_range=0.2)).save_pretrained("dinov2")
    transformers.BitImageProcessor(size={"shortest_edge": 32}, crop_size=32).save_pretrained("dinov2")
    return "dinov2"


@pytest.mark.parametrize(("method", "settings"), [("dgsam", {"rho": "auto"}), ("sdt", {})])
def test_training_on_stored_tokens_equals_training_the_last_block(two_blocks, method, settings):
    script, settings = example("pacs_fine_tuning"), settings | {"learning_rate": 1e-3}
    script["UPDATES"][method] = 4
    dataset = load_domain_dataset(stand_ins.write_images(Path("images")))
    top, tokens = script["split_model"](two_blocks, dataset, Path("work"))
    rows = dataset.remove_columns("image").add_column("row", list(range(len(dataset))))
    fold = script["Fold"](top, rows, tokens, "sketch", 1, Path("work/run"))
    short = fold.run(method, settings)[1]

    splits = leave_one_domain_out(dataset, "sketch", seed=1, validation_fraction=0.1)
    settings |= dict.fromkeys(["random_crop", "random_flip", "random_color"], False) | script["COMMON"]
    settings |= {"head_init": "probe", "trainable": "last:1", "averaging": "swa", "max_steps": 4, "seed": 1}
    arguments = DGConfig("whole", method=method, **settings, **script["QUIET"])
    whole = DGTrainer(two_blocks, arguments, train_dataset=splits["train"], eval_dataset=splits["validation"])
    whole.train()
    loss = whole.score(splits["test"])["sketch"]["loss"]
    assert fold.scores(short, "test")["loss"] == pytest.approx(loss, rel=1e-3)
    assert fold.scores(fold.probe, "test")["loss"] != pytest.approx(loss, rel=1e-2)
