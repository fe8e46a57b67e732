"""Ops whose decompositions would differ from eager mode, or cost more: interpolation, 16-bit sums and searches."""

import itertools

import pytest
import torch
import torch.nn.functional as F
import treadle as td
from forked import in_child
from torch._subclasses import fake_impls
from torch.export import Dim
from torch.utils import _pytree as pytree
from torch_sizes import check_at_sizes
from torch_support import all_dynamic, by_backend, check, counting_compiles, traced
from torchvision.ops import deform_conv2d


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


@pytest.mark.parametrize(
    "dtype", [torch.uint8, *(pytest.param(x, marks=pytest.mark.slow) for x in (torch.float32, torch.float64))], ids=str
)
@pytest.mark.parametrize(
    "mode", ["bicubic", *(pytest.param(x, marks=pytest.mark.slow) for x in ("bilinear", "lanczos"))]
)
def test_antialiased_resizing(mode, dtype):
    cases = [{"size": (7, 12)}, {"scale_factor": 0.6}, {"scale_factor": (1.1, 2.5)}]
    cases += [{"size": size, "align_corners": True} for size in [(1, 9)] * (mode != "lanczos")]

    def function(x):
        return [F.interpolate(x, mode=mode, antialias=True, **case) for case in cases]

    def image(*sizes):
        return (torch.rand(2, 3, *sizes) * 255).to(dtype)

    model = traced(function, image(11, 13), dynamic_shapes=[{2: Dim.AUTO, 3: Dim.AUTO}])
    tolerance = {torch.uint8: 0, torch.float32: 5e-3, torch.float64: 1e-9}[dtype]
    for sizes in [(7, 12), (4, 9), (21, 36), (100, 67)]:
        x = image(*sizes)
        if dtype != torch.uint8:
            x[0, 0, 3, 4] = torch.nan
        for case, actual, expected in zip(cases, model(x), function(x), strict=True):
            message = f"{case} of {sizes}: {{}}".format
            torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, equal_nan=True, msg=message)


def test_views_between_dtypes():
    def function(x):
        narrow = [x.view(dtype) for dtype in (torch.int32, torch.uint8, torch.int16)]
        codes = narrow[1].view(torch.float8_e4m3fn).float()
        return *narrow, codes, narrow[1].view(torch.float32), (narrow[2] & 0x3FFF).view(torch.bfloat16)

    def arguments(*sizes):
        return [torch.randn(sizes).where(torch.rand(sizes) < 0.8, torch.nan)]

    check_at_sizes(function, arguments, (3, 4), (2, 37), (0, 2))


def with_ties(*sizes):
    return [torch.randint(-2, 2, sizes) / 2]


def test_mode():
    check_at_sizes(lambda x: (*x.mode(), *x.mode(0, keepdim=True)), with_ties, (3, 4), (1, 16), (9, 1), (13, 15))
    # In longer rows, PyTorch gives any position of the value.
    (x,) = with_ties(50, 300)
    values, positions = traced(lambda x: tuple(x.mode()), x)(x)
    assert torch.equal(values, x.mode().values)
    assert torch.equal(values, x.gather(1, positions[:, None])[:, 0])


@pytest.mark.slow
def test_the_forms_of_unique():
    def function(x):
        forms = [
            (torch.unique, None),
            (torch.unique, 1),
            (torch.unique_consecutive, None),
            (torch.unique_consecutive, 0),
        ]
        results = [form(x, return_inverse=True, return_counts=True, dim=dim) for form, dim in forms]
        return results, x.unique(dim=0), x.unique_consecutive()

    check_at_sizes(function, with_ties, (3, 4), (2, 40), (30, 2), (1, 1))


@pytest.mark.parametrize(
    ("op", "function", "dtype"),
    [
        (torch.ops.aten.bincount.default, lambda x: torch.bincount(x.long(), x), torch.int64),
        (torch.ops.aten._unique2.default, lambda x: torch.unique(x, return_inverse=True), torch.float32),
    ],
)
def test_an_op_is_refused_if_pytorch_traces_the_wrong_dtype(op, function, dtype, monkeypatch):
    """PyTorch 2.11 does, and its trace would have the weights truncated, or the positions rounded."""
    right = fake_impls.op_implementations_dict[op]

    def wrong(*args, **kwargs):
        return pytree.tree_map(lambda x: x.new_empty(x.shape, dtype=dtype), right(*args, **kwargs))

    monkeypatch.setitem(fake_impls.op_implementations_dict, op, wrong)
    with pytest.raises(td.Error, match="this release of PyTorch traces"):
        traced(function, torch.tensor([0.5, 1.5, 1.25]))


def test_unique_keeps_every_nan_and_takes_nothing():
    def function(x):
        return x.unique(return_counts=True), x.unique_consecutive(return_inverse=True)

    cases = [[1.0, 2, 2], [], [torch.nan, torch.nan, 1, 0.0, -0.0, torch.nan]]
    check_at_sizes(function, lambda *values: [torch.tensor(values)], *cases)


@pytest.mark.slow
def test_histc():
    def function(x):
        return torch.histc(x, 5, -1, 0.5), torch.histc(x.nan_to_num(), 4), torch.histc(x[:1].nan_to_num(), 3)

    def arguments(size):
        return [with_ties(size)[0].where(torch.rand(size) < 0.8, torch.nan)]

    check_at_sizes(function, arguments, (6,), (200,), (1,), (0,))


@pytest.mark.parametrize("has_mask", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_deformable_convolution(has_mask):
    weight, bias = torch.randn(6, 2, 3, 2), torch.randn(6)

    def function(x, offsets, mask):
        extras = {"mask": mask, "bias": bias} if has_mask else {}
        return deform_conv2d(x, offsets, weight, stride=(1, 2), padding=(1, 0), dilation=(1, 2), **extras)

    def arguments(batch, height, width):
        places = height, (width - 3) // 2 + 1
        offsets = (torch.randn(batch, 24, *places) * 4).round() / 2
        return [torch.randn(batch, 4, height, width), offsets, torch.rand(batch, 12, *places)]

    model = traced(function, *arguments(2, 5, 9), dynamic_shapes=[dict.fromkeys((0, 2, 3), Dim.AUTO)] * 3)
    for given in (arguments(3, 8, 14), arguments(0, 4, 7)):
        check(model(*given), function(*given))
    given = arguments(1, 4, 7)
    with counting_compiles():
        check(by_backend(function)(*given), function(*given))
