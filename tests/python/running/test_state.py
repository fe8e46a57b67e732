"""What a model keeps from call to call."""

import copy
import pickle
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import deployed
import numpy as np
import pytest
import torch
import treadle as td

from onnx import helper
from support import assert_close, assert_equal, f32, graph_of, i64, is_cpu, model_of, node, normal, session_of, uses

HEADS, DEPTH = 2, 16
PROGRAM = r"""
#include <iostream>
#include <treadle/treadle.hpp>

int main(int, char** argv) {
  const float numbers[] = {1, 2};
  const treadle::Tensor x(numbers, {2});
  const auto sum = [&](treadle::State& state) { return state.run({x})[0].elements<float>()[0]; };
  treadle::State state = treadle::Model::load(argv[1]).start();
  std::cout << sum(state) << " " << sum(state) << " " << state.length() << "\n";
  treadle::State other = state.fork();
  other.truncate(1);
  state.set("past", treadle::Tensor(numbers, {0}));
  std::cout << sum(other) << " " << sum(state) << "\n";
  other.reset();
  std::cout << other.length() << "\n";
  try {
    treadle::Model::load(argv[1]).run({x});
  } catch (const treadle::Error& error) {
    std::cout << error.what() << "\n";
  }
}
"""


@pytest.fixture(autouse=True)
def _poison(monkeypatch):
    monkeypatch.setenv("TREADLE_POISON", "1")


def decoder():
    """Its `word` is looked up after the cache is written, so a bad one fails the call late."""
    new, past = ("batch", HEADS, "tokens", DEPTH), ("batch", HEADS, "past", DEPTH)
    nodes = [
        node("Mul", "x x", "v"),
        node(
            "Attention", ["x", "x", "v", "", "past.key", "past.value"], "mixed present.key present.value", is_causal=1
        ),
        node("ReduceMax", "mixed", "peak", keepdims=0),
        node("Less", "peak lowest", "never"),
        node("Where", "never zero word", "late"),
        node("Gather", "factors late", "factor"),
        node("Mul", "mixed factor"),
    ]
    inputs = {"x": new, "past.key": past, "past.value": past, "word": ("int64", ())}
    constants = {"factors": f32([1, 2]), "lowest": f32(-1e30), "zero": i64(0)}
    return model_of(nodes, inputs, "y present.key present.value", constants, opset=23)


def whole(x):
    q = torch.from_numpy(x)
    return torch.nn.functional.scaled_dot_product_attention(q, q, q * q, is_causal=True).numpy()


def feed(state, x, *cuts):
    return np.concatenate([state(np.ascontiguousarray(part), i64(0)) for part in np.split(x, cuts, 2)], 2)


@pytest.fixture(scope="module")
def model():
    return td.compile(decoder(), state="auto")


def test_a_cache_grows_in_place(local_target):
    model, x = td.compile(decoder(), state="auto", target=local_target), normal(2, HEADS, 700, DEPTH)
    assert [info.name for info in model.inputs + model.outputs] == ["x", "word", "y"]
    assert "each call updates 2 tensors in place" in td.explain(model)
    state = model.start()
    assert state.length == 0
    assert_close(feed(state, x, 5, 6, 7, 7, 9, 300, 301, 308, 699), whole(x))
    assert state.length == 700


def test_a_state_on_a_gpu(gpu):
    state, x = td.compile(decoder(), state="auto", target=gpu).start(), normal(2, HEADS, 9, DEPTH)
    assert not is_cpu(gpu)
    assert_close(feed(state, x, 5, 6), whole(x))
    state.truncate(4)
    assert_close(feed(state.fork(), x[:, :, 4:], 1), whole(x)[:, :, 4:])


def test_fork_truncate_and_reset(model):
    x, other = normal(1, HEADS, 12, DEPTH), normal(1, HEADS, 13, DEPTH)[:, :, :12].copy()
    other[:, :, :5] = x[:, :, :5]
    state = model.start()
    feed(state, x[:, :, :8])
    for twin in (state.fork(), copy.deepcopy(state)):
        twin.truncate(5)
        assert_close(feed(twin, other[:, :, 5:], 1), whole(other)[:, :, 5:])
    assert_close(feed(state, x[:, :, 8:]), whole(x)[:, :, 8:])
    for length in (-1, 13):
        with pytest.raises(td.Error, match=f"length 12 cannot be truncated to {length}"):
            state.truncate(length)
    with pytest.raises(td.Error, match=r'dimension "batch" is 3 here, but 1 in input "past.key"'):
        feed(state, normal(3, HEADS, 1, DEPTH))
    state.reset()
    assert_close(feed(state, normal(3, HEADS, 4, DEPTH), 2), whole(normal(3, HEADS, 4, DEPTH)))


@pytest.mark.parametrize("rows", [[2, 0, 0], [1], [0, 0, 2, 1, 2]])
def test_selecting_rows_of_the_batch(model, rows):
    x, state = normal(3, HEADS, 7, DEPTH), model.start()
    feed(state, x[:, :, :6])
    with pytest.raises(td.Error, match="no row 3"):
        state._native.select([0, 3])
    state._native.select(rows)
    assert_close(feed(state, x[rows, :, 6:]), whole(x)[rows, :, 6:])


def test_a_call_that_fails_changes_nothing(model):
    x, state = normal(1, HEADS, 9, DEPTH), model.start()
    with pytest.raises(td.Error, match="out of range"):
        state(normal(5, HEADS, 2, DEPTH), i64(7))
    feed(state, x[:, :, :4])
    with pytest.raises(td.Error, match="out of range"):
        state(normal(1, HEADS, 3000, DEPTH), i64(7))
    with pytest.raises(td.Error, match="timeout"):
        state.run({"x": normal(1, HEADS, 30000, DEPTH), "word": i64(0)}, timeout=0.02)
    assert_close(feed(state, x[:, :, 4:]), whole(x)[:, :, 4:])


def test_the_memory_limit_counts_the_state():
    state, x = td.compile(decoder(), state="auto", memory_limit=1 << 20).start(), normal(1, HEADS, 100, DEPTH)
    with pytest.raises(td.Error, match="out of memory"):
        feed(state, np.tile(x, (1, 1, 50, 1)), *range(100, 5000, 100))
    assert 1000 < state.length < 4096
    state.truncate(0)
    assert_close(feed(state, x), whole(x))


def test_states_share_a_model_across_threads(model):
    texts = [normal(1, HEADS, 40 + i, DEPTH) for i in range(6)]
    with ThreadPoolExecutor(6) as pool:
        for x, result in zip(texts, pool.map(lambda x: feed(model.start(), x, *range(3, 40)), texts), strict=True):
            assert_close(result, whole(x))


def test_a_state_serves_one_call_at_a_time():
    entered, may_leave = threading.Event(), threading.Event()

    def wait(_):
        entered.set()
        may_leave.wait()

    state = td.compile(decoder(), state="auto", hooks={"mixed": wait}).start()
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(feed, state, normal(1, HEADS, 3, DEPTH))
        entered.wait()
        try:
            with pytest.raises(td.Error, match="in use by another call"):
                state.reset()
        finally:
            may_leave.set()
        assert_close(call.result(), whole(normal(1, HEADS, 3, DEPTH)))


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("int8", 3e-3)])
def test_first_values_in_a_saved_model(precision, tolerance, tmp_path):
    td.compile(decoder(), state="auto", precision=precision).save(tmp_path / "model.tdl")
    x = normal(2, HEADS, 9, DEPTH)
    state = td.load(tmp_path / "model.tdl").start(
        {"past.key": x[:, :, :7], "past.value": torch.tensor(x[:, :, :7] ** 2)}
    )
    assert state.length == 7
    assert_close(feed(state, x[:, :, 7:]), whole(x)[:, :, 7:], tolerance)


def test_int8_halves_the_cache():
    def capacity(precision):
        state = td.compile(decoder(), state="auto", precision=precision, memory_limit=1 << 20).start()
        with pytest.raises(td.Error, match="out of memory"):
            feed(state, normal(1, HEADS, 9000, DEPTH), *range(10, 9000, 10))
        return state.length

    assert capacity("int8") > 1.3 * capacity("float32")


def test_a_huge_value_stays_finite_in_a_halved_cache():
    state = td.compile(decoder(), state="auto", precision="int8").start()
    assert (feed(state, np.full((1, HEADS, 2, DEPTH), 300, "f4"), 1) == 65504).all()


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"past": "present.key"}, '"past" is not among the model\'s inputs'),
        ({"past.key": "present.key", "past.value": "present.key"}, "is in two pairs"),
        ({"word": "y"}, 'the output "y" cannot be the next value of "word"'),
        ("yes", 'state must be "auto"'),
    ],
)
def test_bad_pairs(state, message):
    with pytest.raises(td.Error, match=message):
        td.compile(decoder(), state=state)


def test_misuse(model):
    plain = model_of([node("Relu", "x")], {"x": (2,)})
    for misuse, message in [
        (lambda: model(normal(1, HEADS, 1, DEPTH), i64(0)), r'keeps "past.key" from call to call.*start\(\)'),
        (lambda: td.compile(plain).start(), "has no state"),
        (lambda: td.compile(plain, state="auto"), 'name the pairs among the inputs "x" and the outputs "y"'),
        (lambda: model.start({"x": f32([1])}), 'no state tensor "x"'),
        (lambda: model.start({"past.key": normal(1, 3, 1, DEPTH)}), r"expected shape \(batch, 2, past, 16\)"),
        (lambda: pickle.dumps(model.start()), "cannot be pickled"),
    ]:
        with pytest.raises(td.Error, match=message):
            misuse()


def test_a_streaming_lstm():
    inputs = {"x": ("steps", "batch", 4), "h0": (1, "rows", 8), "c0": (1, "rows", 8)}
    lstm = node("LSTM", ["x", "w", "r", "", "", "h0", "c0"], "y hn cn", hidden_size=8)
    source = model_of([lstm], inputs, "y hn cn", {"w": normal(1, 32, 4), "r": normal(1, 32, 8)})
    x, zeros = normal(9, 3, 4), np.zeros((1, 3, 8), "f4")
    expected = session_of(source).run(None, {"x": x, "h0": zeros, "c0": zeros})[0]
    state = td.compile(source, state="auto").start()
    first, twin = state(x[:4]), state.fork()
    for each in (state, twin):
        assert_close(np.concatenate([first, each(x[4:5]), each(x[5:])]), expected)
    with pytest.raises(td.Error, match='each call writes over "h0"'):
        state.truncate(0)


def test_an_old_value_that_is_still_needed():
    x, past = td.input("x", ("n",)), td.input("past", (4,))
    index = td.input("index", ("n",), "int64")
    present = td.scatter_elements(past, index, x)
    graph = td.Graph([x, index, past], {"change": present - past, "present": present})
    state = td.compile(graph, state="auto").start()
    assert state([5, 6], [0, 3]).tolist() == [5, 0, 0, 6]
    assert state([1], [3]).tolist() == [0, 0, 0, -5]


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_a_scatter_in_place_is_undone(mode):
    nodes = [node("TensorScatter", "past x start", "present", mode=mode), node("Gather", "present word", axis=0)]
    inputs = {
        "past": ("batch", 6, 4),
        "x": ("batch", "n", 4),
        "start": ("int64", ("batch",)),
        "word": ("int64", ("k",)),
    }
    model = td.compile(model_of(nodes, inputs, "y present", opset=24), state="auto")
    assert "updates 1 tensor in place" in td.explain(model)
    state, expected, x = model.start(), np.zeros((2, 6, 4), "f4"), normal(2, 2, 4)
    for start in ([0, 1], [4, 2], [5, 11] if mode == "circular" else [1, 1]):
        with pytest.raises(td.Error, match="out of range"):
            state(normal(2, 3, 4), i64([3, 0]), i64([2]))
        for row in range(2):
            expected[row, (start[row] + np.arange(2)) % 6] = x[row]
        assert_equal(state(x, i64(start), i64([0, 1])), expected)


def test_grouped_attention_with_texts_of_different_lengths():
    cache = ("batch", 2, "past", DEPTH)
    inputs = {"q": ("batch", "n", 6 * DEPTH), "k": ("batch", "n", 2 * DEPTH), "v": ("batch", "n", 2 * DEPTH)}
    inputs |= {"past_k": cache, "past_v": cache, "last": ("int32", ("batch",)), "total": ("int32", ())}
    attention = node("GroupQueryAttention", list(inputs), "mixed present_k present_v", num_heads=6, kv_num_heads=2)
    attention.domain = "com.microsoft"
    nodes = [attention, node("Gather", "mixed word", axis=0)]
    source = model_of(nodes, inputs | {"word": ("int64", ("batch",))}, "y present_k present_v")
    source.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    model, peer = td.compile(source, state="auto"), session_of(source)
    assert "updates 2 tensors in place" in td.explain(model)
    state, rng = model.start(), np.random.default_rng(0)
    past = dict.fromkeys(["past_k", "past_v"], np.zeros((2, 2, 0, DEPTH), "f4"))
    for step in range(4):
        count = 1 if step else 150
        feeds = {name: rng.standard_normal((2, count, inputs[name][2]), "f4") for name in "qkv"}
        feeds |= {"last": np.int32([149, 2]) + step, "total": np.array(150 + step, "i4"), "word": i64([0, 1])}
        with pytest.raises(td.Error, match="out of range"):
            state.run(feeds | {"k": feeds["v"], "word": i64([0, 2]), "last": feeds["last"] - (step > 0)})
        expected, past["past_k"], past["past_v"] = peer.run(None, feeds | past)
        assert_close(state.run(feeds)["y"][:, :3], expected[:, :3])
    assert state.length == 153


class Streaming(torch.nn.Module):
    """With a static cache, the tail of a convolution's input, and a count."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv1d(4, 4, 3)
        self.cache, self.tail = torch.nn.Buffer(torch.zeros(1, 4, 32)), torch.nn.Buffer(torch.randn(1, 4, 2))
        self.count = torch.nn.Buffer(torch.tensor(3), persistent=False)

    def forward(self, x):
        padded = torch.cat([self.tail, x], 2)
        self.tail.copy_(padded[..., -2:])
        self.cache.index_copy_(2, self.count + torch.arange(x.shape[2]), self.conv(padded))
        self.count += x.shape[2]
        return {"sum": self.cache.cumsum(2)}


@torch.no_grad()
def test_the_buffers_that_a_module_writes():
    module = Streaming()
    graph = td.from_torch(module, (torch.randn(1, 4, 5),), dynamic_shapes=({2: torch.export.Dim.DYNAMIC},))
    model = pickle.loads(pickle.dumps(td.compile(graph)))
    assert "updates 1 tensor in place" in td.explain(model)
    state = model.start()
    for count in (5, 2, 9):
        with pytest.raises(td.Error, match="out of range"):
            state(torch.randn(1, 4, 30))
        x = torch.randn(1, 4, count)
        assert_close(state(x)["sum"].numpy(), module(x)["sum"].numpy())
    with pytest.raises(td.Error, match='the module writes "cache"'):
        td.compare(module, x)


def test_a_loop_appends_along_an_inner_axis_in_place():
    steps = [
        node("Gather", "cache last", "row", axis=1),
        node("Sin", "row", "new"),
        node("Concat", "cache new", "longer", axis=1),
        node("Identity", "goes", "still"),
    ]
    inputs = {"i": ("int64", ()), "goes": ("bool", ()), "cache": (3, None, 8)}
    loop = node("Loop", ["count", "", "x"], body=graph_of(steps, inputs, "still longer", {"last": i64([-1])}))
    model = td.compile(model_of([loop], {"count": ("int64", ()), "x": (3, "n", 8)}))
    expected = x = normal(3, 2, 8)
    for _ in range(300):
        expected = np.concatenate([expected, np.sin(expected[:, -1:])], 1)
    assert_close(model(i64(300), x), expected)
    assert_equal(model(i64(0), x), x)
    assert uses("append", model, {"count": i64(2), "x": x})
    assert "append.copy" not in str(td.lower(model_of([loop], {"count": ("int64", ()), "x": (3, "n", 8)})))


def test_the_command_and_a_cpp_program(tmp_path):
    x, past = td.input("x", ("n",)), td.input("past", ("old",))
    present = td.concatenate([past, x])
    graph = td.Graph([x, past], {"sum": td.sum(present), "present": present})
    td.compile(graph, state="auto").save(tmp_path / "sum.tdl")
    (tmp_path / "main.cpp").write_text(PROGRAM)
    build = deployed.ROOT / "build"
    flags = [f"-I{deployed.ROOT}/include", f"-L{build}", f"-Wl,-rpath,{build}", "-ltreadle_runtime"]
    subprocess.run(["c++", "-std=c++20", tmp_path / "main.cpp", *flags, "-o", tmp_path / "main"], check=True)
    lines = deployed.run_program(tmp_path / "main", [tmp_path / "sum.tdl"])
    assert lines[:-1] == ["3 6 4", "4 3", "0"]
    assert "treadle_start" in lines[-1]

    (tmp_path / "model.onnx").write_bytes(decoder().SerializeToString())
    pairs = ["--state", "past.key=present.key", "--state", "auto"]
    shown = deployed.run_program(build / "treadle", ["show", tmp_path / "model.onnx", *pairs])
    assert shown[-1] == "# State: each call updates 2 tensors in place."
    timed = deployed.run_program(build / "treadle", ["bench", tmp_path / "model.onnx", *pairs, "--budget", "0.01"])
    assert timed[-1].startswith("median")
