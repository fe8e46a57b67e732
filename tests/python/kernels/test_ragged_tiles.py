"""Hand-written products with a CSR matrix, and their like, with no schedule."""

import numpy as np
import pytest
import scipy.sparse
import treadle as td
import tune_block_sparse

from support import assert_close, assert_equal, normal

ROWS, COLUMNS = 37, 29
# From too few for a vector, to several wide tiles and a part of one.
COUNTS = [0, 1, 3, 4, 17, 33, 64, 150]


def pattern(share=0.3, columns=COLUMNS):
    kept = np.random.default_rng(0).random((ROWS, columns)) < share
    kept[[0, 5, ROWS - 1]] = False
    return scipy.sparse.csr_array(kept * normal(ROWS, columns))


def compiled(term, shape=("m", "columns"), fold=td.sum, after=lambda y: y, dtype="float32", **options):
    """y[*token, row] folds term(x, token, weight, column) over the entries of a row."""
    x, weights = td.input("x", shape, dtype), td.input("weights", ("stored",), dtype)
    columns, starts = td.input("columns", ("stored",), "int32"), td.input("starts", (ROWS + 1,), "int32")

    def element(*index):
        *token, row = index
        entry = td.reduce_axis(starts[row], starts[row + 1])
        return fold(term(x, token, weights[entry], columns[entry]), axis=entry)

    y = td.compute((*shape[:-1], ROWS), element, name="y")
    return td.compile(td.Graph([x, weights, columns, starts], [after(y)]), **options)


def product(x, token, weight, column):
    return weight * x[(*token, column)]


def is_tiled(model):
    return "the generator for compressed rows" in td.explain(model)


def test_a_product_of_any_number_of_tokens(any_cpu):
    model, w = compiled(product, target=any_cpu), pattern()
    assert is_tiled(model)
    for count in COUNTS:
        x = normal(count, COLUMNS)
        np.testing.assert_allclose(model(x, w.data, w.indices, w.indptr), x @ w.toarray().T, atol=1e-5)


@pytest.mark.parametrize("shape", [(70, COLUMNS), (5, COLUMNS), (3, 7, COLUMNS), ("b", "m", COLUMNS)], ids=str)
def test_fixed_and_batched_tokens_with_an_epilogue(shape, monkeypatch):
    monkeypatch.setenv("TREADLE_POISON", "1")
    bias, w = normal(ROWS), pattern()
    model = compiled(product, shape, after=lambda y: td.nn.relu(y + bias))
    x = normal(*({"b": 5, "m": 9}.get(size, size) for size in shape))
    assert is_tiled(model)
    assert_close(model(x, w.data, w.indices, w.indptr), np.maximum(x @ w.toarray().T + bias, 0))


@pytest.mark.parametrize("strides", [False, True])
def test_a_result_with_the_tokens_last(strides):
    x, w = td.input("x", ("m", COLUMNS) if strides else (COLUMNS, "m")), td.sparse.input("w", (ROWS, COLUMNS))

    def element(row, token):
        entry = td.reduce_axis(w.indptr[row], w.indptr[row + 1])
        column = w.indices[entry]
        return td.sum(w.data[entry] * (x[token, column] if strides else x[column, token]), axis=entry)

    model = td.compile(td.Graph([x, w], [td.compute((ROWS, "m"), element)]))
    assert is_tiled(model) == strides
    for count in COUNTS:
        given = normal(COLUMNS, count)
        np.testing.assert_allclose(model(given.T if strides else given, pattern()), pattern() @ given, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int32", "int8"])
def test_another_fold_with_several_reads_of_the_tokens(dtype):
    def term(x, token, weight, column):
        return x[token[0], column] - x[token[0], 0] + weight

    def least(value, axis):
        return td.min(value, axis=axis, init=100)

    model, w = compiled(term, ("m", COLUMNS), least, dtype=dtype), pattern()
    x, weights = (normal(70, COLUMNS) * 9).astype(dtype), (w.data * 9).astype(dtype)
    terms = x[:, w.indices] - x[:, :1] + weights
    expected = np.stack([part.min(1, initial=100) for part in np.split(terms, w.indptr[1:-1], axis=1)], 1)
    assert is_tiled(model)
    assert_equal(model(x, weights, w.indices, w.indptr), expected)


def test_a_guarded_read_of_another_token_is_not_packed():
    def term(x, token, weight, column):
        return weight * td.where(token[0] > 0, x[token[0] - 1, column], 0)

    model, w, x = compiled(term), pattern(), normal(40, COLUMNS)
    assert not is_tiled(model)
    assert_close(model(x, w.data, w.indices, w.indptr)[1:], x[:-1] @ w.toarray().T)


def test_blocks_that_all_tokens_share_are_not_copied_for_each():
    model, inputs = td.compile(tune_block_sparse.make_graph()), tune_block_sparse.make_inputs()
    assert "the generator for segments" in td.explain(model)
    assert_close(model(**inputs).reshape(len(inputs["x"]), -1), inputs["x"] @ inputs["w"].T)


def test_values_that_are_not_finite_reach_only_the_rows_that_read_them():
    w, x = pattern(), normal(40, COLUMNS)
    x[39, 3], x[2, 7] = np.nan, np.inf
    np.testing.assert_allclose(compiled(product)(x, w.data, w.indices, w.indptr), (w @ x.T).T, atol=1e-5)


@pytest.mark.parametrize("count", [1, 20, 70])
def test_indices_are_still_checked(count):
    model, w, x = compiled(product), pattern(), normal(count, COLUMNS)
    for column in (-1, COLUMNS):
        with pytest.raises(td.Error, match=f'reads "x" from index {column} to {column} on axis 1'):
            model(x, w.data, np.append(w.indices[:-1], np.int32(column)), w.indptr)
    with pytest.raises(td.Error, match=r'reads "(weights|columns)" from index'):
        model(x, w.data, w.indices, np.append(w.indptr[:-1], np.int32(w.nnz + 1)))
    # A row whose end lies before its start is empty.
    falling = np.append(w.indptr[:-1], np.int32(0))
    assert_close(model(x, w.data, w.indices, falling), x @ w.toarray().T)


def test_a_few_entries_do_not_copy_a_huge_table():
    w, x = pattern(1e-4, 100_000), normal(8, 100_000)
    model = compiled(product, memory_limit=x.nbytes // 4)
    assert_close(model(x, w.data, w.indices, w.indptr), x @ w.toarray().T)


@pytest.mark.parametrize("tokens", [1, 5, 20, 70])
def test_a_long_row_does_not_drift(tokens):
    count = 1_000_000
    starts = np.int32([0] + [count] * ROWS)
    y = compiled(product)(np.ones((tokens, 3), "f4"), np.full(count, 0.1, "f4"), np.ones(count, "i4"), starts)
    np.testing.assert_allclose(y[:, 0], count * np.float64(np.float32(0.1)), rtol=1e-6)
