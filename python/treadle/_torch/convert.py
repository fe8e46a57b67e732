"""From a graph of ATen ops to Treadle's tensors."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from treadle import _dtypes, _math, _ops
from treadle._error import Error
from treadle._expr import to_expr
from treadle._graph import Graph
from treadle._step import Step, needed_steps, open_step
from treadle._tensor import Tensor, constant, input, use_exprs
from treadle._torch import layers, pointwise, reductions, sizes, tensors  # noqa: F401 (they fill the table)
from treadle._torch.table import CONVERTERS, current_node, number, require


def converter_for(target: Any) -> Any:
    if not isinstance(target, torch._ops.OpOverload):
        return sizes.FUNCTIONS.get(target)
    name = str(target)
    writes = any(argument.alias_info and argument.alias_info.is_write for argument in target._schema.arguments)
    return None if writes else CONVERTERS.get(name) or CONVERTERS.get(name.rpartition(".")[0])


def _copying_unchanged_axes(interpolate: Any, x: Any, size: Any, aligns: bool, scales: Any) -> Any:
    """Eager mode copies an axis that keeps its size, whatever the scale. Its decomposition does not."""
    if scales is not None:
        pairs = zip(x.shape[2:], scales, strict=True)
        scales = [1.0 if isinstance(n, int) and int(n * scale) == n else scale for n, scale in pairs]
    return interpolate(x, size, aligns, scales)


@functools.cache
def decompositions() -> dict[Any, Any]:
    """PyTorch's own, for all that has no converter: those to Core ATen, and where there is none, any other."""
    table = {**torch._decomp.decomposition_table, **torch.export.default_decompositions().materialize()}
    for name in ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"):
        op = getattr(torch.ops.aten, name).vec
        table[op] = functools.partial(_copying_unchanged_axes, table[op])
    return {
        op: function
        for op, function in table.items()
        if isinstance(op, torch._ops.OpOverload) and not converter_for(op) and not _is_random(op)
    }


def _is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags and not op._can_decompose()


def _by_schema(node: Any) -> list[Any]:
    """A node's arguments in the order of its schema, with the defaults filled in."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return list(node.args)
    rest = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(argument.name, argument.default_value) for argument in rest)]


def _settled(result: Any, example: Any) -> Any:
    """With the dtype that PyTorch gives it. A shape that is not PyTorch's is an error, never a wrong result."""
    if isinstance(example, tuple | list):
        return [_settled(*pair) for pair in zip(result, example, strict=True)]
    if not isinstance(example, torch.Tensor) or result is None:
        return result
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
    return _math.astype(result, _dtypes.dtype_name(example.dtype))


def to_constant(tensor: Any, name: str) -> Tensor:
    """The kernels find a sparse tensor's zeros again. A clone keeps NumPy from getting hold of the tensor's memory."""
    return constant(
        tensor.detach().clone() if tensor.layout == torch.strided else tensor.detach().to_dense(), name=name
    )


def require_supported(module: Any) -> None:
    missing: dict[str, str] = {}
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            is_known = node.target in (operator.getitem, torch.ops.higher_order.cond) or converter_for(node.target)
            if node.op.startswith("call") and not is_known:
                missing.setdefault(str(node.target), node.name)
    if missing:
        ops = ", ".join(f'{op} (node "{name}")' for op, name in sorted(missing.items()))
        raise Error(f"the model uses {len(missing)} unsupported op{'s' * (len(missing) != 1)}: {ops}")


class Conversion:
    """Declare the inputs, run the module on them, and then build the graph."""

    def __init__(self) -> None:
        self.inputs: list[Tensor] = []
        self.values: dict[Any, Any] = {}  # By node.
        self._symbols: dict[Any, Any] = {}
        self._checks: list[Step] = []  # They count, though no result needs them.

    def add_input(self, name: str, example: Any, symbol_names: dict[str, str]) -> Any:
        if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool):
            dtype = {torch.SymInt: "int64", torch.SymFloat: "float64", torch.SymBool: "bool"}[type(example)]
            self.inputs.append(input(name, (), dtype))
            return self._symbols.setdefault(example.node.expr, tensors.item(self.inputs[-1]))
        if example.device.type != "cpu" or example.layout != torch.strided:
            raise Error(
                f'input "{name}" must be a dense tensor on the CPU, not a {example.layout} one on {example.device}'
            )
        dims = [size.node.expr if isinstance(size, torch.SymInt) else size for size in example.shape]
        dims = [int(size) if isinstance(size, int) or size.is_number else size for size in dims]
        names = [size if isinstance(size, int) else symbol_names.get(str(size), str(size)) for size in dims]
        self.inputs.append(input(name, names, example.dtype))
        for size, own in zip(dims, self.inputs[-1].shape, strict=True):
            if not isinstance(size, int):
                self._symbols.setdefault(size, own)
        return self.inputs[-1]

    def symbol(self, example: Any) -> Any:
        """What stands for a symbolic number, if it is a dimension of an input."""
        return self._symbols.get(example.node.expr)

    def assume(self, ranges: dict[Any, Any], guards: Iterable[Any]) -> None:
        """Checks what the trace took for granted. As in PyTorch, sizes of 0 and 1 are within any range."""
        for size, value in list(self._symbols.items()):
            # A dimension such as 2 * n gives n its value, if no other does.
            if len(size.free_symbols) == 1 and size.coeff(root := next(iter(size.free_symbols))) != 0:
                self._symbols.setdefault(root, (value - int(size.subs(root, 0))) // int(size.coeff(root)))
        plain = {symbol: value for symbol, value in self._symbols.items() if symbol.is_Symbol}
        with open_step("the trace") as step:
            for size, value in self._symbols.items():
                if not size.is_Symbol and size.free_symbols <= plain.keys():
                    require(value == sizes.from_sympy(size, plain), f'dimension "{value}" is not {size}')
                if size in ranges and ranges[size].lower.is_Integer and ranges[size].lower > 2:
                    require(
                        value >= int(ranges[size].lower), f'dimension "{value}" must be at least {ranges[size].lower}'
                    )
                if size in ranges and ranges[size].upper.is_Integer:
                    require(
                        value <= int(ranges[size].upper), f'dimension "{value}" must be at most {ranges[size].upper}'
                    )
            for guard in guards:
                if guard.free_symbols and guard.free_symbols <= plain.keys() and sizes.is_supported(guard):
                    holds = sizes.from_sympy(guard, plain)
                    for symbol in guard.free_symbols if sizes.only_excludes_0_or_1(guard) else ():
                        holds |= plain[symbol] < 2
                    named = guard.xreplace({s: type(s)(str(plain[s]), **s.assumptions0) for s in guard.free_symbols})
                    require(holds, f"the model was traced for sizes with {named}")
        self._checks.append(step)

    def run(self, module: Any, arguments: Sequence[Any]) -> list[Any]:
        given = iter(arguments)
        for node in module.graph.nodes:
            if node.op == "output":
                return list(self._resolve(node.args[0]))
            if node.op == "placeholder":
                self.values[node] = next(given)
            elif node.op == "get_attr":
                value = operator.attrgetter(node.target)(module)
                self.values[node] = to_constant(value, node.name) if isinstance(value, torch.Tensor) else value
            else:
                self.values[node] = self._convert(node)
        return []

    def graph(self, outputs: dict[str, Any]) -> Graph:
        results = {name: x if isinstance(x, Tensor) else _ops.full((), number(x)) for name, x in outputs.items()}
        return Graph._wrap(Graph._assemble(self.inputs, results, self._checks, {}))

    def _resolve(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [self._resolve(item) for item in value]
        return self.values[value] if isinstance(value, torch.fx.Node) else value

    def _convert(self, node: Any) -> Any:
        arguments = self._resolve(_by_schema(node))
        if node.target is operator.getitem:
            result = arguments[0][arguments[1]]
            if result is None and node.users:
                raise Error(
                    f'node "{node.args[0].name}" ({node.args[0].target}): its result {arguments[1]} is not supported'
                )
            return result
        if node.target is torch.ops.higher_order.cond:
            return self._branch(node, *arguments)
        token = current_node.set(node)
        try:
            with open_step(str(getattr(node.target, "__name__", node.target)).split(".")[0], node.name) as step:
                result = _settled(converter_for(node.target)(*arguments), node.meta.get("val"))
                if isinstance(result, Tensor) and result._step is step:
                    result = Tensor(step.builder.named(result._value, node.name), step)
        finally:
            current_node.reset(token)
        if result is None:
            self._checks.append(step)
        return result

    def _branch(self, node: Any, condition: Any, then: Any, otherwise: Any, operands: list[Any]) -> list[Tensor]:
        condition = (
            tensors.item(_math.astype(condition, "bool")) if isinstance(condition, Tensor) else to_expr(condition)
        )
        arms, outer_steps = [], []
        for module in (then, otherwise):
            first, checks, self._checks = Step().serial, self._checks, []
            results = self.run(module, operands)
            if not all(isinstance(x, Tensor) for x in results):
                raise Error(f'cond "{node.name}": a result that is not a tensor is not supported')
            steps, self._checks = needed_steps([*(x._step for x in results), *self._checks]), checks
            outer_steps += [step for step in steps if step.serial < first]
            arms.append(([s.fragment for s in steps if s.serial > first and s.fragment], [x._value for x in results]))
        with open_step("cond", node.name) as step:
            step.depend_on(outer_steps)
            return [Tensor(value, step) for value in step.builder.branch(use_exprs(step, [condition])[0], *arms)]
