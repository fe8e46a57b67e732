"""From a graph of ATen ops to Treadle's tensors."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from treadle import _dtypes
from treadle._error import Error
from treadle._graphs.expr import Expr
from treadle._graphs.graph import Graph
from treadle._graphs.sparse import input as sparse_input
from treadle._graphs.step import Step, open_step
from treadle._graphs.tensor import Tensor, constant, input
from treadle._ops import creation, elementwise, reduction
from treadle._running.arrays import require_storage
from treadle._torch import (  # noqa: F401
    complex_numbers,
    control_flow,
    encoder_layers,
    flex_attention,
    fourier,
    integers,
    interpolate,
    linear_algebra,
    networks,
    pointwise,
    quantized,
    random_numbers,
    reductions,
    segments,
    sizes,
    sparse,
    strided,
    tensors,
)
from treadle._torch.complex_numbers import Complex
from treadle._torch.memory import is_view
from treadle._torch.table import (
    COMPLEX_CONVERTERS,
    RANDOM_CONVERTERS,
    current_conversion,
    current_node,
    element_of,
    is_float8,
    look_up,
    number,
    require,
)

_READING_OPS = (
    torch.ops.aten._to_copy.default,
    torch.ops.aten.copy.default,
    torch.ops.aten._local_scalar_dense.default,
)


def converter_for(target: object) -> Any:
    """For real operands."""
    if isinstance(target, torch._ops.HigherOrderOperator):
        return look_up(f"higher_order.{target.name()}")
    if not isinstance(target, torch._ops.OpOverload):
        return sizes.FUNCTIONS.get(target)
    writes = any(argument.alias_info and argument.alias_info.is_write for argument in target._schema.arguments)
    return None if writes else look_up(str(target))


def _has_complex_values(node: Node) -> bool:
    examples = pytree.tree_leaves([node.args, [each.meta.get("val") for each in (node, *node.all_input_nodes)]])
    return any(isinstance(x, complex) or (isinstance(x, torch.Tensor) and x.is_complex()) for x in examples)


def _converter_of(node: Node) -> Any:
    if isinstance(node.target, torch._ops.OpOverload) and _has_complex_values(node):
        return None if node.target._schema.is_mutable else look_up(str(node.target), COMPLEX_CONVERTERS)
    return converter_for(node.target) or look_up(str(node.target), RANDOM_CONVERTERS)


def decompositions() -> dict[torch._ops.OpOverload, Callable[..., object]]:
    """PyTorch's own, for all that has no converter: those to Core ATen, and where there is none, any other."""
    ops = sum(len(list(getattr(torch.ops, namespace))) for namespace in list(torch.ops))
    return _decompositions(ops, len(torch._decomp.decomposition_table))


@functools.lru_cache(1)
def _decompositions(_ops: int, _registered: int) -> dict[torch._ops.OpOverload, Callable[..., object]]:
    """They are gathered again after a library, such as torchao, has added ops or decompositions."""
    table = {**torch._decomp.decomposition_table, **torch.export.default_decompositions().materialize()}
    own = interpolate.DECOMPOSITIONS | encoder_layers.DECOMPOSITIONS | networks.DECOMPOSITIONS
    return {
        op: function
        for op, function in (table | own).items()
        if isinstance(op, torch._ops.OpOverload)
        and not (converter_for(op) or look_up(str(op), COMPLEX_CONVERTERS) or _is_random(op))
    }


def _is_random(op: torch._ops.OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags and not op._can_decompose()


def _by_schema(node: Node) -> list[Any]:
    """A node's arguments in the order of its schema, with the defaults filled in."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return list(node.args)
    rest = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(argument.name, argument.default_value) for argument in rest)]


def _settled(result: Any, example: Any) -> Any:
    """With the dtype that PyTorch gives it. A shape that is not PyTorch's is an error, never a wrong result."""
    if isinstance(example, tuple | list):
        return [_settled(*pair) for pair in zip(result, example, strict=True)]
    if not isinstance(example, torch.Tensor) or not isinstance(result, Tensor | Complex):
        return result
    if example.is_complex():
        own = result if isinstance(result, Complex) else Complex(result, creation.zeros_like(result))
        return own.map(lambda part: _settled_part(part, example))
    return _settled_part(
        complex_numbers.as_real(result, example.dtype) if isinstance(result, Complex) else result, example
    )


def _settled_part(result: Tensor, example: torch.Tensor) -> Any:
    if example.ndim == 0 and result.ndim > 0:
        result = result.reshape(())
    differs = result.ndim != example.ndim or any(
        isinstance(own, int) and isinstance(size, int) and own != size
        for own, size in zip(result.shape, example.shape, strict=True)
    )
    if differs:
        raise Error(
            f"this case is not supported: its result would have the shape {result.shape}, not {tuple(example.shape)}"
        )
    if is_float8(example.dtype) and is_view(current_node.get()):
        return result
    return elementwise.astype(result, _dtypes.dtype_name(example.dtype.to_real()))


def to_constant(tensor: torch.Tensor, name: str) -> Any:
    """The kernels find a sparse tensor's zeros again."""
    if tensor.is_meta:
        raise Error(f'"{name}" is on the meta device, so it has no values; load the weights first')
    if tensor.layout != torch.strided:
        return constant(tensor.detach().to_dense(), name=name)
    require_storage(tensor, f'"{name}"')
    if tensor.is_complex():
        return Complex(to_constant(tensor.real, f"{name}.real"), to_constant(tensor.imag, f"{name}.imag"))
    if is_float8(tensor.dtype):
        return constant(tensor.detach().bfloat16(), name=name)
    # A storage that NumPy has seen can never be resized again, so it gets another over the same memory.
    return constant(torch.from_dlpack(tensor.detach().resolve_conj().resolve_neg().cpu()), name=name)


def _require_data(node: Node) -> None:
    """A tensor on the meta device is computed like any other, so nothing that has values may come from it."""
    is_meta = [getattr(each.meta.get("val"), "is_meta", False) for each in (node, *node.all_input_nodes)]
    if node.target in _READING_OPS and any(is_meta) and not is_meta[0]:
        raise Error("a tensor on the meta device has no values to copy")


def _require_dense(results: Iterable[Node]) -> None:
    for node in results:
        if (layout := getattr(node.meta.get("val"), "layout", torch.strided)) != torch.strided:
            raise Error(f'node "{node.name}": a {layout} result is not supported; return its to_dense()')


def is_supported(node: Node, may_draw: bool = False) -> bool:
    """Whether its op has a converter, which may still refuse these arguments.

    `may_draw` says that random numbers need not be those of PyTorch's generator.
    """
    if not node.op.startswith("call") or node.target is operator.getitem:
        return True
    return _converter_of(node) is not None and (may_draw or not look_up(str(node.target), RANDOM_CONVERTERS))


def require_supported(module: torch.fx.GraphModule, may_draw: bool = False) -> None:
    missing: dict[str, str] = {}
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            if not is_supported(node, may_draw):
                is_complex = converter_for(node.target) is not None
                missing.setdefault(f"{node.target}{' on complex numbers' * is_complex}", node.name)
    if missing:
        ops = ", ".join(f'{op} (node "{name}")' for op, name in sorted(missing.items()))
        raise Error(f"the model uses {len(missing)} unsupported op{'s' * (len(missing) != 1)}: {ops}")


class Conversion:
    """Declare the inputs, run the module on them, and then build the graph."""

    def __init__(self) -> None:
        self.inputs: list[Any] = []
        self.values: dict[Any, Any] = {}  # By node.
        self._symbols: dict[Any, Any] = {}
        self._labels: dict[str, str] = {}  # What a user calls each symbol.
        self._axes: dict[Any, str] = {}  # The first axis of an input that has each size.
        self._checks: list[Step] = []  # They count, though no result needs them.

    def add_input(self, node: Node, symbol_names: dict[str, str], name: str | None = None) -> Any:
        name, example = name or node.name, node.meta["val"]
        if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool):
            dtype = {torch.SymInt: "int64", torch.SymFloat: "float64", torch.SymBool: "bool"}[type(example)]
            self.inputs.append(input(name, (), dtype))
            with open_step("input", name) as step:
                value = element_of(self.inputs[-1])
                value = sizes.new_integer(value, node) if dtype == "int64" else value
            self._checks.append(step)
            self._symbols.setdefault(example.node.expr, value)
            self._labels.setdefault(str(example.node.expr), name)
            return value
        if example.device.type not in ("cpu", "cuda"):
            raise Error(f'input "{name}" must be on the CPU or on CUDA, not on {example.device}')
        dims = [size.node.expr if isinstance(size, torch.SymInt) else size for size in example.shape]
        dims = [int(size) if isinstance(size, int) or size.is_number else size for size in dims]
        names = [size if isinstance(size, int) else symbol_names.get(str(size), str(size)) for size in dims]
        if sparse.is_sparse_input(node):
            self.inputs.append(sparse_input(name, names, example.dtype, index_dtype="int64"))
        else:
            self.inputs.append(input(name, names + [2] * example.is_complex(), example.dtype.to_real()))
        self._labels |= symbol_names
        for axis, (size, own) in enumerate(zip(dims, self.inputs[-1].shape, strict=False)):
            if not isinstance(size, int):
                self._symbols.setdefault(size, own)
                self._labels.setdefault(str(size), self._axes.setdefault(size, f"{name}.shape[{axis}]"))
        return Complex.from_pairs(self.inputs[-1]) if example.is_complex() else self.inputs[-1]

    def symbol(self, example: torch.SymInt) -> Any:
        """What stands for a symbolic number, if it is a dimension of an input."""
        return self._symbols.get(example.node.expr)

    def size(self, size: int | torch.SymInt) -> Any:
        """A size, stride or offset of one of the trace's tensors."""
        return size if isinstance(size, int) else integers.narrowed(sizes.from_sympy(size.node.expr, self._symbols))

    def describe(self, expression: sympy.Basic) -> str:
        """As Python source, with the names that the user knows its symbols by."""
        return sizes.describe(expression, self._labels)

    def assume(self, ranges: dict[sympy.Expr, Any], guards: Iterable[sympy.Basic], least: int) -> None:
        """Checks what the trace took for granted. PyTorch's default range, from 2, stands for one from `least`."""
        for size, value in list(self._symbols.items()):
            # A dimension such as 2 * n gives n its value, if no other does.
            if len(size.free_symbols) == 1 and size.coeff(root := next(iter(size.free_symbols))) != 0:
                self._symbols.setdefault(root, (value - int(size.subs(root, 0))) // int(size.coeff(root)))
        plain = {symbol: value for symbol, value in self._symbols.items() if symbol.is_Symbol}
        with open_step("the trace") as step:
            for size, value in self._symbols.items():
                name = self.describe(size)
                if not size.is_Symbol and size.free_symbols <= plain.keys():
                    holds = sizes.FUNCTIONS[operator.eq](value, sizes.from_sympy(size, plain))
                    require(holds, f"{self._axes.get(size, 'a number')} is not {name}")
                if size not in ranges:
                    continue
                lower, upper = ranges[size].lower, ranges[size].upper
                if least:
                    message = f'dimension "{name}" must be at least {least}; for less, trace an example of that size'
                    require(value >= least, message)
                if lower.is_Integer and lower > 2:
                    require(value >= int(lower), f'dimension "{name}" must be at least {lower}')
                if upper.is_Integer:
                    require(value <= int(upper), f'dimension "{name}" must be at most {upper}')
            # Any other symbol is a stride or an offset.
            for guard in (guard for guard in dict.fromkeys(guards) if guard.free_symbols <= plain.keys()):
                named = self.describe(guard)
                message = f"the model was traced for sizes with {named}; trace it again with an example of these sizes"
                require(sizes.from_sympy(guard, plain), message)
        self._checks.append(step)

    def assume_equal(self, a: Tensor, b: Tensor) -> None:
        """For two inputs that were one tensor in the trace, which then reads either in place of the other."""
        with open_step("the trace") as step:
            message = (
                f'the program was exported with one tensor for "{a.name}" and "{b.name}", so they must be equal; '
                "export it with a tensor for each"
            )
            for size, other in zip(a.shape, b.shape, strict=True):
                require(size == other, message)
            require(element_of(reduction.all((a == b) | ((a != a) & (b != b)))), message)
        self._checks.append(step)

    def run(self, module: torch.fx.GraphModule, arguments: Sequence[Any]) -> list[Any]:
        remaining = iter(arguments)
        for node in module.graph.nodes:
            if node.op == "output":
                _require_dense(node.all_input_nodes)
                results = node.args[0] if isinstance(node.args[0], tuple | list) else node.args
                return [self.values[x] if isinstance(x, Node) else x for x in results]
            if node.op == "placeholder":
                self.values[node] = next(remaining)
                if isinstance(self.values[node], Expr):
                    self._bind_new_sizes(node.meta.get("val"), self.values[node])
            elif node.op == "get_attr":
                value = operator.attrgetter(node.target)(module)
                self.values[node] = to_constant(value, node.name) if isinstance(value, torch.Tensor) else value
            else:
                self.values[node] = self._convert(node)
        return []

    def run_traced(self, function: Callable[..., Any], examples: list[Any], arguments: list[Any]) -> list[Any]:
        """Runs a function of PyTorch's. `examples` are what the trace has, or would have, for `arguments`."""
        with torch._guards.detect_fake_mode(examples), enable_python_dispatcher():
            module = make_fx(function, decompositions())(*examples)
        module.graph.eliminate_dead_code()
        require_supported(module)
        return self.run(module, arguments)

    @contextmanager
    def own_checks(self) -> Iterator[list[Step]]:
        """Gathers the checks of a subgraph, which count only where it runs. Its new sizes are its own too."""
        outer = self._checks, self._symbols
        self._checks, self._symbols = [], dict(self._symbols)
        try:
            yield self._checks
        finally:
            self._checks, self._symbols = outer

    def is_on_cuda(self) -> bool:
        """Whether any of the tensors so far is."""
        return any(getattr(x, "is_cuda", False) for x in pytree.tree_leaves([n.meta.get("val") for n in self.values]))

    def graph(self, outputs: dict[str, Any]) -> Graph:
        """A complex output has its parts on a last axis, as a complex input has."""
        results = {}
        for name, x in outputs.items():
            with open_step("output", name):
                x = x.pairs() if isinstance(x, Complex) else sparse.as_dense(x)
                results[name] = x if isinstance(x, Tensor) else creation.full((), number(integers.narrowed(x)))
        graph = Graph._wrap(Graph._assemble(self.inputs, results, self._checks, {}))
        graph._is_on_cuda = self.is_on_cuda()
        return graph

    def _resolve(self, value: object, narrows: bool) -> Any:
        if isinstance(value, tuple | list):
            return [self._resolve(item, narrows) for item in value]
        if not isinstance(value, Node):
            return value
        return integers.narrowed(self.values[value]) if narrows else self.values[value]

    def _convert(self, node: Node) -> Any:
        if node.target is operator.getitem:
            result = self.values[node.args[0]][node.args[1]]
            if result is None and node.users:
                raise Error(
                    f'node "{node.args[0].name}" ({node.args[0].target}): its result {node.args[1]} is not supported'
                )
            return result
        tokens = current_node.set(node), current_conversion.set(self)
        try:
            if isinstance(node.target, torch._ops.HigherOrderOperator):
                result = _converter_of(node)(*sparse.as_dense(self._resolve(node.args, narrows=False)))
            else:
                result = self._convert_in_one_step(node)
        finally:
            current_node.reset(tokens[0])
            current_conversion.reset(tokens[1])
        self._bind_new_sizes(node.meta.get("val"), result)
        for symbol, path in (node.meta.get("unbacked_bindings") or {}).items():
            self._labels.setdefault(str(symbol), node.name + "".join(map(str, path)))
        return result

    def _convert_in_one_step(self, node: Node) -> Any:
        with open_step(str(getattr(node.target, "__name__", node.target)).split(".")[0], node.name) as step:
            _require_data(node)
            arguments = self._resolve(_by_schema(node), narrows=node.target not in sizes.FUNCTIONS)
            result = _settled(sparse.convert(_converter_of(node), arguments), node.meta.get("val"))
            if isinstance(result, Tensor) and result._step is step:
                result = Tensor(step.builder.named(result._value, node.name), step)
        if result is None:
            self._checks.append(step)
        return result

    def _bind_new_sizes(self, example: Any, result: Any) -> None:
        """Of the symbols that stand for sizes which depend on data."""
        if isinstance(example, tuple | list):
            for pair in zip(example, result, strict=True):
                self._bind_new_sizes(*pair)
        elif isinstance(example, torch.Tensor) and result is not None:
            self._bind_new_sizes(example.shape, result.shape)
        elif isinstance(example, torch.SymInt) and example.node.expr.is_Symbol:
            self._symbols.setdefault(example.node.expr, result)
