"""The table of converters, and what they share.

A converter takes an op's arguments in the order of its schema. A tensor is a `td.Tensor`, and a symbolic size an
expression. Its results are then converted to the dtypes that PyTorch gives them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

import sympy
import torch
from torch.fx import GraphModule, Node

from treadle import _dtypes
from treadle._error import Error
from treadle._graphs.expr import Expr, Scalar, apply, is_number, to_expr, wrap
from treadle._graphs.step import Step, open_step
from treadle._graphs.tensor import Tensor, use, use_exprs
from treadle._native import native
from treadle._ops import creation, elementwise


class Conversion(Protocol):
    """What a converter may ask of the conversion that calls it."""

    values: dict[Node, Any]

    def size(self, size: int | torch.SymInt) -> Any: ...

    def describe(self, expression: sympy.Basic) -> str: ...

    def run(self, module: GraphModule, arguments: Sequence[Any]) -> list[Any]: ...

    def run_traced(self, function: Callable[..., Any], examples: list[Any], arguments: list[Any]) -> list[Any]: ...

    def own_checks(self) -> AbstractContextManager[list[Step]]: ...


Converter = Callable[..., Any]

CONVERTERS: dict[str, Converter] = {}  # By "aten.add", or "aten.div.Tensor_mode" for one overload.
COMPLEX_CONVERTERS: dict[str, Converter] = {}  # For an op with a complex operand or result.
RANDOM_CONVERTERS: dict[str, Converter] = {}
current_node: ContextVar[Node] = ContextVar("current_node")
current_conversion: ContextVar[Conversion] = ContextVar("current_conversion")
_NAMESPACES = ("higher_order.", "prims.", "quantized_decomposed.", "torchvision.", "transformers.", "treadle.")
AnyConverter = TypeVar("AnyConverter", bound=Converter)


def converts(names: str, table: dict[str, Converter] = CONVERTERS) -> Callable[[AnyConverter], AnyConverter]:
    """`names` has spaces between them. One with no namespace is ATen's."""

    def register(function: AnyConverter) -> AnyConverter:
        for name in names.split():
            table[name if name.startswith(_NAMESPACES) else f"aten.{name}"] = function
        return function

    return register


def look_up(name: str, table: dict[str, Converter] = CONVERTERS) -> Any:
    """The converter of an overload, or else the one for all of its op's. `None` if there is neither."""
    return table.get(name) or table.get(name.rpartition(".")[0])


def result_dtype() -> str:
    """Of the first result of the op that is being converted. Of a complex one, that of its parts."""
    example = current_node.get().meta["val"]
    return _dtypes.dtype_name((example[0] if isinstance(example, tuple | list) else example).dtype.to_real())


def is_float8(dtype: torch.dtype) -> bool:
    """Such a weight, and any view of it, is held as bfloat16, which has all its values."""
    return bool(dtype.is_floating_point and dtype.itemsize == 1)


def number(x: float | Expr) -> Expr:
    """Python's floats are float64."""
    return to_expr(x, "float64" if isinstance(x, float) else None)


def as_dtype(x: Scalar, dtype: str) -> Expr:
    """An integer that does not fit wraps, as in PyTorch."""
    return to_expr(number(x) if isinstance(x, float) else to_expr(x) if is_number(x) else x, dtype)


def as_tensor(x: Tensor | float | Expr, dtype: str) -> Tensor:
    result: Tensor = elementwise.astype(x, dtype) if isinstance(x, Tensor) else creation.full((), as_dtype(x, dtype))
    return result


def widened(x: Tensor | float | Expr) -> Tensor:
    """In the dtype that the op's result is computed in."""
    return as_tensor(x, _dtypes.accumulator(result_dtype()))


def map_elements(function: Callable[..., Any], *operands: Tensor | float | Expr, dtype: str | None = None) -> Tensor:
    """`function` gets an element of each operand in `dtype`: by default that of the result, with halves widened."""
    working = dtype or _dtypes.accumulator(result_dtype())
    if not any(isinstance(x, Tensor) for x in operands):
        operands = (as_tensor(operands[0], working), *operands[1:])
    name = str(current_node.get().target).split(".")[1]
    result: Tensor = elementwise.map_operands(
        name, list(operands), lambda xs: to_expr(function(*(as_dtype(x, working) for x in xs)))
    )
    return result


def choose(condition: Expr, a: float | Expr, b: float | Expr) -> Expr:
    """Between two expressions, or an expression and a number."""
    dtype = next(side.dtype for side in (a, b) if isinstance(side, Expr))
    return apply("select", condition, as_dtype(a, dtype), as_dtype(b, dtype))


def require(condition: bool | Expr, message: str) -> None:
    """Checks a condition on sizes, now or when the model runs."""
    with open_step("require") as step:
        step.builder.require(use_exprs(step, [to_expr(condition)])[0], message)


def element_of(x: Tensor) -> Expr:
    """The value of a tensor of one element, for the host program to compute with."""
    with open_step("item") as step:
        return wrap(step.builder.element(use(step, x.reshape(())), 0), sources=[step])


def strict_indices(indices: Tensor) -> Tensor:
    """For an op in which a negative index does not count from the end."""

    def check(i: Expr) -> Expr:
        return wrap(native.checked((i >= 0)._expr, i._expr, f"{current_node.get().target}: an index is negative"), [i])

    return map_elements(check, indices, dtype="int64")


def axis_of(x: Tensor, dim: int) -> int:
    return dim % max(x.ndim, 1)


def at_least_1d(x: Tensor) -> Tensor:
    """PyTorch lets a scalar have an axis 0. The result gets its own shape back afterwards."""
    return x if x.ndim else x.reshape(1)


def along(dim: int, item: object) -> tuple[Any, ...]:
    return (*[slice(None)] * dim, item)


def fixed(values: Sequence[Any], what: str) -> list[int]:
    if not all(isinstance(value, int) for value in values):
        raise Error(f"{what} must be fixed, not {list(values)}")
    return list(values)
