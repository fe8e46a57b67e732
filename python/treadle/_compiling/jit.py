"""Tracing Python functions."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from treadle import _dtypes
from treadle._compiling.captures import snapshot
from treadle._compiling.graphs import compile_graph
from treadle._compiling.options import Options
from treadle._error import Error
from treadle._graphs import sparse
from treadle._graphs.graph import Graph
from treadle._graphs.tensor import Tensor, input
from treadle._model import Model
from treadle._running.sparse_arrays import block_of, is_sparse


def _is_array(value: object) -> bool:
    return (
        isinstance(value, np.generic) or is_sparse(value) or (hasattr(value, "__dlpack__") and hasattr(value, "shape"))
    )


def _input_like(name: str, array: Any) -> Any:
    if is_sparse(array):
        return sparse.input(name, tuple(array.shape), array.dtype, block=block_of(array))
    return input(name, tuple(array.shape), array.dtype)


def _key(function: Callable[..., Any], argument: Any) -> Hashable:
    """Equal for arguments that trace alike."""
    if _is_array(argument):
        return _dtypes.dtype_name(argument.dtype), tuple(argument.shape), is_sparse(argument) and block_of(argument)
    try:
        hash(argument)
    except TypeError as error:
        raise Error(f"jit: an argument must be an array, or hashable: {error}") from None
    return snapshot(function, [argument])


def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Traces a function of tensors on its first call, and compiles it with `options`. Also a decorator.

    It is traced again for other dtypes or shapes, for other values or attributes of the arguments that are not arrays,
    and once a variable, global or array that it uses has changed. It may return a tensor, or a tuple, list or dict
    of them.
    """
    if function is None:
        return functools.partial(jit, **options)
    signature = inspect.signature(function)
    compiled: dict[Hashable, tuple[Model, object]] = {}
    captured: Hashable = None  # What the function could reach when all of those were last right.

    def trace(args: list[Any], keywords: list[str], names: list[str]) -> tuple[Model, object]:
        values = [_input_like(name, x) if _is_array(x) else x for name, x in zip(names, args, strict=True)]
        count = len(values) - len(keywords)
        result = function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))
        outputs = (
            result.values() if isinstance(result, Mapping) else result if isinstance(result, tuple | list) else [result]
        )
        graph = Graph([x for x in values if isinstance(x, Tensor | sparse.Tensor)], list(outputs))
        return compile_graph(graph, Options(**options)), result

    @functools.wraps(function)
    def run(*positional: object, **named: object) -> Any:
        nonlocal captured
        args = [*positional, *named.values()]
        if any(isinstance(x, Tensor | sparse.Tensor) for x in args):
            return function(*positional, **named)
        if snapshot(function, [function]) != captured:
            compiled.clear()
        key = (*named, *(_key(function, argument) for argument in args))
        known = compiled.get(key)
        if known is None:
            plain = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
            names = [plain[i] if i < len(plain) else f"args[{i}]" for i in range(len(positional))]
            known = compiled[key] = trace(args, list(named), [*names, *named])
            # What the function itself changes, such as a log, does not make its trace out of date.
            captured = snapshot(function, [function])
        model, shape = known
        results = list(
            model.run(dict(zip((i.name for i in model.inputs), filter(_is_array, args), strict=True))).values()
        )
        if model._callbacks:
            captured = snapshot(function, [function])
        if isinstance(shape, Mapping):
            return dict(zip(shape, results, strict=True))
        return results if isinstance(shape, list) else tuple(results) if isinstance(shape, tuple) else results[0]

    return run
