"""The operators and methods of tensors and expressions.

Each calls an op, and the ops are built on those classes. So that imports run one way, the ops register here.
"""

from collections.abc import Callable
from typing import Any

_functions: dict[str, Callable[..., Any]] = {}


def register_methods(*functions: Callable[..., Any]) -> None:
    _functions.update((function.__name__, function) for function in functions)


def call_method(name: str, *args: object, **options: object) -> Any:
    return _functions[name](*args, **options)


def _operator(name: str, *, swapped: bool = False) -> Callable[..., Any]:
    def method(*operands: object) -> Any:
        return call_method(name, *(reversed(operands) if swapped else operands))

    return method


def _both_ways(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(name), _operator(name, swapped=True)


class Operators:
    __array_ufunc__ = None  # Makes NumPy leave `array + tensor` to these.

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__, __rmul__ = _both_ways("multiply")
    __truediv__, __rtruediv__ = _both_ways("divide")
    __floordiv__, __rfloordiv__ = _both_ways("floor_divide")
    __mod__, __rmod__ = _both_ways("remainder")
    __pow__, __rpow__ = _both_ways("power")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lshift__, __rlshift__ = _both_ways("left_shift")
    __rshift__, __rrshift__ = _both_ways("right_shift")
    __lt__, __gt__ = _both_ways("less")
    __le__, __ge__ = _both_ways("less_equal")
    __eq__ = _operator("equal")
    __ne__ = _operator("not_equal")
    __neg__ = _operator("negative")
    __abs__ = _operator("abs")
    __invert__ = _operator("invert")
    __hash__ = object.__hash__

    def astype(self, dtype: object) -> Any:
        """Converts to `dtype`, as `td.astype` does."""
        return call_method("astype", self, dtype)
