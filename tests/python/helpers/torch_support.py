"""What the tests of the PyTorch front end share."""

import os
import warnings
from contextlib import contextmanager
from unittest import mock

import torch
import treadle as td
from torch.export import Dim
from treadle._compiling.graphs import compile_graph
from treadle._torch import parts

# Where the OpInfo samples and the architectures are.
DEVICE = os.environ.get("TREADLE_TORCH_DEVICE", "cpu")


def check(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=True)


def placement(tensors):
    """The strides and offset of each, and the first of them that has its storage."""
    storages = [x.untyped_storage()._cdata for x in tensors]
    return [(x.stride(), x.storage_offset(), storages.index(own)) for x, own in zip(tensors, storages, strict=True)]


def traced(function, *example, dynamic_shapes=None):
    return td.compile(td.from_torch(function, example, dynamic_shapes=dynamic_shapes))


def all_dynamic(*tensors):
    return [dict.fromkeys(range(x.ndim), Dim.AUTO) for x in tensors]


@contextmanager
def counting_compiles():
    """Yields a list with an item for each compile by the back end. Leaving work to PyTorch is an error."""
    torch.compiler.reset()
    calls = []

    def counted(*args, **options):
        calls.append(1)
        return compile_graph(*args, **options)

    with mock.patch.object(parts, "compile_graph", counted), warnings.catch_warnings():
        warnings.filterwarnings("error", "Treadle")
        yield calls


def by_backend(function, **options):
    return torch.compile(function, backend="treadle", **options)
