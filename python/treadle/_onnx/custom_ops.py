"""Importers for users' own ONNX ops."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, overload

from treadle._error import Error
from treadle._graphs.step import Step, needed_steps
from treadle._graphs.tensor import Tensor, to_tensor
from treadle._native import native
from treadle._running.arrays import numpy_dtype

F = TypeVar("F", bound=Callable[..., Any])

_importers: dict[str, Callable[..., Any]] = {}


@overload
def register_onnx_op(op: str, *, domain: str = "") -> Callable[[F], F]: ...
@overload
def register_onnx_op(op: str, function: F, *, domain: str = "") -> F: ...
def register_onnx_op(op: str, function: Callable[..., Any] | None = None, *, domain: str = "") -> Any:
    """Defines an ONNX op in terms of Treadle's; also a decorator. It replaces a built-in op of that name.

    `function` gets a tensor for each input, `None` for one that is left out, and the attributes by name. It returns a
    tensor, or a tuple of them.
    """
    if not isinstance(op, str) or not isinstance(domain, str) or not (function is None or callable(function)):
        raise Error(f"register_onnx_op takes an op's name and a function, but got {op!r} and {function!r}")
    if function is None:
        return partial(register_onnx_op, op, domain=domain)
    _importers[op if domain in ("", "ai.onnx") else f"{domain}.{op}"] = function
    return function


def _attribute(value: Any) -> Any:
    return value[0].view(numpy_dtype(value[1])) if isinstance(value, tuple) else value


def _import(
    op: str, function: Callable[..., Any], values: list[native.Value], attributes: dict[str, Any], count: int, node: str
) -> tuple[list[native.Graph], list[native.Value]]:
    root, importer = Step(), f'node "{node}": the importer for {op}'
    inputs = [Tensor(value, root) if value else None for value in values]
    try:
        returned = function(*inputs, **{name: _attribute(value) for name, value in attributes.items()})
        results = [to_tensor(x) for x in (returned if isinstance(returned, tuple | list) else [returned])]
    except Exception as error:
        raise Error(f"{importer} raised {type(error).__name__}: {error}") from error
    if len(results) < count:
        raise Error(f"{importer} gave {len(results)} result(s), but the node has {count} outputs")
    return [step.fragment for step in needed_steps(x._step for x in results) if step.fragment], [
        x._value for x in results
    ]


def importers_for(source: native.OnnxSource) -> dict[str, Callable[..., object]]:
    """Empty unless the model has one of the ops."""
    if not _importers or not source.uses(list(_importers)):
        return {}
    return {op: partial(_import, op, function) for op, function in _importers.items()}
