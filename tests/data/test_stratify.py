from collections import Counter

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_dgsam import leave_one_domain_out


def sites(counts, rows_per_patient=1):
    rows = [
        {"x": 0, "domain": site, "label": label, "patient": f"{site}-{label}-{number // rows_per_patient}"}
        for site in "abc"
        for label, count in enumerate(counts)
        for number in range(count * rows_per_patient)
    ]
    return datasets.Dataset.from_list(rows).cast_column("label", datasets.ClassLabel(num_classes=len(counts)))


@given(st.lists(st.integers(2, 30), min_size=2, max_size=4), st.integers(1, 3), st.integers(0, 99))
def test_each_class_has_its_share_and_patients_stay_whole(counts, size, seed):
    splits = leave_one_domain_out(sites(counts, size), "c", seed=seed, stratify=True, group_column="patient")
    found = Counter(zip(splits["validation"]["domain"], splits["validation"]["label"], strict=True))
    for site in "ab":
        for label, count in enumerate(counts):
            assert found[site, label] >= 1 and abs(found[site, label] - 0.2 * count * size) < size
    assert not set(splits["train"]["patient"]) & set(splits["validation"]["patient"])
    assert len(splits["train"]) + len(splits["validation"]) == 2 * sum(counts) * size


@pytest.mark.parametrize("stratify", [False, True])
def test_validation_that_lacks_a_class_gets_a_warning(stratify, caplog):
    split = leave_one_domain_out(sites([40, 2, 2, 2]), "c", stratify=stratify)["validation"]
    complete = len(set(zip(split["domain"], split["label"], strict=True))) == 8
    assert complete == stratify and ("Set stratify" in caplog.text) != complete


@pytest.mark.parametrize("seed", range(4))
def test_a_large_group_does_not_swamp_the_validation(seed):
    patients = ["large"] * 80 + [f"small {row // 2}" for row in range(20)]
    rows = {"patient": [f"{site} {name}" for site in "ab" for name in patients], "domain": [*"a" * 100, *"b" * 100]}
    data = datasets.Dataset.from_dict(rows | {"label": [0, 1] * 100}).class_encode_column("label")
    splits = leave_one_domain_out(data, None, seed=seed, stratify=True, group_column="patient")
    assert len(splits["validation"]) == 40
