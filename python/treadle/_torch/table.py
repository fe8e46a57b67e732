"""The table of converters, and what they share.

A converter takes an op's arguments in the order of its schema. A tensor is a `td.Tensor`, and a symbolic size an
expression. Its results are then converted to the dtypes that PyTorch gives them.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from treadle import _dtypes, _math, _ops
from treadle._error import Error
from treadle._expr import Expr, apply, is_number, to_expr, to_index, wrap
from treadle._native import native
from treadle._step import open_step
from treadle._tensor import Tensor, use, use_exprs

if TYPE_CHECKING:
    from treadle._torch.convert import Conversion

Converter = Callable[..., Any]

CONVERTERS: dict[str, Converter] = {}  # By "aten.add", or "aten.div.Tensor_mode" for one overload.
current_node: ContextVar[Any] = ContextVar("current_node")
current_conversion: ContextVar["Conversion"] = ContextVar("current_conversion")


def converts(names: str) -> Callable[[Converter], Converter]:
    """`names` has spaces between them. One with no namespace is ATen's."""

    def register(function: Converter) -> Converter:
        for name in names.split():
            CONVERTERS[name if name.startswith(("prims.", "torchvision.")) else f"aten.{name}"] = function
        return function

    return register


def result_dtype() -> str:
    """Of the first result of the op that is being converted."""
    example = current_node.get().meta["val"]
    return _dtypes.dtype_name((example[0] if isinstance(example, tuple | list) else example).dtype)


def number(x: Any) -> Expr:
    """Python's floats are float64."""
    return to_expr(x, "float64" if isinstance(x, float) else None)


def as_dtype(x: Any, dtype: str) -> Expr:
    """An integer that does not fit wraps, as in PyTorch."""
    return to_expr(number(x) if is_number(x) else x, dtype)


def as_tensor(x: Any, dtype: str) -> Tensor:
    result: Tensor = _math.astype(x, dtype) if isinstance(x, Tensor) else _ops.full((), as_dtype(x, dtype))
    return result


def widened(x: Any) -> Tensor:
    """In the dtype that the op's result is computed in."""
    return as_tensor(x, _dtypes.accumulator(result_dtype()))


def elementwise(function: Callable[..., Any], *operands: Any, dtype: str | None = None) -> Tensor:
    """`function` gets an element of each operand in `dtype`: by default that of the result, with halves widened."""
    working = dtype or _dtypes.accumulator(result_dtype())
    if not any(isinstance(x, Tensor) for x in operands):
        operands = (as_tensor(operands[0], working), *operands[1:])
    name = str(current_node.get().target).split(".")[1]
    result: Tensor = _math._map(name, list(operands), lambda xs: to_expr(function(*(as_dtype(x, working) for x in xs))))
    return result


def choose(condition: Any, a: Any, b: Any) -> Expr:
    """Between two expressions, or an expression and a number."""
    dtype = (a if isinstance(a, Expr) else b).dtype
    return apply("select", condition, as_dtype(a, dtype), as_dtype(b, dtype))


def onnx_op(op: str, *inputs: Any, **attributes: Any) -> Any:
    """One of ONNX's ops. A list among the inputs is a vector of sizes."""
    with open_step(op) as step:

        def operand(x: Any) -> Any:
            return (
                step.builder.from_sizes(use_exprs(step, [*map(to_index, x)])) if isinstance(x, list) else use(step, x)
            )

        given = {name: int(value) if isinstance(value, bool) else value for name, value in attributes.items()}
        return Tensor(native.apply_onnx(step.builder, op, [operand(x) for x in inputs], given), step)


def require(condition: Any, message: str) -> None:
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

    return elementwise(check, indices, dtype="int64")


def axis_of(x: Tensor, dim: int) -> int:
    return dim % max(x.ndim, 1)


def at_least_1d(x: Tensor) -> Tensor:
    """PyTorch lets a scalar have an axis 0. The result gets its own shape back afterwards."""
    return x if x.ndim else x.reshape(1)


def along(dim: int, item: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * dim, item)


def fixed(values: Sequence[Any], what: str) -> list[int]:
    if not all(isinstance(value, int) for value in values):
        raise Error(f"{what} must be fixed, not {list(values)}")
    return list(values)
