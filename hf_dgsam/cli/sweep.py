from argparse import Namespace

from ..errors import require
from ..sweeps.jobs import Job, read_sweep
from ..sweeps.launching import LOG_NAME, run_sweep
from ..sweeps.progress import SweepProgress


def run(arguments: Namespace) -> int:
    require(arguments.file, "Give the sweep's YAML file first: hf-dgsam sweep SWEEP.yaml.")
    sweep = read_sweep(arguments.file, arguments.fields)
    progress = SweepProgress(sweep)

    def report(job: Job, failure: str | None) -> None:
        outcome = (
            "finished" if job.finished else f"FAILED: {failure}" if failure else f"FAILED, see {job.folder / LOG_NAME}"
        )
        print(f"{job.describe()}: {outcome}. {progress.after(job)}", flush=True)

    if arguments.dry_run:
        for job in sweep.jobs:
            print(f"{'finished' if job.finished else 'waiting '}  {job.describe()}  {job.folder}")
    print(progress.counted(), flush=True)
    if arguments.dry_run:
        return 0
    failed = run_sweep(sweep, arguments.launcher, arguments.workers, report)
    print(
        f"{len(failed)} jobs failed. Run the same command to retry them."
        if failed
        else f"Next: hf-dgsam report {sweep.output_dir}"
    )
    return 1 if failed else 0
