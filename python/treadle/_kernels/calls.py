"""Calls from generated code."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Sequence
from typing import TypeAlias

from treadle import _dtypes
from treadle._dtypes import DTypeLike
from treadle._error import Error, as_integer, as_path
from treadle._graphs.expr import VARIES, Expr, Scalar, is_number, natives, to_expr, wrap
from treadle._graphs.tensor import Tensor
from treadle._graphs.view import View
from treadle._native import native

_CALLBACK, _NATIVE, _INTRINSIC = range(3)


def _parameter_dtype(dtype: DTypeLike) -> str:
    return "pointer" if isinstance(dtype, str) and dtype == "pointer" else _dtypes.dtype_name(dtype)


class CFunction:
    """A function in a shared library, which generated code calls directly.

    `args` declares the dtype of each parameter, or "pointer", and `result` the dtype that it returns. Calls then
    convert to and from those. Without them, each value goes as the dtype that it has. Nothing checks the C signature.
    """

    __module__ = "treadle"

    def __init__(
        self,
        library: str | os.PathLike[str],
        name: str,
        *,
        args: Sequence[DTypeLike] | None = None,
        result: DTypeLike | None = None,
    ) -> None:
        if isinstance(args, str) or not (args is None or isinstance(args, Sequence)):
            raise Error(f'the args of a CFunction are a list of dtypes, such as ["float64"], not {args!r}')
        self._args = None if args is None else list(map(_parameter_dtype, args))
        self._result = None if result is None else _dtypes.dtype_name(result)
        path = os.fsdecode(as_path(library))
        self._library = os.path.abspath(path) if "/" in path or os.path.exists(path) else path
        self._name = str(name)
        try:
            ctypes.CDLL(self._library)[self._name]
        except (OSError, AttributeError) as error:
            raise Error(f'cannot load the C function "{name}": {error}') from None

    def _convert(self, args: Sequence[Scalar]) -> list[Expr]:
        if self._args is not None and len(args) != len(self._args):
            raise Error(f'call: "{self._name}" is declared with {len(self._args)} arguments, but got {len(args)}')
        exprs = []
        for number, arg in enumerate(args):
            place, declared = f'call: argument {number} of "{self._name}"', self._args[number] if self._args else None
            if declared is None and _is_python_float(arg):
                raise Error(
                    f"{place} is the Python float {arg}, which could be C's float or its double; declare the types, "
                    f'as in CFunction(..., args=["float64"], result="float64"), or pass np.float32({arg})'
                )
            is_pointer = isinstance(arg, Expr) and arg.dtype == "pointer"
            if declared is not None and is_pointer != (declared == "pointer"):
                raise Error(f"{place} is declared as {declared}, but is {'a' if is_pointer else 'no'} pointer")
            exprs.append(to_expr(arg, declared))
        return exprs

    def __repr__(self) -> str:
        return f"CFunction({self._library!r}, {self._name!r})"


class LLVMIntrinsic:
    """One of LLVM's intrinsics, by its full name.

    `lanes` is the length of its result. `features` names what it needs of the CPU beyond the target, as "avx512vnni".
    """

    __module__ = "treadle"

    def __init__(self, name: str, *, lanes: int = 1, features: Sequence[str] = ()) -> None:
        self._name = str(name)
        self._lanes = as_integer(lanes, "lanes")
        self._features = [features] if isinstance(features, str) else [str(feature) for feature in features]
        if not self._name.startswith("llvm.") or not 1 <= self._lanes <= 1024:
            raise Error(
                f'an intrinsic has a name that starts with "llvm." and 1 to 1024 lanes, not {name!r} and {lanes}'
            )


Function: TypeAlias = Callable[..., object] | str | CFunction | LLVMIntrinsic


def callee_of(function: Function, returns_value: bool) -> native.Callee:
    if isinstance(function, CFunction):
        return native.callee(_NATIVE, function._name, function._library, [], None, returns_value)
    if isinstance(function, LLVMIntrinsic):
        return native.callee(_INTRINSIC, function._name, "", function._features, None, returns_value)
    if isinstance(function, str):
        return native.callee(_CALLBACK, function, "", [], None, returns_value)
    if not callable(function):
        raise Error(f"cannot call {function!r}; give a callable, a registered name, a CFunction or an LLVMIntrinsic")
    return native.callee(
        _CALLBACK, getattr(function, "__name__", type(function).__name__), "", [], function, returns_value
    )


def _is_python_float(value: object) -> bool:
    return is_number(value) and isinstance(value, float)


def _for_python(arg: Scalar, view: object) -> Expr:
    expr = view._as_argument() if isinstance(view, View) else to_expr(arg, "float64" if _is_python_float(arg) else None)
    if expr.dtype == "pointer" or expr._expr.lanes > 1:
        raise Error("call: Python takes scalars and views, not pointers or vectors")
    return expr


def call(function: Function, *args: Scalar, dtype: DTypeLike | None = None) -> Expr:
    """An expression that calls a Python callable, a name given to `td.register`, a `CFunction` or an `LLVMIntrinsic`.

    The call is an effect: it runs once each time the expression is reached, in loop order unless a schedule says
    otherwise. Its value is the result as `dtype` (`None` counts as 0), or with no `dtype`, what a
    `CFunction` declares, or else 0.

    Python gets a scalar as a number, and a tensor or view as a NumPy array. C gets a view's `pointer`.
    """
    views = [arg._view() if isinstance(arg, Tensor) else arg for arg in args]
    if not isinstance(function, CFunction | LLVMIntrinsic):
        exprs = [_for_python(arg, view) for arg, view in zip(args, views, strict=True)]
    elif any(isinstance(view, View) for view in views):
        raise Error("call: C takes a view as its .pointer, with its .strides if it needs them")
    else:
        exprs = function._convert(args) if isinstance(function, CFunction) else [to_expr(arg) for arg in args]
    wanted = None if dtype is None else _dtypes.dtype_name(dtype)
    returned = (function._result if isinstance(function, CFunction) else None) or wanted
    lanes = function._lanes if isinstance(function, LLVMIntrinsic) and returned else 1
    made = native.call(callee_of(function, returned is not None), returned or "int32", natives(exprs), lanes)
    return to_expr(wrap(made, exprs, [VARIES]), wanted)
