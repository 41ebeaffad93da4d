"""Keeping side work (loading, probing, evaluating) out of the training's random streams."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def forked_random(device: torch.device | None = None, seed: int | None = None) -> Iterator[None]:
    """Leave the global generators as they were found. `seed` sets the host's generators inside the block."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    accelerators = [] if device is None or device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(accelerators, device_type=accelerators[0].type if accelerators else "cuda"):
            if seed is not None:
                random.seed(seed)
                np.random.seed(seed % 2**32)
                torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def host_random_state(device: torch.device) -> bytes:
    """Changes when the host draws a random number. On a CPU, torch's generator counts as the device's."""
    of_torch = b"" if device.type == "cpu" else torch.get_rng_state().numpy().tobytes()
    return pickle.dumps((random.getstate(), np.random.get_state(), of_torch))


def seeded_generator(device: torch.device, *keys: int) -> torch.Generator:
    """A stream of its own for each list of keys, so that it needs no state in a checkpoint."""
    return torch.Generator(device).manual_seed(int(np.random.SeedSequence(keys).generate_state(1, np.uint64)[0]))
