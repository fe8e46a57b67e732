"""Random numbers, from Treadle's own generator. They have PyTorch's distributions, but not its values.

Only `td.from_torch` takes these ops. Under `torch.compile` a program counts on PyTorch's seed, so PyTorch runs them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from treadle import _dtypes
from treadle._error import Error
from treadle._graphs.apply import apply_op
from treadle._graphs.expr import Expr, to_shape
from treadle._graphs.tensor import Tensor
from treadle._ops import elementwise, reduction, scans, sorting
from treadle._torch import reductions
from treadle._torch.complex_numbers import Complex, converts_complex
from treadle._torch.table import (
    RANDOM_CONVERTERS,
    as_tensor,
    converts,
    current_conversion,
    current_node,
    element_of,
    require,
    result_dtype,
    widened,
)

_converts_random = partial(converts, table=RANDOM_CONVERTERS)


def _draw(distribution: str, dtype: str = "float64", shape: Sequence[Any] | None = None) -> Tensor:
    """By default, one number for each element of the result."""
    node = current_node.get()
    if node.kwargs.get("generator") is not None:
        raise Error("a compiled model cannot draw from a torch.Generator")
    shape = [*map(current_conversion.get().size, node.meta["val"].shape)] if shape is None else shape
    return apply_op(distribution, to_shape(shape), dtype, None)


@_converts_random("rand rand_like")
def _unit(*_: object) -> Any:
    """It has no more digits than the result, so that rounding never makes it 1."""
    dtype = result_dtype()
    numbers = _draw("uniform", _dtypes.accumulator(dtype))
    steps = 2 / torch.finfo(getattr(torch, dtype)).eps
    return elementwise.floor(numbers * steps) / steps if dtype in _dtypes.HALVES else numbers


@_converts_random("uniform")
def _uniform(_: Tensor, low: float, high: float, *__: object) -> Any:
    return widened(low) + _unit() * (widened(high) - widened(low))


@_converts_random("randn randn_like")
def _standard_normal(*_: object) -> Tensor:
    return _draw("normal", _dtypes.accumulator(result_dtype()))


converts_complex("rand rand_like")(lambda *_: Complex(_unit(), _unit()))
# Each part has half of the variance.
converts_complex("randn randn_like")(lambda *_: Complex(*(_standard_normal() * math.sqrt(0.5) for _ in range(2))))


@_converts_random("normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor normal.float_float")
def _normal(mean: Tensor | float, deviation: Tensor | float, *_: object) -> Any:
    require(element_of(reduction.all(widened(deviation) >= 0)), "a standard deviation cannot be negative")
    return widened(mean) + widened(deviation) * _standard_normal()


@_converts_random("normal_functional")
def _normal_like(_: Tensor, mean: float, deviation: float, *__: object) -> Any:
    return _normal(mean, deviation)


@_converts_random("exponential")
def _exponential(_: Tensor, rate: float, *__: object) -> Any:
    return -elementwise.log(1 - _draw("uniform")) / rate


@_converts_random("bernoulli")
def _bernoulli(x: Tensor, chance: Tensor | float | None = None, *_: object) -> Any:
    chances = as_tensor(x if chance is None else chance, "float64")
    require(element_of(reduction.all((chances >= 0) & (chances <= 1))), "a probability must be from 0 to 1")
    return _draw("uniform") < chances


@_converts_random("randint.low")
def _integers(low: int | Expr, high: int | Expr, *_: object) -> Any:
    """Two draws give 64 bits."""
    require(low < high, "the range of random integers is empty")
    upper, lower = (as_tensor(_draw("uniform") * 2.0**32, "uint64") for _ in range(2))
    start = as_tensor(low, "int64")
    return start + as_tensor(((upper << 32) | lower) % as_tensor(as_tensor(high, "int64") - start, "uint64"), "int64")


_converts_random("randint.default")(partial(_integers, 0))
_converts_random("randint_like.default")(lambda _, high, *__: _integers(0, high))
_converts_random("randint_like.low_dtype")(lambda _, low, high, *__: _integers(low, high))


@_converts_random("randperm.default")
def _permutation(*_: object) -> Tensor:
    return sorting.argsort(_draw("uniform"))


@_converts_random("multinomial")
def _multinomial(weights: Tensor, count: int | Expr, replaces: bool, *_: object) -> Any:
    weights = as_tensor(weights, "float64")
    are_valid = reduction.all((weights >= 0) & (weights < math.inf)) & reduction.all(reduction.any(weights > 0, -1))
    require(element_of(are_valid), "the weights must be finite, not negative, and not all zero")
    if not replaces:
        # The order of these ratios is that of draws without replacement.
        times = -elementwise.log(_draw("uniform", shape=weights.shape))
        return sorting.topk(weights / times, count)[1]
    # Each draw is a point on a line, of which each column has a stretch as long as its weight.
    ends = scans.cumsum(weights, -1)
    return reductions.search_sorted(ends, _draw("uniform") * ends[..., -1:], False, True, None, None)
