"""Calls from generated code."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Sequence
from typing import TypeAlias

from treadle import _dtypes
from treadle._dtypes import DTypeLike
from treadle._error import Error, as_integer, as_path
from treadle._graphs.expr import VARIES, Expr, Scalar, natives, to_expr, wrap
from treadle._graphs.tensor import Tensor
from treadle._graphs.view import View
from treadle._native import native

_CALLBACK, _NATIVE, _INTRINSIC = range(3)


class CFunction:
    """A function in a shared library, which generated code calls directly. Nothing checks its C signature."""

    __module__ = "treadle"

    def __init__(self, library: str | os.PathLike[str], name: str) -> None:
        path = os.fsdecode(as_path(library))
        self._library = os.path.abspath(path) if "/" in path or os.path.exists(path) else path
        self._name = str(name)
        try:
            ctypes.CDLL(self._library)[self._name]
        except (OSError, AttributeError) as error:
            raise Error(f'cannot load the C function "{name}": {error}') from None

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


def call(function: Function, *args: Scalar, dtype: DTypeLike | None = None) -> Expr:
    """An expression that calls a Python callable, a name given to `td.register`, a `CFunction` or an `LLVMIntrinsic`.

    The call is an effect: it runs once each time the expression is reached, in loop order unless a schedule says
    otherwise. Its value is the result as `dtype` (`None` counts as 0), or with no `dtype`, 0.

    Python gets a scalar as a number, and a tensor or view as a NumPy array. C gets a view's `pointer`.
    """
    is_python = not isinstance(function, CFunction | LLVMIntrinsic)
    exprs = []
    for arg in args:
        view = arg._view() if isinstance(arg, Tensor) else arg
        exprs.append(
            view._as_argument()
            if isinstance(view, View)
            else to_expr(arg, "float64" if is_python and type(arg) is float else None)
        )
        if isinstance(view, View) and not is_python:
            raise Error("call: C takes a view as its .pointer, with its .strides if it needs them")
        if is_python and (exprs[-1].dtype == "pointer" or exprs[-1]._expr.lanes > 1):
            raise Error("call: Python takes scalars and views, not pointers or vectors")
    lanes = function._lanes if isinstance(function, LLVMIntrinsic) and dtype is not None else 1
    callee = callee_of(function, dtype is not None)
    return wrap(
        native.call(callee, "int32" if dtype is None else _dtypes.dtype_name(dtype), natives(exprs), lanes),
        exprs,
        [VARIES],
    )
