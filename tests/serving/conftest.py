import pytest

from hf_dgsam import fit
from tests.stand_ins import reviews

SITES = ["Bath", "Hull", "Leeds", "York"]


@pytest.fixture(scope="session")
def sources():
    return reviews(SITES, 100, noise=0.1)


@pytest.fixture(scope="session")
def fit_probe(models):
    def run(frame, output_dir, time_limit="10m", **more):
        return fit(
            frame,
            output_dir,
            time_limit,
            models=[models["text"]],
            trainable="none",
            probe_penalty=1e-3,
            use_cpu=True,
            **more,
        )

    return run


@pytest.fixture(scope="session")
def fitted(fit_probe, sources, tmp_path_factory):
    """The folder of a fit to `sources`. Tests do not change it."""
    fit_probe(sources, folder := tmp_path_factory.mktemp("fit") / "model")
    return folder


@pytest.fixture
def probe(cli, models):
    def run(frame, *flags, output_dir="run"):
        frame.to_csv("train.csv", index=False)
        data = ["--model_name_or_path", models["text"], "--dataset_name", "train.csv", "--output_dir", output_dir]
        cli("train", *data, "--head_init", "probe", "--trainable", "none", "--probe_penalty", 1e-3, *flags)
        return output_dir

    return run
