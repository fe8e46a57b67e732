"""Python functions that generated code calls."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

from treadle._error import Error, quoted
from treadle._running.arrays import numpy_dtype
from treadle._running.hooks import run_hook

F = TypeVar("F", bound=Callable[..., Any])

_functions: dict[str, Callable[..., Any]] = {}


@overload
def register(name: str) -> Callable[[F], F]: ...
@overload
def register(name: str, function: F) -> F: ...
def register(name: str, function: Callable[..., Any] | None = None) -> Any:
    """Names a function for `td.call`; also a decorator. A model that calls only named functions can be saved."""
    if not isinstance(name, str) or not (function is None or callable(function)):
        raise Error(f"register takes a name and a function, but got {name!r} and {function!r}")
    if function is None:
        return lambda function: register(name, function)
    _functions[name] = function
    return function


def _to_argument(value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    bits, dtype, is_writable, is_scalar = value
    array = bits.view(numpy_dtype(dtype))
    array.flags.writeable = is_writable
    return array[()] if is_scalar else array


def callback(name: str, function: Callable[..., Any] | None, hooked: str) -> Callable[[list[Any]], Any]:
    """What the runtime calls: `function`, or else whatever is registered as `name` at the time.

    For a hook, `hooked` names its tensor.
    """
    if function is None and name not in _functions:
        raise Error(f'the model calls "{name}", which td.register has not named; the names are {quoted(_functions)}')

    def call(values: list[Any]) -> Any:
        current, arguments = _functions[name] if function is None else function, map(_to_argument, values)
        return run_hook(current, hooked, *arguments) if hooked else current(*arguments)

    return call
