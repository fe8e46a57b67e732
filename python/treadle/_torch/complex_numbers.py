"""Complex tensors, each as a pair of real ones.

An op with a complex operand or result has its converter in a table of its own. Most of those call the op's real
converter on the parts.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from treadle._graphs.expr import Expr
from treadle._graphs.tensor import Tensor
from treadle._ops import creation, elementwise, movement
from treadle._torch import pointwise, tensors
from treadle._torch.table import (
    COMPLEX_CONVERTERS,
    converts,
    current_node,
    look_up,
    map_elements,
    result_dtype,
    widened,
)

converts_complex = partial(converts, table=COMPLEX_CONVERTERS)


@dataclass(frozen=True)
class Complex:
    """Its parts have one shape and dtype."""

    real: Tensor
    imag: Tensor

    @staticmethod
    def of(x: Any) -> Complex:
        """Any operand, in the precision that the op's result is computed in."""
        if isinstance(x, Complex | complex):
            return Complex(widened(x.real), widened(x.imag))
        real = widened(x)
        return Complex(real, creation.zeros_like(real))

    @staticmethod
    def from_pairs(pairs: Tensor) -> Complex:
        return Complex(pairs[..., 0], pairs[..., 1])

    def pairs(self) -> Tensor:
        """As it lies in memory: with its parts on a last axis."""
        return movement.stack([self.real, self.imag], -1)

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.real.shape

    @property
    def ndim(self) -> int:
        return self.real.ndim

    def map(self, function: Callable[[Tensor], Tensor]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex) -> Complex:
        return bilinear(operator.mul, self, other)

    def __truediv__(self, other: Complex) -> Complex:
        """Smith's method, in which no square overflows."""
        is_wide = abs(other.real) >= abs(other.imag)
        # Where the imaginary part is the larger, both numbers are turned by a right angle.
        a, b = (_choose(is_wide, z, Complex(z.imag, -z.real)) for z in (self, other))
        ratio = b.imag / b.real
        size = b.real + b.imag * ratio
        quotient = Complex((a.real + a.imag * ratio) / size, (a.imag - a.real * ratio) / size)
        return _choose(b.real == 0, a.map(lambda part: part / abs(b.real)), quotient)

    def __abs__(self) -> Tensor:
        return map_elements(pointwise.hypotenuse, self.real, self.imag, dtype=self.real.dtype)


def _choose(condition: Tensor, a: Complex, b: Complex) -> Complex:
    return Complex(elementwise.where(condition, a.real, b.real), elementwise.where(condition, a.imag, b.imag))


def _is_complex(x: object) -> bool:
    return isinstance(x, Complex | complex)


def _real_op(name: str, *operands: Tensor) -> Tensor:
    """One of ATen's functions of real elements."""
    result: Tensor = look_up(f"aten.{name}")(*operands)
    return result


def bilinear(product: Callable[[Any, Any], Tensor], a: Any, b: Any) -> Complex:
    """A product of two complex operands, from four of real ones."""
    return Complex(product(a.real, b.real) - product(a.imag, b.imag), product(a.real, b.imag) + product(a.imag, b.real))


def _part(x: Any, name: str) -> Any:
    if isinstance(x, list):
        return [_part(item, name) for item in x]
    if _is_complex(x):
        return getattr(x, name)
    return x if name == "real" else creation.zeros_like(x) if isinstance(x, Tensor) else 0


def _by_parts(positions: tuple[int, ...], *arguments: Any) -> Any:
    """An op that is linear in the arguments at these positions. Its others are real."""
    converter = look_up(str(current_node.get().target))
    real, imag = (
        converter(*(_part(x, name) if i in positions else x for i, x in enumerate(arguments)))
        for name in ("real", "imag")
    )
    return list(map(Complex, real, imag)) if isinstance(real, list) else Complex(real, imag)


_LINEAR = {
    (
        0,
    ): """alias clone detach _to_copy lift_fresh lift_fresh_copy prims.convert_element_type scalar_tensor neg _neg_view
        view.default _unsafe_view permute unsqueeze squeeze.dim squeeze.dims expand prims.broadcast_in_dim repeat cat
        split_with_sizes slice.Tensor select.int flip prims.rev diagonal unfold unfold_backward tril triu resize
        index_select gather index.Tensor _unsafe_index.Tensor masked_select embedding
        reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
        sum.dim_IntList sum.default mean.dim mean.default cumsum col2im""",
    (): "empty empty_strided empty_permuted",
    (1,): "full",
    (0, 1): "full_like fill copy slice_scatter select_scatter diagonal_scatter",
    (0, 2): "constant_pad_nd index_put _unsafe_index_put masked_scatter",
    (0, 3): "scatter.src scatter.value scatter_add",
    (1, 2): "where.self",
}
for _positions, _names in _LINEAR.items():
    converts_complex(_names)(partial(_by_parts, _positions))


@converts_complex("sym_size.int sym_numel sym_stride.int sym_storage_offset _assert_tensor_metadata")
def _query(x: Complex, *arguments: object) -> Any:
    return look_up(str(current_node.get().target))(x.real, *arguments)


converts_complex("view_as_complex")(Complex.from_pairs)
converts_complex("view_as_real")(Complex.pairs)
converts_complex("_conj _conj_physical conj_physical prims.conj prims.conj_physical")(Complex.conjugate)
converts_complex("prims.real")(operator.attrgetter("real"))
converts_complex("prims.imag")(operator.attrgetter("imag"))
converts_complex("abs")(abs)


@converts_complex("view.dtype")
def _reinterpret(x: Complex | Tensor, dtype: torch.dtype) -> Complex | Tensor:
    if isinstance(x, Complex):
        x = x.pairs().reshape(*x.shape[:-1], 2 * math.prod(x.shape[-1:]))
    parts = tensors.reinterpret(x, result_dtype())
    return Complex(parts[..., 0::2], parts[..., 1::2]) if dtype.is_complex else parts


@converts_complex("complex")
def _from_parts(real: Tensor, imag: Tensor) -> Complex:
    shape = (real + imag).shape
    return Complex(real, imag).map(lambda part: movement.broadcast_to(part, shape))


@converts_complex("polar")
def _polar(length: Tensor, angle: Tensor) -> Complex:
    return Complex(length * elementwise.cos(angle), length * elementwise.sin(angle))


@converts_complex("angle")
def _angle(z: Complex) -> Tensor:
    return _real_op("atan2", z.imag, z.real)


def _sum(combine: Callable[[Complex, Complex], Complex], a: Any, b: Any, alpha: complex | Expr) -> Complex:
    is_plain = not isinstance(alpha, Expr) and alpha == 1
    return combine(Complex.of(a), Complex.of(b) if is_plain else _multiply(b, alpha))


converts_complex("add")(partial(_sum, operator.add))
converts_complex("sub")(partial(_sum, operator.sub))


@converts_complex("mul prims.mul")
def _multiply(a: Any, b: Any) -> Complex:
    return Complex.of(a) * Complex.of(b)


@converts_complex("div.Tensor div.Scalar true_divide prims.div")
def _divide(a: Any, b: Any) -> Complex:
    return Complex.of(a) / Complex.of(b)


converts_complex("reciprocal")(partial(_divide, 1))


@converts_complex("sgn")
def _direction(z: Complex) -> Complex:
    length = abs(z)
    return z.map(lambda part: elementwise.where(length == 0, 0, part / length))


@converts_complex("exp")
def _exp(z: Complex) -> Complex:
    result = _polar(elementwise.exp(z.real), z.imag)
    # A real number stays real, even if it overflows.
    return Complex(result.real, elementwise.where(z.imag == 0, z.imag, result.imag))


@converts_complex("log")
def _log(z: Complex) -> Complex:
    return Complex(elementwise.log(abs(z)), _angle(z))


@converts_complex("sqrt")
def _sqrt(z: Complex) -> Complex:
    """The larger part comes from a sum, in which nothing cancels, and the smaller one from that."""
    large = elementwise.sqrt(abs(z) * 0.5 + abs(z.real) * 0.5)
    small = elementwise.where(large == 0, 0, abs(z.imag) / (large * 2))
    root = _choose(z.real >= 0, Complex(large, small), Complex(small, large))
    return Complex(root.real, _real_op("copysign", root.imag, z.imag))


@converts_complex("rsqrt")
def _rsqrt(z: Complex) -> Complex:
    return _divide(1, _sqrt(z))


@converts_complex("sin")
def _sin(z: Complex) -> Complex:
    return Complex(
        elementwise.sin(z.real) * _real_op("cosh", z.imag), elementwise.cos(z.real) * _real_op("sinh", z.imag)
    )


@converts_complex("cos")
def _cos(z: Complex) -> Complex:
    return Complex(
        elementwise.cos(z.real) * _real_op("cosh", z.imag), -elementwise.sin(z.real) * _real_op("sinh", z.imag)
    )


@converts_complex("pow")
def _power(base: Any, exponent: Any) -> Complex:
    z = Complex.of(base)
    shortcuts: dict[complex, Callable[[], Complex]] = {
        0: lambda: Complex.of(creation.ones_like(z.real)),
        1: lambda: z,
        2: lambda: z * z,
        3: lambda: z * z * z,
        0.5: lambda: _sqrt(z),
        -0.5: lambda: _rsqrt(z),
        -1: lambda: _divide(1, z),
        -2: lambda: _divide(1, z * z),
    }
    if isinstance(exponent, int | float | complex) and exponent in shortcuts:
        return shortcuts[exponent]()
    w = Complex.of(exponent)
    vanishes = (z.real == 0) & (z.imag == 0) & (w.real > 0)
    return _choose(vanishes, Complex.of(0), _exp(_log(z) * w))


def _test(name: str, join: Callable[[Tensor, Tensor], Tensor], *operands: Any) -> Tensor:
    return join(*(_real_op(name, *(_part(x, part) for x in operands)) for part in ("real", "imag")))


for _name, _join in [("eq", operator.and_), ("ne", operator.or_), ("isnan", operator.or_), ("isinf", operator.or_)]:
    converts_complex(_name)(partial(_test, _name, _join))


@converts_complex("any nonzero logical_not logical_and logical_or logical_xor")
def _on_truth_values(*arguments: Any) -> Any:
    converter = look_up(str(current_node.get().target))
    return converter(*(as_real(x, torch.bool) if isinstance(x, Complex) else x for x in arguments))


@converts_complex("mm bmm")
def _matmul(a: Complex, b: Complex) -> Complex:
    return bilinear(operator.matmul, a, b)


@converts_complex("addmm")
def _addmm(addend: Complex, a: Complex, b: Complex, beta: complex, alpha: complex) -> Complex:
    product = _multiply(_matmul(a, b), alpha)
    return product if beta == 0 else _sum(operator.add, product, addend, beta)


@converts_complex("linear")
def _linear(x: Complex, weight: Complex, bias: Complex | None) -> Complex:
    product = _matmul(x, weight.map(movement.transpose))
    return product if bias is None else product + bias


@converts_complex("linalg_vector_norm")
def _vector_norm(z: Complex, *arguments: object) -> Any:
    return look_up("aten.linalg_vector_norm")(abs(z), *arguments)


@converts_complex("var.correction")
def _variance(z: Complex, *arguments: object) -> Any:
    variance = look_up("aten.var.correction")
    return variance(z.real, *arguments) + variance(z.imag, *arguments)


def as_real(z: Complex, dtype: torch.dtype) -> Any:
    """What a conversion to a real dtype keeps."""
    return (z.real != 0) | (z.imag != 0) if dtype == torch.bool else z.real
