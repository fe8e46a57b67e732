"""Files as they really come, users' own ops, and the stand-ins for ONNX Runtime."""

import pickle

import numpy as np
import onnxruntime
import pytest
import treadle as td
from treadle import onnx_backend

import onnx
from onnx import helper
from support import assert_close, assert_equal, f32, graph_of, i64, model_of, node, normal, session_of


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20, "own": 1]> {text}')


def test_nodes_out_of_order_stale_shapes_and_unused_inputs():
    branch = graph_of([node("Neg", "late", "z")], outputs="z")
    nodes = [
        node("If", "c", then_branch=branch, else_branch=branch),
        node("Relu", "early", "late"),
        node("Sin", "x", "early"),
    ]
    model = model_of(nodes, {"x": (-1, None), "c": np.bool_(True), "unused": (2,)})
    model.graph.value_info.append(helper.make_tensor_value_info("late", onnx.TensorProto.INT8, [7]))
    x = normal(3, 2)
    assert_close(td.compile(model)(x, True, f32([0, 0])), -np.maximum(np.sin(x), 0))


def test_a_cycle_is_an_error():
    with pytest.raises(td.Error, match=r'node "a" \(Add\) waits for a cycle'):
        td.compile(model_of([node("Add", "x y", "a"), node("Relu", "a")], {"x": (2,)}))


def test_one_dimension_name_with_two_sizes(tmp_path):
    model = td.compile(model_of([node("Concat", "a b", axis=0)], {"a": ("n",), "b": ("n",)}))
    a, b = normal(2), normal(3)
    for result in (model(a, b), model(a=a, b=b), model.run({"a": a, "b": b})["y"]):
        assert_equal(result, np.r_[a, b])
    with pytest.raises(td.Error, match='dimension "n" is 3 here, but 2'):
        pickle.loads(pickle.dumps(model))(a, b)


def test_axes_that_come_from_an_input(tmp_path):
    nodes = [node("Neg", "given", "axes"), node("ReduceSum", "x axes", keepdims=0)]
    model, x = td.compile(model_of(nodes, {"x": ("n", 3, 4), "given": ("int64", (None,))})), normal(2, 3, 4)
    assert [info.name for info in model.inputs] == ["x", "given"]
    for axes in ([1], [2], [1, 3], [1]):
        assert_close(model(x, i64(axes)), x.sum(tuple(-axis for axis in axes)))
    with pytest.raises(td.Error, match="axis -7 is out of range"):
        model(x, i64([7]))
    assert 'compiled for each value of "given"' in td.explain(model)
    with pytest.raises(td.Error, match='compiled for each value of "given", so it cannot be saved'):
        model.save(tmp_path / "model.tdl")


def test_ranks_that_only_a_call_tells():
    source = model_of([node("Squeeze", "x")], {"x": ("a", "b")})
    symbolic = td.compile(source)
    source.graph.input[0].type.tensor_type.ClearField("shape")
    for model in (symbolic, td.compile(source)):
        for shape in [(2, 3), (1, 3), (1, 1)]:
            assert_equal(model(normal(*shape)), normal(*shape).squeeze())


def test_functions_with_attributes_and_inputs_left_out():
    model = parsed("""
        g (float[n] x) => (float[n] y) {
            top = Constant<value_float = 1.0>()
            a = own.Outer<slope = 0.5>(x)
            b = own.Inner(x, top)
            y = Add(a, b)
        }
        <domain: "own", opset_import: ["": 20, "own": 1]> Outer<slope>(x) => (y) {
            y = own.Inner<alpha: float = @slope>(x)
        }
        <domain: "own", opset_import: ["": 20]> Inner<alpha: float = 0.25>(x, high) => (y) {
            t = LeakyRelu<alpha: float = @alpha>(x)
            y = Clip(t, "", high)
        }""")
    assert_equal(td.compile(model)(f32([-4, 3])), f32([-3, 4]))


def test_a_function_that_calls_itself_is_an_error():
    model = parsed("""
        g (float[2] x) => (float[2] y) { y = own.F(x) }
        <domain: "own", opset_import: ["own": 1]> F(x) => (y) { y = own.F(x) }""")
    with pytest.raises(td.Error, match="more than 32 deep"):
        td.compile(model)


def test_sequences_whose_length_only_the_run_knows(tmp_path):
    source = parsed("""
        g (float[n, 2] x, int64 size, int64 at)
        => (seq(float[k, 2]) rest, float[k, 2] one, float[m, 2] joined, float[2, n] stacked) {
            parts = SplitToSequence(x, size)
            one = SequenceAt(parts, at)
            rest = SequenceErase(parts, at)
            again = SequenceInsert(rest, one)
            joined = ConcatFromSequence<axis = 0>(again)
            rows = SplitToSequence<keepdims = 0>(x)
            stacked = ConcatFromSequence<axis = 1, new_axis = 1>(rows)
        }""")
    td.compile(source).save(tmp_path / "model.tdl")
    model = td.load(tmp_path / "model.tdl")
    assert model.outputs[0].format == "sequence"
    for rows, size, at in [(7, 3, 0), (7, 2, -1), (1, 5, 0)]:
        feeds = {"x": normal(rows, 2), "size": i64(size), "at": i64(at)}
        (rest, *tensors), (wanted_rest, *wanted) = model(**feeds), session_of(source).run(None, feeds)
        for actual, expected in zip([*rest, *tensors], [*wanted_rest, *wanted], strict=True):
            assert_equal(actual, expected)
    with pytest.raises(td.Error, match="position 3 is out of range for a sequence of 3"):
        model(normal(7, 2), 3, 3)


def test_an_optional_input():
    model = td.compile(parsed("g (optional(float[n]) x) => (bool has) { has = OptionalHasElement(x) }"))
    assert [bool(model(x)) for x in (None, normal(2))] == [False, True]
    assert not model()
    with pytest.raises(td.Error, match="the optional is empty"):
        td.compile(parsed("g (optional(float[n]) x) => (float[n] y) { y = OptionalGetElement(x) }"))(None)


def test_external_data_over_2_gb(tmp_path):
    rows, width = 262144, 8960
    with open(tmp_path / "table.bin", "wb") as file:
        file.truncate(rows * width + 4)
        file.seek(rows * width)
        file.write(f32(5).tobytes())
    model = model_of([node("Add", "x far")], {"x": (2,)})
    far = model.graph.initializer.add(
        name="far", data_type=onnx.TensorProto.FLOAT, data_location=onnx.TensorProto.EXTERNAL
    )
    for key, value in {"location": "table.bin", "offset": rows * width, "length": 4}.items():
        far.external_data.add(key=key, value=str(value))
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert_equal(td.compile(tmp_path / "model.onnx")(f32([1, 2])), f32([6, 7]))
    far.external_data[1].value = "9" * 30
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(td.Error, match=r"the offset of its data is .* not a size"):
        td.compile(tmp_path / "model.onnx")


def test_a_loop_cannot_stack_sequences():
    scalars = {"i": ("int64", ()), "go": ("bool", ())}
    body = graph_of([node("SequenceConstruct", "x", "items")], scalars, "go items")
    with pytest.raises(td.Error, match="cannot stack or scan a sequence"):
        td.compile(model_of([node("Loop", ["n", ""], body=body)], {"x": (2,)}, constants={"n": 3}))


def test_an_op_of_ones_own(monkeypatch):
    monkeypatch.setattr("treadle._onnx.custom_ops._importers", {})
    source = parsed(
        'g (float[n, 3] x) => (float[n, 3] y, float[m] z) { r = Relu(x) y, z = own.Scale<by = [1.0, 2.0, 3.0]>(r, "") }'
    )
    with pytest.raises(td.Error, match=r"unsupported op: own\.Scale"):
        td.compile(source)

    @td.register_onnx_op("Scale", domain="own")
    def scale(x, absent, *, by):
        assert absent is None
        return td.compute(x.shape, lambda i, j: x[i, j] + 1) * by, x[x > 0]

    x = normal(4, 3)
    y, z = td.compile(source)(x)
    assert_close(y, (np.maximum(x, 0) + 1) * f32([1, 2, 3]))
    assert_equal(z, x[x > 0])
    td.register_onnx_op("Scale", lambda x, absent: x, domain="own")
    with pytest.raises(td.Error, match=r'node "y": the importer for own.Scale raised TypeError'):
        td.compile(source)


def test_the_session_answers_as_onnx_runtimes_does():
    source = parsed("""
        g (float[batch, ?] x, int64[2] w) => (float[batch, 3] y, int64[2] v) <int64[2] w = {1, 2}> {
            y = Relu(x)
            v = Neg(w)
        }""")
    source.producer_name, source.model_version = "test", 3
    helper.set_model_props(source, {"key": "value"})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    ours, theirs = (
        kind(source.SerializeToString(), options, providers=["CPUExecutionProvider"])
        for kind in (td.InferenceSession, onnxruntime.InferenceSession)
    )
    assert ours._model._native.threads == 1
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        mine, wanted = ([(a.name, a.type, a.shape) for a in getattr(s, method)()] for s in (ours, theirs))
        assert mine == wanted
    assert all(getattr(theirs.get_modelmeta(), field) == value for field, value in vars(ours.get_modelmeta()).items())
    assert ours.get_providers() == theirs.get_providers()
    for names, feeds in [(None, {"x": normal(2, 3)}), (["v", "y"], {"x": normal(1, 3), "w": i64([5, 6])})]:
        for actual, expected in zip(ours.run(names, feeds), theirs.run(names, feeds), strict=True):
            assert_equal(actual, expected)
    with pytest.raises(td.Error, match='no output "z"'):
        ours.run(["z"], feeds)


def test_the_backend_runs_one_node():
    assert_equal(onnx_backend.run_node(node("Sub", "a b"), [f32([3]), f32([1])])["y"], f32([2]))
    assert not onnx_backend.supports_device("CUDA")


def test_compare_names_the_first_node_that_differs(monkeypatch):
    monkeypatch.setattr("treadle._onnx.custom_ops._importers", {})
    source = model_of(
        [node("Exp", "b", name="last"), node("Sin", "x", "a"), node("Tanh", "a", "b", name="odd")], {"x": (9,)}
    )
    assert td.compare(source, {"x": normal(9)})
    td.register_onnx_op("Tanh", lambda x: x)
    result = td.compare(source, normal(9))
    assert (bool(result), result.node, result.op, result.tensor) == (False, "odd", "Tanh", "b")
    assert 'node "odd" (Tanh) is the first that differs from ONNX Runtime' in str(result)


def test_a_variant_compiles_after_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model_of([node("ReduceSum", "x axes")], {"x": (2, 3), "axes": ("int64", (1,))}), "model.onnx")
    model = td.compile("model.onnx")
    monkeypatch.chdir("/")
    assert_equal(model(np.ones((2, 3), "f4"), i64([1])), f32([[3], [3]]))
    with pytest.raises(td.Error, match="must be a dict"):
        model.profile(None)
