"""Random PyTorch functions. Each step is tried in eager mode for several sizes at once, and kept if it suits them all.

The inputs are small whole numbers and the steps keep them so, which makes every result exact in any order.
"""

import random

import torch
from torch.nn import functional

CALLS = 3


def steps(rng):
    """Functions of two values, with their other arguments drawn now."""
    axis, step, count = rng.choice([0, 0, 1, -1]), rng.choice([2, 3]), rng.choice([1, 2])

    def along(x, part):
        return x.movedim(axis, 0)[part].movedim(0, axis)

    def written(x, part):
        y = x.clone()
        along(y, part).mul_(2)
        return y

    def convolved(x):
        weight = (torch.arange(4.0 * 4).reshape(4, 1, 2, 2) % 3 - 1).to(x.dtype)
        return functional.conv2d(x.flatten(1)[None, None], weight, stride=step, padding=1).flatten(2)[0].T

    return [
        lambda x, y: x + y,
        lambda x, y: torch.maximum(x, y) - 1,
        lambda x, y: torch.where(x > y, x, -y),
        lambda x, y: x.relu() + 2,
        lambda x, y: x * x.shape[axis] - y.shape[0] // step,
        lambda x, y: x.flip(axis),
        lambda x, y: x.roll(count, axis),
        lambda x, y: x.transpose(0, -1),
        lambda x, y: along(x, slice(count, None)),
        lambda x, y: along(x, slice(None, -count)),
        lambda x, y: along(x, slice(None, None, step)),
        lambda x, y: along(x, slice(x.shape[axis] // 2, None)),
        lambda x, y: x.reshape(-1, x.shape[-1]),
        lambda x, y: x.flatten().unsqueeze(axis),
        lambda x, y: x[None].expand(step, *x.shape),
        lambda x, y: x.repeat_interleave(step, axis),
        lambda x, y: x.tile(count, step),
        lambda x, y: functional.pad(x, (count, step), value=1),
        lambda x, y: torch.cat([x, y], axis),
        lambda x, y: torch.cat([x + 1, x.flip(axis), x.sum(axis, keepdim=True)], axis),
        lambda x, y: torch.cat([x, torch.ones_like(along(x, slice(1)))], axis),
        lambda x, y: torch.stack([x, -x], axis),
        lambda x, y: x.sum(axis, keepdim=count == 1),
        lambda x, y: x - x.amax(axis, keepdim=True),
        lambda x, y: x.cumsum(axis),
        lambda x, y: x.sort(axis).values,
        lambda x, y: x.tril(count),
        lambda x, y: x @ y.transpose(-1, -2),
        lambda x, y: convolved(x),
        lambda x, y: x + torch.arange(x.shape[-1]),
        lambda x, y: x[x > 0],
        lambda x, y: x[x.flatten(1)[:, 0] > -1],
        lambda x, y: (x > 0).nonzero().float(),
        lambda x, y: x[torch.arange(x.shape[0] - 1, -1, -step)],
        lambda x, y: x.index_add(0, torch.arange(x.shape[0]) // step, x),
        lambda x, y: written(x, slice(count, None, step)),
    ]


def random_function(seed):
    """Returns a function of two tensors, and its arguments for each call. The first call's sizes are all above 1."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shapes = [rng.choice(["nm", "nm", "nmk", "mn", "km"]) for _ in range(2)]
    sizes = [dict(zip("nmk", rng.sample(range(5, 12), 3), strict=True))]
    sizes += [{name: rng.choice([1, 2, 3, 4, 7, 8, 16, 17, 33, 70]) for name in "nmk"} for _ in range(CALLS - 1)]
    calls = [
        [torch.randint(-3, 4, [size[name] for name in shape], generator=generator).float() for shape in shapes]
        for size in sizes
    ]
    program, values, count = [], [list(call) for call in calls], rng.choice([3, 6, 10])
    while len(program) < count:
        function, known = rng.choice(steps(rng)), len(values[0])
        first, second = rng.choice([known - 1, rng.randrange(known)]), rng.randrange(known)
        if max(own[first].numel() * own[second].numel() for own in values) > 10**9:
            continue
        try:
            results = [function(own[first], own[second]) for own in values]
        except (RuntimeError, IndexError):
            continue
        if all(0 < result.dim() <= 4 and result.numel() < 50_000 and (result.abs() < 300).all() for result in results):
            program.append((function, first, second))
            values = [[*own, result] for own, result in zip(values, results, strict=True)]
    read = {first for _, first, _ in program}
    returned = [i for i in range(2, len(values[0])) if i not in read or rng.random() < 0.2]

    def run(a, b):
        own = [a, b]
        for function, first, second in program:
            own.append(function(own[first], own[second]))
        return [own[i] for i in returned]

    return run, calls
