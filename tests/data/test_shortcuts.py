import numpy as np
import pandas as pd
import pytest
from PIL import Image

from hf_dgsam import load_domain_dataset
from hf_dgsam.data.baselines import find_shortcuts


def pictures(tint=lambda site, label: 0, side=lambda site, label: 16):
    rng, rows = np.random.default_rng(0), []
    for site, row in np.ndindex(3, 60):
        pixels = rng.integers(40, 160, (*[side(site, row % 2)] * 2, 3)) + np.array([tint(site, row % 2), 8 * site, 0])
        rows.append((Image.fromarray(pixels.astype(np.uint8)), "ab"[row % 2], f"site{site}"))
    return load_domain_dataset(pd.DataFrame(rows, columns=["image", "label", "domain"]))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({}, []),
        ({"tint": lambda site, label: 40 * label}, []),  # the same everywhere, as with ripe fruit
        ({"tint": lambda site, label: 40 * (label ^ (site == 2))}, ["colour"]),
        ({"side": lambda site, label: 32 + (label ^ (site % 2))}, ["size"]),
    ],
)
def test_a_trait_is_named_if_it_tells_the_class_otherwise_at_some_site(options, named):
    assert [each.split()[0] for each in find_shortcuts(pictures(**options))] == named


def test_inspect_names_the_length_of_texts(cli):
    rows = [
        (f"{row} " + "word " * (3 + 9 * ((row + site) % 2)), "ab"[row % 2], site) for site, row in np.ndindex(2, 40)
    ]
    pd.DataFrame(rows, columns=["text", "label", "domain"]).to_csv("t.csv")
    assert "Warning: length alone gives the class away within 2 of 2 sites" in cli("inspect", "t.csv").out
