"""ONNX Runtime's Python interface. A test that takes `ort` also runs on ONNX Runtime, which shows that it is right."""

import enum
import inspect
import json
import pickle
import queue
import threading

import numpy as np
import onnxruntime
import pytest
import torch
import treadle as td
from treadle._ort import environment, interface

import onnx
from support import assert_equal, f32, i64, model_of, node, normal

X, PICKS = f32([[-1, 2], [3, -4], [5, 6]]), i64([2, 0])
FEEDS = {"x": X, "i": PICKS}
RELU, PICKED = np.maximum(X, 0), X[PICKS]


def parsed(graph):
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 20]>' + graph)


SOURCE = parsed("g (float[n, 2] x, int64[k] i) => (float[n, 2] y, float[k, 2] z) { y = Relu(x) z = Gather(x, i) }")
MODEL = SOURCE.SerializeToString()


@pytest.fixture(scope="module", params=[td, onnxruntime], ids=lambda module: module.__name__)
def ort(request):
    return request.param


@pytest.fixture(scope="module")
def session(ort):
    return ort.InferenceSession(MODEL)


def error_class(ort, name):
    builtin = {"ValueError": ValueError, "TypeError": TypeError}
    return builtin.get(name) or getattr(ort.capi.onnxruntime_pybind11_state, name)


def public_names(owner):
    return {name for name in dir(owner) if not name.startswith("_")}


@pytest.mark.parametrize("name", interface.__all__)
def test_each_name_is_as_onnx_runtime_has_it(name):
    ours, theirs = getattr(td, name), getattr(onnxruntime, name)
    if isinstance(ours, enum.EnumType):
        assert dict(ours.__members__) == {key: int(value) for key, value in theirs.__members__.items()}
    elif inspect.isclass(ours):
        assert public_names(ours) <= public_names(theirs)
    pairs = [(getattr(ours, key), getattr(theirs, key)) for key in public_names(ours) & public_names(theirs)]
    # Only what ONNX Runtime defines in Python has a signature.
    for own, real in [(ours, theirs), (ours.__init__, theirs.__init__), *pairs]:
        if inspect.isfunction(getattr(real, "__func__", real)) and (name, real.__name__) not in PRIVATE_CONSTRUCTORS:
            assert parameters(own) == parameters(real), real


PRIVATE_CONSTRUCTORS = {(name, "__init__") for name in ("OrtDevice", "OrtValue", "SparseTensor")}


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def test_what_the_classes_lack_is_only_for_other_devices_and_for_training():
    lacking = {
        "InferenceSession": "get_input_epdevices get_input_memory_infos get_output_memory_infos get_tuning_results "
        "get_provider_graph_assignment_info release_captured_graph run_with_ortvaluevector set_ep_dynamic_options "
        "set_tuning_results",
        "SessionOptions": "add_provider_for_devices clear_ep_context_data_read_func set_ep_context_data_read_func "
        "set_provider_selection_policy_delegate",
        "RunOptions": "",
        "IOBinding": "get_outputs_as_ortvaluevector",
        "OrtValue": "as_sparse_tensor ort_value_from_sparse_tensor",
    }
    for name, expected in lacking.items():
        assert public_names(getattr(onnxruntime, name)) - public_names(getattr(td, name)) == set(expected.split())


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_options_have_the_same_defaults(name):
    ours, theirs = getattr(td, name)(), getattr(onnxruntime, name)()
    for key in public_names(theirs):
        if not callable(value := getattr(theirs, key)):
            assert getattr(ours, key) == (int(value) if hasattr(value, "name") else value), key


def test_every_exception_class_is_there():
    real = vars(onnxruntime.capi.onnxruntime_pybind11_state)
    names = [name for name, value in real.items() if inspect.isclass(value) and issubclass(value, Exception)]
    assert sorted(names) == sorted(td.capi.onnxruntime_pybind11_state.__all__)
    assert all(issubclass(error_class(td, name), td.Error) for name in names)


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("no such file.onnx", "NoSuchFile"),
        (b"not a model", "InvalidProtobuf"),
        (3, "TypeError"),
        (parsed("g (float[n] x) => (float[n] y) { y = Unknown(x) }").SerializeToString(), "InvalidGraph"),
        (parsed("g (float[2] x, float[3] w) => (float[n] y) { y = Add(x, w) }").SerializeToString(), "Fail"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_class_of_a_failure_to_load(ort, source, error):
    with pytest.raises(error_class(ort, error)):
        ort.InferenceSession(source)


@pytest.mark.parametrize(
    ("names", "feeds", "error"),
    [
        (None, {"x": X}, "ValueError"),
        (None, FEEDS | {"other": X}, "InvalidArgument"),
        (None, FEEDS | {"x": X.astype("f8")}, "InvalidArgument"),
        (None, FEEDS | {"x": X[0]}, "InvalidArgument"),
        (None, FEEDS | {"x": X.T}, "InvalidArgument"),
        (["other"], FEEDS, "InvalidArgument"),
    ],
)
def test_the_class_of_a_wrong_call(ort, session, names, feeds, error):
    with pytest.raises(error_class(ort, error)) as caught:
        session.run(names, feeds)
    assert not isinstance(caught.value, error_class(ort, "Fail"))


def test_the_class_of_a_failure_in_a_node(ort, session):
    with pytest.raises(error_class(ort, "InvalidArgument")):
        session.run(None, FEEDS | {"i": i64([3])})
    adder = ort.InferenceSession(model_of([node("Add", "a b")], {"a": ("m",), "b": ("n",)}).SerializeToString())
    with pytest.raises(error_class(ort, "Fail")):
        adder.run(None, {"a": normal(2), "b": normal(3)})


def test_a_call_takes_lists_values_and_none(ort, session):
    feeds = {"x": ort.OrtValue.ortvalue_from_numpy(X), "i": PICKS.tolist(), "absent": None}
    for actual, expected in zip(session.run(["z", "y", "z"], feeds), [PICKED, RELU, PICKED], strict=True):
        assert_equal(actual, expected)


def test_run_options(ort, session):
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    assert options.get_run_config_entry("memory.enable_memory_arena_shrinkage") == "cpu:0"
    with pytest.raises(RuntimeError):
        options.get_run_config_entry("other")
    options.terminate = True
    with pytest.raises(error_class(ort, "Fail")) as caught:
        session.run(None, FEEDS, options)
    assert not isinstance(caught.value, error_class(ort, "InvalidArgument"))
    options.terminate = False
    assert_equal(session.run([], FEEDS, run_options=options)[1], PICKED)


def test_a_missing_provider_falls_back_to_the_cpu(ort):
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ort.InferenceSession(
            MODEL, providers=[("CUDAExecutionProvider", {"device_id": 0})], enable_fallback=0
        )
    session.set_providers(["CPUExecutionProvider"], [{}])
    assert session.get_provider_options() == {name: {} for name in session.get_providers()}
    assert session.get_providers() == ort.get_available_providers()[-1:] == ["CPUExecutionProvider"]
    assert ort.get_device() == "CPU"
    for wrong in ([["CPUExecutionProvider"], [{}, {}]], [[3]]):
        with pytest.raises(ValueError, match="provider"):
            session.set_providers(*wrong)


def test_shapes_and_metadata_are_as_onnx_runtime_reports_them(tmp_path):
    source = parsed("""
        g (float[n, m, 4] x, bool[?] u) => (seq(float[n]) s, float[] a, float[p, q, r] b, float[?, ?, ?] c, bool[?] d) {
            s = SequenceConstruct(x) a = Relu(x) b = Relu(x) c = Relu(x) d = Not(u)
        }""")
    source.graph.output[0].type.sequence_type.elem_type.tensor_type.ClearField("shape")
    source.doc_string, source.graph.doc_string = "of the model", "of the graph, né"
    onnx.save(source, path := tmp_path / "model.onnx")
    answers = []
    for ort in (td, onnxruntime):
        options = ort.SessionOptions()
        options.add_free_dimension_override_by_name("m", 3)
        session = ort.InferenceSession(path, options)
        metadata = {key: getattr(session.get_modelmeta(), key) for key in public_names(onnxruntime.ModelMetadata)}
        answers.append([*map(str, session.get_inputs() + session.get_outputs()), metadata, session._model_path])
    assert answers[0] == answers[1]


def test_a_value_shares_its_arrays_memory(ort):
    value = ort.OrtValue.ortvalue_from_numpy(array := X.copy(), "cpu", 0)
    assert (value.shape(), value.data_type(), value.element_type()) == ([3, 2], "tensor(float)", 1)
    assert (value.data_ptr(), value.tensor_size_in_bytes(), value.device_name()) == (array.ctypes.data, 24, "cpu")
    assert (value.has_value(), value.is_tensor(), value.is_tensor_sequence()) == (True, True, False)
    value.update_inplace(RELU)
    for view in (array, value.numpy(), np.asarray(value), torch.from_dlpack(value).numpy()):
        assert_equal(view, RELU)
    with pytest.raises(RuntimeError):
        value.update_inplace(X[0])
    with pytest.raises(RuntimeError):
        ort.OrtValue.ortvalue_from_numpy(X, "cuda")


def test_the_ways_to_make_a_value(ort):
    assert_equal(ort.OrtValue.ortvalue_from_numpy(X.T).numpy(), X.T)
    assert ort.OrtValue.ortvalue_from_numpy(f32(1)).shape() == []
    for kind in (np.int32, onnx.TensorProto.INT32):
        assert ort.OrtValue.ortvalue_from_shape_and_type([2, 0], kind).data_type() == "tensor(int32)"
    tensor = torch.arange(4)
    for source in (tensor, torch.utils.dlpack.to_dlpack(tensor)):
        assert ort.OrtValue.from_dlpack(source).data_ptr() == tensor.data_ptr()


def test_a_value_of_bfloat16_is_read_from_its_bits(ort):
    session = ort.InferenceSession(
        parsed("g (bfloat16[2] x) => (float[2] y) { y = Cast<to=1>(x) }").SerializeToString()
    )
    value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.uint16([0x3F80, 0xC000]), onnx.TensorProto.BFLOAT16)
    assert value.data_type() == "tensor(bfloat16)"
    assert_equal(session.run_with_ort_values(["y"], {"x": value})[0].numpy(), f32([1, -2]))


def test_a_sequence_passes_from_one_call_to_the_next(ort):
    first = parsed("g (float[n, 2] x) => (seq(float[n, 2]) s) { s = SequenceConstruct(x, x) }")
    second = parsed("g (seq(float[n, 2]) s) => (float[m, 2] y) { y = ConcatFromSequence<axis=0>(s) }")
    first, second = (ort.InferenceSession(source.SerializeToString()) for source in (first, second))
    (items,) = first.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(X)})
    assert (items.data_type(), items.is_tensor_sequence(), items.element_type()) == ("seq(tensor(float))", True, 1)
    assert_equal(second.run_with_ort_values(None, {"s": items})[0].numpy(), np.concatenate([X, X]))


def test_bound_outputs_keep_their_order_and_their_memory(session):
    binding = session.io_binding()
    binding.bind_cpu_input("x", x := X.copy())
    binding.bind_cpu_input("i", PICKS)
    binding.bind_output("z")
    binding.bind_output("y", "cpu")
    assert [value.has_value() for value in binding.get_outputs()] == [False, False]
    session.run_with_iobinding(binding)
    picked, copies = binding.get_outputs()[0], binding.copy_outputs_to_cpu()
    x *= 2
    session.run_with_iobinding(binding)
    assert_equal(picked.numpy(), 2 * PICKED)
    assert_equal(copies[1], RELU)
    # Binding it again lets go of that memory.
    binding.bind_output("z")
    x *= 2
    session.run_with_iobinding(binding)
    assert_equal(picked.numpy(), 2 * PICKED)
    assert_equal(binding.copy_outputs_to_cpu()[0], 4 * PICKED)


@pytest.mark.parametrize("rows", [2, 0])
def test_binding_by_address(ort, session, rows):
    x, picks, z = torch.tensor(X), torch.tensor(PICKS), torch.full((3, 2), 9.0)
    binding = ort.IOBinding(session)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.data_ptr())
    binding.bind_input("i", "cpu", 0, onnx.TensorProto.INT64, [rows], picks.data_ptr())
    binding.bind_output("z", "cpu", 0, np.float32, (rows, 2), z.data_ptr())
    session.run_with_iobinding(binding, ort.RunOptions())
    assert z.tolist() == PICKED[:rows].tolist() + [[9, 9]] * (3 - rows)
    binding.bind_output("z", "cpu", 0, np.float32, (3, 2), z.data_ptr())
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)


def test_one_value_is_bound_as_input_and_output(ort, session):
    value, binding = ort.OrtValue.ortvalue_from_numpy(X.copy()), session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_cpu_input("i", PICKS)
    binding.bind_ortvalue_output("y", value)
    session.run_with_iobinding(binding)
    assert_equal(value.numpy(), RELU)


def test_a_misused_binding(ort, session):
    binding = session.io_binding()
    with pytest.raises(RuntimeError):
        binding.bind_cpu_input("other", X)
    with pytest.raises(ValueError, match="shape"):
        binding.bind_output("y", buffer_ptr=X.ctypes.data)
    with pytest.raises(ValueError, match="session"):
        ort.InferenceSession(MODEL).run_with_iobinding(binding)
    for clear in (binding.clear_binding_inputs, binding.clear_binding_outputs):
        for name, array in FEEDS.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("y")
        clear()
        with pytest.raises(RuntimeError):
            session.run_with_iobinding(binding)


def test_run_async_calls_back_from_another_thread(ort):
    options, answers = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(MODEL, options)

    def callback(results, index, error):
        answers.put((index, [x.tolist() for x in results], bool(error), threading.get_ident()))

    feeds = [{"x": X, "i": i64([index])} for index in range(5)]
    for index, feed in enumerate(feeds):
        session.run_async(["z"], feed, callback, index)
    received = sorted(answers.get(timeout=60) for _ in feeds)
    assert [each[1:3] for each in received] == [([[row]], False) for row in X.tolist()] + [([], True)] * 2
    assert threading.get_ident() not in [each[3] for each in received]
    with pytest.raises(ValueError, match="missing"):
        session.run_async(None, {"x": X}, callback, None)


def test_callbacks_that_fail_do_not_stop_later_ones(monkeypatch):
    session, failures = td.InferenceSession(MODEL), queue.Queue()
    monkeypatch.setattr(threading, "excepthook", lambda failure: failures.put(failure.exc_type))
    for _ in range(100):
        session.run_async(None, FEEDS, lambda *_: 1 / 0, None)
    assert {failures.get(timeout=60) for _ in range(100)} == {ZeroDivisionError}


def test_profiling_writes_a_trace(ort, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = ort.InferenceSession(MODEL, options)
    for _ in range(3):
        session.run(None, FEEDS)
    path = session.end_profiling()
    assert [str(each) for each in tmp_path.iterdir()] == [path]
    events = json.loads((tmp_path / path).read_text())
    assert [event["name"] for event in events].count("model_run") == 3
    assert len({event["args"]["op_name"] for event in events if event["cat"] == "Node"}) >= 2
    assert session.end_profiling() == ""


def test_the_optimized_models_file_gives_the_same_results(ort, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    ort.InferenceSession(MODEL, options)
    assert_equal(onnxruntime.InferenceSession(tmp_path / "optimized.onnx").run(["z"], FEEDS)[0], PICKED)


def test_a_copy_that_would_lose_its_weights_is_refused(tmp_path):
    source = model_of([node("Add", "x w")], {"x": (2,)}, constants={"w": f32([1, 2])})
    onnx.save(source, path := tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    (tmp_path / "other").mkdir()
    options = td.SessionOptions()
    for name, reason in [("other/copy.onnx", "external data"), ("copy.ort", "ORT format")]:
        options.optimized_model_filepath = tmp_path / name
        with pytest.raises(td.Error, match=reason):
            td.InferenceSession(path, options)
    options.optimized_model_filepath = tmp_path / "copy.onnx"
    td.InferenceSession(path, options)
    assert_equal(td.InferenceSession(tmp_path / "copy.onnx").run(None, {"x": f32([0, 0])})[0], f32([1, 2]))


def test_settings_that_cannot_be_honoured_are_refused(monkeypatch):
    refused = td.capi.onnxruntime_pybind11_state.NotImplemented
    for attempt in (
        lambda: td.SessionOptions().register_custom_ops_library("ops.so"),
        lambda: td.SessionOptions().add_external_initializers_from_files_in_memory(["w"], [b"1234"], [4]),
        lambda: td.RunOptions().add_active_adapter(object()),
        lambda: td.OrtValue.ortvalue_from_shape_and_type([2], onnx.TensorProto.INT4),
    ):
        with pytest.raises(refused):
            attempt()
    monkeypatch.setattr(environment.process, "has_seed", False)
    td.set_seed(1)
    assert_equal(td.InferenceSession(MODEL).run(["y"], FEEDS)[0], RELU)
    with pytest.raises(refused, match="set_seed"):
        td.InferenceSession(model_of([node("RandomUniformLike", "x")], {"x": (2,)}))


def test_a_cancelled_load(ort):
    options = ort.SessionOptions()
    options.set_load_cancellation_flag(True)
    with pytest.raises(error_class(ort, "ModelLoadCanceled")):
        ort.InferenceSession(MODEL, options)


def test_the_global_thread_count(monkeypatch):
    monkeypatch.setattr(environment.process, "threads", 0)
    td.set_global_thread_pool_sizes(3, 1)
    options = td.SessionOptions()
    options.use_per_session_threads = False
    assert td.InferenceSession(MODEL, options)._model._native.threads == 3


def test_a_session_and_its_errors_pickle():
    session = pickle.loads(pickle.dumps(td.InferenceSession(MODEL)))
    assert_equal(session.run(["z"], FEEDS)[0], PICKED)
    with pytest.raises(td.Error) as caught:
        session.run(None, FEEDS | {"i": i64([3])})
    assert type(pickle.loads(pickle.dumps(caught.value))) is type(caught.value)
