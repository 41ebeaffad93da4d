import json
from pathlib import Path

import datasets
import numpy as np
import pytest
import soundfile
import torch
import transformers

from hf_dgsam import load_domain_dataset
from hf_dgsam.errors import UsageError
from tests import stand_ins
from tests.helpers import make_trainer


def write_recordings():
    for number in range(12):
        (folder := Path("data", f"speaker{number % 3}", ["low", "high"][number % 2])).mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / f"{number}.wav", stand_ins.tone(300 + 900 * (number % 2), 0.3 + number / 20), 16_000)
    return "data"


@pytest.mark.parametrize(("suffix", "rate", "channels"), [("wav", 8000, 1), ("flac", 44_100, 2), ("MP3", 48_000, 2)])
def test_any_format_rate_and_channels_give_the_same_wave(suffix, rate, channels):
    write_recordings()
    sound = np.stack([stand_ins.tone(440, rate=rate)] * channels, axis=1)
    soundfile.write(path := f"data/speaker0/low/x.{suffix}", sound, rate, format=suffix.upper())
    dataset = load_domain_dataset("data")
    encoder = make_trainer(stand_ins.save_listener("base"), dataset).preparation.encoder
    assert len(dataset) == 13 and np.abs(encoder.waveform(path) - stand_ins.tone(440))[800:-800].max() < 0.03


@pytest.mark.parametrize("kind", ["whisper", "wav2vec2"])
def test_a_recording_scores_as_in_the_stock_pipeline_whatever_its_batch(kind, cli, train):
    data = ["--dataset_name", write_recordings()]
    train(*data, "--model_name_or_path", stand_ins.save_listener("base", kind), "--learning_rate", 0.01)
    stock = transformers.pipeline("audio-classification", "run", device="cpu")
    for size in (1, 5):
        cli("predict", "--model_name_or_path", "run", *data, "--batch_size", size, "--output", f"{size}.jsonl")
        rows = list(map(json.loads, Path(f"{size}.jsonl").read_text().splitlines()))
        for row in rows:
            expected = stock(soundfile.read(f"data/{row['path']}", dtype="float32")[0])
            assert all(row[f"score_{each['label']}"] == pytest.approx(each["score"], abs=1e-5) for each in expected)
        assert np.ptp([row["score_low"] for row in rows]) > 1e-3


def test_a_damaged_recording_is_named_or_skipped():
    Path(write_recordings(), "speaker1/low/bad.wav").write_bytes(b"RIFF")
    with pytest.raises(UsageError, match=r"bad\.wav.*damaged"):
        load_domain_dataset("data")
    assert len(load_domain_dataset("data", skip_unreadable=True)) == 12


def test_stored_recordings_equal_their_files():
    files = load_domain_dataset(write_recordings())
    cells = [{"bytes": Path(each).read_bytes(), "path": None} for each in files["audio"]]
    stored = datasets.Dataset.from_dict({"clip": cells, "label": files["label"][:], "domain": files["domain"][:]})
    stored, base = (
        load_domain_dataset(stored.cast_column("clip", datasets.Audio(decode=False))),
        stand_ins.save_listener("base"),
    )
    first, second = (make_trainer(base, each).reader_for(each).read([3, 4]) for each in (files, stored))
    assert first["input_features"].equal(second["input_features"])


def test_recordings_are_prepared_in_full_precision_inside_autocast():
    dataset = load_domain_dataset(write_recordings())
    reader = make_trainer(stand_ins.save_listener("base"), dataset).reader_for(dataset)
    with torch.autocast("cpu", torch.bfloat16):
        inside = reader.read([3, 4])
    assert inside["input_features"].equal(reader.read([3, 4])["input_features"])
