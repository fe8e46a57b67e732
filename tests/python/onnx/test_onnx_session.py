"""A setting that changes results is honoured or refused, in Treadle's options and in ONNX Runtime's own."""

import threading

import onnxruntime
import pytest
import treadle as td
from forked import in_child

import onnx
from support import assert_equal, f32, i64, model_of, node

ADDER = model_of([node("Add", "x w")], {"x": ("n",)}, constants={"w": f32([1, 2])})

pytestmark = pytest.mark.parametrize("module", [td, onnxruntime], ids=lambda module: module.__name__)


def value_of(array):
    return onnxruntime.OrtValue.ortvalue_from_numpy(array)


def test_an_added_initializer_replaces_the_models(module, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TREADLE_CACHE_MB", "10")
    for weight in (f32([10, 20]), f32([30, 40])):
        options, value = module.SessionOptions(), value_of(weight)
        options.add_initializer("w", value)
        assert_equal(td.InferenceSession(ADDER, options).run(None, {"x": f32([0, 0])})[0], weight)
    assert_equal(td.InferenceSession(ADDER).run(None, {"x": f32([0, 0])})[0], f32([1, 2]))


def test_an_initializer_of_another_kind_is_refused(module):
    options, value = module.SessionOptions(), value_of(i64([1, 2]))
    options.add_initializer("w", value)
    with pytest.raises(td.Error, match=r'"w" is float32 \(2\), so it cannot be replaced by int64'):
        td.InferenceSession(ADDER, options)


def test_a_dimension_override_pins_it(module):
    options = module.SessionOptions()
    options.add_free_dimension_override_by_name("n", 2)
    session = td.InferenceSession(ADDER, options)
    assert session.get_inputs()[0].shape == [2]
    with pytest.raises(td.Error, match='input "x"'):
        session.run(None, {"x": f32([0])})


def test_an_entry_that_changes_results_is_refused(module):
    options = module.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    assert td.InferenceSession(ADDER, options).run(None, {"x": f32([0])})[0].tolist() == [1, 2]
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    with pytest.raises(td.Error, match="set_denormal_as_zero"):
        td.InferenceSession(ADDER, options)


def test_terminate_ends_a_call(module):
    session = td.InferenceSession(
        onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 20]>
        g (bool go, float[2] x) => (float[2] y) {
            y = Loop("", go, x) <body = b (int64 i, bool c, float[2] a) => (bool c, float[2] z) { z = Neg(a) }>
        }""")
    )

    def terminate():
        options = module.RunOptions()
        threading.Timer(0.05, setattr, (options, "terminate", True)).start()
        for go in (True, False):
            with pytest.raises(td.Error, match="the call was cancelled"):
                session.run(None, {"go": go, "x": f32([1, 2])}, options)
        options.terminate = False
        assert session.run(None, {"go": False, "x": f32([1, 2])}, options)[0].tolist() == [1, 2]

    in_child(terminate)
