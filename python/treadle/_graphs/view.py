"""Buffers and parts of them, as kernels see them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from treadle._error import Error, as_integer
from treadle._graphs.expr import VARIES, Expr, Scalar, apply, from_size, natives, to_expr, to_index, wrap
from treadle._graphs.recording import emit_native
from treadle._native import native


def expand_ellipsis(key: object, rank: int) -> list[Any]:
    """An entry for each axis, and the `None`s among them."""
    items = list(key) if isinstance(key, tuple) else [key]
    missing = rank - sum(item is not None and item is not Ellipsis for item in items)
    places = [i for i, item in enumerate(items) if item is Ellipsis] or [len(items)]
    if missing < 0 or len(places) > 1:
        raise Error(
            f"{rank - missing} indices are too many for {rank} dimensions" if missing < 0 else "only one ... is allowed"
        )
    items[places[0] : places[0] + 1] = [slice(None)] * missing
    return items


class View:
    """A buffer, or a box within one. Index it for an element, slice it for a smaller view, or pass it to `td.call`."""

    __module__ = "treadle.ir"

    def __init__(self, buffer: native.Buffer, sources: Iterable[object] = (), *, is_writable: bool = False) -> None:
        """Private."""
        self._buffer = buffer
        self._sources = frozenset(sources)
        self._is_writable = is_writable
        self._starts = [to_index(0) for _ in buffer.shape]
        self._sizes = {axis: wrap(size) for axis, size in enumerate(buffer.shape)}  # Of the axes that are left.

    @property
    def name(self) -> str:
        """The name of the buffer."""
        return str(self._buffer.name)

    @property
    def dtype(self) -> str:
        """The name of the buffer's element type."""
        return str(self._buffer.dtype)

    @property
    def shape(self) -> tuple[Any, ...]:
        """The size of each axis that has not been indexed away: an int, or a symbolic expression."""
        return tuple(from_size(size._expr.simplified(), self._sources | size._sources) for size in self._sizes.values())

    @property
    def strides(self) -> tuple[Any, ...]:
        """In elements. A tensor that a call reads is row-major."""
        return tuple(from_size(self._buffer.strides[axis], self._sources - {VARIES}) for axis in self._sizes)

    @property
    def pointer(self) -> Expr:
        """The address of the first element, for a C function or an LLVM intrinsic."""
        return wrap(native.address(self._buffer, natives(self._starts)), self._starts, self._sources | {VARIES})

    def load(self) -> Expr:
        """A one-dimensional view of fixed size along the buffer's last axis, as a vector."""
        return self._element(self._lane_indices())

    def store(self, vector: Scalar) -> None:
        """Writes a vector to the elements that `load` would read. A scalar is written to each of them."""
        indices = self._lane_indices()
        value = to_expr(vector, self.dtype)
        self._assign(
            indices, wrap(native.broadcast(value._expr, self.shape[0]), [value]) if value._expr.lanes == 1 else value
        )

    def __getitem__(self, key: object) -> Any:
        part = self._narrow(key)
        return part if part._sizes else self._element(part._starts)

    def __setitem__(self, key: object, value: Scalar) -> None:
        part = self._narrow(key)
        if part._sizes:
            raise Error(f'a store to "{self.name}" needs an index for each axis')
        self._assign(part._starts, to_expr(value, self.dtype))

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"

    def _as_element(self) -> Expr:
        if self._sizes:
            raise Error(f'expected one element, but "{self.name}" has {len(self._sizes)} axes left to index')
        return self._element(self._starts)

    def _as_argument(self) -> Expr:
        sizes = [self._sizes.get(axis, to_index(-1)) for axis in range(len(self._starts))]
        argument = native.view_argument(self._buffer, natives(self._starts), natives(sizes), self._is_writable)
        return wrap(argument, [*self._starts, *sizes], self._sources | {VARIES})

    def _element(self, indices: list[Expr]) -> Expr:
        return wrap(native.load(self._buffer, natives(indices)), indices, self._sources | {VARIES})

    def _assign(self, indices: list[Expr], value: Expr) -> None:
        emit_native(native.store(self._buffer, natives(indices), value._expr), [*indices, value])

    def _lane_indices(self) -> list[Expr]:
        if (
            list(self._sizes) != [len(self._starts) - 1]
            or not isinstance(self.shape[0], int)
            or not 1 < self.shape[0] <= 1024
        ):
            raise Error(f"a vector is a fixed run along a buffer's last axis, which {self!r} is not")
        *outer, last = self._starts
        return [*outer, wrap(native.ramp(last._expr, to_index(1)._expr, self.shape[0]), [last])]

    def _narrow(self, key: object) -> View:
        part = View(self._buffer, self._sources, is_writable=self._is_writable)
        part._starts, part._sizes = list(self._starts), {}
        items = expand_ellipsis(key, len(self._sizes))
        if any(item is None for item in items):
            raise Error("a view cannot gain an axis")
        for (axis, size), item in zip(self._sizes.items(), items, strict=True):

            def position(index: Scalar, size: Expr = size) -> Expr:
                return apply("+", size, to_index(index)) if isinstance(index, int) and index < 0 else to_index(index)

            if isinstance(item, slice):
                if item.step is not None and as_integer(item.step, "a step") != 1:
                    raise Error("a view cannot have a step")
                first = position(0 if item.start is None else item.start)
                part._sizes[axis] = apply("-", size if item.stop is None else position(item.stop), first)
                if isinstance(length := from_size(part._sizes[axis]._expr.simplified()), int) and length < 0:
                    raise Error(f'a view of "{self.name}" ends before it starts on axis {axis}')
            else:
                first = position(item)
            part._starts[axis] = apply("+", self._starts[axis], first)
        return part


class Load(Expr, op="load"):
    """An expression that reads a buffer. Indexing a tensor or a view makes one."""

    __module__ = "treadle.ir"

    @property
    def buffer(self) -> View:
        """A view of the whole buffer that it reads."""
        return View(self._expr.buffer, self._sources)

    @property
    def indices(self) -> tuple[Expr, ...]:
        """The index on each axis of the buffer."""
        return self.args
