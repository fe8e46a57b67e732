"""Ops whose decompositions would differ from eager mode, or cost more: interpolation, 16-bit sums and searches."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from forked import in_child
from torch_support import all_dynamic, by_backend, check, counting_compiles, traced


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_interpolate_with_a_scale_that_keeps_or_doubles_a_size():
    def function(x):
        cases = itertools.product(["nearest", "nearest-exact", "bilinear", "bicubic"], [1.1, 2.1])
        return [F.interpolate(x, scale_factor=scale, mode=mode) for mode, scale in cases]

    x = torch.randn(1, 2, 8, 8)
    check(traced(function, x)(x), function(x))
    with counting_compiles():
        check(by_backend(function)(x), function(x))


MODES = {3: ["linear"], 4: ["bilinear", "bicubic"], 5: ["trilinear"]}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.uint8, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rank", "is_channels_last"), [(3, False), (4, False), (4, True), (5, False), (5, True)])
def test_interpolate_in_every_mode_at_many_sizes(rank, is_channels_last, dtype):
    modes = [{"mode": "nearest"}, {"mode": "nearest-exact"}]
    if dtype != torch.uint8 or rank == 4:
        modes += [{"mode": mode, "align_corners": aligns} for mode in MODES[rank] for aligns in (False, True)]
    targets = [{"scale_factor": scale} for scale in (0.6, 1.1, 2.1)] + [{"size": [7, 130, 6][: rank - 2]}]
    cases = [mode | target for mode in modes for target in targets]

    def function(x):
        return [F.interpolate(x, **case) for case in cases]

    def image(*sizes):
        x = (torch.rand(2, *sizes[: rank - 2], 4) * 255).to(dtype).movedim(-1, 1)
        return x if is_channels_last else x.contiguous()

    model = traced(function, image(11, 12, 13), dynamic_shapes=[all_dynamic(image(11, 12, 13))[0] | {1: None}])
    tolerance = {torch.uint8: 0, torch.bfloat16: 2, torch.float32: 5e-3, torch.float64: 1e-9}[dtype]
    for sizes in [(8, 8, 8), (4, 9, 5), (7, 130, 4), (5, 200, 4), (70, 65, 4), (30, 10, 15)]:
        x = image(*sizes)
        for case, actual, expected in zip(cases, model(x), function(x), strict=True):
            torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, msg=f"{case} of {sizes}: {{}}".format)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sums_of_16_bit_floats_do_not_stall(dtype):
    count = 3072  # Both dtypes hold it, and stall before it.

    def function(rows, index):
        base, spread = rows.new_zeros(1, 2), index[:, None].expand(-1, 2)
        return [
            base.index_add(0, index, rows),
            base.scatter_add(0, spread, rows),
            base.scatter_reduce(0, spread, rows, "sum"),
            base.scatter_reduce(0, spread, rows, "mean", include_self=False) * count,
            base.index_put((index,), rows, accumulate=True),
            F.embedding_bag(index, rows, index[:1], mode="sum"),
            F.embedding_bag(index, rows, index[:1], mode="mean") * count,
            rows.cumsum(0)[-1:],
            rows.sum(0, keepdim=True),
            rows.nansum(0, keepdim=True),
            rows[:, :1].T @ rows,
            torch.linalg.vector_norm(rows, 1, 0, keepdim=True),
            F.avg_pool1d(rows.T, count).T * count,
            F.adaptive_avg_pool1d(rows.T, 1).T * count,
        ]

    arguments = torch.ones(count, 2, dtype=dtype), torch.zeros(count, dtype=torch.int64)
    with counting_compiles():
        for results in (traced(function, *arguments)(*arguments), by_backend(function)(*arguments)):
            assert [x.tolist() for x in results] == [[[count, count]]] * len(results)


def test_searches_agree_with_eager_mode():
    def function(edges, x, table):
        order = table.argsort()
        return [
            torch.searchsorted(edges, x),
            torch.searchsorted(edges, 0.5, side="right"),
            torch.searchsorted(table, x, right=True, sorter=order, out_int32=True),
            torch.searchsorted(table, x),
            torch.bucketize(x, edges, right=True),
        ]

    def arguments(count):
        x = torch.randint(-4, 5, (2, 9)) / 2
        x[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
        return (torch.randint(-4, 5, (count,)) / 2).sort()[0], x, torch.randn(2, count)

    model = traced(function, *arguments(6), dynamic_shapes=all_dynamic(*arguments(6)))
    for count in (1, 2, 7, 8, 100):
        given = arguments(count)
        check(model(*given), function(*given))


@pytest.mark.parametrize("search", [torch.searchsorted, lambda edges, x: torch.bucketize(x, edges)])
def test_the_work_of_a_search_is_not_quadratic(search):
    """Comparing every pair would take many minutes."""
    edges = torch.arange(4_000_000.0)
    model, x = traced(search, edges, edges.clone()), edges.numpy()

    def run():
        assert (model(x, x) == x).all()

    in_child(run)
