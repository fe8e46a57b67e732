"""`torch.linalg` with symbolic sizes, and on matrices that are singular or empty."""

import pytest
import torch
import treadle as td
from torch import linalg
from torch_sizes import check_at_sizes
from torch_support import all_dynamic, check, traced


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_solving():
    def function(a, b):
        return linalg.solve(a, b), linalg.inv(a), linalg.det(a), tuple(linalg.slogdet(a))

    def arguments(batch, n):
        return [torch.randn(batch, n, n).double(), torch.randn(batch, n, 2).double()]

    check_at_sizes(function, arguments, (3, 4), (2, 19), (5, 1), (0, 3), (2, 0))


@pytest.mark.slow
def test_factors():
    def function(a, b):
        factor = linalg.cholesky(a @ a.mT + torch.eye(a.shape[1]))
        solutions = torch.cholesky_solve(b, factor), linalg.solve_triangular(factor, b.mT, upper=False, left=False)
        return factor, solutions, tuple(linalg.qr(b)), linalg.pinv(b), linalg.matrix_exp(a), linalg.lstsq(b, a).solution

    def arguments(batch, n, k):
        return [torch.randn(batch, n, n).double(), torch.randn(batch, n, k).double()]

    check_at_sizes(function, arguments, (3, 5, 4), (2, 19, 7), (2, 3, 2))


@pytest.mark.slow
def test_complex_systems():
    def function(a, b):
        return linalg.solve(a, b), linalg.inv(a), linalg.solve(a, b[0, :, 0])

    def arguments(batch, n):
        return [torch.randn(batch, n, k, dtype=torch.complex128) for k in (n, 2)]

    check_at_sizes(function, arguments, (3, 4), (2, 9))


@pytest.mark.slow
@pytest.mark.parametrize(("driver", "rows"), [("gels", 7), ("gelsy", 7), ("gelsd", 3)])
def test_least_squares(driver, rows):
    def function(a, b):
        return [tuple(linalg.lstsq(a, side, driver=driver)) for side in (b, b[..., 0])]

    given = torch.randn(2, rows, 4).double(), torch.randn(2, rows, 5).double()
    check(traced(function, *given)(*given), function(*given))


def test_a_matrix_without_an_inverse_or_a_factor():
    a = torch.tensor([[1.0, 2], [2, 4]])
    assert traced(lambda a: linalg.inv_ex(a).info, a)(a) == linalg.inv_ex(a).info
    with pytest.raises(td.Error, match="singular"):
        traced(linalg.inv, a)(a)
    with pytest.raises(td.Error, match="not positive definite"):
        traced(linalg.cholesky, a)(-a)


def hard_matrices(rows, columns, dtype=torch.float64):
    """Plain, of rank 1, zero, with one repeated value, and with squares that overflow."""
    plain = torch.randn(rows, columns, dtype=dtype)
    return torch.stack([plain, plain[:, :1] * plain[:1], plain * 0, torch.eye(rows, columns), plain * 1e200])


def check_orthonormal(columns):
    check(columns.mH @ columns, torch.eye(columns.shape[-1], dtype=columns.dtype).expand(len(columns), -1, -1))


# The signs of vectors are free, so these tests compare the values, and put the factors together again.


@pytest.mark.parametrize("is_full", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_svd(is_full):
    example = hard_matrices(6, 3)
    model = traced(lambda a: tuple(linalg.svd(a, is_full)), example, dynamic_shapes=all_dynamic(example))
    for a in (example, hard_matrices(25, 11), hard_matrices(4, 2)):
        (u, values, vh), expected = model(a), linalg.svd(a, is_full)
        assert (u.shape, vh.shape) == (expected.U.shape, expected.Vh.shape)
        unit, count = expected.S[:, :1].clamp(min=1), values.shape[1]
        torch.testing.assert_close(values / unit, expected.S / unit)
        torch.testing.assert_close(u[..., :count] * (values / unit)[:, None] @ vh[:, :count], a / unit[..., None])
        check_orthonormal(u)
        check_orthonormal(vh.mT)
    with pytest.raises(td.Error, match="NaN"):
        model(example * torch.nan)


@pytest.mark.parametrize("dtype", [torch.float64, pytest.param(torch.complex128, marks=pytest.mark.slow)], ids=str)
def test_eigh(dtype):
    example = hard_matrices(4, 4, dtype)
    model = traced(lambda a: tuple(linalg.eigh(a)), example, dynamic_shapes=all_dynamic(example))
    for a in (example, hard_matrices(21, 21, dtype)):
        (values, vectors), expected = model(a), linalg.eigvalsh(a)
        unit, whole = (
            expected.abs().amax(1, keepdim=True).clamp(min=1),
            a.tril(-1) + a.tril(-1).mH + a.real.tril().triu(),
        )
        torch.testing.assert_close(values / unit, expected / unit)
        torch.testing.assert_close(vectors * (values / unit)[:, None] @ vectors.mH, whole / unit[..., None])
        check_orthonormal(vectors)
