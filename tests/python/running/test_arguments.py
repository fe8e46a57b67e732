"""Arrays and numbers that a model cannot take or fill are errors."""

import ml_dtypes
import numpy as np
import pytest
import torch
import treadle as td
from forked import in_child

from support import compiled


@pytest.mark.parametrize(
    ("dtype", "fits", "does_not"),
    [
        ("float16", 65504, 70000),
        ("float32", 3e38, 1e39),
        (ml_dtypes.bfloat16, 3e38, 1e39),
        ("int8", -128, 128),
        ("int64", 2**63 - 1, 2**63),
        ("int32", 2.0, 2.5),
        ("bool", 1, 2),
    ],
)
def test_a_python_number_must_fit_its_input(dtype, fits, does_not):
    model = compiled(lambda x: x[::-1], (dtype, ("n",)))
    assert model([fits]) == np.array([fits]).astype(dtype)
    with pytest.raises(td.Error, match='input "x0": the values do not fit'):
        model([fits, does_not])


def test_infinity_fits_a_float():
    assert compiled(lambda x: -x, ("float16", (1,)))([np.inf]) == -np.inf


@pytest.mark.parametrize(("dtype", "returned"), [("float16", 70000.0), ("int8", 300), ("int32", 2**40)])
def test_a_callbacks_result_must_fit_its_call(dtype, returned):
    model = compiled(lambda x: td.compute((1,), lambda i: td.call(lambda _: returned, x[i], dtype=dtype)), ("f4", (1,)))
    with pytest.raises(td.Error, match=f"returned {returned}"):
        model([0])


@pytest.fixture(scope="module")
def model():
    x = td.input("x", (3, 3))
    return td.compile(td.Graph([x], {"y": x + 1, "z": x + 2}))


X = np.arange(9, dtype="f4").reshape(3, 3)


@pytest.mark.parametrize("strides", [(0, 1), (1, 0), (1, 1), (2, 1)])
def test_an_output_whose_elements_overlap_is_refused(model, strides):
    with pytest.raises(td.Error, match="overlap in memory"):
        model.run({"x": X}, out={"y": torch.zeros(20).as_strided((3, 3), strides)})


def test_two_outputs_may_interleave_but_not_overlap(model):
    whole = np.zeros((3, 7), "f4")
    model.run({"x": X}, out={"y": whole[:, :6:2], "z": whole[:, 1::2]})
    assert whole[0].tolist() == [1, 2, 2, 3, 3, 4, 0]
    with pytest.raises(td.Error, match='outputs "y" and "z" overlap'):
        model.run({"x": X}, out={"y": whole[:, :6:2], "z": whole[:, 2::2]})


@pytest.mark.parametrize("kept_bytes", [0, 8])
def test_a_tensor_whose_storage_is_gone_is_refused(model, kept_bytes):
    gone = torch.ones(3, 3)
    gone.untyped_storage().resize_(kept_bytes)

    def use():
        for call in (model, td.constant, lambda y: model.run({"x": X}, out={"y": y})):
            with pytest.raises(td.Error, match="freed or resized"):
                call(gone)

    in_child(use)
