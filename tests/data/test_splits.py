import hashlib
from collections import Counter

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_dgsam import leave_one_domain_out, load_domain_dataset
from hf_dgsam.errors import UsageError


def table(sizes, names=None, **columns):
    domains = np.repeat(names or [f"d{number}" for number in range(len(sizes))], sizes)
    return datasets.Dataset.from_dict({"row": range(len(domains)), "domain": domains, **columns})


def domainbed_split(rows, trial, domain):
    keys = list(range(rows))
    np.random.RandomState(int(hashlib.md5(str((trial, domain)).encode()).hexdigest(), 16) % 2**31).shuffle(keys)
    return sorted(keys[: int(rows * 0.2)]), sorted(keys[int(rows * 0.2) :])


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_rows_equal_domainbeds(seed):
    # DomainBed sorts names as text, so location_100 is its domain 0, whatever a ClassLabel says.
    names = ["location_38", "location_100", "location_43"]
    data = table([53, 41, 29], names).cast_column("domain", datasets.ClassLabel(names=names))
    splits = leave_one_domain_out(data, "location_38", seed=seed, held_out_rows="in")
    first, last = domainbed_split(41, seed, 0)[0], domainbed_split(29, seed, 2)[0]
    assert splits["validation"]["row"][:] == [53 + row for row in first] + [94 + row for row in last]
    out, in_ = domainbed_split(53, seed, 1)
    assert splits["test"]["row"][:] == in_
    assert leave_one_domain_out(data, "location_38", seed=seed, held_out_rows="out")["test"]["row"][:] == out


@given(st.lists(st.integers(1, 25), min_size=2, max_size=5), st.integers(0, 99), st.floats(0, 0.9), st.data())
def test_every_row_lands_in_one_split(sizes, seed, fraction, draw):
    held_out = [f"d{n}" for n in draw.draw(st.sets(st.integers(0, len(sizes) - 1), max_size=len(sizes) - 1))]
    splits = leave_one_domain_out(table(sizes).shuffle(seed), held_out, seed=seed, validation_fraction=fraction)
    assert sorted(row for split in splits.values() for row in split["row"][:]) == list(range(sum(sizes)))
    assert set(splits["test"]["domain"][:]) == set(held_out)
    assert not {*splits["train"]["domain"][:], *splits["validation"]["domain"][:]} & set(held_out)
    assert len(splits["validation"]) == sum(
        int(size * fraction) for n, size in enumerate(sizes) if f"d{n}" not in held_out
    )


@given(st.integers(0, 99))
def test_a_patient_never_straddles_training_and_validation(seed):
    patients = np.random.default_rng(seed).integers(60, size=160)  # many are seen at two sites
    splits = leave_one_domain_out(table([80, 80], patient=patients), None, seed=seed, group_column="patient")
    assert not set(splits["train"]["patient"][:]) & set(splits["validation"]["patient"][:])
    assert 20 <= len(splits["validation"]) <= 55


def test_a_class_label_domain_of_a_selection_is_held_out():
    data = table([6, 6, 6]).class_encode_column("domain").select(range(17, 3, -1))
    splits = leave_one_domain_out(data, "d1")
    assert sorted(splits["test"]["row"][:]) == list(range(6, 12)) and 1 not in splits["train"]["domain"][:]


def test_names_are_matched_loosely_or_listed():
    data = table([5, 5], ["Art", "Real World"])
    assert set(leave_one_domain_out(data, "real_world")["test"]["domain"][:]) == {"Real World"}
    with pytest.raises(ValueError, match="Valid: Art, Real World"):
        leave_one_domain_out(data, "realwrld")
    with pytest.raises(ValueError, match="No domain is left"):
        leave_one_domain_out(data, ["art", "Real World"])


def test_reaching_the_first_batch_decodes_only_its_images(image_folder, monkeypatch):
    from PIL import Image

    from tests import stand_ins
    from tests.helpers import make_trainer

    data, opened, real = load_domain_dataset(image_folder), [], Image.open
    monkeypatch.setattr(Image, "open", lambda *args, **kwargs: (opened.append(1), real(*args, **kwargs))[1])
    splits = leave_one_domain_out(data, "photo")
    assert not opened
    trainer = make_trainer(stand_ins.vit(num_labels=3), splits["train"], {"eval_dataset": splits["validation"]})
    assert len(opened) == 3  # one row of each class, to check the model
    next(iter(trainer.get_train_dataloader()))
    assert len(opened) == 3 + 12


def sampled(**settings):
    labels = np.tile(np.repeat([0, 1, 2], [150, 48, 2]), 3)
    rows = datasets.Dataset.from_dict({"x": range(600), "label": labels, "domain": np.repeat(list("abc"), 200)})
    return leave_one_domain_out(rows.cast_column("label", datasets.ClassLabel(3)), validation_fraction=0, **settings)


def test_a_sample_keeps_the_class_shares_and_holds_the_smaller_samples():
    small, large = (sampled(test_domain="c", max_rows_per_domain=size) for size in (10, 50))
    assert np.bincount(large["train"]["label"]).tolist() == [74, 24, 2]
    assert set(small["train"]["x"]) < set(large["train"]["x"]) and set(small["train"]["label"]) == {0, 1, 2}
    assert len(small["test"]) == 200
    assert set(sampled(test_domain="c", max_rows_per_domain=10, seed=1)["train"]["x"]) != set(small["train"]["x"])


def test_a_domain_has_one_sample_whether_it_trains_or_is_scored_and_a_skipped_one_is_nowhere():
    trains = sampled(test_domain="a", max_rows_per_domain=20, skip_domain="c")
    scored = sampled(test_domain="b", max_held_out_rows=20, skip_domain=["C"])
    assert list(trains["train"]["x"]) == list(scored["test"]["x"]) and set(trains["train"]["domain"]) == {"b"}
    assert list(scored["train"]["x"]) == list(range(200))
    with pytest.raises(UsageError, match="both held out and skipped"):
        sampled(test_domain="a", skip_domain="a")


def thinned(sizes, ratio):
    rows = datasets.Dataset.from_dict({"domain": np.repeat(list("abcd"), sizes)})
    splits = leave_one_domain_out(rows, "d", validation_fraction=0, domain_ratio=ratio)
    assert len(splits["test"]) == sizes[-1]
    return [splits["train"]["domain"][:].count(name) for name in "abc"]


def test_domains_are_thinned_to_a_ratio():
    assert thinned([400, 100, 200, 7], 16) == [400, 25, 100]
    assert thinned([400, 100, 200, 7], 4) == [400, 100, 200]
    assert thinned([400, 100, 200, 7], 1) == [100, 100, 100]
    assert thinned([90, 90, 90, 900], 9) == [90, 30, 10]
    with pytest.raises(UsageError, match="would leave a domain no row"):
        thinned([9, 9, 9, 9], 50)


def test_a_given_split_must_hold_its_test_domains_out():
    rows = datasets.Dataset.from_dict(
        {"domain": list("aaabbc"), "split": ["train", "Val", "id_val", "train", "test", "test"]}
    )
    with pytest.raises(UsageError, match="b would be tested and also train"):
        leave_one_domain_out(rows, None, split_column="split")
    splits = leave_one_domain_out(rows.select([0, 1, 2, 3, 5]), None, split_column="split")
    assert {name: "".join(each["domain"]) for name, each in splits.items()} == {
        "train": "ab",
        "validation": "a",
        "test": "c",
    }


def test_a_given_split_is_thinned_in_training_only_and_says_what_it_drops_and_leaks(caplog):
    names = np.repeat(list("abvx"), [40, 40, 20, 3])
    parts = [{"v": "val", "x": "eval"}.get(name, "train") for name in names]
    rows = datasets.Dataset.from_dict({"domain": names, "split": parts, "patient": np.arange(103) % 85})
    splits = leave_one_domain_out(rows, None, split_column="split", domain_ratio=10, group_column="patient")
    assert Counter([*splits["train"]["domain"], *splits["validation"]["domain"]]) == {"a": 40, "b": 4, "v": 5}
    assert "'eval' (3)" in caplog.text and "15 validation rows are not scored" in caplog.text
