"""Where a DGSAM update's time goes. With one row per domain, what is left is the cost of the weights alone."""

import resource
import time
from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

from hf_dgsam.engine.passes import Passes

from .contenders import Workload
from .timing import interleave

ARITHMETIC = {"norms": "_checked", "copying and ascending": "ascend", "accumulating": "add", "restoring": "restore"}


def arithmetic(rounds: int) -> None:
    """Meant for a CPU, where an operation has finished when it returns."""
    seconds: Counter[str] = Counter()

    def timed(label: str, method: object) -> object:
        def call(*args: object) -> object:
            started = time.perf_counter()
            result = method(*args)
            seconds[label] += time.perf_counter() - started
            return result

        return call

    def dgsam(pause: object) -> None:
        def after_update() -> None:
            usage = resource.getrusage(resource.RUSAGE_SELF)
            totals.append(Counter(seconds, **{"CPU: user": usage.ru_utime, "CPU: kernel": usage.ru_stime}))
            pause()

        Workload("vit", 1).ours("dgsam")(after_update)

    totals: list[Counter[str]] = []
    with ExitStack() as patches:
        for label, name in ARITHMETIC.items():
            patches.enter_context(patch.object(Passes, name, timed(label, getattr(Passes, name))))
        whole = sum(interleave({"dgsam": dgsam}, rounds)["dgsam"]) / rounds
    print(f"\nOne DGSAM update of vit, 3 x 1 images: {whole:.2f} s")
    for label in totals[-1]:
        print(f"  {label:<24}{(totals[-1][label] - totals[0][label]) / rounds:6.2f} s")
