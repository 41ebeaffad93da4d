import json
from pathlib import Path

import pytest

import hf_dgsam

TUNING = {"max_steps": 3, "per_domain_batch_size": 2, "averaging": "swa"}


@pytest.fixture
def ladder():
    """Writes a short ladder: by default a single probe."""

    def write(*methods, **spec):
        tuning = {method: TUNING | {"method": method} for method in methods}
        Path("ladder.yaml").write_text(
            json.dumps({"probes": {"probe": {"probe_penalty": 0.1}}, "tuning": tuning} | spec)
        )
        return "ladder.yaml"

    return write


@pytest.fixture
def fit(models, image_folder, ladder):
    def run(data=image_folder, output_dir="model", time_limit="10m", kinds=("vit",), **more):
        more = {"models": [models[kind] for kind in kinds], "use_cpu": True} | more
        return hf_dgsam.fit(data, output_dir, time_limit, **more | {"ladder": more.get("ladder") or ladder()})

    return run
