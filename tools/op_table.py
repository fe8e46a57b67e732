"""Writes docs/ops.md from the importers' own tables, and from what the ONNX importer accepts."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import treadle as td
from onnx.backend.test.loader import load_model_tests
from treadle import _compiler
from treadle._dtypes import FLOATS, INTEGERS
from treadle._ort.values import ELEMENT_TYPES, tensor_type
from treadle._torch import convert  # noqa: F401  Importing it fills the tables.
from treadle._torch.table import COMPLEX_CONVERTERS, CONVERTERS, RANDOM_CONVERTERS

import onnx

PAGE = Path(__file__).resolve().parent.parent / "docs" / "ops.md"
OLDEST_OPSET = 7
DTYPES = (*FLOATS, *INTEGERS, "bool")
GROUPS = {"all": DTYPES, "floats": FLOATS, "integers": INTEGERS}
NARROW = [name for name in ELEMENT_TYPES if name not in DTYPES]

TEXT = """# Supported ops

`tools/op_table.py` writes this page from the code. [ONNX](onnx.md) and [PyTorch](pytorch.md#ops) give the limits of
these ops, and their numerics.

## ONNX

- **Opsets** are those from {oldest} on in which the standard has the op. The newest in `onnx` {release} is {newest}.
- **Dtypes** are those of the op's first input that the standard allows and Treadle imports. To find them, the tool
  imports the standard's own examples in each dtype. So an op may take more, where no example suits a dtype. A dash
  means that the op has no example of one node whose inputs are all tensors.
- "floats" means {floats}. "integers" means the signed and unsigned ones of 8 to 64 bits.
  "all" means both, and bool.
- **Narrow dtypes** are the floats of 4 to 8 bits, and the integers of 2 and 4 bits.

| Op | Opsets | Dtypes | Narrow dtypes |
|---|---|---|---|
{standard}
These ops are outside the standard's default domain, or not in the standard:

| Domain | Ops |
|---|---|
{others}
## PyTorch

These ops are converted directly. Any other goes through PyTorch's decompositions, and is supported if its parts are.
A name with no overload stands for all that do not write in place. An op may still refuse some arguments.

Real tensors may be bool, or the floats and integers above, as far as PyTorch allows them for the op.

| Namespace | Dtypes | Ops |
|---|---|---|
{torch}
These draw random numbers. `td.from_torch` compiles them, and the `torch.compile` back end leaves them to PyTorch:
{random}.
"""


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def examples_by_op(cases: list[Any]) -> dict[str, list[Any]]:
    """The node tests that have one node, whose inputs are tensors. Those of the newest opset come first."""
    examples = defaultdict(list)
    for case in sorted(cases, key=lambda case: (-case.model.opset_import[0].version, case.name)):
        graph = case.model.graph
        has_tensors = graph.input and all(value.type.HasField("tensor_type") for value in graph.input)
        if len(graph.node) == 1 and not graph.node[0].domain and has_tensors:
            examples[graph.node[0].op_type].append(case)
    return examples


def retyped(case: Any, schema: onnx.defs.OpSchema, dtype: str) -> onnx.ModelProto:
    """The example, with `dtype` for each input that shares the first one's type. The other inputs become constants."""
    node, element_type = case.model.graph.node[0], ELEMENT_TYPES[dtype]
    # The last formal input may be variadic.
    formal = {name: schema.inputs[min(i, len(schema.inputs) - 1)] for i, name in enumerate(node.input)}
    inputs, constants = [], []
    for value, data in zip(case.model.graph.input, case.data_sets[0][0], strict=True):
        array = onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else np.asarray(data)
        if value.name in formal and formal[value.name].type_str == schema.inputs[0].type_str:
            inputs.append(onnx.helper.make_tensor_value_info(value.name, element_type, array.shape))
        else:
            constants.append(onnx.numpy_helper.from_array(array, value.name))
    outputs = [onnx.ValueInfoProto(name=value.name) for value in case.model.graph.output]
    graph = onnx.helper.make_graph([node], case.name, inputs, outputs, constants)
    return onnx.helper.make_model(graph, opset_imports=case.model.opset_import)


def imports(model: onnx.ModelProto) -> bool:
    try:
        td.from_onnx(model)
    except td.Error:
        return False
    return True


def imported_dtypes(schema: onnx.defs.OpSchema, examples: list[Any]) -> list[str]:
    allowed = [dtype for dtype in (*DTYPES, *NARROW) if tensor_type(dtype) in schema.inputs[0].types]
    return [dtype for dtype in allowed if any(imports(retyped(case, schema, dtype)) for case in examples)]


def grouped(dtypes: list[str]) -> str:
    groups = []
    for group, members in GROUPS.items():
        if set(members) <= set(dtypes):
            groups.append(group)
            dtypes = [dtype for dtype in dtypes if dtype not in members]
    return ", ".join(groups + dtypes)


def opsets(versions: list[onnx.defs.OpSchema]) -> str:
    first, last = max(versions[0].since_version, OLDEST_OPSET), versions[-1]
    return f"{first} to {last.since_version - 1}" if last.deprecated else f"{first} on"


def onnx_rows(cases: list[Any]) -> tuple[str, str]:
    """Of the table of standard ops, and of that of the others."""
    history = defaultdict(list)
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda schema: schema.since_version):
        history[f"{schema.domain}.{schema.name}".lstrip(".")].append(schema)
    examples, standard, others = examples_by_op(cases), "", defaultdict(list)
    for name in sorted(_compiler.supported_ops()):
        domain, _, op = name.rpartition(".")
        if domain or name not in history:
            others[domain or "ai.onnx"].append(op)
            continue
        dtypes = imported_dtypes(history[name][-1], examples[op]) if op in examples else []
        narrow = [dtype for dtype in dtypes if dtype in NARROW]
        wide = grouped([dtype for dtype in dtypes if dtype in DTYPES]) if op in examples else "-"
        standard += f"| {op} | {opsets(history[name])} | {wide} | {', '.join(narrow)} |\n"
    return standard, "".join(f"| `{domain}` | {', '.join(ops)} |\n" for domain, ops in sorted(others.items()))


def torch_rows() -> Iterator[str]:
    def has(table: dict[str, Any], name: str) -> bool:
        return name in table or name.rpartition(".")[0] in table

    rows = defaultdict(list)
    for name in sorted(CONVERTERS.keys() | COMPLEX_CONVERTERS.keys()):
        namespace, _, op = name.partition(".")
        if namespace != "treadle" and name not in RANDOM_CONVERTERS:  # Treadle's own ops are private.
            kinds = [
                kind for kind, table in [("real", CONVERTERS), ("complex", COMPLEX_CONVERTERS)] if has(table, name)
            ]
            rows[namespace, " and ".join(kinds)].append(op)
    for (namespace, dtypes), ops in sorted(rows.items()):
        yield f"| `{namespace}` | {dtypes} | {listed(ops)} |\n"


def page(cases: list[Any]) -> str:
    """`cases` are ONNX's node tests."""
    standard, others = onnx_rows(cases)
    return TEXT.format(
        oldest=OLDEST_OPSET,
        newest=onnx.defs.onnx_opset_version(),
        release=".".join(onnx.__version__.split(".")[:2]),
        floats=", ".join(FLOATS),
        standard=standard,
        others=others,
        torch="".join(torch_rows()),
        random=listed(sorted(RANDOM_CONVERTERS)),
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # NumPy warns as ONNX makes its examples.
    PAGE.write_text(page(load_model_tests(kind="node")))
