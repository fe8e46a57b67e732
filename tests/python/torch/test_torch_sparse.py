"""Sparse matrices as inputs, and those that a module makes."""

import importlib

import pytest
import torch
import treadle as td
from torch.export import Dim
from torch_support import all_dynamic, check, traced

pytestmark = pytest.mark.filterwarnings("ignore:.*[Ss]parse")
LAYOUTS = [torch.sparse_csr, *(pytest.param(x, marks=pytest.mark.slow) for x in (torch.sparse_coo, torch.sparse_csc))]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def matrix(rows, columns, layout, density=0.3):
    return (torch.randn(rows, columns) * (torch.rand(rows, columns) < density)).to_sparse(layout=layout)


def check_patterns(function, layout):
    def arguments(rows, columns, density):
        return matrix(rows, columns, layout, density), torch.randn(columns, 3)

    model = traced(function, *arguments(6, 5, 0.3), dynamic_shapes=all_dynamic(*arguments(6, 5, 0.3)))
    for case in [(40, 17, 0.1), (3, 4, 0), (2, 9, 1)]:
        given = arguments(*case)
        check(model(*given), function(*given))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_one_compile_takes_every_shape_and_pattern(layout):
    def function(a, x):
        y = torch.sparse.mm(a, x)
        return y, a.t() @ y, torch.addmm(x[0], a * 2, x), a @ x[:, 0], a.to_dense() + 1, a.values(), x + a._nnz()

    check_patterns(function, layout)


@pytest.mark.slow
def test_reductions_over_the_entries_of_rows():
    def function(a, x):
        products = [torch.sparse.mm(a, x, how) for how in ("sum", "mean", "amax", "amin")]
        return products, a.crow_indices(), a.col_indices(), a.sum(1, keepdim=True).to_dense(), a.sum()

    check_patterns(function, torch.sparse_csr)


def test_a_product_never_makes_the_matrix_dense():
    """That would take 4 TB. Two entries are at one place, and they are out of order."""
    size = 1_000_000
    a = torch.sparse_coo_tensor([[size - 1, 3, size - 1], [0, 7, 0]], [1.0, 2.0, 4.0], (size, size))
    x = torch.randn(size, 2)
    check(traced(lambda a, x: (a / 2) @ x, a, x)(a, x), (a / 2) @ x)


@pytest.mark.slow
def test_a_matrix_that_the_module_makes():
    def function(edges, weights, x):
        return torch.sparse.mm(torch.sparse_coo_tensor(edges, weights, (7, 7)), x)

    def arguments(count):
        return torch.randint(7, (2, count)), torch.randn(count), torch.randn(7, 3)

    model = traced(function, *arguments(9), dynamic_shapes=[{1: Dim.AUTO}, {0: Dim.AUTO}, None])
    for given in (arguments(60), arguments(2)):
        check(model(*given), function(*given))
    with pytest.raises(td.Error, match="outside of the sparse matrix"):
        model(given[0] + 7, *given[1:])


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS[:2], ids=str)
@pytest.mark.parametrize(("layer", "options"), [("GCNConv", {"add_self_loops": False}), ("SAGEConv", {})])
def test_layers_of_pytorch_geometric(layer, options, layout, monkeypatch):
    # PyTorch Geometric calls this on import, and newer releases of PyTorch lack it.
    monkeypatch.setattr(torch.jit, "script", lambda scripted: scripted, raising=False)
    layers = importlib.import_module("torch_geometric.nn")

    def arguments(nodes):
        return torch.randn(nodes, 4), matrix(nodes, nodes, torch.sparse_coo).abs().to_sparse(layout=layout)

    module, nodes = getattr(layers, layer)(4, 5, **options).eval(), Dim("nodes", min=2)
    model = traced(module, *arguments(8), dynamic_shapes=[{0: nodes}, {0: nodes, 1: nodes}])
    given = arguments(30)
    with torch.no_grad():
        check(model(*given), module(*given))


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda a: a * 2, "sparse result"), (lambda a: torch.sparse.softmax(a, 1).to_dense(), "softmax of a sparse")],
)
def test_refusals(function, message):
    with pytest.raises(td.Error, match=message):
        traced(function, matrix(3, 3, torch.sparse_coo))
