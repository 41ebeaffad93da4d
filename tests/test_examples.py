import runpy
from pathlib import Path

import pytest
import torch

from tests.helpers import REPOSITORY

pytestmark = pytest.mark.slow


def example(name):
    return runpy.run_path(str(REPOSITORY / "examples" / f"{name}.py"))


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
