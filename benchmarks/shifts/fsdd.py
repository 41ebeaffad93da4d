"""The Free Spoken Digit Dataset (Jackson et al.), from github.com/Jakobovski/free-spoken-digit-dataset."""

import shutil
from pathlib import Path

import numpy as np
from scipy.io import wavfile
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

from .converting import run_from_command_line, write_signals

RATE, WINDOW, HOP, BANDS = 8000, 256, 128, 32
SAMPLES = 47 * HOP
"""Three quarters of a second, which gives 48 frames."""


def log_mel_bands(sound: np.ndarray, filters: np.ndarray) -> np.ndarray:
    """Of the loudest stretch, padded with silence if it is short, and scaled to a peak of 1."""
    sound = np.pad(sound / np.abs(sound).max(), -(-max(0, SAMPLES - len(sound)) // 2))
    energy = np.concatenate([[0], np.cumsum(sound**2)])
    start = int(np.argmax(energy[SAMPLES:] - energy[:-SAMPLES]))
    window, stretch = window_function(WINDOW), sound[start : start + SAMPLES]
    return spectrogram(stretch, window, WINDOW, HOP, power=2, mel_filters=filters, mel_floor=1e-4, log_mel="log")


def convert(clone: Path, data_dir: Path) -> None:
    """`fsdd.parquet` has mel bands, and `fsdd/<speaker>/<digit>/` the recordings as they are."""
    files = sorted(clone.glob("recordings/*.wav"))  # digit_speaker_take.wav
    filters = mel_filter_bank(WINDOW // 2 + 1, BANDS, 0, RATE / 2, RATE)
    bands = [log_mel_bands(wavfile.read(file)[1].astype(float), filters) for file in files]
    digits, speakers = ([file.stem.split("_")[part] for file in files] for part in (0, 1))
    write_signals(data_dir / "fsdd.parquet", bands, digits, speakers)
    for file, digit, speaker in zip(files, digits, speakers, strict=True):
        (folder := data_dir / "fsdd" / speaker / digit).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / file.name)


if __name__ == "__main__":
    run_from_command_line(convert, __doc__)
