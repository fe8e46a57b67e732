"""Ops that make, rearrange or index tensors."""

import math
import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from treadle import _dtypes
from treadle._error import Error
from treadle._graphs.apply import apply_op, apply_op_list
from treadle._graphs.expr import Expr, to_shape
from treadle._graphs.tensor import Tensor, constant
from treadle._kernels.compute import compute
from treadle._ops import creation, elementwise, indexing, movement, scans
from treadle._running.arrays import numpy_dtype
from treadle._torch import sizes
from treadle._torch.table import (
    along,
    as_dtype,
    as_tensor,
    at_least_1d,
    axis_of,
    converts,
    current_conversion,
    current_node,
    element_of,
    is_float8,
    require,
    result_dtype,
    strict_indices,
)


@converts("alias clone detach _to_copy lift_fresh lift_fresh_copy to_dense _to_dense prims.convert_element_type")
def _same(x: Tensor | float | Expr, *_: object) -> Tensor:
    return x if isinstance(x, Tensor) else as_tensor(x, result_dtype())


@converts("_assert_tensor_metadata sym_constrain_range_for_size sym_constrain_range")
def _nothing(*_: object) -> None:
    """Ranges come again as assertions."""


@converts("_assert_scalar")
def _assert(condition: bool | Expr, message: str) -> None:
    """PyTorch's message has the trace's own names for the sizes."""
    example = getattr(current_node.get().args[0], "meta", {}).get("val")
    if isinstance(example, torch.SymBool) and example.node._expr.free_symbols:
        message = f"the model was traced for sizes with {current_conversion.get().describe(example.node._expr)}"
    require(condition, message)


@converts("_assert_async.msg")
def _assert_tensor(condition: Tensor, message: str) -> None:
    require(element_of(as_tensor(condition, "bool")), message)


@converts("_local_scalar_dense")
def item(x: Tensor) -> Expr:
    """Python's floats are float64."""
    if x.dtype in _dtypes.INTEGERS:
        return sizes.new_integer(element_of(x), current_node.get())
    return element_of(elementwise.astype(x, "float64") if x.dtype in _dtypes.FLOATS else x)


@converts("sym_size.int")
def _size(x: Tensor, dim: int) -> Any:
    return x.shape[dim]


@converts("sym_numel")
def count_of(x: Tensor) -> Any:
    return math.prod(x.shape)


@converts("full")
def _full(shape: Sequence[int | Expr], value: float | Expr, *_: object) -> Tensor:
    return creation.full(shape, as_dtype(value, result_dtype()))


@converts("empty empty_strided empty_permuted")
def _empty(shape: Sequence[int | Expr], *_: object) -> Tensor:
    return creation.zeros(shape, result_dtype())


converts("scalar_tensor")(partial(_full, ()))


@converts("full_like fill copy")
def _fill(x: Tensor, value: Tensor | float | Expr, *_: object) -> Tensor:
    return movement.broadcast_to(as_tensor(value, result_dtype()), x.shape)


@converts("arange.start_step")
def _arange(start: float | Expr, end: float | Expr, step: float | Expr, *_: object) -> Tensor:
    if result_dtype() == "int64":
        start, end, step = (as_dtype(bound, "int64") for bound in (start, end, step))
    return creation.arange(start, end, step, result_dtype())


@converts("prims.iota")
def _iota(length: int | Expr, start: int | Expr, step: int | Expr, *_: object) -> Any:
    return creation.arange(length) * step + start


converts("view.default _unsafe_view")(movement.reshape)
converts("permute")(movement.transpose)
converts("unsqueeze")(movement.expand_dims)
converts("repeat")(movement.tile)
converts("tril")(movement.tril)
converts("triu")(movement.triu)


def reinterpret(x: Tensor, dtype: str) -> Any:
    """The last axis grows or shrinks with the width. The first part of a wide element is its lowest, as in memory."""
    old, new = (numpy_dtype(name).itemsize * 8 for name in (x.dtype, dtype))
    if old == new:
        return apply_op("reinterpret", x, dtype)
    bits, word, ratio = apply_op("reinterpret", x, f"uint{old}"), f"uint{new}", max(old, new) // min(old, new)
    if old > new:
        shifts = as_tensor(creation.arange(0, old, new), bits.dtype)
        words = as_tensor(bits[..., None] >> shifts, word).reshape(*x.shape[:-1], x.shape[-1] * ratio)
    else:
        require(x.shape[-1] % ratio == 0, f"the last axis must be a multiple of {ratio} to be viewed as {dtype}")
        parts = as_tensor(bits, word).reshape(*x.shape[:-1], x.shape[-1] // ratio, ratio)
        words = reduce(operator.or_, (parts[..., k] << (k * old) for k in range(ratio)))
    return apply_op("reinterpret", words, dtype)


@converts("view.dtype")
def _view_as_dtype(x: Tensor, dtype: torch.dtype) -> Any:
    own = current_node.get().args[0].meta["val"].dtype
    if own == dtype:
        return x
    if is_float8(own):
        raise Error(f"the bits of {own} are not kept, so they cannot be viewed as {dtype}")
    if not is_float8(dtype):
        return reinterpret(x, result_dtype())
    with unset_fake_temporarily():
        values = constant(torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).bfloat16())
    return indexing.take(values, reinterpret(x, "uint8"))


@converts("squeeze.dim squeeze.dims")
def _squeeze(x: Tensor, dims: int | list[int]) -> Tensor:
    """The trace has settled which of them are 1."""
    before = current_node.get().args[0].meta["val"].shape
    named = {axis_of(x, dim) for dim in (dims if isinstance(dims, list) else [dims])} if x.ndim else set()
    ones = [axis for axis in named if torch.fx.experimental.symbolic_shapes.statically_known_true(before[axis] == 1)]
    for axis in named.difference(ones):
        require(x.shape[axis] != 1, f"axis {axis} is 1 here, but was not when the model was traced")
    return movement.squeeze(x, ones)


@converts("expand")
def _expand(x: Tensor, shape: list[int | Expr], _: bool) -> Tensor:
    own = [1] * (len(shape) - x.ndim) + list(x.shape)
    return movement.broadcast_to(
        x, [b if isinstance(a, int) and a == -1 else a for a, b in zip(shape, own, strict=True)]
    )


@converts("prims.broadcast_in_dim")
def _broadcast_in_dim(x: Tensor, shape: list[int | Expr], places: list[int]) -> Tensor:
    return movement.broadcast_to(
        movement.expand_dims(x, [axis for axis in range(len(shape)) if axis not in places]), shape
    )


@converts("cat")
def _concatenate(parts: list[Tensor], dim: int) -> Tensor:
    # An empty vector may stand among tensors of any rank.
    rank = max(part.ndim for part in parts)
    return movement.concatenate([as_tensor(part, result_dtype()) for part in parts if part.ndim == rank], dim)


@converts("split_with_sizes")
def _split(x: Tensor, lengths: list[int | Expr], dim: int) -> list[Tensor]:
    return apply_op_list("split", x, dim, to_shape(lengths))


@converts("slice.Tensor")
def _slice(x: Tensor, dim: int, start: int | Expr | None, end: int | Expr | None, step: int | Expr) -> Any:
    return x[along(axis_of(x, dim), slice(start, end, step))]


@converts("select.int")
def _select(x: Tensor, dim: int, index: int | Expr) -> Tensor:
    size = x.shape[dim]
    require((index >= -size) & (index < size), f"the index of a selection on axis {dim} is out of range")
    start = index + size * (index < 0)
    return movement.squeeze(_slice(x, dim, start, start + 1, 1), dim)


@converts("flip prims.rev")
def _flip(x: Tensor, dims: list[int]) -> Any:
    flipped = {axis_of(x, dim) for dim in dims}
    return x[tuple(slice(None, None, -1 if axis in flipped else 1) for axis in range(x.ndim))] if x.ndim else x


@converts("diagonal")
def _diagonal(x: Tensor, offset: int, first: int, second: int) -> Any:
    axes = [axis_of(x, first), axis_of(x, second)]
    x = x.transpose([axis for axis in range(x.ndim) if axis not in axes] + axes)
    row, column = max(-offset, 0), max(offset, 0)
    length = elementwise.maximum(elementwise.minimum(x.shape[-2] - row, x.shape[-1] - column), 0)
    return compute((*x.shape[:-2], length), lambda *i: x[(*i[:-1], i[-1] + row, i[-1] + column)])


@converts("unfold")
def _unfold(x: Tensor, dim: int, size: int | Expr, step: int | Expr) -> Any:
    if x.ndim == 0:
        return x.reshape(1)[:size]
    dim = axis_of(x, dim)
    shape = (*x.shape[:dim], (x.shape[dim] - size) // step + 1, *x.shape[dim + 1 :], size)
    return compute(shape, lambda *i: x[(*i[:dim], i[dim] * step + i[-1], *i[dim + 1 : -1])])


def _pad(mode: str, x: Tensor, pads: list[Any], value: float | Expr = 0) -> Tensor:
    pairs = [(0, 0)] * (x.ndim - len(pads) // 2) + list(zip(pads[-2::-2], pads[::-2], strict=True))
    if mode == "constant":
        return movement.pad(x, pairs, constant_values=as_dtype(value, x.dtype))
    # PyTorch pads before it crops.
    grown = movement.pad(x, [tuple(elementwise.maximum(pad, 0) for pad in pair) for pair in pairs], mode)
    return movement.pad(grown, [tuple(elementwise.minimum(pad, 0) for pad in pair) for pair in pairs])


converts("constant_pad_nd")(partial(_pad, "constant"))
converts("reflection_pad1d reflection_pad2d reflection_pad3d")(partial(_pad, "reflect"))
converts("replication_pad1d replication_pad2d replication_pad3d")(partial(_pad, "edge"))


@converts("slice_scatter")
def _slice_scatter(
    x: Tensor, source: Tensor, dim: int, start: int | Expr | None, end: int | Expr | None, step: int | Expr
) -> Any:
    dim, source = axis_of(x, dim), as_tensor(source, x.dtype)
    first = 0 if start is None else elementwise.clip(start + x.shape[dim] * (start < 0), 0, x.shape[dim])

    def element(*i: Expr) -> Any:
        place = (i[dim] - first) // step
        is_new = (i[dim] >= first) & ((i[dim] - first) % step == 0) & (place < source.shape[dim])
        return elementwise.where(is_new, source[(*i[:dim], place, *i[dim + 1 :])], x[i])

    return compute(x.shape, element)


@converts("select_scatter")
def _select_scatter(x: Tensor, source: Tensor, dim: int, index: int | Expr) -> Any:
    return _slice_scatter(x, movement.expand_dims(source, axis_of(x, dim)), dim, index, None, 1)


@converts("diagonal_scatter")
def _diagonal_scatter(x: Tensor, source: Tensor, offset: int, first: int, second: int) -> Any:
    row, column = axis_of(x, first), axis_of(x, second)

    def element(*i: Expr) -> Any:
        rest = [index for axis, index in enumerate(i) if axis not in (row, column)]
        new = as_dtype(source[(*rest, elementwise.minimum(i[row], i[column]))], x.dtype)
        return elementwise.where(i[column] - i[row] == offset, new, x[i])

    return x if _is_empty(source) else compute(x.shape, element)


@converts("index_select")
def _index_select(x: Tensor, dim: int, indices: Tensor) -> Tensor:
    return indexing.take(at_least_1d(x), strict_indices(at_least_1d(indices)), dim)


@converts("embedding")
def _embedding(table: Tensor, indices: Tensor, *_: object) -> Tensor:
    return indexing.take(table, strict_indices(indices), 0)


def _is_empty(x: Tensor) -> bool:
    return any(isinstance(size, int) and size == 0 for size in x.shape)


@converts("gather")
def _gather(x: Tensor, dim: int, indices: Tensor, _: bool) -> Tensor:
    if _is_empty(indices):
        return creation.zeros(indices.shape, x.dtype)
    return indexing.gather_elements(at_least_1d(x), strict_indices(at_least_1d(indices)), dim)


@converts("scatter")
def scatter(x: Tensor, dim: int, indices: Tensor, source: Tensor | float | Expr, how: str | None = None) -> Tensor:
    if _is_empty(indices):
        return x
    indices, source = strict_indices(at_least_1d(indices)), as_tensor(source, x.dtype)
    updates = source[tuple(map(slice, indices.shape))] if source.ndim else movement.broadcast_to(source, indices.shape)
    names = {"multiply": "mul", "prod": "mul", "sum": "add", "mean": "add", "amax": "max", "amin": "min"}
    return indexing.scatter_elements(at_least_1d(x), indices, updates, dim, reduction=names.get(str(how), how))


converts("scatter_add")(partial(scatter, how="add"))


def _index_key(indices: list[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if i is None else as_tensor(i, "bool") if i.dtype == "uint8" else i for i in indices)


@converts("index.Tensor _unsafe_index.Tensor")
def _index(x: Tensor, indices: list[Tensor | None]) -> Any:
    return x[_index_key(indices)]


def _spread(values: Tensor, shape: Sequence[Any]) -> Tensor:
    """PyTorch lets the values have more leading axes of size 1 than their places."""
    return movement.broadcast_to(values.reshape(values.shape[max(values.ndim - len(shape), 0) :]), shape)


def along_axis(indices: Tensor, dim: int, shape: Sequence[Any]) -> Tensor:
    """A vector of indices for whole slices, as one index for each of their elements."""
    return movement.broadcast_to(movement.expand_dims(indices, [i for i in range(len(shape)) if i != dim]), shape)


def _put_slices(x: Tensor, dim: int, indices: Tensor, values: Tensor, how: str | None) -> Tensor:
    shape = (*x.shape[:dim], count_of(indices), *x.shape[dim + 1 :])
    updates = _spread(values, (*x.shape[:dim], *indices.shape, *x.shape[dim + 1 :])).reshape(shape)
    return indexing.scatter_elements(x, along_axis(indices.flatten(), dim, shape), updates, dim, reduction=how)


@converts("index_put _unsafe_index_put")
def _index_put(x: Tensor, indices: list[Any], values: Tensor, accumulates: bool) -> Any:
    key, values = _index_key(indices), as_tensor(values, x.dtype)
    if len(key) == 1 and key[0].dtype == "bool" and values.ndim == 0:
        mask = movement.expand_dims(key[0], list(range(key[0].ndim, x.ndim)))
        return elementwise.where(mask, x + values if accumulates else values, x)
    how = "add" if accumulates else None
    *slices, last = key
    if isinstance(last, Tensor) and last.dtype != "bool" and all(isinstance(each, slice) for each in slices):
        return _put_slices(x, len(slices), last, values, how)
    places = creation.arange(count_of(x)).reshape(x.shape)[key]
    updates = _spread(values, places.shape)
    return indexing.scatter_elements(x.flatten(), places.flatten(), updates.flatten(), reduction=how).reshape(x.shape)


@converts("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    chosen = elementwise.where(mask, True, creation.zeros(x.shape, "bool"))
    # The first element of the padded source is for the places that are not chosen.
    places = scans.cumsum(chosen).reshape(chosen.shape) * chosen
    return elementwise.where(chosen, indexing.take(movement.pad(source.flatten(), (1, 0)), places), x)


converts("masked_select")(indexing.masked_select)


@converts("nonzero")
def _nonzero(x: Tensor) -> Any:
    return indexing.nonzero(at_least_1d(x)).T[:, : x.ndim]


@converts("nonzero_static")
def _nonzero_static(x: Tensor, count: int | Expr, fill: int) -> Tensor:
    found = _nonzero(x)
    return movement.pad(found, [(0, count - found.shape[0]), (0, 0)], constant_values=fill)


@converts("repeat_interleave.Tensor")
def _repeat_interleave(counts: Tensor, _: object) -> Tensor:
    return indexing.repeat(creation.arange(counts.shape[0]), counts)


@converts("resize")
def _resize(x: Tensor, shape: list[Any], _: object) -> Tensor:
    return movement.pad(x.flatten(), (0, math.prod(shape) - count_of(x))).reshape(shape)
