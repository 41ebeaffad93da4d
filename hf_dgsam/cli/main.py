"""The entry point. Nothing here imports torch, so `--help` answers at once."""

import atexit
import errno
import gc
import io
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module

from ..errors import OUT_OF_MEMORY, NonFiniteError, PushError, SaveError, UsageError
from .arguments import parse

MODULES = dict.fromkeys(("fit", "demo", "train", "sweep", "soup"), "training")
MODULES |= dict.fromkeys(("evaluate", "compare", "predict", "adapt", "export", "serve"), "saved_model")
"""Where to find the function `run_<command>`. Every other command has a module of its own name."""
BAD_PATHS = (PermissionError, NotADirectoryError, IsADirectoryError, FileExistsError, FileNotFoundError)


@contextmanager
def _without_collecting_libraries() -> Iterator[None]:
    """Python would spend seconds searching torch's objects for garbage: as it imports, as it runs, and as it exits."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()
    atexit.register(gc.freeze)


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    again = "Then add --resume_from_checkpoint true." if words[:1] == ["train"] else "Then run the same command again."
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # redirected on Windows, it has a code page that lacks most letters
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
    try:
        arguments = parse(words)
        arguments.started = time.monotonic()  # importing torch counts towards a time limit
        _show_notices()
        with _without_collecting_libraries() if argv is None else nullcontext():
            module = import_module(f".{MODULES.get(arguments.command, arguments.command)}", __package__)
        for library in sys.modules.keys() & {"transformers", "datasets"}:  # a command waits only for those it needs
            sys.modules[library].logging.disable_progress_bar()
        return getattr(module, f"run_{arguments.command}")(arguments) or 0
    except (UsageError, NonFiniteError, PushError) as error:
        return _fail(str(error))
    except SaveError as error:
        return _fail(f"{error} {again}")
    except (RuntimeError, MemoryError) as error:
        from ..common.memory import is_out_of_memory  # here, since --help must not wait for torch

        if not is_out_of_memory(error):
            raise
        return _fail(
            f"{OUT_OF_MEMORY} Lower per_domain_batch_size, per_device_eval_batch_size or batch_size, "
            "or use gradient_checkpointing or LoRA."
        )
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return _fail(f"The disk is full. Make room, as with `hf-dgsam cache --clear`. {again}")
        if isinstance(error, BAD_PATHS):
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
