"""Which kernels carry an op's attributes, and as what values."""

import numpy as np
import pytest
import treadle as td

from onnx import helper
from support import model_of, node, normal


def tagged_conv(size=8, **properties):
    nodes = [node("Conv", "x w", "a"), node("Conv", "a w", "b", pads=[1, 1, 1, 1]), node("Relu", "b")]
    helper.set_metadata_props(nodes[1], properties)
    return model_of(nodes, {"x": (1, 16, size, size)}, constants={"w": normal(16, 16, 3, 3)})


def attributes_in(source, **options):
    kernels = []
    td.lower(source, passes=[lambda kernel: kernels.append(kernel) or kernel], **options)
    return [(kernel.name, kernel.attrs) for kernel in kernels]


@pytest.mark.parametrize("schedule", [None, lambda s: None])
@pytest.mark.parametrize("size", [8, 140])  # A large image is padded in place, by a kernel for its border.
def test_only_the_ops_own_kernel_has_them(size, schedule):
    kernels = attributes_in(tagged_conv(size, mine="yes"), schedule=schedule)
    # With a small cache, the padding may end the kernel of the convolution before it.
    assert any(name.endswith(("pad", "border")) for name, _ in kernels)
    assert [(name.endswith("conv_relu"), attrs) for name, attrs in kernels if attrs] == [(True, {"mine": "yes"})]


def test_a_padding_that_is_an_op_of_its_own_keeps_them():
    x = td.input("x", (1, 16, 8, 8))
    padded = td.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]).with_attrs(mine=1)
    y = td.nn.conv(padded, normal(16, 16, 3, 3)).with_attrs(mine=1)
    assert dict(attributes_in(td.Graph([x], [y])))["pad"] == {"mine": 1}


def test_a_hook_or_final_stores_on_its_result_leave_them():
    x = td.input("x", (3,))
    graph = td.Graph([x], [(x * 2).named("y").with_attrs(mine=1)])
    assert attributes_in(graph, hooks={"y": print})[0][1] == {"mine": 1}
    assert "mine" in str(td.lower(graph, passes=[td.ir.final_stores("y", lambda value, _: -value)]))


def test_numbers_from_onnx_are_numbers():
    source = tagged_conv(tile="4", scale="-0.50", id="007", version="1.2.3")
    text = td.lower(source, schedule=lambda s: s.attrs and s.split("w", s.attrs["tile"]))
    assert "w.outer" in str(text)
    attrs = dict(attributes_in(source))["conv_relu"]
    assert attrs == {"tile": 4, "scale": -0.5, "id": "007", "version": "1.2.3"}
    assert (attrs["tile"] * 2, attrs["tile"] == "4", attrs["tile"] != "4", f"{attrs['scale']}") == (8, 1, 0, "-0.50")

    x = td.input("x", (2,))
    y = td.compute((2,), lambda i: x[i] * attrs["scale"] + attrs["tile"]).with_attrs(text="4", again=attrs["tile"])
    assert td.compile(td.Graph([x], [y]))(np.float32([2, 4])).tolist() == [3, 2]
    ((_, own),) = attributes_in(td.Graph([x], [y]))
    assert [(value, type(value)) for value in own.values()] == [(4, int), ("4", str)]
