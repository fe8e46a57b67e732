"""A seeded op's numbers advance each time that it runs, in the same sequence for every new model."""

import pickle

import numpy as np
import onnx.parser
import pytest
import treadle as td

from support import assert_equal, model_of, node, session_of

X = np.full((1, 64), 0.5, "f4")
OPS = {
    "RandomUniform": node("RandomUniform", "", shape=[64], seed=3.0),
    "RandomNormal": node("RandomNormal", "", shape=[64], seed=3.0),
    "RandomUniformLike": node("RandomUniformLike", "x", seed=3.0),
    "RandomNormalLike": node("RandomNormalLike", "x", seed=3.0),
    "Bernoulli": node("Bernoulli", "x", seed=3.0),
    "Multinomial": node("Multinomial", "x", sample_size=20, seed=3.0),
    "Dropout": node("Dropout", "x ratio training", seed=3),
}


@pytest.mark.parametrize("op", OPS)
def test_calls_advance_and_a_new_model_starts_again(op):
    source = model_of([OPS[op]], {"x": X}, constants={"ratio": np.float32(0.5), "training": True})
    model, session = td.compile(source), session_of(source)
    assert len({session.run(None, {"x": X})[0].tobytes() for _ in range(3)}) == 3
    draws = [model(X).tobytes() for _ in range(3)]
    assert len(set(draws)) == 3
    for again in (td.compile(source), pickle.loads(pickle.dumps(model))):
        assert [again(X).tobytes() for _ in range(3)] == draws


def test_iterations_advance_and_each_op_has_its_own_sequence(target):
    source = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 20]>
        g (int64 n) => (float[N, 5] a, float[N, 5] b) {
            a, b = Loop(n, "") <body = body (int64 i, bool c) => (bool c, float[5] u, float[5] v) {
                u = RandomUniform <shape = [5], seed = 1.0> ()
                v = RandomUniform <shape = [5], seed = 1.0> ()
            }>
        }""")
    a, b = td.compile(source, target=target)(4)
    assert len(np.unique(a)) == a.size
    assert_equal(a, b)
    assert_equal(a, td.from_onnx(source)._graph.interpret([np.array(4)])[0])
