from pathlib import Path

import pytest

from hf_dgsam import load_domain_dataset
from hf_dgsam.data.tables.columns import ONE_DOMAIN
from hf_dgsam.serving.model import SavedModel
from tests.stand_ins import reviews


@pytest.mark.parametrize("is_earlier_release", [False, True])
def test_no_site_is_called_new_that_the_model_may_have_learnt_from(is_earlier_release, probe, sources):
    probe(sources, "--test_domain", "York")
    if is_earlier_release:
        Path("run/site_reference.json").unlink()
    saved = SavedModel.load("run", load_domain_dataset(reviews(["new"])))
    assert SavedModel.sites_trained_on(saved, ["LEEDS", "York", "new", "Bath"]) == ["LEEDS", "Bath"]
    assert SavedModel.sites_trained_on(saved, [ONE_DOMAIN]) is None
