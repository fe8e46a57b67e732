"""precision="int16" and "int8", which round floats to integers as a model runs."""

import numpy as np
import pytest
import torch
import treadle as td
from deployed import ARM
from treadle import _compiler

from support import assert_equal, compiled, kernels_run, model_of, node, norm_error, normal, uses

ERRORS = {"int16": 4e-4, "int8": 2.5e-2}
PRECISIONS = pytest.mark.parametrize("precision", ERRORS)


def product(w, precision, target="native", rows="n"):
    return compiled(lambda x: x @ w, ("float32", [rows, len(w)]), precision=precision, target=target)


def rounds(precision, target):
    """AArch64 has no instruction that gains on int16."""
    return not target.startswith(ARM) or precision == "int8"


def assert_same_non_finite(actual, expected):
    assert_equal(*(np.where(np.isfinite(x), 0, x) for x in (actual, expected)))


@PRECISIONS
@pytest.mark.parametrize(("k", "columns"), [(256, 128), (131, 203), (3100, 130)])
@pytest.mark.sample(0.5)
def test_products_of_any_rows(k, columns, precision, any_cpu):
    w = normal(k, columns) * np.logspace(-12, 12, columns, dtype="f4")
    model = product(w, precision, any_cpu)
    x = normal(300, k) * np.logspace(-15, 15, 300, dtype="f4")[:, None]
    sizes = np.linalg.norm(w.astype("f8"), axis=0)
    whole = model(x)
    assert norm_error(whole / sizes, x.astype("f8") @ w / sizes, axis=1) < ERRORS[precision]
    assert uses(precision, model, {"x0": x}) == rounds(precision, any_cpu)
    for rows in (0, 1, 2, 3, 5, 13):
        assert_equal(model(x[7 : 7 + rows]), whole[7 : 7 + rows])


@PRECISIONS
def test_no_sum_overflows(precision, any_cpu):
    """Each row meets a column that is equal to it, which is the worst case. Some stay flat through a rotation."""
    signs = np.sign(normal(122, 1024))
    steps = [np.arange(1024) % period < 2 for period in (4, 32, 1024)]
    x = np.float32([*signs, *steps, np.ones(1024), -np.ones(1024), np.eye(1024)[5]])
    assert norm_error(product(x.T, precision, any_cpu)(x), x @ x.T, axis=1) < 2 * ERRORS[precision]


@PRECISIONS
def test_rows_that_are_not_finite_give_what_float32_gives(precision, any_cpu):
    w, x = normal(200, 150), normal(20, 200)
    w[3, ::3], w[3, 1::3], w[77] = 0, w[3, 1::3] * 1e-9, 0
    clean = x.copy()
    x[1, 3], x[2, 3], x[5, 199], x[6, [0, 150]], x[9, 77] = np.inf, -np.inf, np.nan, np.inf, np.inf
    x[10], x[11] = 0, x[11] * 1e36
    model = product(w, precision, any_cpu)
    result = model(x)
    assert_same_non_finite(result, product(w, "float32")(x))
    assert_equal(result[12:], model(clean)[12:])
    assert not result[10].any()
    assert norm_error(result[11], x[11].astype("f8") @ w) < ERRORS[precision]


@PRECISIONS
def test_weights_that_are_not_finite_stay_floats(precision):
    w, x = normal(200, 150), normal(9, 200)
    w[4, 7], w[9, 20] = np.inf, np.nan
    assert_equal(product(w, precision)(x), product(w, "float32")(x))


def test_a_product_of_two_inputs(any_cpu):
    a, b = normal(3, 50, 700), normal(3, 700, 75)
    a[0, 4, 9], b[1, 600, 2], b[2, 0, 74] = np.inf, -np.inf, np.nan
    model = compiled(
        td.matmul, ("float32", ["h", "i", 700]), ("float32", ["h", 700, 75]), precision="int16", target=any_cpu
    )
    with np.errstate(invalid="ignore"):
        result, expected = model(a, b), np.einsum("hik,hkj->hij", a, b)
    assert_same_non_finite(result, expected)
    assert norm_error(*(np.nan_to_num(x, posinf=0, neginf=0) for x in (result, expected))) < ERRORS["int16"]
    assert uses("int16", model, {"x0": a, "x1": b}) == rounds("int16", any_cpu)


def test_channels_that_dwarf_the_rest_cost_int8_little():
    w, x = normal(512, 256), normal(40, 512)
    w[::100] /= 30
    x[:, ::100] *= 30
    assert norm_error(product(w, "int8")(x), x @ w, axis=1) < 3e-2


@pytest.mark.parametrize(
    ("shape", "filters", "options"),
    [
        ((2, 72, 21, 18), (80, 72, 3, 3), {"padding": 1}),
        ((2, 64, 300), (64, 64, 3), {"dilation": 2}),
        ((2, 40, 15, 14), (130, 40, 3, 3), {"stride": 2, "padding": 1}),
        ((2, 256, 9, 9), (256, 128, 1, 1), {"groups": 2}),
    ],
    ids=str,
)
@pytest.mark.sample(0.4)
def test_convolutions(shape, filters, options, any_cpu):
    x, w = normal(*shape), normal(*filters)
    symbolic = ["n", shape[1], *"hw"[: len(shape) - 2]]
    model = compiled(lambda x: td.nn.conv(x, w, **options), ("float32", symbolic), precision="int16", target=any_cpu)

    def plain(x):
        convolve = torch.conv1d if x.ndim == 3 else torch.conv2d
        return convolve(torch.tensor(x).double(), torch.tensor(w).double(), **options).numpy()

    result = model(x)
    assert norm_error(result, plain(x)) < 2.5 * ERRORS["int16"]
    assert_equal(model(x[1:]), result[1:])
    assert uses("int", model, {"x0": x}) or any_cpu.startswith(ARM)
    x[0, 3, 4] = np.inf
    assert_same_non_finite(model(x), plain(x).astype("f4"))


def test_int8_leaves_the_first_convolution_in_int16():
    x, w = normal(1, 160, 9, 9), normal(160, 160, 2, 2)
    model = compiled(lambda x: td.nn.conv(td.nn.conv(x, w), w, stride=2), ("float32", x.shape), precision="int8")
    assert [name.split("_")[1] for name in kernels_run(model, {"x0": x}) if "conv" in name] == ["int16", "int8"]
    first = torch.conv2d(torch.tensor(x), torch.tensor(w))
    assert norm_error(model(x), torch.conv2d(first, torch.tensor(w), stride=2)) < ERRORS["int8"]


def attention(target, precision="int16", width=64, **attributes):
    shapes = {"q": ("b", 3, "i", 64), "k": ("b", 3, "j", 64), "v": ("b", 3, "j", width)}
    source = model_of([node("Attention", "q k v", **attributes)], shapes, opset=23)
    return td.compile(source, precision=precision, target=target)


@pytest.mark.parametrize("width", [64, 21])
@pytest.mark.sample(0.5)
def test_attention(width, any_cpu):
    model, plain = attention(any_cpu, width=width), attention("native", "float32", width)
    for queries, keys in [(3, 1), (70, 33), (9, 600), (13, 600)]:
        q, k, v = normal(2, 3, queries, 64) * 2, normal(2, 3, keys, 64), normal(2, 3, keys, width) + 1
        v[:, :, ::2] *= 50
        result = model(q, k, v)
        assert norm_error(result, plain(q, k, v), axis=-1) < 2e-3
        assert_equal(model(q[1:], k[1:], v[1:]), result[1:])
    assert (result != attention(any_cpu, "float32", width)(q, k, v)).any() == rounds("int16", any_cpu)


def test_attention_to_equal_keys_does_not_overflow(any_cpu):
    ones = np.ones((1, 3, 700, 64), "f4")
    assert norm_error(attention(any_cpu)(ones[:, :, :9], ones, -ones), -ones[:, :, :9]) < 1e-3


@pytest.mark.parametrize("hidden", [np.nan, np.inf, 1e20])
def test_what_a_mask_hides_has_no_part_in_any_scale(hidden):
    q, k, v = (normal(1, 3, 40, 64) * scale for scale in (1, 0.5, 2))
    model = attention("native", is_causal=1)
    expected = model(q, k, v)
    k[:, :, 30:], v[:, :, 30:] = hidden, hidden
    assert_equal(model(q, k, v)[:, :, :30], expected[:, :, :30])


def test_attention_with_infinities_gives_what_float32_gives():
    q, k, v = abs(normal(1, 3, 20, 64)), normal(1, 3, 50, 64), normal(1, 3, 50, 64)
    k[0, 0, 7, 3], q[0, 1, 4, 0], v[0, 2, 9, 5] = -np.inf, np.nan, np.inf
    result, expected = attention("native")(q, k, v), attention("native", "float32")(q, k, v)
    assert_same_non_finite(result, expected)
    assert norm_error(result[0, 0], expected[0, 0]) < 2e-3


@pytest.mark.parametrize(
    ("target", "precision", "instruction"),
    [
        ("x86-64-v4+avx512vnni", "int16", "vpdpwssd"),
        ("x86-64-v4+avx512vnni", "int8", "vpdpbusd"),
        ("x86-64-v3+avxvnni", "int16", "vpdpwssd"),
        ("x86-64-v4", "int16", "vpmaddwd"),
        ("x86-64-v4", "int8", "vpmaddubsw"),
        ("aarch64-linux+dotprod", "int8", "sdot"),
    ],
)
def test_each_target_gets_its_own_instruction(target, precision, instruction):
    x = td.input("x", (48, 256))
    text = td.Graph([x], x @ normal(256, 256))._graph.show(
        _compiler.Options(target, None, [], [], {}, precision), "asm"
    )
    assert instruction in text
    assert "vnni" not in target or "vpmaddwd" not in text


def test_compare_reports_the_error_and_the_speed_up():
    x, w = normal(30, 256), normal(256, 256)
    source = model_of([node("MatMul", "x w")], {"x": x}, constants={"w": w})
    report = td.compare(source, {"x": x}, precision="int8")
    assert report
    assert report.norm_error == pytest.approx(norm_error(td.compile(source, precision="int8")(x), x @ w), rel=0.01)
    assert 0.999 < report.cosine < 1
    assert report.speed_up > 0
    assert "times as fast as float32" in str(report)
    strict = td.compare(source, x, precision="int8", tolerance=1e-4)
    assert (bool(strict), strict.op, strict.norm_error) == (False, "MatMul", report.norm_error)
    assert 0 < td.compare(torch.nn.Linear(256, 256), x, weights="int8").norm_error < 1e-2
