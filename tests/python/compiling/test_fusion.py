"""What the graph passes achieve, seen through the kernels that run and the loops that print."""

import platform
import re

import numpy as np
import pytest
import treadle as td
from treadle import _compiler

from onnx import helper
from support import assert_close, f32, i64, kernels_run, model_of, node, normal, session_of


def check(source, feeds):
    """Returns how many kernels run."""
    model = td.compile(source)
    for actual, expected in zip(model.run(feeds).values(), session_of(source).run(None, feeds), strict=True):
        assert_close(actual, expected)
    return len(kernels_run(model, feeds))


def residual_block():
    nodes = [
        node("Conv", "x w1 b", "c1"),
        node("BatchNormalization", "c1 scale shift mean variance", "n1"),
        node("Relu", "n1", "r1"),
        node("Conv", "r1 w2", "c2"),
        node("Add", "c2 r1", "sum"),
        node("Relu", "sum", "r2"),
        node("GlobalAveragePool", "r2"),
    ]
    vectors = {name: normal(16) * (i + 1) for i, name in enumerate(["b", "scale", "shift", "mean"])}
    constants = {"w1": normal(16, 3, 3, 3), "w2": normal(16, 16, 1, 1), "variance": normal(16) ** 2, **vectors}
    return model_of(nodes, {"x": ("n", 3, 10, 10)}, constants=constants)


def test_convolutions_take_their_epilogues_and_keep_one_layout():
    assert check(residual_block(), {"x": normal(2, 3, 10, 10)}) == 3


def test_batch_norm_folds_into_the_weights():
    assert "batch_norm" in str(td.from_onnx(residual_block()))
    assert "batch_norm" not in str(td.lower(residual_block()))


def test_a_convolution_that_is_also_an_output_keeps_its_own_value():
    source = residual_block()
    source.graph.output.add(name="c1")
    check(source, {"x": normal(2, 3, 10, 10)})


def test_a_spelled_out_layer_norm_is_one_kernel():
    nodes = [
        node("ReduceMean", "x last", "mean"),
        node("Sub", "x mean", "d"),
        node("Pow", "d two", "square"),
        node("ReduceMean", "square last", "variance"),
        node("Sqrt", "variance", "deviation"),
        node("Div", "d deviation"),
    ]
    source = model_of(nodes, {"x": ("n", "c")}, constants={"last": i64([-1]), "two": f32(2)})
    assert check(source, {"x": normal(30, 50)}) == 1


def test_views_cost_no_kernel():
    nodes = [
        node("Reshape", "x heads", "split"),
        node("Transpose", "split", "q", perm=[1, 0, 2]),
        node("Transpose", "split", "k", perm=[1, 2, 0]),
        node("MatMul", "q k"),
    ]
    assert check(model_of(nodes, {"x": ("s", 24)}, constants={"heads": i64([0, 3, 8])}), {"x": normal(21, 24)}) == 1


def test_equal_kernels_compile_once_and_share_the_arena():
    nodes = [node("MatMul", f"v{i} w{i}", f"v{i + 1}") for i in range(12)]
    source = model_of(nodes, {"v0": (32, 32)}, "v12", {f"w{i}": normal(32, 32) / (i + 4) for i in range(12)})
    assert check(source, {"v0": normal(32, 32)}) == 12
    text = str(td.lower(source))
    assert text.count("kernel k") == 1
    assert f"arena: uint8[{2 * 32 * 32 * 4}]" in text


@pytest.mark.parametrize(
    ("first", "second", "kernels"),
    [
        ({"tag": "a"}, {"tag": "a"}, 1),
        ({"tag": "a"}, {}, 1),
        ({"tag": "a"}, {"tag": "b"}, 2),
        ({"namespace": "a", "pkg.x": "a"}, {"namespace": "b", "pkg.x": "b"}, 1),
    ],
)
def test_only_conflicting_attributes_keep_nodes_apart(first, second, kernels):
    nodes = [node("Exp", "x", "t"), node("Neg", "t")]
    helper.set_metadata_props(nodes[0], first)
    helper.set_metadata_props(nodes[1], second)
    source = model_of(nodes, {"x": (9,)})
    assert check(source, {"x": normal(9)}) == kernels
    assert ('attrs("tag": "a")' in str(td.lower(source))) == ("tag" in first)


def test_a_long_chain_that_reuses_each_value_compiles():
    nodes = [node("Max" if i % 2 else "Add", f"v{i} v{max(i - 1, 0)}", f"v{i + 1}") for i in range(1000)]
    check(model_of(nodes, {"v0": ("n",)}, "v1000"), {"v0": -np.abs(normal(20)) * 1e-30})


@pytest.mark.parametrize(
    ("target", "fma", "spill"),
    [
        ("x86-64-v4", r"vfmadd\w+\s.*zmm", r"zmm.*%r[sb]p|%r[sb]p.*zmm"),
        ("x86-64-v3", r"vfmadd\w+\s.*ymm", r"ymm.*%rsp|%rsp.*ymm"),
        ("aarch64-linux", r"fmla\s+v\d+\.4s", r"q\d+, \[sp"),
    ],
)
def test_the_hot_loop_of_a_matmul_holds_its_sums_in_registers(target, fma, spill):
    source = model_of([node("MatMul", "x w")], {"x": (120, 1536)}, constants={"w": normal(1536, 384)})
    blocks = re.split(r"\n\.LBB", td.from_onnx(source)._graph.show(_compiler.Options(target, None, [], [], {}), "asm"))
    hot = max(blocks, key=lambda block: len(re.findall(fma, block)))
    hot = re.split(r"\n\s+(?:j\w+|b\.\w+)\s", hot)[0]
    assert len(re.findall(fma, hot)) >= 12
    assert not re.search(spill, hot)


def test_a_model_for_another_cpu_saves_but_refuses_to_run(tmp_path):
    other = "aarch64-linux" if platform.machine() == "x86_64" else "x86-64-v3"
    td.compile(residual_block(), target=other).save(tmp_path / "other.tdl")
    with pytest.raises(td.Error, match=f"compiled for {other}, which this CPU cannot run"):
        td.load(tmp_path / "other.tdl")(normal(1, 3, 10, 10))
