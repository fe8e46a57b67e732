"""Sparse weights from SciPy: as an input, as a constant, in a convolution, and in a kernel of one's own."""

from typing import Any

import numpy as np
import scipy.sparse
import treadle as td

BLOCK = 16


def linear(w: td.sparse.Tensor, *inputs: td.sparse.Tensor) -> td.Model:
    x = td.input("x", ("m", 768))
    return td.compile(td.Graph([x, *inputs], [x @ w.T]))


def convolution() -> td.Model:
    """It is fed a (64, 288) matrix."""
    image, w = td.input("image", ("n", 32, "h", "w")), td.sparse.input("w", (64, 32, 3, 3), "float32")
    return td.compile(td.Graph([image, w], [td.nn.conv(image, w, padding=1)]))


def own_kernel() -> td.Model:
    """x @ w.T for blocks of 16 by 1, from the three arrays of `w`."""
    x, w = td.input("x", ("m", 768)), td.sparse.input("w", (3072, 768), format="bsr", block=(BLOCK, 1))

    def element(token: Any, row: Any, within: Any) -> Any:
        block = td.reduce_axis(w.indptr[row], w.indptr[row + 1], name="block")
        return td.sum(w.data[block, within, 0] * x[token, w.indices[block]], axis=block)

    def schedule(s: td.Schedule) -> None:
        token, row, within, block = s.loops("y")
        tiles, token = s.split(token, 4)
        s.reorder(row, tiles, block, token, within)
        s.unroll(token)
        s.vectorize(within)
        s.parallel(row)
        s.stage("y", at=tiles)

    y = td.compute(("m", 3072 // BLOCK, BLOCK), element, name="y")
    return td.compile(td.Graph([x, w], [y.reshape(-1, 3072)]), schedule={"y": schedule})


def random_matrix(shape: tuple[int, int], seed: int, height: int = 1) -> Any:
    rng = np.random.default_rng(seed)
    kept = np.repeat(rng.random((shape[0] // height, shape[1])) < 0.1, height, axis=0)
    return scipy.sparse.csr_array(kept * rng.standard_normal(shape, np.float32))


def main() -> None:
    x = np.random.default_rng(0).standard_normal((50, 768), np.float32)
    first, second = random_matrix((3072, 768), 1), random_matrix((3072, 768), 2, BLOCK)
    w = td.sparse.input("w", (3072, 768), "float32", format="csr")
    any_pattern = linear(w, w)
    results = {
        "as an input": (any_pattern(x, first), first),
        "another pattern": (any_pattern(x, second), second),
        "as a constant": (linear(td.sparse.constant(first))(x), first),
        "own kernel": (own_kernel()(x, second.tobsr((BLOCK, 1))), second),
    }
    for name, (result, matrix) in results.items():
        print(f"{name}: differs from SciPy by {np.abs(result - x @ matrix.T).max():.1e}")
    print("convolved:", convolution()(np.ones((1, 32, 9, 9), np.float32), random_matrix((64, 288), 3)).shape)


if __name__ == "__main__":
    main()
