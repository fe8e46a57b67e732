"""Calls from generated code, hooks and passes."""

import pickle
import subprocess
import sys
import threading
import traceback

import ml_dtypes
import numpy as np
import pytest
import treadle as td

from onnx import helper
from support import assert_close, assert_equal, f32, i64, model_of, node, normal, session_of

X = normal(4, 6)


def graph_of(element, shape=(4, 6)):
    x = td.input("x", (4, 6))
    return td.Graph([x], [td.compute(shape, lambda i, j: element(x, i, j), name="y")])


def test_scalars_and_views_arrive_as_numbers_and_arrays():
    seen = []

    def function(*values):
        seen.append(values)
        return values[0].sum()

    graph = graph_of(
        lambda x, i, j: td.call(
            function, x[i, 1:4], x[:, j], x, x[i, j].astype("float16"), i > 2, -j.astype("int8"), dtype="float32"
        )
    )
    assert_close(td.compile(graph)(X), np.repeat(X[:, 1:4].sum(1, keepdims=True), 6, 1))
    row, column, whole, *scalars = seen[-1]
    assert_equal(column, X[:, 5])
    assert_equal(whole, X)
    assert not row.flags.writeable
    assert scalars == [X[3, 5].astype("f2"), True, -5]


def test_a_call_is_never_dropped_repeated_or_folded():
    calls = []

    def count():
        calls.append(1)
        return len(calls)

    def twice(_):
        value = td.call(count, dtype="int64")
        return (value + 1) * value - value * value + td.call(count, dtype="int64") * 0

    y = td.compute((3,), twice)
    model = td.compile(td.Graph([], [y[:, None] + y]))
    assert not calls
    assert_equal(model(), i64([1, 3, 5])[:, None] + i64([1, 3, 5]))
    assert len(calls) == 6


class BoomError(Exception):
    pass


def test_an_exception_arrives_with_its_traceback_from_a_worker_thread():
    caller, failed = threading.get_ident(), threading.Event()

    def explode_on_a_worker():
        if threading.get_ident() == caller:
            assert failed.wait(60)
        elif not failed.is_set():
            failed.set()
            raise BoomError("on a worker")

    graph = graph_of(lambda x, i, j: x[i, j] + td.call(explode_on_a_worker))
    model = td.compile(graph, threads=2, schedule=lambda s: s.parallel("i"))
    with pytest.raises(BoomError, match="on a worker") as caught:
        model(X)
    assert "explode_on_a_worker" in "".join(traceback.format_tb(caught.tb))
    assert_equal(model(X), X)


def test_a_callback_may_run_a_model_and_must_return_a_number():
    inner = td.compile(graph_of(lambda x, i, j: x[i, j] * 2))
    graph = graph_of(lambda x, i, j: td.call(lambda i, j: inner(X)[i, j], i, j, dtype="float32"))
    assert_equal(td.compile(graph, schedule=lambda s: s.parallel("i"))(X), X * 2)
    with pytest.raises(td.Error, match="returned 'no', but the call is for a number of dtype float32"):
        td.compile(graph_of(lambda x, i, j: td.call(lambda: "no", dtype="float32")))(X)


def test_only_named_functions_are_saved(tmp_path):
    td.register("test.double", lambda value: value * 2)
    named = td.compile(graph_of(lambda x, i, j: td.call("test.double", x[i, j], dtype="float32")))
    assert_equal(pickle.loads(pickle.dumps(named))(X), X * 2)
    with pytest.raises(td.Error, match='"print", so it cannot be saved'):
        td.compile(graph_of(lambda x, i, j: td.call(print))).save(tmp_path / "model.tdl")
    with pytest.raises(td.Error, match=r'"test\.absent", which td.register has not named'):
        td.compile(graph_of(lambda x, i, j: td.call("test.absent")))


def test_c_functions(tmp_path):
    code = "float pick(const float* row, long j, signed char sign) { return row[j] * sign; }"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-O2", "-xc", "-", "-o", tmp_path / "lib.so"], input=code.encode(), check=True
    )
    pick = td.CFunction(tmp_path / "lib.so", "pick")
    graph = graph_of(lambda x, i, j: td.call(pick, x[i].pointer, j, np.int8(-1), dtype="float32"))
    td.compile(graph, schedule=lambda s: s.parallel("i")).save(tmp_path / "model.tdl")
    assert_equal(td.load(tmp_path / "model.tdl")(X), -X)

    def after_a_convolution(x):
        y = td.nn.conv(x, normal(5, 3, 1, 1))
        return y, td.compute(
            y.shape, lambda n, c, h, w: td.call(pick, y[n, c, h].pointer, w, np.int8(1), dtype="float32")
        )

    direct, through_pointers = td.jit(lambda x: [t + 0 for t in after_a_convolution(x)])(normal(1, 3, 4, 4))
    assert_equal(through_pointers, direct)
    with pytest.raises(td.Error, match='cannot load the C function "absent"'):
        td.CFunction(tmp_path / "lib.so", "absent")


def test_a_c_function_converts_to_the_types_that_it_declares():
    cos = td.CFunction("libm.so.6", "cos", args=["float64"], result=np.float64)
    scale = td.CFunction("libm.so.6", "ldexpf", args=["float32", "int32"], result="float32")
    graph = graph_of(lambda x, i, j: td.call(cos, x[i, j], dtype="float32") + td.call(scale, td.call(cos, 1.0), j))
    assert_close(td.compile(graph)(X), (np.cos(X) + np.cos(1) * 2.0 ** np.arange(6)).astype("f4"))
    for element, message in [
        (lambda x, i, j: td.call(td.CFunction("libm.so.6", "cos"), 1.0, dtype="float64"), "float or its double"),
        (lambda x, i, j: td.call(cos, 1, 2), "declared with 1 arguments, but got 2"),
        (lambda x, i, j: td.call(cos, x[i].pointer), "declared as float64, but is a pointer"),
    ]:
        with pytest.raises(td.Error, match=message):
            graph_of(element)


def test_a_saved_model_finds_its_library_beside_itself(tmp_path, monkeypatch):
    (first := tmp_path / "first").mkdir()
    code = b"double twice(double x) { return 2 * x; }"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", first / "lib.so"], input=code, check=True)
    twice = td.CFunction(first / "lib.so", "twice", args=["float64"], result="float64")
    td.compile(graph_of(lambda x, i, j: td.call(twice, x[i, j], dtype="float32"))).save(first / "model.tdl")
    monkeypatch.chdir(first.rename(tmp_path / "moved"))
    program = "import treadle; print(treadle.load('model.tdl')([[1.5] * 6] * 4).sum())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "72.0\n"


@pytest.mark.parametrize(
    ("dtype", "patterns"),
    [
        ("float32", [0x7F800001, 0xFFA00002, 0x7FC00123, 0x80000000, 1]),
        ("float64", [0x7FF0000000000001, 0xFFF8000000000123]),
        ("float16", [0x7C01, 0xFE23, 1]),
        ("bfloat16", [0x7F81, 0xFFC3, 1]),
    ],
)
def test_a_callback_keeps_every_bit(dtype, patterns):
    kind = np.dtype(getattr(ml_dtypes, dtype, dtype))
    bits, seen = np.array(patterns, f"u{kind.itemsize}"), []

    def look(value):
        seen.append(np.array(value, kind).view(bits.dtype).item())
        return value

    x = td.input("x", bits.shape, dtype)
    model = td.compile(td.Graph([x], [td.compute(x.shape, lambda i: td.call(look, x[i], dtype=dtype))]))
    assert model(bits.view(kind)).view(bits.dtype).tolist() == seen == patterns


def conv_net(outputs="y"):
    nodes = [
        node("Conv", "x w", "conv"),
        node("BatchNormalization", "conv s s s s", "norm"),
        node("Relu", "norm", "/layer1/relu_output"),
        node("Identity", "/layer1/relu_output", "alias"),
        node("ReduceSum", "alias", keepdims=0),
    ]
    return model_of(nodes, {"x": ("n", 3, 6, 6)}, outputs, {"w": normal(8, 3, 3, 3), "s": normal(8) ** 2 + 1})


@pytest.mark.parametrize("name", ["x", "w", "conv", "norm", "/layer1/relu_output", "alias", "y"])
def test_a_hook_reads_any_tensor_in_its_logical_layout(name):
    seen, x = [], normal(2, 3, 6, 6)
    result = td.compile(conv_net(), hooks={name: seen.append})(x)
    expected = session_of(conv_net(list({name, "y"}))).run([name, "y"], {"x": x})
    assert_close(seen.pop(), np.asarray(expected[0]))
    assert_close(result, np.asarray(expected[1]))
    assert not seen


def test_a_hook_changes_what_later_ops_read_and_not_the_input():
    def bump(t):
        t[0, 2, 2, 2] += 100

    x = normal(1, 3, 6, 6)
    assert_close(
        td.compile(conv_net(), hooks={"/layer1/relu_output": bump})(x), np.asarray(td.compile(conv_net())(x) + 100)
    )
    td.compile(conv_net(), hooks={"x": bump})(x)
    assert_equal(x, normal(1, 3, 6, 6))
    with pytest.raises(td.Error, match='no tensor "/layer1/relu"; the closest names are "/layer1/relu_output"'):
        td.compile(conv_net(), hooks={"/layer1/relu": bump})


def test_onnx_attributes_reach_schedules_and_passes_through_folding_and_fusion():
    source = conv_net()
    helper.set_metadata_props(source.graph.node[1], {"mine": "yes", "namespace": "exporter"})
    in_schedules, in_passes = [], []
    td.compile(
        source,
        schedule=lambda s: in_schedules.append((s.stages[0], s.attrs)),
        passes=[lambda k: in_passes.append(k.attrs) or k],
    )
    assert in_schedules[0] == ("conv", {"mine": "yes"})
    assert in_passes[0] == {"mine": "yes"}


DOUBLE = graph_of(lambda x, i, j: x[i, j] * 2)


def compile_with(function):
    return td.compile(DOUBLE, schedule=lambda s: s.split("j", 4), passes=[function])


def test_a_pass_inspects_builds_and_starts_from_zeros():
    def only_even_rows(kernel):
        i = kernel.loop("i").var
        (store,) = kernel.find(td.ir.Store)
        assert (store.buffer.name, store.value.op, kernel.loop("i").extent) == ("y", "*", 4)
        kernel = kernel.rewrite(td.ir.Load, lambda load: load + 1)
        return kernel.rewrite(td.ir.Store, lambda s: td.ir.If(i % 2 == 0, s))

    out = np.full((4, 6), 9, "f4")
    compile_with(only_even_rows).run({"x": X}, out={"y": out})
    assert_equal(out, np.where(f32([[1], [0], [1], [0]]), (X + 1) * 2, 0))


def test_a_pass_changes_generated_kernels_too():
    def negate(kernel):
        return kernel.rewrite(
            td.ir.Store, lambda s: td.ir.Store(s.buffer, s.indices, -s.value) if s.buffer.name == "y" else None
        )

    x, w = td.input("x", ("n", 900)), normal(900, 70)
    model = td.compile(td.Graph([x], {"y": x @ w}), passes=[negate])
    assert_close(model(normal(13, 900)), -normal(13, 900) @ w)


def namesake(kernel):
    return kernel.rewrite(td.ir.Store, lambda s: td.ir.Evaluate(td.call(print, td.ir.Var("j.outer"))))


def writes_its_input(kernel):
    return kernel.with_body(td.ir.Store(kernel.buffers["x"], (0, 0), 1))


def runs_too_far(kernel):
    return kernel.rewrite(td.ir.For, lambda f: td.ir.For(f.var, 5, f.body) if f.name == "i" else None)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            namesake,
            'after the pass "namesake": kernel "y": variable "j.outer" is not in scope: it is a different variable',
        ),
        (writes_its_input, 'after the pass "writes_its_input": .* "x", which is one of its inputs'),
        (runs_too_far, 'after the pass "runs_too_far": .* from index 0 to 4 on axis 0, whose size is 4'),
        (lambda kernel: None, "must return a td.ir.Kernel, but it returned NoneType"),
        (lambda kernel: kernel.rewrite(td.ir.Store, lambda s: "text"), "expected a statement, but got str"),
        (lambda kernel: 1 / 0, 'the pass "<lambda>" raised ZeroDivisionError on kernel "y"'),
        (lambda kernel: kernel.loop("h.outer"), 'kernel "y" has no loop "h.outer"; its loops are i, j.outer, j.inner'),
    ],
)
def test_a_faulty_pass_is_blamed(function, message):
    with pytest.raises(td.Error, match=message):
        compile_with(function)(X)


def test_partitioning_takes_the_guards_out_of_a_convolution():
    x, w = td.input("x", (1, 2, "h", "w")), normal(3, 2, 3, 3)
    graph = td.Graph([x], [td.nn.conv(x, w, padding=1)])
    interiors = []

    def schedule(s):
        if "conv" in s.stages:
            s.inline("pad")
            s.split(s.loops("conv")[3], 4)

    def partition(kernel):
        result = td.ir.partition_loops(kernel)
        if "if_else" in str(kernel):
            interiors.append(str(result.with_body(result.loop("h")).loop("w.outer")))
        return result

    model, plain = td.compile(graph, schedule=schedule, passes=[partition]), td.compile(graph)
    assert "if_else" not in interiors[0]
    assert "min(" not in interiors[0].partition("\n")[2]
    for size in [(1, 1), (2, 3), (9, 8), (10, 23)]:
        assert_close(model(normal(1, 2, *size)), plain(normal(1, 2, *size)))


def test_a_pass_that_changes_generated_kernels_keeps_their_results():
    def rebuild(kernel):
        return kernel.with_body([td.call(lambda: None), kernel.body])

    weight = normal(80, 200) * (normal(80, 200) > 1.5)

    def ops(x):
        boxes = td.concatenate([x[:, :2], x[:, :2] + 1], axis=1)
        sparse = [x @ td.sparse.constant(weight).T, weight @ x.T, td.sparse.constant(weight) @ x[0]]
        scans = [td.cumsum(x, axis) for axis in (0, 1, None)]
        return [
            x[x > 0],
            td.nonzero(x > 1),
            td.sort(x),
            td.topk(x.flatten(), 3)[1],
            td.vision.nms(boxes, x[:, 2], 0.3),
            *scans,
            *sparse,
        ]

    x = normal(300, 200)
    for actual, expected in zip(td.jit(ops, passes=[rebuild])(x), td.jit(ops)(x), strict=True):
        assert_equal(actual, expected)


def test_a_hook_on_positions_cannot_lead_their_own_op_astray():
    nodes = [node("TopK", "x k", "values positions"), node("Gather", "x positions", "again")]
    source = model_of(nodes, {"x": (9,)}, "values again", {"k": i64([2])})
    x = np.arange(9, dtype="f4")
    values, again = td.compile(source, hooks={"positions": lambda t: t.fill(3)})(x)
    assert (values.tolist(), again.tolist()) == ([8, 7], [3, 3])
    with pytest.raises(td.Error, match="out of range"):
        td.compile(source, hooks={"positions": lambda t: t.fill(2**40)})(x)
