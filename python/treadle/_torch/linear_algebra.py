"""`torch.linalg`: solving, and factorizations. All of it is computed in float64."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context
from typing import Any

import numpy as np
import torch

from treadle._error import Error
from treadle._graphs.apply import apply_op, apply_op_list
from treadle._graphs.expr import Expr, to_size
from treadle._graphs.graph import Graph
from treadle._graphs.tensor import Tensor, input
from treadle._kernels.compute import compute
from treadle._ops import creation, elementwise, indexing, movement, reduction, scans, sorting
from treadle._torch.complex_numbers import Complex, converts_complex
from treadle._torch.memory import example_of
from treadle._torch.table import as_tensor, converts, current_node, element_of, require, result_dtype

# The exponential's series has this many terms, for a matrix that is scaled to a norm of at most 1/2.
_SERIES_TERMS = 16


def _wide(x: Tensor | float | Expr) -> Tensor:
    return as_tensor(x, "float64")


def _transposed(x: Tensor) -> Tensor:
    return x.transpose([*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def _diagonal(x: Tensor) -> Any:
    return compute((*x.shape[:-2], elementwise.minimum(*x.shape[-2:])), lambda *i: x[(*i, i[-1])])


def _identity(batch: tuple[Any, ...], rows: Any, columns: Any) -> Any:
    return compute((*batch, rows, columns), lambda *i: elementwise.astype(i[-2] == i[-1], "float64"))


def _rows_in_order(x: Tensor, order: Tensor) -> Tensor:
    return indexing.gather_elements(x, movement.broadcast_to(order[..., None], x.shape), -2)


def _with_one_batch(a: Tensor, b: Tensor) -> list[Tensor]:
    batch = (creation.zeros(a.shape[:-2]) + creation.zeros(b.shape[:-2])).shape
    return [movement.broadcast_to(_wide(x), (*batch, *x.shape[-2:])) for x in (a, b)]


def _first_of(flags: Tensor) -> Any:
    """LAPACK's `info`: the first position on the last axis at which a flag is set, counted from 1, or else 0."""
    places = elementwise.where(flags, creation.arange(flags.shape[-1]) + 1, indexing.FAR)
    return reduction.min(places, -1, init=indexing.FAR) % indexing.FAR


@converts("_linalg_check_errors")
def _check(info: Tensor, op: str, *_: object) -> None:
    fault = "not positive definite" if "cholesky" in op else "singular"
    require(element_of(reduction.all(info == 0)), f"a matrix is {fault}")


def _checked(info: Tensor, checks: bool) -> Tensor:
    if checks:
        _check(info, str(current_node.get().target))
    return info


def _solve_triangular(a: Tensor, b: Tensor, is_upper: bool, has_unit_diagonal: bool = False) -> Tensor:
    return apply_op("solve_triangular", *_with_one_batch(a, b), bool(is_upper), bool(has_unit_diagonal))


@converts("linalg_solve_triangular")
def _solve_triangular_on_a_side(a: Tensor, b: Tensor, is_upper: bool, is_left: bool, is_unit: bool) -> Tensor:
    if is_left:
        return _solve_triangular(a, b, is_upper, is_unit)
    return _transposed(_solve_triangular(_transposed(a), _transposed(b), not is_upper, is_unit))


@converts("triangular_solve")
def _triangular_solve(b: Tensor, a: Tensor, is_upper: bool, transposes: bool, is_unit: bool) -> tuple[Tensor, Tensor]:
    solution = _solve_triangular(_transposed(a) if transposes else a, b, is_upper != transposes, is_unit)
    return solution, _with_one_batch(a, b)[0]


class _LU:
    def __init__(self, a: Tensor) -> None:
        self.factors, self.pivots, self.order = apply_op_list("lu_factor", _wide(a))

    def info(self, checks: bool) -> Tensor:
        return _checked(_first_of(_diagonal(self.factors) == 0), checks)

    def solve(self, b: Tensor) -> Tensor:
        factors, b = _with_one_batch(self.factors, b)
        lower = _solve_triangular(factors, _rows_in_order(b, self.order), False, True)
        return _solve_triangular(factors, lower, True)


@converts("linalg_lu_factor_ex")
def _lu_factor(a: Tensor, pivots: bool, checks: bool) -> tuple[Tensor, ...]:
    if not pivots:
        raise Error("elimination without pivoting is not supported")
    lu = _LU(a)
    return lu.factors, lu.pivots + 1, lu.info(checks)


@converts("linalg_inv_ex")
def _inverse(a: Tensor, checks: bool) -> tuple[Tensor, Tensor]:
    lu = _LU(a)
    return lu.solve(_identity((), *a.shape[-2:])), lu.info(checks)


def _is_vector() -> bool:
    """Whether the right-hand side is a vector for each matrix. With symbolic sizes, the trace has a guard for that."""
    a, b = ([*map(example_of, node.meta["val"].shape)] for node in current_node.get().args[:2])
    return len(b) == 1 or b == a[:-1]


@converts("_linalg_solve_ex")
def _solve(a: Tensor, b: Tensor, is_left: bool, checks: bool) -> tuple[Tensor | None, ...]:
    lu = _LU(a if is_left else _transposed(a))
    if _is_vector():
        solution = lu.solve(b[..., None])[..., 0]
    else:
        solution = lu.solve(b) if is_left else _transposed(lu.solve(_transposed(b)))
    return solution, None, None, lu.info(checks)


def _solve_by_parts(a: Complex, b: Complex, checks: bool) -> tuple[Complex, Tensor]:
    """As a real system of twice the size, in which each row and column is split into its two parts."""
    blocks = movement.stack([a.conjugate().pairs(), Complex(a.imag, a.real).pairs()], -3)
    lu = _LU(blocks.reshape(*a.shape[:-2], a.shape[-2] * 2, a.shape[-1] * 2))
    solution = lu.solve(movement.stack([b.real, b.imag], -2).reshape(*b.shape[:-2], b.shape[-2] * 2, b.shape[-1]))
    return Complex(solution[..., 0::2, :], solution[..., 1::2, :]), (lu.info(checks) + 1) // 2


@converts_complex("linalg_inv_ex")
def _complex_inverse(a: Complex, checks: bool) -> tuple[Complex, Tensor]:
    return _solve_by_parts(a, Complex.of(_identity((), *a.shape[-2:])), checks)


@converts_complex("_linalg_solve_ex")
def _complex_solve(a: Complex, b: Complex, is_left: bool, checks: bool) -> tuple[Any, ...]:
    if _is_vector():
        solution, info = _solve_by_parts(a, b.map(lambda part: part[..., None]), checks)
        return solution.map(lambda part: part[..., 0]), None, None, info
    a, b = (z if is_left else z.map(_transposed) for z in (a, b))
    solution, info = _solve_by_parts(a, b, checks)
    return solution if is_left else solution.map(_transposed), None, None, info


# PyTorch would expand these into the forms above, and a check that its graphs cannot hold without an effect token.
converts("linalg_inv")(lambda a: _inverse(a, True)[0])
converts("linalg_solve")(lambda a, b, is_left: _solve(a, b, is_left, True)[0])
converts("linalg_lu_factor")(lambda a, pivots: _lu_factor(a, pivots, True)[:2])
converts_complex("linalg_inv")(lambda a: _complex_inverse(a, True)[0])
converts_complex("linalg_solve")(lambda a, b, is_left: _complex_solve(a, b, is_left, True)[0])


@converts("_linalg_det")
def _determinant(x: Tensor) -> tuple[Tensor, None, None]:
    return apply_op("determinant", x), None, None


@converts("_linalg_slogdet")
def _log_determinant(a: Tensor) -> tuple[Any, ...]:
    lu = _LU(a)
    diagonal = _diagonal(lu.factors)
    signs = elementwise.where(diagonal != diagonal, 0, elementwise.sign(diagonal))
    signs = elementwise.where(lu.pivots == creation.arange(a.shape[-1]), signs, -signs)
    return reduction.prod(signs, -1), reduction.sum(elementwise.log(abs(diagonal)), -1), None, None


@converts("linalg_cholesky_ex")
def _cholesky(a: Tensor, is_upper: bool, checks: bool) -> tuple[Tensor, Tensor]:
    factor = apply_op("cholesky", _wide(a if is_upper else _transposed(a)))
    return factor if is_upper else _transposed(factor), _checked(_first_of(~(_diagonal(factor) > 0)), checks)


@converts("cholesky linalg_cholesky")
def _checked_cholesky(a: Tensor, is_upper: bool) -> Tensor:
    return _cholesky(a, is_upper, True)[0]


@converts("cholesky_solve")
def _cholesky_solve(b: Tensor, factor: Tensor, is_upper: bool) -> Tensor:
    upper = factor if is_upper else _transposed(factor)
    return _solve_triangular(upper, _solve_triangular(_transposed(upper), b, False), True)


@converts("cholesky_inverse")
def _cholesky_inverse(factor: Tensor, is_upper: bool) -> Tensor:
    _checked(_first_of(_diagonal(factor) == 0), True)
    return _cholesky_solve(_identity((), *factor.shape[-2:]), factor, is_upper)


@converts("linalg_qr")
def _qr(a: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    columns = a.shape[-2] if mode == "complete" else elementwise.minimum(*a.shape[-2:])
    q, r = apply_op_list("qr", _wide(a), to_size(columns))
    return creation.zeros(0) if mode == "r" else q, movement.triu(r[..., :columns, :])


def _normalized(a: Tensor) -> tuple[Tensor, Tensor]:
    """Each matrix with elements of at most 1, so that their squares are in range, and what it was divided by."""
    largest = reduction.max(abs(a), (-2, -1), keepdims=True, init=0)
    unit = elementwise.where(largest == 0, 1, largest)
    return a / unit, unit[..., 0]


def _orthogonalized(a: Tensor, descends: bool) -> tuple[Tensor, Tensor, Tensor]:
    """A rotation that makes the rows of `a` orthogonal, the rows that it gives, and their lengths, all by length."""
    rows, columns = a.shape[-2:]
    both = movement.concatenate([a, _identity(a.shape[:-2], rows, rows)], -1)
    both = apply_op("orthogonalize_rows", both, to_size(columns), False)
    lengths, order = sorting.topk(apply_op("norm", both[..., :columns], 2, True, [-1], False), rows, largest=descends)
    both = _rows_in_order(both, order)
    return both[..., columns:], both[..., :columns], lengths


def _singular_value_decomposition(a: Tensor, is_full: bool) -> tuple[Tensor, Tensor, Tensor]:
    a, unit = _normalized(_wide(a))
    rows, columns = a.shape[-2:]
    count = elementwise.minimum(rows, columns)
    # Rotating the shorter side is less work.
    flips = isinstance(rows, int) and isinstance(columns, int) and rows > columns
    rotation, rotated, values = _orthogonalized(_transposed(a) if flips else a, True)
    # The rows are now the other singular vectors, times the values. Q has those too, and fills in the ones that vanish.
    q, r = apply_op_list("qr", _transposed(rotated[..., :count, :]), to_size(rotated.shape[-1] if is_full else count))
    signs = elementwise.where(_diagonal(r) < 0, -1.0, 1.0)
    signs = movement.pad(signs, [(0, 0)] * (a.ndim - 2) + [(0, q.shape[-1] - count)], constant_values=1)
    other, rotation = q * signs[..., None, :], rotation if is_full else rotation[..., :count, :]
    u, vh = (other, rotation) if flips else (_transposed(rotation), _transposed(other))
    return u, values[..., :count] * unit, vh


@converts("_linalg_svd")
def _svd(a: Tensor, is_full: bool, has_vectors: bool, _: object) -> tuple[Tensor, Tensor, Tensor]:
    require(element_of(reduction.all(a == a)), "a matrix that holds NaN has no singular values")
    u, values, vh = _singular_value_decomposition(a, is_full)
    return (u, values, vh) if has_vectors else (creation.zeros(0), values, creation.zeros(0))


def _symmetric(a: Tensor, triangle: str) -> Any:
    lower = a if triangle.upper() == "L" else _transposed(a)
    return movement.tril(lower) + _transposed(movement.tril(lower, -1))


def _shift_for(magnitudes: Tensor) -> Any:
    """Added to the diagonal, it makes a matrix positive definite. Then its singular values are its eigenvalues."""
    return reduction.max(reduction.sum(magnitudes, -1), -1, keepdims=True, init=0) * 2


@converts("_linalg_eigh")
def _eigh(a: Tensor, triangle: str, has_vectors: bool) -> tuple[Tensor, Tensor]:
    a, unit = _normalized(_symmetric(_wide(a), triangle))
    shift = _shift_for(abs(a))
    rotation, _, values = _orthogonalized(a + shift[..., None] * _identity((), *a.shape[-2:]), False)
    return (values - shift) * unit, _transposed(rotation) if has_vectors else creation.zeros(0)


@converts_complex("_linalg_eigh")
def _complex_eigh(a: Complex, triangle: str, has_vectors: bool) -> tuple[Tensor, Complex | Tensor]:
    n, identity = a.shape[-1], _identity(a.shape[:-2], *a.shape[-2:])
    half = movement.tril(_wide(a.imag), -1) if triangle.upper() == "L" else movement.triu(_wide(a.imag), 1)
    parts, unit = _normalized(movement.concatenate([_symmetric(_wide(a.real), triangle), half - _transposed(half)], -1))
    shift = _shift_for(abs(parts))
    blocks = [parts[..., :n] + shift[..., None] * identity, identity, parts[..., n:], creation.zeros_like(identity)]
    rows = apply_op("orthogonalize_rows", movement.concatenate(blocks, -1), to_size(n), True)
    squares = reduction.sum(rows[..., :n] ** 2 + rows[..., 2 * n : 3 * n] ** 2, -1)
    values, order = sorting.topk(elementwise.sqrt(squares), n, largest=False)
    rows = _rows_in_order(rows, order)
    vectors = Complex(rows[..., n : 2 * n], -rows[..., 3 * n :]).map(_transposed)
    return (values - shift) * unit, vectors if has_vectors else creation.zeros(0)


def _pseudo_inverse(a: Tensor, absolute: Tensor | float, relative: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With the singular values, and which of them are above both tolerances."""
    u, values, vh = _singular_value_decomposition(a, False)
    largest = reduction.max(values, -1, init=0)
    is_kept = ~(values <= elementwise.maximum(_wide(absolute), _wide(relative) * largest)[..., None])
    return _transposed(u * elementwise.where(is_kept, 1 / values, 0)[..., None, :] @ vh), values, is_kept


def _default_tolerance(a: Tensor) -> Any:
    return _wide(elementwise.maximum(*a.shape[-2:])) * float(np.finfo(result_dtype()).eps)


@converts("linalg_pinv.atol_rtol_tensor")
def _pinv(a: Tensor, absolute: Tensor | None, relative: Tensor | None, is_symmetric: bool) -> Tensor:
    if relative is None:
        relative = _default_tolerance(a) * (1 if absolute is None else absolute <= 0)
    return _pseudo_inverse(_symmetric(a, "L") if is_symmetric else a, 0 if absolute is None else absolute, relative)[0]


@contextmanager
def tracing_least_squares() -> Iterator[None]:
    """PyTorch cannot trace `lstsq`, though the shapes of its results depend on the data in only one case."""

    def example(a: torch.Tensor, b: torch.Tensor, *_: object, driver: str | None = None, **__: object) -> Any:
        rows, columns = a.shape[-2:]
        has_values = driver in ("gelsd", "gelss")
        if has_values and rows > columns:
            raise Error(f'whether lstsq with the driver "{driver}" has residuals depends on the data; use "gelsy"')
        sides = () if b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1]) else b.shape[-1:]
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[: -1 - len(sides)])
        return (
            a.new_empty((*batch, columns, *sides)),
            a.new_empty((*batch, *(sides or [1])) if driver == "gels" and rows > columns else 0),
            a.new_empty(0 if driver == "gels" else batch, dtype=torch.int64),
            a.new_empty((*batch, rows) if has_values else 0),
        )

    with torch.library._scoped_library("aten", "FRAGMENT") as library:
        torch.library.register_fake("aten::linalg_lstsq", example, lib=library)
        yield


@converts("linalg_lstsq")
def _least_squares(a: Tensor, b: Tensor, tolerance: float | None, driver: str | None) -> tuple[Any, ...]:
    """Every driver gives the solution of least norm. "gels" takes the rank to be full."""
    a, b = _with_one_batch(a, b[..., None] if _is_vector() else b)
    relative = _wide(0) if driver == "gels" else _default_tolerance(a) if tolerance is None else _wide(tolerance)
    inverse, values, is_kept = _pseudo_inverse(a, 0, relative)
    solution = inverse @ b
    extras = reduction.sum((a @ solution - b) ** 2, -2), reduction.sum(is_kept, -1), values
    are_empty = [[*map(example_of, x.shape)] == [0] for x in current_node.get().meta["val"][1:]]
    kept = (creation.zeros(0) if is_empty else x for x, is_empty in zip(extras, are_empty, strict=True))
    return solution[..., 0] if _is_vector() else solution, *kept


def _exponential_graph() -> Graph:
    """The series of a matrix that was halved until it is small, squared as many times."""
    a = input("a", ("matrices", "order", "order"), "float64")
    norms = reduction.max(reduction.sum(abs(a), -1), -1, init=0)[..., None, None]
    halvings = elementwise.ceil(elementwise.log(norms) / math.log(2)) + 1
    halvings = elementwise.where((norms > 0.5) & (norms < math.inf), halvings, 0)
    small, identity = a * _wide(0.5) ** halvings, _identity(a.shape[:-2], *a.shape[-2:])
    series, _ = scans.scan(
        lambda rest, k: (identity + small @ rest / k, None), identity, _wide(creation.arange(_SERIES_TERMS, 0, -1))
    )
    steps = creation.arange(indexing.size_from(as_tensor(reduction.max(halvings, init=0), "int64")))
    return Graph([a], scans.scan(lambda x, k: (elementwise.where(k < halvings, x @ x, x), None), series, steps)[0])


@converts("linalg_matrix_exp")
def _matrix_exp(a: Tensor) -> Any:
    # A loop's body needs steps of its own, so it is built in a context where this op's step is not open.
    graph = Context().run(_exponential_graph)
    return graph(_wide(a).reshape(math.prod(a.shape[:-2]), *a.shape[-2:])).reshape(a.shape)
