"""How a call scales over this machine's cores, as measured, beside PyTorch. It needs no download."""

import argparse
import os
import tempfile
from functools import partial

import torch
import treadle as td
from gpu_models import MODELS
from timing import relative_error, time_side_by_side


def scale(name: str, is_small: bool) -> None:
    module, arguments = MODELS[name](is_small)
    cores, alone = len(os.sched_getaffinity(0)), 0.0
    with tempfile.TemporaryDirectory() as folder:
        td.compile(td.from_torch(module, arguments)).save(path := f"{folder}/model.tdl")
        for threads in sorted({min(1 << power, cores) for power in range(11)}):
            torch.set_num_threads(threads)
            ours = partial(td.load(path, threads=threads), *(each.numpy() for each in arguments))
            relative_error(ours(), module(*arguments))
            times = time_side_by_side({"Treadle": ours, "PyTorch": partial(module, *arguments)}, rounds=3)
            alone = alone or times["Treadle"].median
            print(
                f"{'small ' * is_small}{name} on {threads} threads: {times['Treadle']} ms; "
                f"{alone / threads / times['Treadle'].median:.0%} efficiency; "
                f"{times['PyTorch'].over(times['Treadle']):.2f} of the speed of PyTorch",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="with tiny models, to see that it runs")
    is_small = parser.parse_args().small
    with torch.no_grad():
        for name in ("resnet50", "bert"):
            scale(name, is_small)


if __name__ == "__main__":
    main()
