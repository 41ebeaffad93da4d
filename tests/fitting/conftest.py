import pytest

import hf_dgsam
from hf_dgsam.fitting import rules


@pytest.fixture
def fit(models, image_folder):
    """With probes alone, unless `max_steps` or `trainable` is given."""

    def run(data=image_folder, output_dir="model", time_limit=None, kinds=("vit",), **more):
        own = {"per_domain_batch_size": 4} if more.keys() & {"max_steps", "trainable"} else {"trainable": "none"}
        more = {"models": [models[kind] for kind in kinds], "use_cpu": True, "bf16": False} | own | more
        return hf_dgsam.fit(data, output_dir, time_limit, **more)

    return run


@pytest.fixture
def without_probes(monkeypatch):
    def derive(problem, models, real=rules.derive_recipes):
        (found := real(problem, models)).probes.clear()
        return found

    monkeypatch.setattr("hf_dgsam.fitting.main.derive_recipes", derive)
