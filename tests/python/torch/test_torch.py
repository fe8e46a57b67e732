"""`td.from_torch`, and `torch.compile(backend="treadle")`."""

import pickle
import warnings

import pytest
import torch
import torchvision
import treadle as td
from torch.export import Dim
from torch_support import counting_compiles


def check(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


class Selecting(torch.nn.Module):
    def forward(self, x, mask):
        rows = x[mask.any(1)]
        return {"kept": x.masked_select(mask).cumsum(0), "where": mask.nonzero(), "rows": (rows * 2, rows.shape[0])}


def test_shapes_that_are_dynamic_or_depend_on_data():
    rows = Dim("rows", max=100)
    example = torch.randn(4, 5), torch.randn(4, 5) > 0
    model = td.compile(td.from_torch(Selecting(), example, dynamic_shapes=({0: rows}, {0: rows})))
    assert model.inputs[0].shape == ("rows", 5)
    for count, threshold in [(1, 0), (9, 1), (30, 9), (0, 0)]:
        x = torch.randn(count, 5)
        check(model(x, mask=x > threshold), Selecting()(x, x > threshold))
    check(pickle.loads(pickle.dumps(model))(*example), Selecting()(*example))
    with pytest.raises(td.Error, match='dimension "rows" must be at most 100'):
        model(torch.zeros(101, 5), torch.zeros(101, 5) > 0)


class Branching(torch.nn.Module):
    def forward(self, x):
        return x + 1 if x.shape[0] % 2 == 0 else x - 1


def test_what_the_trace_assumed_is_checked():
    model = td.compile(td.from_torch(Branching(), (torch.zeros(4),), dynamic_shapes=({0: Dim.AUTO},)))
    check(model(torch.zeros(6)), torch.ones(6))
    with pytest.raises(td.Error, match=r"traced for sizes with .*x\.shape\[0\] % 2"):
        model(torch.zeros(7))


def traced(function, *example, dynamic_shapes=None):
    return td.compile(td.from_torch(function, example, dynamic_shapes=dynamic_shapes))


def test_a_guard_holds_for_sizes_of_0_and_1_too():
    def sum_of_either(x, y):
        return x.sum() if x.shape[0] != y.shape[0] else -y.sum()

    model = traced(sum_of_either, torch.ones(5), torch.ones(3), dynamic_shapes=[{0: Dim.AUTO}] * 2)
    assert model(torch.ones(4), torch.ones(1)) == 4
    with pytest.raises(td.Error, match="traced for sizes"):
        model(torch.ones(1), torch.ones(1))


def test_a_guard_in_floats_is_checked():
    model = traced(lambda x: x + (1 if x.shape[0] / 4 > 1.2 else 0), torch.zeros(8), dynamic_shapes=({0: Dim.AUTO},))
    check(model(torch.zeros(5)), torch.ones(5))
    with pytest.raises(td.Error, match="traced for sizes"):
        model(torch.zeros(4))


def test_a_derived_dimension_is_checked():
    model = traced(Branching(), torch.zeros(4), dynamic_shapes=({0: 2 * Dim("half")},))
    check(model(torch.zeros(6)), torch.ones(6))
    with pytest.raises(td.Error, match=r"is not 2\*half"):
        model(torch.zeros(7))


class Pairing(torch.nn.Module):
    def forward(self, x, more):
        count = (x > 0).nonzero().shape[0]
        torch._check(count <= more["y"].shape[0])
        return x.view(-1, 3).sum() + more["y"].sum() + count


def test_a_failed_check_has_the_names_of_the_dimensions():
    example = torch.zeros(6), {"y": torch.zeros(5)}
    dims = {0: 3 * Dim("triples", max=9)}, {"y": {0: Dim("limit", min=3)}}
    for source in (
        td.from_torch(Pairing(), example, dynamic_shapes=dims),
        torch.export.export(Pairing(), example, dynamic_shapes=dims),
    ):
        model = td.compile(source)
        assert [info.shape for info in model.inputs] == [("3*triples",), ("limit",)]
        for x, y, message in [
            (7, 9, r"x\.shape\[0\] is not 3\*triples"),
            (30, 40, r'"3\*triples" must be at most 27'),
            (0, 2, '"limit" must be at least 3'),
            (6, 4, r"with nonzero\.size\(\)\[0\] <= limit"),
        ]:
            with pytest.raises(td.Error, match=message):
                model(torch.ones(x), {"y": torch.ones(y)})


def test_items_are_pythons_numbers():
    model = traced(lambda x, t: x + t.item(), torch.zeros(1, dtype=torch.int64), torch.tensor(3))
    assert model(torch.tensor([1]), torch.tensor(-(2**40))) == 1 - 2**40
    assert model(torch.tensor([1]), torch.tensor(2**60)) == 1 + 2**60
    with pytest.raises(td.Error, match="must be within 2"):
        traced(lambda t: torch.ones(t.item()), torch.tensor(3))(torch.tensor(2**60))
    half = torch.tensor(300.0).half()
    assert traced(lambda x, t: x * (t.item() * t.item()), torch.ones(1), half)(torch.ones(1), half) == 90000


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_a_scale_that_keeps_a_size(mode):
    def resize(x):
        return torch.nn.functional.interpolate(x, scale_factor=1.1, mode=mode)

    x = torch.randn(1, 2, 8, 20)
    check(traced(resize, x)(x), resize(x))


def test_a_fixed_argument_may_be_nan():
    assert traced(lambda x, fill: x + fill, torch.ones(1), float("nan"))(torch.ones(1), float("nan")).isnan()


def test_cond():
    weight = torch.randn(3, 3)

    def function(x):
        y = x.exp()
        return torch.cond(x.sum() > 0, lambda y: y @ weight, lambda y: y.sin(), (y,)) + y

    model = td.compile(td.from_torch(function, (torch.randn(2, 3),)))
    for x in (torch.ones(2, 3), -torch.ones(2, 3)):
        check(model(x), (x.exp() @ weight if x.sum() > 0 else x.exp().sin()) + x.exp())


def test_torchvision_ops():
    def function(image, boxes, scores):
        ops = torchvision.ops
        rois = torch.cat([torch.zeros_like(boxes[:, :1]), boxes], 1)[ops.nms(boxes, scores, 0.3)]
        return ops.roi_align(image, rois, 3, 0.5, 2, True), ops.roi_pool(image, rois, (2, 3), 0.5)

    corners = torch.rand(20, 2) * 20
    arguments = torch.randn(1, 4, 16, 16), torch.cat([corners, corners + 9], 1), torch.rand(20)
    check(td.compile(td.from_torch(function, arguments))(*arguments), function(*arguments))


class Pruned(torch.nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.register_buffer("weight", (torch.randn(200, 300) * (torch.rand(200, 300) > 0.95)).to_sparse(layout=layout))

    def forward(self, x):
        return torch.sparse.mm(self.weight, x)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_sparse_weights(layout):
    module, x = Pruned(layout), torch.randn(300, 64)
    model = td.compile(td.from_torch(module, (x,)))
    check(model(x), module(x))
    assert any("sparse" in row.kernel for row in model.profile({"x": x}, runs=1))


def test_an_exported_program_keeps_attention_whole():
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    x, hidden = torch.randn(2, 9, 32), torch.arange(9) >= torch.tensor([[9], [4]])
    model = td.compile(torch.export.export(layer, (x,), {"src_key_padding_mask": hidden}))
    check(model(x, src_key_padding_mask=hidden), layer(x, src_key_padding_mask=hidden))
    assert any("attention" in row.kernel for row in model.profile({"src": x, "src_key_padding_mask": hidden}, runs=1))


def test_what_cannot_be_imported_is_an_error():
    x = torch.randn(4, 4)
    with pytest.raises(td.Error, match=r'unsupported op.*aten.special_airy_ai.default \(node "'):
        td.from_torch(torch.special.airy_ai, (x,))
    with pytest.raises(td.Error, match=r"changes .*running_mean.* call eval\(\)"):
        td.from_torch(torch.nn.BatchNorm1d(4), (x,))
    with pytest.raises(td.Error, match=r"give a module to td\.from_torch"):
        td.compile(torch.nn.ReLU())
    model = td.compile(td.from_torch(lambda x, n: x * n, (x, 3)))
    with pytest.raises(td.Error, match="traced with the argument 3, and cannot take 4"):
        model(x, 4)
    lookup = td.compile(td.from_torch(torch.nn.Embedding(3, 2), (torch.tensor([1]),)))
    with pytest.raises(td.Error, match="an index is negative"):
        lookup(torch.tensor([-1]))


@pytest.fixture
def compiles():
    with counting_compiles() as calls:
        yield calls


def network():
    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU(), torch.nn.Conv2d(8, 4, 1)
    return torch.nn.Sequential(*layers).eval()


def test_the_backend_follows_changing_shapes(compiles):
    module = network()
    fast = torch.compile(module, backend="treadle")
    with torch.no_grad():
        for batch in (2, 2, 3, 4, 5):
            x = torch.randn(batch, 3, 8, 8).to(memory_format=torch.channels_last)
            check(fast(x), module(x))
            assert fast(x).stride() == module(x).stride()
    assert len(compiles) == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module.load_state_dict(network().state_dict()),
        lambda module: module.load_state_dict(network().state_dict(), assign=True),
        lambda module: module[0].weight.mul_(2),
        lambda module: module[3].weight.data[1, 2].add_(5),
        lambda module: setattr(module[3].bias, "data", module[3].bias + 1),
        lambda module: module[1].running_mean.add_(1),
        lambda module: module[0].weight.detach().numpy().__iadd__(1),
    ],
)
def test_changed_weights_never_give_a_stale_answer(change, compiles):
    module, x = network(), torch.randn(1, 3, 8, 8)
    fast = torch.compile(module, backend="treadle")
    with torch.no_grad():
        for _ in range(4):
            check(fast(x), module(x))
            check(fast(x), module(x))
            change(module)
    assert len(compiles) == 3


def test_two_graphs_both_see_a_write_to_a_weight_that_they_share(compiles):
    module, x = torch.nn.Linear(4, 4), torch.randn(1, 4)
    first, second = (torch.compile(f, backend="treadle") for f in (lambda x: module(x), lambda x: module(x) + 1))
    with torch.no_grad():
        for _ in range(2):
            check(first(x), module(x))
            check(second(x), module(x) + 1)
            module.weight.data.add_(1)


def test_a_bfloat16_result_of_weights_alone(compiles):
    module = torch.nn.Linear(4, 4).bfloat16()
    with torch.no_grad():
        check(torch.compile(lambda: module.weight * 2, backend="treadle")(), module.weight * 2)


def test_a_write_through_an_old_numpy_view_is_seen(compiles):
    module, x = network(), torch.randn(1, 3, 8, 8)
    view, fast = module[3].bias.detach().numpy(), torch.compile(module, backend="treadle")
    with torch.no_grad():
        fast(x)
        view += 1
        check(fast(x), module(x))


@pytest.mark.parametrize("writes_the_file", [False, True])
def test_a_write_to_a_weight_that_is_mapped_from_a_file(writes_the_file, compiles, tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(torch.ones(64, 64).numpy().tobytes())
    module, x = torch.nn.Linear(64, 64), torch.randn(2, 64)
    module.weight.data = torch.from_file(str(path), size=64 * 64).view(64, 64)
    fast = torch.compile(module, backend="treadle")
    with torch.no_grad():
        check(fast(x), module(x))
        if writes_the_file:
            with open(path, "r+b") as file:
                file.write(bytes(400))
        else:
            module.weight.detach().numpy()[63, 63] = 9
        check(fast(x), module(x))
    assert len(compiles) == 2


def test_the_backend_passes_on_writes_to_its_arguments(compiles):
    def function(x, scale):
        x[0] += scale
        return x[1:], x.sum()

    x, y = torch.zeros(3), torch.zeros(3)
    for scale in (1, 2, 3):
        check(torch.compile(function, backend="treadle")(x, scale), function(y, scale))
    check(x, y)


def test_gradients_are_left_to_pytorch():
    torch.compiler.reset()
    module, x = torch.nn.Linear(3, 3).eval(), torch.randn(3, 3)
    fast = torch.compile(module, backend="treadle")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            check(fast(x), module(x))
    assert ["no_grad" in str(warning.message) for warning in caught if "Treadle" in str(warning.message)] == [True]


def test_an_unknown_option_is_an_error():
    with pytest.raises(Exception, match='no option "precission"'):
        torch.compile(lambda x: x + 1, backend="treadle", options={"precission": "int8"})(torch.ones(1))


def test_compare_names_the_first_node_that_differs():
    module, x = network(), torch.randn(1, 3, 8, 8)
    assert td.compare(module, x)
    result = td.compare(module, x, precision="bfloat16", tolerance=1e-4)
    assert (bool(result), result.op) == (False, "aten.convolution.default")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x * round(x.sum().item(), 2), "to digits"),
        (lambda x: torch._scaled_dot_product_flash_attention_for_cpu(x, x, x, 0, True, attn_mask=x)[0], "both a mask"),
    ],
)
def test_rare_forms_are_refused(function, message):
    with pytest.raises(td.Error, match=message):
        td.from_torch(function, (torch.ones(1, 1, 4, 4),))
