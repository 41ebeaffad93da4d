"""A network of one's own, which returns logits, on a column of arrays."""

import datasets
import numpy as np
import pytest
import torch
from torch import nn
from transformers import default_data_collator

from hf_dgsam import leave_one_domain_out, load_domain_dataset, measure_sharpness
from hf_dgsam.data.batching.collate import InputPipeline, RowReader
from tests.helpers import Net, flat, trained, vector_data

WINDOWS = np.random.default_rng(0).normal(size=(24, 3, 8))
FLOATS = datasets.Value("float32")
FEATURES = {
    "array": datasets.Array2D((3, 8), "float32"),
    "lists": datasets.List(datasets.List(datasets.Value("float64"))),
    "fixed": datasets.List(datasets.List(FLOATS, length=8), length=3),
}


class OnlyLogits(Net):
    def forward(self, x):
        return super().forward(x)["logits"]


@pytest.mark.parametrize("method", ["erm", "dgsam", "sdt"])
@pytest.mark.parametrize("outputs", [3, 1])
def test_the_trainer_supplies_the_loss(method, outputs):
    data = vector_data() if outputs > 1 else vector_data().cast_column("label", FLOATS)
    ours, own = (trained(kind(outputs=outputs), data, method=method) for kind in (OnlyLogits, Net))
    torch.testing.assert_close(flat(ours.model), flat(own.model), rtol=0, atol=1e-7)
    assert ours.score(data)["d1"] == pytest.approx(own.score(data)["d1"])
    sizes = {"probes": 2, "lanczos_steps": 2, "ascent_steps": 2, "progress": False}
    first, second = (measure_sharpness(each.model, data, **sizes).mean for each in (ours, own))
    assert first == pytest.approx(second, rel=1e-4)


@pytest.mark.parametrize("kind", FEATURES)
def test_arrays_reach_the_model_as_the_stock_collator_gives_them(kind):
    features = datasets.Features(signal=FEATURES[kind], label=datasets.Value("int8"))
    whole = datasets.Dataset.from_dict({"signal": WINDOWS, "label": np.arange(24)}, features)
    data = datasets.concatenate_datasets([whole.select(range(5, 24)), whole.select(range(5))]).shuffle(seed=0)
    rows = [7, 0, 23, 7, 12]
    ours, stock = RowReader(data, InputPipeline(["signal"])).read(rows), default_data_collator([data[i] for i in rows])
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)


def test_arrays_of_several_lengths_are_left_to_the_collator():
    data = datasets.Dataset.from_dict({"signal": [[1.0], [2.0, 3.0], [4.0, 5.0]], "label": [0, 1, 0]})
    assert RowReader(data, InputPipeline(["signal"])).read([1, 2])["signal"].tolist() == [[2, 3], [4, 5]]


def test_sensor_windows_in_a_parquet_file_are_learned():
    class Network(nn.Sequential):
        def forward(self, signal):
            return super().forward(signal)

    moving = np.arange(24) % 2
    columns = {"signal": WINDOWS + 2 * moving[:, None, None] - 1, "label": np.array(["rest", "walk"])[moving]}
    datasets.Dataset.from_dict(columns | {"domain": np.repeat(list("abc"), 8)}).to_parquet("windows.parquet")
    splits = leave_one_domain_out(load_domain_dataset("windows.parquet"), "c")
    torch.manual_seed(0)
    network = Network(nn.Conv1d(3, 4, 8), nn.Flatten(), nn.Linear(4, 2))
    trainer = trained(network, splits["train"], max_steps=40, learning_rate=0.02)
    assert trainer.score(splits["test"])["c"]["recall_walk"] == trainer.score(splits["test"])["c"]["recall_rest"] == 1
