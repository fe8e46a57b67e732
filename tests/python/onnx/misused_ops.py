"""Well-formed ONNX files whose nodes are wrong: odd attributes, operands and opsets. They are for the importers."""

import functools
import random

import numpy as np
from test_random_graphs import random_graph
from treadle import _compiler

import onnx
from onnx import AttributeProto, helper, numpy_helper
from support import model_of, node

INTEGERS = [0, 0, 1, 1, 1, 2, 2, 3, 4, -1, -1, -2, 7, 64, 2**31, 2**40, 2**47, 2**62, 2**63 - 1, -(2**63)]
REALS = [0.0, 0.5, 1.0, 2.0, -1.0, 1e30, 1e-30, np.inf, np.nan]
DTYPES = ["f4"] * 6 + ["i8"] * 4 + ["f2", "f8", "i4", "i1", "u1", "?"]
OPS = _compiler.supported_ops()
SCHEMAS = {schema.name: schema for schema in onnx.defs.get_all_schemas() if schema.name in OPS}
valid_graph = functools.cache(lambda seed: random_graph(seed)[0].SerializeToString())


def add_operand(rng, graph, like=None):
    """Returns its name."""
    name = f"odd{len(graph.input) + len(graph.initializer)}"
    dtype, shape = like or (
        rng.choice(DTYPES),
        rng.choices([0, 1, 1, 2, 2, 3, 4], k=rng.choice([0, 0, 1, 1, 2, 3, 4, 5])),
    )
    if rng.random() < 0.5:
        values = rng.choices(REALS if dtype[0] == "f" else INTEGERS, k=int(np.prod(shape)))
        with np.errstate(all="ignore"):
            graph.initializer.append(numpy_helper.from_array(np.array(values).astype(dtype).reshape(shape), name))
    else:
        sizes = [rng.choice([size] * 12 + ["n", None, 2**31]) for size in shape]
        graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), sizes))
    return name


def set_attribute(rng, target):
    kinds = {a.name: a.type for a in target.attribute}
    kinds |= {name: int(a.type) for name, a in getattr(SCHEMAS.get(target.op_type), "attributes", {}).items()}
    if target.domain and not kinds:
        kinds = dict.fromkeys(["num_heads", "kv_num_heads", "K", "N", "bits", "block_size"], AttributeProto.INT)
    kinds = {name: kind for name, kind in kinds.items() if kind in (1, 2, 6, 7)}
    if not kinds:
        return
    name = rng.choice(sorted(kinds))
    old = next((a for a in target.attribute if a.name == name), None) or target.attribute.add(
        name=name, type=kinds[name]
    )
    old.i, old.f = rng.choice(INTEGERS), rng.choice(REALS)
    values, choices = (old.ints, INTEGERS) if kinds[name] == AttributeProto.INTS else (old.floats, REALS)
    if values and rng.random() < 0.7:
        values[rng.randrange(len(values))] = rng.choice(choices)
    else:
        values[:] = rng.choices(choices, k=rng.randrange(5))


def lone_op(rng):
    domain, _, op = rng.choice(OPS).rpartition(".")
    schema = SCHEMAS.get(op)
    count = rng.randint(schema.min_input, min(schema.max_input, schema.min_input + 4)) if schema else rng.randrange(9)
    outputs = [f"y{i}" for i in range(rng.choice([1, 1, 1, 2, 3]))]
    model = model_of([node(op, [], outputs, domain=domain)], outputs=outputs[:1], opset=25)
    like = rng.choice(DTYPES), rng.choices([1, 2, 2, 3], k=rng.randrange(5))
    model.graph.node[0].input.extend(add_operand(rng, model.graph, rng.choice([like, None])) for _ in range(count))
    for _ in range(rng.randrange(4)):
        set_attribute(rng, model.graph.node[0])
    return model


def misused_model(seed, graphs=100):
    """One op with random operands, or one of so many valid graphs with a node spoiled."""
    rng = random.Random(seed)
    if seed % 2:
        return lone_op(rng)
    model = onnx.ModelProto.FromString(valid_graph(rng.randrange(graphs)))
    graph, target = model.graph, rng.choice(model.graph.node)
    constants = [tensor for tensor in graph.initializer if tensor.name in target.input and all(tensor.dims)]
    for change in rng.choices(range(9), k=rng.randint(1, 2)):
        if change < 3:
            set_attribute(rng, target)
        elif change < 5 and constants:
            tensor = rng.choice(constants)
            array = numpy_helper.to_array(tensor).copy()
            with np.errstate(all="ignore"):
                array.flat[rng.randrange(array.size)] = np.array(rng.choice(INTEGERS)).astype(array.dtype)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
        elif change < 7 and target.input:
            target.input[rng.randrange(len(target.input))] = add_operand(rng, graph)
        elif change == 7:
            target.input.append(add_operand(rng, graph))
        else:
            model.opset_import[0].version = rng.randrange(1, 28)
    return model
