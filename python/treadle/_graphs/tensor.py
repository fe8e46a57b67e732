"""Tensors of a graph that is being built."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike

from treadle import _dtypes
from treadle._dtypes import DTypeLike
from treadle._error import Error
from treadle._graphs.attributes import encode_attributes
from treadle._graphs.expr import VARIES, Expr, Shape, Size, from_size, in_kernel, natives, to_shape
from treadle._graphs.methods import Operators, call_method
from treadle._graphs.step import Step, open_step
from treadle._graphs.view import View
from treadle._native import native
from treadle._running.arrays import numpy_dtype, to_input, torch_to_numpy
from treadle._running.devices import is_torch
from treadle._running.sparse_arrays import is_sparse


class Tensor(Operators):
    """A value with a dtype and a shape, but no contents yet. It comes from `td.input`, `td.constant` or an op."""

    __module__ = "treadle"

    def __init__(self, value: native.Value, step: Step, name: str | None = None) -> None:
        """Private."""
        self._value = value
        self._step = step
        self._name = name
        self._is_input = step.input is not None

    @property
    def name(self) -> str:
        """The name by which schedules and hooks find it. `named` gives it another."""
        return self._name or str(self._value.buffer.name)

    @property
    def dtype(self) -> str:
        """The name of its element type, such as "float32"."""
        return str(self._value.buffer.dtype)

    @property
    def shape(self) -> tuple[Any, ...]:
        """Each dimension is an int, or a symbolic expression."""
        return tuple(from_size(size, [self._step]) for size in self._value.buffer.shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._value.buffer.shape)

    @property
    def T(self) -> Tensor:
        """The tensor with its axes reversed."""
        return self.transpose()

    def named(self, name: str) -> Tensor:
        """The same tensor, under the name by which schedules and hooks find it."""
        step = self._edit("renamed")
        step.rename = (self._value, str(name))
        return Tensor(self._value, step, str(name))

    def with_attrs(self, **attributes: object) -> Tensor:
        """The same tensor, with attributes on the op that computes it, for schedules and passes to read."""
        step = self._edit("given attributes")
        step.tag = (self._value, encode_attributes(attributes))
        return Tensor(self._value, step, self._name)

    def reshape(self, *shape: Shape) -> Tensor:
        """As `td.reshape`. The dimensions may be one tuple, or separate arguments."""
        return self._apply("reshape", shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Axes) -> Tensor:
        """As `td.transpose`. The axes may be one tuple, or separate arguments."""
        return self._apply("transpose", (axes[0] if len(axes) == 1 else axes) or None)

    def flatten(self) -> Tensor:
        """All the elements as a vector, as `td.flatten` gives them."""
        return self._apply("flatten")

    def sum(self, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
        """The sum over axes, as `td.sum` gives it."""
        return self._apply("sum", axis, keepdims=keepdims)

    def mean(self, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
        """The mean over axes, as `td.mean` gives it."""
        return self._apply("mean", axis, keepdims=keepdims)

    def max(self, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
        """The greatest element over axes, as `td.max` gives it."""
        return self._apply("max", axis, keepdims=keepdims)

    def min(self, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
        """The least element over axes, as `td.min` gives it."""
        return self._apply("min", axis, keepdims=keepdims)

    def __matmul__(self, other: object) -> Tensor:
        return self._apply("matmul", other)

    def __rmatmul__(self, other: object) -> Tensor:
        return to_tensor(other) @ self

    def __getitem__(self, key: object) -> Any:
        """As in NumPy. Inside a kernel's definition, it gives an element or a view."""
        items = key if isinstance(key, tuple) else (key,)
        if in_kernel() or any(isinstance(item, Expr) and VARIES in item._sources for item in items):
            return self._view()[key]
        return call_method("index", self, key)

    def __len__(self) -> int:
        if self.ndim == 0 or not isinstance(self.shape[0], int):
            raise Error(f"{self!r} has no fixed first dimension for Python to count or unpack; use its shape")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        raise Error(f"{self!r} has no value until the model runs, so Python cannot branch on it; use td.where")

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"

    def _apply(self, op: str, *args: object, **options: object) -> Tensor:
        result: Tensor = call_method(op, self, *args, **options)
        return result

    def _edit(self, verb: str) -> Step:
        if self._is_input:
            raise Error(f'the input "{self.name}" cannot be {verb}: no op computes it')
        return Step([self._step])

    def _view(self) -> View:
        return View(self._value.buffer, [self._step, Read(self._value)])

    def _as_element(self) -> Expr:
        return self._view()._as_element()


TensorLike: TypeAlias = "Tensor | Expr | ArrayLike"
Axes: TypeAlias = "int | Sequence[int]"


class Read:
    """Among an expression's sources: a value that it reads."""

    def __init__(self, value: native.Value) -> None:
        self.value = value


def input(name: str, shape: Size | Sequence[Size | None] | None, dtype: DTypeLike = "float32") -> Tensor:
    """An input of a graph. A dimension is an int, or the name of a symbol, which stands for one size in each call."""
    if not isinstance(name, str) or not name:
        raise Error(f"an input needs a name, not {name!r}")
    with open_step("input", name):
        given = shape if isinstance(shape, tuple | list) else [shape]
        sizes = to_shape([f"{name}.{axis}" if size is None else size for axis, size in enumerate(given)])
        if any(size.op != "var" and not (size.op == "const" and size._expr.value >= 0) for size in sizes):
            raise Error(f"each dimension must be a size or a symbol, but the shape is {tuple(sizes)}")
        buffer = native.buffer(name, _dtypes.dtype_name(dtype), natives(sizes))
    step = Step()
    step.input = native.Value(buffer)
    return Tensor(step.input, step, name)


def constant(value: ArrayLike, dtype: DTypeLike | None = None, *, name: str = "constant") -> Tensor:
    """A copy of an array, compiled into the model. Python floats become float32."""
    with open_step("constant") as step:
        if is_torch(value):
            value = torch_to_numpy(value)
        try:
            array = np.asarray(value)
            default = (
                "float32"
                if array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic)
                else array.dtype
            )
            array = array.astype(numpy_dtype(_dtypes.dtype_name(default if dtype is None else dtype)), copy=False)
        except (TypeError, ValueError) as error:
            raise Error(str(error)) from None
        return Tensor(step.builder.constant(to_input(array, array.dtype, name), name), step)


def to_tensor(value: object) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if is_sparse(value):
        raise Error(
            "a sparse tensor can only be multiplied (@) or convolved with; for anything else, use its to_dense()"
        )
    if not isinstance(value, Expr):
        return constant(cast("ArrayLike", value))
    with open_step("full") as step:
        (scalar,) = use_exprs(step, [value])
        return Tensor(cast("native.Value", step.builder.call_op("full", [[], scalar])), step)


def use(step: Step, tensor: object) -> native.Value:
    """The native value of an operand, which `step` now depends on. `None` is an absent operand."""
    if tensor is None:
        return native.Value()
    operand = to_tensor(tensor)
    step.depend_on([operand._step])
    return step.builder.remember(operand._value)


def use_exprs(step: Step, exprs: list[Expr]) -> list[native.Expr]:
    for expr in exprs:
        use_sources(step, expr._sources)
    return natives(exprs)


def use_sources(step: Step, sources: Iterable[object]) -> None:
    step.depend_on(sources)
    for source in sources:
        if isinstance(source, Read):
            step.builder.remember(source.value)
