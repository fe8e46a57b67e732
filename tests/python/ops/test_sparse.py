"""Sparse tensors against SciPy and PyTorch, and pruned weights against the dense result."""

import pickle
import warnings

import numpy as np
import pytest
import scipy.sparse
import torch
import treadle as td

from onnx import helper, numpy_helper
from support import assert_close, assert_equal, f32, i64, is_cpu, kernels_run, model_of, node, normal, session_of

BLOCKS = [None, (1, 1), (2, 2), (16, 1), (1, 8), (3, 5), (12, 4), (48, 40)]
PRODUCTS = {
    "x @ w.T": lambda x, w: x @ w.T,
    "w @ x": lambda x, w: w @ x.T,
    "x @ w": lambda x, w: (x @ w.T) @ w,
    "w.T @ x": lambda x, w: w.T @ (w @ x.T),
}


def pruned(shape, density, block=None, seed=0):
    """A dense array, in which some whole rows are empty too."""
    rng, (height, width) = np.random.default_rng(seed), block or (1, 1)
    kept = rng.random((shape[0] // height, np.prod(shape[1:]) // width)) < density
    kept[1::7] &= density == 1
    return np.kron(kept, np.ones((height, width), "f4")).reshape(shape) * rng.standard_normal(shape, "f4")


def scipy_of(dense, block=None):
    matrix = dense.reshape(len(dense), -1)
    return scipy.sparse.bsr_array(matrix, blocksize=block) if block else scipy.sparse.csr_array(matrix)


def product_model(shape=(6, 5), **options):
    x, w = td.input("x", ("m", shape[1])), td.sparse.input("w", shape, **options)
    return td.compile(td.Graph([x, w], [x @ w.T]))


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.sample(0.2)
def test_one_compile_serves_every_pattern(name, block, target):
    x, w = td.input("x", ("m", 120)), td.sparse.input("w", (240, 120), block=block)
    model = td.compile(td.Graph([x, w], [PRODUCTS[name](x, w)]), target=target)
    for tokens, density in [(0, 0.1), (1, 0.3), (2, 1), (3, 0.2), (17, 0), (40, 1), (128, 0.1), (400, 0.2)]:
        a, dense = normal(tokens, 120), pruned((240, 120), density, block, tokens)
        assert_close(model(a, scipy_of(dense, block)), PRODUCTS[name](a, dense))


@pytest.mark.parametrize("block", [None, (2, 1), (16, 1), (3, 5), (48, 40)], ids=str)
@pytest.mark.parametrize("tokens", [1, 5, 49, 130, "m"])
@pytest.mark.sample(0.2)
def test_constants(tokens, block, target):
    dense, x = pruned((432, 600), 0.15, block), td.input("x", (tokens, 600))
    w = td.sparse.constant(scipy_of(dense, block))
    model = td.compile(td.Graph([x], [product(x, w) for product in PRODUCTS.values()]), target=target)
    for count in [tokens] if tokens != "m" else [0, 1, 9, 20, 64, 200]:
        for actual, product in zip(model(normal(count, 600)), PRODUCTS.values(), strict=True):
            assert_close(actual, product(normal(count, 600), dense))


@pytest.mark.parametrize("dtype", ["float16", "float64", "int32", "int8"])
@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.sample(0.3)
def test_dtypes_batches_vectors_and_epilogues(dtype, is_constant, target):
    dense = np.round(pruned((37, 21), 0.3) * 2).astype(dtype)
    x, bias = np.round(normal(3, 21, 21)).astype(dtype), np.arange(37).astype(dtype)

    def layers(np, x, w):
        return np.maximum(x @ w.T + bias, 0), w @ x - bias[:, None], w @ x[0, 0], x[0, 0] @ w.T + bias

    matrix = torch.tensor(dense).to_sparse()
    function = (
        (lambda x, _: layers(td, x, td.sparse.constant(matrix))) if is_constant else lambda x, w: layers(td, x, w)
    )
    for actual, expected in zip(td.jit(function, target=target)(x, matrix), layers(np, x, dense), strict=True):
        assert_equal(np.asarray(actual), expected)


def test_the_epilogue_is_part_of_the_product():
    x, w = td.input("x", (20, 64)), td.sparse.constant(pruned((48, 64), 0.1))
    model = td.compile(td.Graph([x], [td.nn.relu(td.nn.linear(x, w, normal(48)))]))
    assert len(kernels_run(model, {"x": normal(20, 64)})) == 1


@pytest.mark.parametrize("kind", ["input", "constant", "pruned"])
@pytest.mark.parametrize(
    ("size", "options"),
    [(1, {}), (1, {"stride": 2}), (3, {"padding": 1}), (3, {"stride": 2}), (2, {"dilation": 2})],
    ids=str,
)
@pytest.mark.sample(0.2)
def test_convolutions(kind, size, options, target):
    dense, bias, mixing = pruned((64, 32, size, size), 0.08), normal(64), normal(32, 32, 1, 1)
    x, given = td.input("x", ("n", 32, "h", "w")), td.sparse.input("w", dense.shape)
    w = {"input": given, "constant": td.sparse.constant(scipy_of(dense), shape=dense.shape), "pruned": dense}[kind]
    # After a dense convolution, the channels are innermost.
    outputs = [td.nn.relu(td.nn.conv(image, w, bias, **options)) for image in (x, td.nn.conv(x, mixing))]
    model = td.compile(td.Graph([x, given], outputs), target=target)
    for shape in [(1, 32, 3, 3), (2, 32, 9, 14), (1, 32, 20, 70)]:
        a = torch.tensor(normal(*shape))
        for actual, image in zip(model(a, scipy_of(dense)), (a, torch.conv2d(a, torch.tensor(mixing))), strict=True):
            assert_close(
                actual.numpy(), torch.conv2d(image, torch.tensor(dense), torch.tensor(bias), **options).relu().numpy()
            )


def every_format(dense):
    tensor = torch.tensor(dense)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        formats = [scipy.sparse.csr_array(dense).asformat(f) for f in ("csr", "csc", "coo", "lil", "dok", "dia", "bsr")]
        formats += [scipy.sparse.csr_matrix(dense), scipy_of(dense, (2, 3)), scipy_of(dense, (4, 2)), dense, tensor]
        formats += [tensor.to_sparse(), tensor.to_sparse(1), tensor.to_sparse_csr(), tensor.to_sparse_csc()]
        return [*formats, tensor.to_sparse_bsr((2, 3)), tensor.to_sparse_bsc((2, 3))]


@pytest.mark.parametrize("options", [{}, {"index_dtype": "int64"}, {"format": "bsr", "block": (2, 3)}], ids=str)
def test_every_format(options):
    model, x = product_model((8, 12), **options), normal(5, 12)
    for dense in (pruned((8, 12), 0.3), np.zeros((8, 12), "f4")):
        for matrix in every_format(dense):
            assert_close(np.asarray(model(x, matrix)), x @ dense.T)


def test_every_format_as_a_constant():
    dense = pruned((8, 12), 0.3)
    graph = td.Graph([], [td.sparse.constant(matrix).to_dense() for matrix in every_format(dense)])
    for result in td.compile(graph)():
        assert_equal(result, dense)


def raw(data, indices, indptr, shape=(6, 5), dtype="i4", kind=scipy.sparse.csr_array):
    matrix = kind(shape, dtype="f4")
    matrix.data, matrix.indices, matrix.indptr = f32(data), np.array(indices, dtype), np.array(indptr, dtype)
    return matrix


@pytest.mark.parametrize("dtype", ["i4", "i8"])
@pytest.mark.parametrize("tokens", [1, 20])
def test_unsorted_and_repeated_indices_and_empty_rows(dtype, tokens):
    matrix, x = (
        raw([1, 2, 3, 4, 5, 6, 9], [4, 0, 4, 2, 2, 1, 99], [0, 0, 3, 3, 6, 6, 6], dtype=dtype),
        normal(tokens, 5),
    )
    expected = x @ matrix.T
    assert_close(product_model(index_dtype=dtype)(x, matrix), expected)
    assert_close(product_model(block=(2, 1))(x, matrix), expected)
    assert_close(td.jit(lambda x: x @ td.sparse.constant(matrix).T)(x), expected)


def test_only_stored_entries_meet_an_infinity():
    dense, x = pruned((64, 40), 0.6), normal(30, 40)
    x[:, 0] = np.inf
    expected = x @ scipy_of(dense).T
    assert_close(product_model(dense.shape)(x, scipy_of(dense)), expected)
    assert_close(td.jit(lambda x: x @ td.sparse.constant(dense).T)(x), expected)


BAD_MATRICES = [
    (([1, 2], [0, 1], [0, 2, 1, 2, 2, 2, 2]), "indptr falls from 2 to 1 in row 1"),
    (([1, 2], [0, 1], [0, 2**31 - 1, 2, 2, 2, 2, 2]), "indptr falls from 2147483647 to 2 in row 1"),
    (([1, 2], [0, 1], [0, 1, 1, 1, 1, 1, 3]), "indptr must run from 0 to at most 2, but it runs from 0 to 3"),
    (([1, 2], [0, 1], [-9, 1, 1, 1, 1, 1, 2]), "but it runs from -9 to 2"),
    (([1, 2], [0, 5], [0, 1, 1, 1, 1, 1, 2]), "indices holds 5, but there are 5 columns"),
    (([1, 2], [-1, 0], [0, 1, 1, 1, 1, 1, 2]), "indices holds -1, but there are 5 columns"),
    (([1, 2], [0, 2**32], [0, 1, 1, 1, 1, 1, 2], (6, 5), "i8"), "indices holds 4294967296"),
    (([1, 2], [0, 1], [0, 1, 2]), "expected shape|does not fit"),
    (([1], [0, 1], [0, 1, 1, 1, 1, 1, 2]), '"w.count" is 2 here|does not fit'),
    (([1], [6], [0, 1, 1, 1, 1, 1], (6, 5), "i4", scipy.sparse.csc_array), "indices holds 6, but there are 6 rows"),
]


@pytest.mark.parametrize("options", [{}, {"index_dtype": "int64"}, {"block": (2, 1)}], ids=str)
def test_a_broken_matrix_is_an_error(options):
    model = product_model(**options)
    for arguments, message in BAD_MATRICES:
        with pytest.raises(td.Error, match=f'^input "w.*({message})'):
            model(normal(20, 5), raw(*arguments))
        with pytest.raises(td.Error, match=message):
            td.sparse.constant(raw(*arguments))
    for wrong, message in [
        (scipy_of(normal(6, 4)), r"expected shape \(6, 5\), but got \(6, 4\)"),
        (None, "expected a sparse matrix"),
        (scipy_of(normal(6, 5, dtype="f8")), "expected dtype float32, but got float64"),
    ]:
        with pytest.raises(td.Error, match=message):
            model(normal(20, 5), wrong)


@pytest.mark.parametrize("format", ["csr", "coo"])
def test_scipys_default_dtype_gets_an_error_that_names_the_cure(format):
    matrix, x, w = scipy.sparse.eye(3, format=format), np.ones(3, "f4"), td.sparse.input("w", (3, 3))
    graph = td.Graph([w], [w @ x])
    model = td.compile(graph)
    for call in (model, graph, lambda m: model.run({"w": m})):
        with pytest.raises(
            td.Error, match=r'got float64; convert the matrix with .astype\("float32"\).*dtype="float64"'
        ):
            call(matrix)
    assert model(matrix.astype("float32")).tolist() == [1, 1, 1]
    wide = td.sparse.input("w", (3, 3), dtype="float64")
    assert td.compile(td.Graph([wide], [wide @ x]))(matrix).tolist() == [1, 1, 1]


def test_symbolic_sizes_saving_and_calling(tmp_path):
    x, w = td.input("x", ("k", "m")), td.sparse.input("w", ("n", "k"))
    graph = td.Graph([w, x], [w @ x])
    model = td.compile(td.Graph(graph.inputs, [graph.outputs[0] * 2]).rewrite(lambda _: None), hooks={})
    model.save(tmp_path / "model.tdl")
    for loaded in (model, td.load(tmp_path / "model.tdl"), pickle.loads(pickle.dumps(model))):
        assert loaded.inputs[0] == td.TensorInfo("w", np.dtype("f4"), ("n", "k"), "csr")
        for n, k, m in [(9, 4, 3), (200, 300, 33), (3, 0, 2), (0, 3, 9)]:
            dense = normal(n, k) * (normal(n, k) > 1)
            assert_close(loaded(w=scipy.sparse.csr_array(dense), x=normal(k, m)), dense @ normal(k, m) * 2)
    with pytest.raises(td.Error, match='dimension "k" is 3 here, but 4'):
        model(scipy_of(normal(2, 4)), normal(3, 5))
    pinned = td.compile(graph, dims={"n": 2, "k": 4})
    assert_close(pinned(scipy_of(normal(2, 4)), normal(4, 5)), normal(2, 4) @ normal(4, 5))


def test_the_parts_can_be_fed_by_name():
    matrix, x = scipy_of(pruned((6, 5), 0.5)), normal(3, 5)
    feeds = {"x": x, "w.data": matrix.data, "w.indices": matrix.indices, "w.indptr": matrix.indptr}
    assert_close(product_model()(**feeds), x @ matrix.T)
    with pytest.raises(td.Error, match='input "w" is missing'):
        product_model()(x)


def test_other_ops_ask_for_a_dense_tensor():
    w = td.sparse.input("w", (4, 4))
    for misuse in (lambda: td.exp(w), lambda: td.sum(w), lambda: w @ w):
        with pytest.raises(td.Error, match=r"to_dense\(\)"):
            misuse()


@pytest.mark.parametrize("block", [None, (4, 1)], ids=str)
@pytest.mark.parametrize(("density", "is_sparse"), [(0.05, True), (0.9, False)])
@pytest.mark.parametrize("tokens", [1, 50, "m"])
def test_pruned_onnx_weights_take_the_sparse_path_where_it_wins(tokens, density, is_sparse, block, target):
    weight = pruned((400, 384), density, block)
    nodes = [node("Gemm", "x w b", "g", transB=1), node("Relu", "g", "r"), node("MatMul", "r t")]
    source = model_of(nodes, {"x": (tokens, 384)}, constants={"w": weight, "b": normal(400), "t": weight})
    model, feeds = td.compile(source, target=target), {"x": normal(70 if tokens == "m" else tokens, 384)}
    assert ["sparse" in name for name in kernels_run(model, feeds)] == [is_sparse and is_cpu(target)] * 2
    assert_close(model(**feeds), session_of(source).run(None, feeds)[0])


@pytest.mark.parametrize("by_coordinates", [False, True])
def test_onnx_sparse_initializers(by_coordinates):
    weight, feeds = pruned((200, 300), 0.05), {"x": normal(40, 200)}

    def source_with(indices):
        values = numpy_helper.from_array(weight[weight != 0], "w")
        source = model_of([node("MatMul", "x w")], feeds)
        source.graph.sparse_initializer.append(
            helper.make_sparse_tensor(values, numpy_helper.from_array(indices), weight.shape)
        )
        return source

    indices = np.argwhere(weight) if by_coordinates else np.flatnonzero(weight)
    model = td.compile(source_with(indices))
    assert "sparse" in kernels_run(model, feeds)[0]
    assert_close(model(**feeds), feeds["x"] @ weight)
    with pytest.raises(td.Error, match=r'sparse tensor "w": value 0 has the index -\d+, which is out of range'):
        td.compile(source_with(indices - i64(10**6)))


def test_a_constant_needs_values_in_a_box():
    for matrix in (td.sparse.input("a", (4, 4)), [[1, 2], [3]]):
        with pytest.raises(td.Error, match=r"^constant: "):
            td.sparse.constant(matrix)
