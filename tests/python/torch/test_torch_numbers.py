"""Python's numbers in a PyTorch graph: exact integers, small sizes, and the arguments of a trace."""

import contextlib
import random

import pytest
import torch
import treadle as td
from torch.export import Dim
from torch_support import by_backend, check, counting_compiles, traced

MULTIPLIER = 6364136223846793005
TIMESTAMP = 1_767_000_000_123_456


@pytest.fixture(autouse=True)
def compiles():
    with counting_compiles() as calls:
        yield calls


def test_a_constant_tensor_in_a_compiled_function(compiles):
    check(by_backend(lambda x: x * torch.tensor(2.0))(torch.ones(3)), torch.full((3,), 2.0))
    assert len(compiles) == 1


def test_a_hash_of_a_size_is_exact():
    def function(x):
        return x + (x.shape[0] * MULTIPLIER + 1) % 1000003

    x = torch.zeros(5, dtype=torch.int64)
    model = traced(function, torch.zeros(3, dtype=torch.int64), dynamic_shapes=({0: Dim("s")},))
    assert model(x).tolist() == by_backend(function, dynamic=True)(x).tolist() == [992598] * 5


def test_arithmetic_on_integers_of_any_size():
    def arithmetic(a, b):
        big = a * MULTIPLIER - b
        return (
            big % (b * 2 + 1) // 4,
            big * a // (b * b * 2 + 1) % 2**62,
            (big % 2**64) >> 33,
            ((big << 7) | b) & 0xFFFFFFFFFF,
            torch.sym_max(-big, b) % 97,
            big // -(2**70),
            big > b * b,
        )

    model = traced(arithmetic, 3, 4, dynamic_shapes=(Dim.DYNAMIC, Dim.DYNAMIC))
    from_items = traced(
        lambda a, b: (a.item() * b.item() % 1000003, a.item() * 3 / 2), torch.tensor(3), torch.tensor(4)
    )
    rng = random.Random(0)
    for bits in (1, 3, 20, 40, 62) * 4:
        a, b = (rng.randrange(2**bits) for _ in "ab")
        assert model(a, b) == arithmetic(a, b)
        assert from_items(torch.tensor(-a), torch.tensor(b)) == (-a * b % 1000003, pytest.approx(-a * 3 / 2, rel=1e-15))


def test_an_integer_that_cannot_be_represented_is_an_error():
    dims = ({0: Dim("s")},)
    with pytest.raises(td.Error, match="does not fit 64 bits"):
        traced(lambda x: x.shape[0] * MULTIPLIER, torch.ones(3), dynamic_shapes=dims)(torch.ones(3))
    model = traced(lambda x: x.shape[0] ** 4 % 7, torch.ones(3), dynamic_shapes=dims)
    assert model(torch.ones(50_000)) == 50_000**4 % 7
    with pytest.raises(td.Error, match="does not fit 64 bits"):
        model(torch.ones(60_000))


def test_large_integers_as_arguments_and_results(compiles):
    def function(x, now):
        return x + now, x[now % 3 :] * (now // 1_000_000), now * now

    fast, x = by_backend(function), torch.arange(8)
    for now in (TIMESTAMP, TIMESTAMP + 1, TIMESTAMP + 10**9 + 1):
        *tensors, square = fast(x, now)
        assert ([t.tolist() for t in tensors], square) == ([t.tolist() for t in function(x, now)[:2]], now * now)
    assert len(compiles) == 2


def test_an_argument_beyond_64_bits_is_left_to_pytorch():
    fast = by_backend(lambda x, n: x + n % 7, dynamic=True)
    assert fast(torch.zeros(1), 10) == 3
    with pytest.warns(UserWarning, match="Treadle leaves"):
        assert fast(torch.zeros(1), 2**70) == 2**70 % 7


@pytest.mark.parametrize(
    ("test", "size", "dim"),
    [
        (lambda x: x.shape[0] == 1, 1, Dim.AUTO),
        (lambda x: x.shape[0] < 2, 1, Dim("n")),
        (lambda x: x.numel() == 0, 0, Dim.DYNAMIC),
        (lambda x: not x.shape[0], 0, Dim("n")),
    ],
)
def test_a_branch_on_a_size_of_0_or_1_is_checked(test, size, dim):
    model = traced(lambda x: x - 1 if test(x) else x + 1, torch.zeros(4), dynamic_shapes=({0: dim},))
    check(model(torch.zeros(2)), torch.ones(2))
    with pytest.raises(td.Error, match="traced for sizes with"):
        model(torch.zeros(size))


def test_sizes_of_0_and_1_work_where_no_branch_matters():
    def function(x, is_causal=False):
        y = x - 1 if x.shape[0] > 1 and is_causal else x + 1
        return y.sum() / max(x.shape[0], 1), x[:2].shape[0], x[1:].shape[0], y.T.reshape(-1)

    for example in (4, 1):
        model = traced(function, torch.zeros(example, 3), dynamic_shapes=({0: Dim("n") if example > 1 else Dim.AUTO},))
        for size in (0, 1, 2, 5) if example > 1 else (1,):
            check(model(torch.ones(size, 3)), function(torch.ones(size, 3)))


def subtract(a, b):
    return a - b


FIVE, ONE = torch.tensor(5.0), torch.tensor(1.0)


def test_the_last_row_of_a_strided_result_broadcasts():
    def function(x):
        rows = torch.conv1d(x, torch.ones(2, 2, 1), stride=32).cumsum(1)
        return rows / rows[:, -1:]

    model = traced(function, torch.rand(2, 100), dynamic_shapes=({1: Dim.AUTO},))
    for x in (torch.rand(2, 70), torch.rand(2, 300), torch.rand(2, 1)):
        check(model(x), function(x))


@pytest.mark.parametrize("function", [lambda x: x.squeeze(0), lambda x: x.squeeze(), lambda x: x + torch.ones(1, 3)])
def test_an_op_that_treats_a_size_of_1_apart_is_right_or_refused(function):
    model, x = traced(function, torch.rand(4, 3), dynamic_shapes=({0: Dim.AUTO},)), torch.rand(1, 3)
    with contextlib.suppress(td.Error):
        check(model(x), function(x))


def test_positions_are_the_functions_whatever_the_order_of_the_keywords():
    graph = td.from_torch(subtract, (), {"b": ONE, "a": FIVE})
    model = td.compile(graph)
    assert model(FIVE, ONE) == model(FIVE, b=ONE) == model(b=ONE, a=FIVE) == 4
    assert [x.name for x in graph.inputs] == ["a", "b"]
    skipping = td.compile(td.from_torch(lambda a, scale=1, b=0: a * scale - b, (FIVE,), {"b": ONE}))
    with pytest.raises(td.Error, match='by position, the module takes "a", "scale", "b"'):
        skipping(FIVE, ONE)


def test_one_tensor_as_two_examples():
    assert traced(subtract, ONE, ONE)(FIVE, ONE) == 4
    assert traced(lambda a: a - ONE, ONE)(FIVE) == 4


def test_an_exported_program_refuses_what_its_trace_cannot_tell():
    module = torch.nn.Module()
    module.forward = subtract
    model = td.compile(torch.export.export(module, (), {"b": ONE, "a": ONE}))
    assert model(a=FIVE, b=FIVE.clone()) == 0
    with pytest.raises(td.Error, match="exported with one tensor"):
        model(a=FIVE, b=ONE)
    with pytest.raises(td.Error, match="by position"):
        model(FIVE, FIVE)


@pytest.mark.parametrize(("example", "given"), [(2, 2.0), (0.0, -0.0)])
def test_a_fixed_argument_must_be_the_same_number(example, given):
    with pytest.raises(td.Error, match="was traced with the argument"):
        traced(lambda x, n: x * n, torch.tensor(3), example)(torch.tensor(3), given)
