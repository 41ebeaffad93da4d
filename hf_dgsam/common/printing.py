"""Keeping a run's messages off the terminal."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TextIO


@contextmanager
def logging_to(log: TextIO) -> Iterator[None]:
    logger = logging.getLogger("hf_dgsam")
    earlier = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [logging.StreamHandler(log)], False
    try:
        with redirect_stdout(log):
            yield
    finally:
        logger.handlers, logger.propagate = earlier
