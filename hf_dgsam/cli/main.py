"""The entry point. Nothing here imports torch, so `--help` answers at once."""

import errno
import logging
import os
import sys
import time
from importlib import import_module

from ..errors import NonFiniteError, PushError, SaveError, UsageError
from .arguments import parse


def main(argv: list[str] | None = None) -> int:
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
        arguments.started = time.monotonic()  # importing torch counts towards a time limit
        _show_notices()
        return import_module(f".{arguments.command}", __package__).run(arguments) or 0
    except (UsageError, NonFiniteError, PushError, SaveError) as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return _fail(
                "The disk is full. Earlier checkpoints are intact: make room, and add --resume_from_checkpoint true."
            )
        if isinstance(
            error, PermissionError | NotADirectoryError | IsADirectoryError | FileExistsError | FileNotFoundError
        ):
            return _fail(f"{error.strerror or error}: {error.filename}. Check the path and its permissions.")
        raise


def _fail(message: str) -> int:
    print(f"error: {message}", file=sys.stderr)
    return 2


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"{'warning' if record.levelno > logging.INFO else 'note'}: {record.getMessage()}", file=sys.stderr)


def _show_notices() -> None:
    logger = logging.getLogger("hf_dgsam")
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    if not any(isinstance(handler, _StandardError) for handler in logger.handlers):
        logger.addHandler(_StandardError())
