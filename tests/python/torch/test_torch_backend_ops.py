"""PyTorch's OpInfo samples under `torch.compile`, between compiled ops. No op fails, and none is wrong."""

import warnings

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch_support import DEVICE, by_backend

# Their results are unspecified, or depend on the memory around a tensor.
UNSPECIFIED = ("empty", "new_empty", "resize", "as_strided", "torch.ops.aten._flash", "jiterator")
# An eigenvector or a singular vector may have either sign.
UP_TO_SIGNS = ("linalg.eigh", "linalg.svd", "svd")
OPS = {
    f"{op.name}.{op.variant_test_name}".rstrip("."): op
    for op in op_db
    if torch.float32 in op.supported_dtypes(DEVICE) and not op.name.startswith(UNSPECIFIED)
}


def times_one(tree):
    return pytree.tree_map_only(
        torch.Tensor, lambda x: x * 1 if x.layout == torch.strided and x.is_floating_point() else x, tree
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_op_between_compiled_ops(name):
    torch.manual_seed(0)
    torch.compiler.reset()
    samples = list(OPS[name].sample_inputs(DEVICE, torch.float32))
    calls = [(sample.input, sample.args, sample.kwargs) for sample in samples[len(samples) // 2 :: len(samples) or 1]]
    op = OPS[name].op

    def function(calls):
        return times_one([op(first, *args, **kwargs) for first, args, kwargs in times_one(calls)])

    outcomes = []
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always")
        for each in (by_backend(function), function):
            torch.manual_seed(0)
            outcomes.append(each(calls))
    print(*(f"LEFT {name}: {each.message}"[:300] for each in caught if "Treadle" in str(each.message)), sep="\n")
    if name == "matrix_exp":
        # Eager mode's own error in float32 is above the tolerance.
        outcomes[1] = [op(first.double()).float() for first, _, _ in calls]
    if name in UP_TO_SIGNS:
        outcomes = pytree.tree_map(torch.abs, outcomes)
    torch.testing.assert_close(*outcomes, equal_nan=True, rtol=1e-4, atol=1e-4)
