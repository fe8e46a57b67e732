"""Times the benchmark's models in this checkout and in another one that is built, to show what a change costs.

python bench/side_by_side.py OTHER_CHECKOUT [MODEL ...]
"""

import os
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import engines
from cases import CASES
from engines import Call, Job, Worker
from timing import relative_error, sample_side_by_side

ROOT = Path(__file__).resolve().parent.parent
# Where a process's memory lies moves its times by a percent or two, so each side gets several processes.
PROCESSES = 3


def treadle_of(checkout: Path, job: Job) -> Callable[[], Call]:
    sys.path.insert(0, str(checkout / "python"))
    return engines.treadle(job)


def ratios_for(job: Job, other: Path) -> tuple[float, float]:
    """This checkout's time over the other's, to run and to compile."""
    workers = {str(checkout): Worker(partial(treadle_of, checkout), job) for checkout in (ROOT, other)}
    try:
        ours, theirs = workers.values()
        if failure := ours.failure or theirs.failure:
            raise SystemExit(failure)
        relative_error(ours.result, theirs.result, CASES[job.name].tolerance)
        mine, others = sample_side_by_side({name: worker.sample for name, worker in workers.items()}, 9, 0.2).values()
        return mine.over(others), ours.compile_seconds / theirs.compile_seconds
    finally:
        for worker in workers.values():
            worker.close()


def main(other: str, *names: str) -> None:
    import models

    os.environ["TREADLE_CACHE_MB"] = "0"
    medians = []
    for name in names or CASES:
        case = CASES[name]
        job = Job(name, Path(getattr(models, name)()), case.feeds(), case.dims(), threads=2)
        runs, compiles = zip(*(ratios_for(job, Path(other).resolve()) for _ in range(PROCESSES)), strict=True)
        medians.append(statistics.median(runs))
        print(
            f"{case.title:22} {medians[-1]:.3f} of the time ({min(runs):.3f} to {max(runs):.3f}), "
            f"{statistics.median(compiles):.2f} of the time to compile",
            flush=True,
        )
    print(f"{'Geometric mean':22} {statistics.geometric_mean(medians):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
