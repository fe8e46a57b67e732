"""Tuning a kernel of one's own: a product with a block-sparse matrix, whose schedule declares its choices."""

import sys
from typing import Any

import numpy as np
import scipy.sparse
import treadle as td

TOKENS, FEATURES, DEPTH, BLOCK = 128, 3072, 768, 16


def make_graph() -> td.Graph:
    """x @ w.T for blocks of 16 by 1, from the three arrays of `w`. The result's columns stay in blocks."""
    x, w = td.input("x", (TOKENS, DEPTH)), td.sparse.input("w", (FEATURES, DEPTH), format="bsr", block=(BLOCK, 1))

    def element(token: Any, row: Any, within: Any) -> Any:
        block = td.reduce_axis(w.indptr[row], w.indptr[row + 1], name="block")
        return td.sum(w.data[block, within, 0] * x[token, w.indices[block]], axis=block)

    y = td.compute((TOKENS, FEATURES // BLOCK, BLOCK), element, name="y")
    return td.Graph([x, w], [y])


def schedule(s: td.Schedule) -> None:
    """The first option of each choice gives a fair start: it is vectorized and threaded."""
    token, row, within, block = s.loops("y")
    tiles, token = s.split(token, s.choose("tokens", [1, 2, 4, 8, 16]))
    groups, row = s.split(row, s.choose("rows", [1, 4, 16, 96]))
    outer = s.choose("outermost", ["rows", "tokens"])
    s.reorder(*([groups, tiles] if outer == "rows" else [tiles, groups]), row, block, token, within)
    s.unroll(token)
    s.vectorize(within)
    s.parallel(groups if outer == "rows" else tiles)
    if s.choose("sums_in_registers", [False, True]):
        s.stage("y", at=row)


def make_inputs() -> dict[str, Any]:
    """The time depends on the pattern, so tuning needs a real one. This has 90% zeros."""
    rng = np.random.default_rng(0)
    kept = np.repeat(rng.random((FEATURES // BLOCK, DEPTH)) < 0.1, BLOCK, axis=0)
    w = scipy.sparse.bsr_array(kept * rng.standard_normal(kept.shape, np.float32), blocksize=(BLOCK, 1))
    return {"x": rng.standard_normal((TOKENS, DEPTH), np.float32), "w": w}


def main(records: str = "block_sparse.jsonl", budget: str = "30s") -> None:
    inputs = make_inputs()
    speed_up = td.tune(make_graph(), records, budget=budget, inputs=inputs, schedule={"y": schedule})
    model = td.compile(make_graph(), schedule={"y": schedule}, tuning=records)
    error = np.abs(model(**inputs).reshape(TOKENS, FEATURES) - inputs["x"] @ inputs["w"].T).max()
    print(f"{speed_up:.2f}x the speed of the starting schedule; differs from SciPy by {error:.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
