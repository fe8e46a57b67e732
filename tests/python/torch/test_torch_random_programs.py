"""Random programs that mix compiled ops with PyTorch's, views and writes in place, beside eager mode."""

import os
import random
import warnings

import pytest
import torch
from torch_support import by_backend, check, placement

SEEDS = range(*map(int, os.environ.get("TREADLE_RANDOM_PROGRAMS", "0:60").split(":")))


@torch.library.custom_op("programs::bend", mutates_args=())
def bend(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x.sin().contiguous(), x.T.cos().contiguous()


bend.register_fake(lambda x: (x.new_empty(x.shape), x.new_empty(x.T.shape)))


@torch.library.custom_op("programs::halve_", mutates_args=["x"])
def halve_(x: torch.Tensor) -> None:
    x /= 2


# All tensors are square, and of one size.
STEPS = [
    "{a} + {b}",
    "({a} @ {b}).tanh()",
    "({a} @ weight[: {a}.shape[0], : {a}.shape[0]]).softmax(0)",
    "{a}.clone()",
    "{a}.T",
    "{a}.T.contiguous()",
    "{a}.unsqueeze(0)[0]",
    "torch.cat([{a}, {b}], 1).chunk(2, 1)[1]",
    "{a}.sort(1)[0] / {b}.shape[0]",
    "{a}.mul_(0.7)",
    "{a}; {a}[1].add_({b}[0].sin())",
    "{a}; halve_({a})",
    "{a}; halve_({a}[:, 1])",
    "bend({a})[0]",
    "bend({a})[1]",
    "torch.special.bessel_j0({a})",
    "torch.rand({a}.shape)",
    "torch.nn.functional.dropout({a})",
    "{a}; {a}[0].uniform_()",
]


def random_source(seed):
    rng, names, lines = random.Random(seed), ["x", "y"], ["def program(x, y, weight):"]
    for i in range(rng.randint(4, 14)):
        lines.append(f"    v{i} = " + rng.choice(STEPS).format(a=rng.choice(names[-4:]), b=rng.choice(names)))
        names.append(f"v{i}")
    return "\n".join([*lines, f"    return {', '.join([names[-1], *rng.sample(names, 3)])}"])


@pytest.mark.sample(0.1)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program(seed):
    torch.compiler.reset()
    print(source := random_source(seed))
    exec(source, scope := dict(globals()))
    program, weight = scope["program"], torch.nn.Parameter(torch.randn(6, 6))
    fast = by_backend(program, dynamic=seed % 2 == 1, fullgraph=True)
    for size in (4, 5) if seed % 2 else (4,):
        values, placements = [], []
        for each in (fast, program):
            torch.manual_seed(seed)
            x, y = torch.randn(size, size), torch.randn(size, size).T
            with warnings.catch_warnings(), torch.no_grad():
                warnings.filterwarnings("error", "Treadle")
                warnings.filterwarnings("ignore", "Treadle leaves these ops")
                results = each(x, y, weight)
            values.append([x, y, *results, torch.rand(1)])
            placements.append(placement(values[-1]))
        check(*values)
        assert placements[0] == placements[1]
