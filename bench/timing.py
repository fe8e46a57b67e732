"""How every comparison is timed."""

import resource
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

DOCS = Path(__file__).resolve().parent.parent / "docs"


@dataclass(frozen=True)
class Timing:
    """In seconds: the median of all calls, and the range of the rounds' own medians."""

    median: float
    low: float
    high: float
    rounds: tuple[float, ...]

    def over(self, other: "Timing") -> float:
        """The median of the ratios within each round, which cancels what slows the machine for seconds at a time."""
        return statistics.median(mine / theirs for mine, theirs in zip(self.rounds, other.rounds, strict=True))

    def __str__(self) -> str:
        median, low, high = (
            f"{s * 1e3:.0f}" if s >= 0.1 else f"{s * 1e3:.3g}" for s in (self.median, self.low, self.high)
        )
        return f"{median} ({low} to {high})"


def sample(call: Callable[[], Any], seconds: float) -> list[float]:
    """The times of calls that take at least this long together, after one to warm up."""
    call()
    samples: list[float] = []
    while sum(samples) < seconds:
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return samples


def sample_clients(call: Callable[[], Any], seconds: float, clients: int) -> list[float]:
    """The same from so many threads, each of which calls again as soon as it has its answer."""
    if clients == 1:
        return sample(call, seconds)
    with ThreadPoolExecutor(clients) as pool:
        return [each for samples in pool.map(sample, [call] * clients, [seconds] * clients) for each in samples]


def time_side_by_side(
    engines: Mapping[str, Callable[[], Any]], rounds: int = 21, block_seconds: float = 0.12
) -> dict[str, Timing]:
    return sample_side_by_side({name: partial(sample, call) for name, call in engines.items()}, rounds, block_seconds)


def sample_side_by_side(
    samplers: Mapping[str, Callable[[float], list[float]]], rounds: int, block_seconds: float
) -> dict[str, Timing]:
    """The engines take turns in short blocks. A pause before each lets the last one's spinning threads go to sleep."""
    blocks: dict[str, list[list[float]]] = {name: [] for name in samplers}
    for _ in range(rounds):
        for name, sampler in samplers.items():
            time.sleep(0.08)
            blocks[name].append(sampler(block_seconds))
    timings = {}
    for name, runs in blocks.items():
        medians = [statistics.median(samples) for samples in runs]
        timings[name] = Timing(
            statistics.median(t for samples in runs for t in samples), min(medians), max(medians), tuple(medians)
        )
    return timings


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def relative_error(actual: Any, expected: Any, tolerance: float = 1e-4) -> float:
    """As a share of the largest expected magnitude. A wrong result ends the benchmark."""
    error = float(np.abs(np.asarray(actual) - np.asarray(expected)).max() / np.abs(np.asarray(expected)).max())
    if not error <= tolerance:
        raise SystemExit(f"wrong result: the error is {error:.1e} of the largest magnitude")
    return error


def print_table(name: str, header: list[str], rows: list[list[object]], *, publish: bool = True) -> None:
    """With `publish`, also puts it in docs/performance.md, between the two comments that hold its name."""
    lines: list[Sequence[object]] = [header, ["---"] * len(header), *rows]
    table = "".join("| " + " | ".join(map(str, row)) + " |\n" for row in lines)
    print(f"\n## {name}\n\n{table}", flush=True)
    if not publish:
        return
    page, mark = DOCS / "performance.md", f"<!-- {name} -->\n"
    before, _, after = page.read_text().split(mark)
    page.write_text(f"{before}{mark}{table}\n{mark}{after}")
