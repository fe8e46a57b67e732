"""Fourier transforms, and the complex values between them."""

import pickle

import numpy as np
import pytest
import torch
import treadle as td
from forked import in_child
from torch.export import Dim
from torch_sizes import check_at_sizes
from torch_support import all_dynamic, by_backend, check, counting_compiles, traced


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_one_compile_transforms_every_length():
    """Powers of 16, their multiples, and primes take different paths."""
    lengths = [1, 2, 3, 16, 17, 48, 64, 65, 256, 257, 400, 1009, 4096, 6000]
    cases = [(3, 10), *((2, length) for length in lengths)]
    check_at_sizes(lambda x: torch.fft.rfft(x), lambda *sizes: [torch.randn(sizes).double()], *cases)


@pytest.mark.parametrize(
    "length", [2 * 257, *(pytest.param(n, marks=pytest.mark.slow) for n in (400, 251, 37 * 41 * 43))]
)
def test_fixed_lengths(length):
    def function(x):
        spectrum = torch.fft.rfft(x, norm="ortho")
        return spectrum, torch.fft.irfft(spectrum * 1j, length), spectrum[:, 0].angle()

    x = torch.randn(3, length).double()
    torch.testing.assert_close(traced(function, x)(x), function(x))


@pytest.mark.slow
@pytest.mark.parametrize("is_symbolic", [False, True])
def test_the_work_is_not_quadratic(is_symbolic):
    """The matrix for this prime length would take 8 TB."""
    x = torch.randn(500_009)
    model = traced(lambda x: torch.fft.fft(x).abs(), x, dynamic_shapes=all_dynamic(x) if is_symbolic else None)
    signal, expected = x.numpy(), np.abs(np.fft.fft(x.double().numpy()))
    in_child(lambda: np.testing.assert_allclose(model(signal), expected, atol=1e-3))


@pytest.mark.slow
def test_transforms_over_several_symbolic_axes():
    def function(x):
        mixed = torch.fft.fftn(x, dim=(1, 2)).real
        return mixed, torch.fft.irfft2(torch.fft.fftshift(torch.fft.rfft2(x), 1), x.shape[1:], norm="forward")

    check_at_sizes(function, lambda *sizes: [torch.randn(sizes).double()], (2, 6, 10), (1, 67, 5), (3, 32, 2))


def test_a_nan_stays_in_its_row():
    x = torch.randn(3, 64)
    x[1, 5] = torch.nan
    actual, expected = traced(torch.fft.fft, x)(x), torch.fft.fft(x)
    assert torch.equal(actual.isnan(), expected.isnan())
    check(actual[::2], expected[::2])


class Denoiser(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(48))
        self.gain = torch.nn.Parameter(torch.randn(33, 1, dtype=torch.complex64))

    def forward(self, x):
        spectrum = torch.stft(x, 64, 12, 48, self.window, return_complex=True)
        cleaned = torch.polar(spectrum.abs().sqrt(), spectrum.angle()) * self.gain.conj()
        return torch.istft(cleaned, 64, 12, 48, self.window), spectrum.abs() ** 2


def test_stft_and_back():
    module = Denoiser()
    with torch.no_grad():
        check_at_sizes(module, lambda *sizes: [torch.randn(sizes)], (2, 200), (3, 77), (2, 1000))
        x = torch.randn(2, 300)
        with counting_compiles():
            check(by_backend(module)(x), module(x))


@pytest.mark.slow
def test_windows():
    """PyTorch's trace fixes their lengths."""

    def function(x):
        makers = [torch.hamming_window, torch.blackman_window, torch.bartlett_window, torch.kaiser_window]
        windows = [make(*options) for make in makers for options in ([8], [31, False], [1], [0])]
        return windows, torch.hamming_window(5, True, 0.6, 0.3), torch.kaiser_window(9, False, 30.0), x.i0()

    x = torch.linspace(-60, 30, 301).double()
    actual, expected = traced(function, x)(x), function(x)
    check(actual, expected)
    torch.testing.assert_close(actual[-1], expected[-1], rtol=1e-13, atol=0)


def arithmetic(z, w, x):
    return [
        (z + 2j) * w - x / w,
        torch.add(x, z, alpha=1 - 2j),
        z.conj().imag + z.real,
        z.exp() + w.log() + z.sqrt() + z.sgn() + z**2 + w**0.3,
        torch.where(x > 0, z, 1.5).sum(0) + torch.cat([z, x]).cumsum(0).sum(0),
        z @ w.mH,
        torch.view_as_complex(torch.view_as_real(z).flip(-1)).to(torch.complex128),
        (z == w) | z.isnan(),
        z.to(torch.bool),
        torch.logical_xor(z * (x > 0), w).any(0),
        z.view(torch.float32),
        torch.nn.functional.pad(z, (1, 2))[:, 1::2],
    ]


def operands(*sizes):
    return [torch.randn(sizes, dtype=torch.complex64), torch.randn(sizes, dtype=torch.complex64), torch.randn(sizes)]


def test_arithmetic():
    check_at_sizes(arithmetic, operands, (3, 4), (5, 2), (0, 3))


@pytest.mark.slow
def test_arithmetic_under_torch_compile():
    z, w, x = operands(3, 4)
    with counting_compiles():
        check(by_backend(arithmetic)(z, w.conj(), x), arithmetic(z, w.conj(), x))


def test_zeros_signs_and_extremes():
    def function(z):
        return z.abs(), z.angle(), z.sqrt(), z.sgn(), z / z.flip(0), z / 0

    z = torch.tensor([0, -4, complex(-4, -0.0), 3e30 + 4e30j, 1e30j, complex(torch.nan, 1), 1e-30 - 1e-30j, 2j])
    for actual, expected in zip(traced(function, z)(z), function(z), strict=True):
        check(*(torch.view_as_real(x) if x.is_complex() else x for x in (actual, expected)))


def test_numpy_arrays_come_and_go_as_complex():
    z = torch.randn(4, dtype=torch.complex64)
    result = traced(torch.fft.fft, z)(z.numpy())
    assert result.dtype == np.complex64
    np.testing.assert_allclose(result, np.fft.fft(z.numpy()), atol=1e-5)


@pytest.mark.slow
def test_compare_and_pickle():
    z = torch.randn(6, dtype=torch.complex64)
    assert td.compare(lambda z: torch.fft.fft(z) * z.abs(), z)
    check(pickle.loads(pickle.dumps(traced(torch.fft.fft, z)))(z), torch.fft.fft(z))


@pytest.mark.slow
def test_rotary_embedding():
    def rotate(x, turns):
        pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * turns[:, None]).flatten(2)

    def arguments(length):
        return torch.randn(length, 3, 8), torch.polar(torch.ones(length, 4), torch.randn(length, 4))

    model = traced(rotate, *arguments(5), dynamic_shapes=[{0: Dim.AUTO}] * 2)
    check(model(*(given := arguments(9))), rotate(*given))


def test_an_op_that_takes_only_real_numbers_is_refused():
    with pytest.raises(td.Error, match=r"aten\.atan\.default on complex numbers"):
        traced(torch.atan, torch.randn(3, dtype=torch.complex64))
