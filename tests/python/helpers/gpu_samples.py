"""A small model for each kind of GPU kernel. As a program, it holds all of them to the CPU on the given target."""

import sys

import numpy as np
import treadle as td


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def attention(q, k, v):
    return td.nn.softmax(q @ td.transpose(k, (0, 2, 1)) * 0.25, axis=-1) @ v


def sparse_product(block):
    kept = np.kron(normal(40 // block[0], 24 // block[1]) > 0.5, np.ones(block, "f4"))
    matrix = kept * normal(40, 24)
    return lambda x: td.maximum(x @ td.sparse.constant(matrix, block=None if block == (1, 1) else block).T, 0)


def affine(f, g):
    return f[0] * g[0], f[1] * g[0] + g[1]


ROIS = np.array([[0, 1, 1, 7, 6], [0, 0, 2, 3, 9]], "f4")


def boxes(count):
    corners = np.abs(normal(count, 2, 2)) * np.float32([[3], [2]])
    return np.cumsum(corners, axis=1).reshape(count, 4)


PLACES = (np.arange(700) * 7 % 50).astype("i8")

# Each is a function and its arguments.
SAMPLES = {
    "elementwise": (lambda x: td.tanh(x) * x + 1, normal(3, 200)),
    "vectors": (lambda x, bias: x * 2 + bias, normal(1024, 64), normal(64)),
    "transpose": (lambda x: td.transpose(x, (1, 0)), normal(45, 70)),
    "gather": (lambda x, i: x[i], normal(50, 3), PLACES),
    "scatter": (lambda x, i, u: td.scatter_elements(x, i, u, axis=0), normal(50), PLACES, normal(700)),
    "atomic scatter": (
        lambda x, i, u: td.scatter_elements(x, i, u, axis=0, reduction="max"),
        normal(50),
        PLACES,
        normal(700),
    ),
    "rows": (lambda x: td.sum(x, axis=1), normal(5, 700)),
    "columns": (lambda x: td.max(x, axis=0), normal(90, 37)),
    "long sum": (lambda x: td.sum(x * x), normal(20000)),
    "argmax": (lambda x: td.argmax(td.round(x), axis=1), normal(3, 300)),
    "softmax": (lambda x: td.nn.softmax(x, axis=1), normal(9, 100)),
    "layer norm": (lambda x, w: td.nn.layer_norm(x, w, w), normal(7, 96), normal(96)),
    "matmul": (lambda a, b: td.maximum(a @ b + 1, 0), normal(37, 21), normal(21, 45)),
    "matmul, split along k": (lambda a, b: td.maximum(a @ b + 1, 0), normal(2, 9, 256), normal(2, 256, 11)),
    "convolution": (lambda x: td.nn.conv(x, td.constant(normal(9, 3, 3, 3)), padding=1), normal(1, 3, 7, 6)),
    "attention": (attention, normal(1, 20, 16), normal(1, 70, 16), normal(1, 70, 8)),
    "cumsum": (lambda x: td.cumsum(x, axis=1), normal(2, 9000)),
    "scan of pairs": (lambda a, b: td.associative_scan(affine, (a, b))[1], np.tanh(normal(4000)), normal(4000)),
    "masked_select": (lambda x: td.masked_select(x, x > 0), normal(17000)),
    "nonzero": (lambda x: td.nonzero(x > 1), normal(90, 100)),
    "short sort": (lambda x: td.argsort(td.round(x)), normal(9, 7)),
    "sort": (lambda x: td.argsort(td.round(x * 9)), normal(2100)),
    "topk": (lambda x: td.topk(x, 5)[1], normal(2, 300)),
    "nms": (lambda boxes, scores: td.vision.nms(boxes, scores, 0.3), boxes(280), normal(280)),
    "csr": (sparse_product((1, 1)), normal(35, 24)),
    "csr, one token": (sparse_product((1, 1)), normal(1, 24)),
    "bsr": (sparse_product((4, 2)), normal(35, 24)),
    "roi_pool": (lambda x, rois: td.vision.roi_pool(x, rois, 2, 1.0), normal(1, 4, 10, 10), ROIS),
    "roi_align": (lambda x, rois: td.vision.roi_align(x, rois, 2, 1.0), normal(1, 4, 10, 10), ROIS),
}


def graph_of(name):
    function, *arrays = SAMPLES[name]
    inputs = [td.input(f"x{i}", array.shape, array.dtype) for i, array in enumerate(arrays)]
    return td.Graph(inputs, [function(*inputs)])


def beside_their_sums(shape):
    """One kernel stores each row's sum, and loads it again to append it to the row."""
    x = td.input("x", shape, "int64")
    sums = td.sum(x, axis=1, keepdims=True)
    return td.Graph([x], [sums, td.concatenate([x, sums], axis=1)])


# For `beside_their_sums`: a row for a whole block, and one for each thread.
ROW_SHAPES = [(1, 1100), (300, 6)]


def check(name, target):
    feeds = {f"x{i}": array for i, array in enumerate(SAMPLES[name][1:])}
    model, expected = td.compile(graph_of(name), target=target), td.compile(graph_of(name))(**feeds)
    tolerance = 1e-5 * np.abs(expected).max() if expected.dtype.kind == "f" else 0
    np.testing.assert_allclose(model(**feeds), expected, rtol=0, atol=tolerance, strict=True)
    return model, feeds


if __name__ == "__main__":
    for each in SAMPLES:
        check(each, sys.argv[1])
        print(each, flush=True)
