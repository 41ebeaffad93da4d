"""What must hold with default settings, checked from outside, as a user would see it."""

import numpy as np
import pandas as pd
import pytest

from hf_dgsam import fit

PROBE = ["--head_init", "probe", "--trainable", "none", "--probe_penalty", 1e-3]


@pytest.fixture
def probe(cli, models):
    def run(frame, *flags, output_dir="run", status=0):
        frame.to_csv("train.csv", index=False)
        data = ["--model_name_or_path", models["text"], "--dataset_name", "train.csv", "--output_dir", output_dir]
        return cli("train", *data, *PROBE, *flags, status=status)

    return run


@pytest.fixture
def fit_probe(models):
    def run(data, output_dir="model", base=models["text"], **more):
        return fit(data, output_dir, "10m", models=[base], trainable="none", probe_penalty=0.001, use_cpu=True, **more)

    return run


@pytest.fixture
def predict(predict):
    return lambda *arguments: predict(*arguments)[0]


@pytest.fixture
def screening():
    """A tenth has cancer, and the words tell it only weakly."""
    rng, rows = np.random.default_rng(0), []
    for site in np.repeat(["Bath", "Hull", "Leeds", "York"], 200):
        has_cancer = rng.random() < 0.1
        words = ["bad" if rng.random() < (0.6 if has_cancer else 0.3) else "good" for _ in range(4)]
        text = " ".join([*rng.choice(["book", "film", "toy", "lamp"], 3), *words])
        rows.append((text, "cancer" if has_cancer else "healthy", site))
    return pd.DataFrame(rows, columns=["text", "label", "domain"])
