"""Random numbers in `td.from_torch`. A right generator fails each bound here less than once in a billion runs."""

import pytest
import torch
import treadle as td
from torch_support import all_dynamic, traced

COUNT = 100_000


def check_same_distribution(actual, expected):
    """By the greatest distance between the two cumulative distributions."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    ordered = [x.flatten().double().sort().values for x in (actual, expected)]
    first, second = (torch.searchsorted(x, torch.cat(ordered), right=True) / len(x) for x in ordered)
    assert (first - second).abs().max() < 0.016


@pytest.mark.slow
def test_distributions_are_those_of_eager_mode():
    weights = torch.tensor([0.0, 3, 0, 1, 6, 0])

    def function(x):
        size = x.shape[0]
        return [
            torch.rand(size),
            torch.rand_like(x, dtype=torch.bfloat16),
            torch.randn_like(x) - torch.randn(size),
            torch.rand(size, dtype=torch.complex64).abs(),
            torch.randn(size, dtype=torch.complex64).abs(),
            torch.normal(x, 2.0),
            torch.empty_like(x).normal_(1, 3),
            torch.empty_like(x).uniform_(-2, 5),
            torch.empty_like(x).exponential_(2),
            torch.bernoulli(x),
            torch.empty_like(x).bernoulli_(0.9),
            torch.randint(-3, 4, (size,)),
            torch.randint_like(x, 2**40, dtype=torch.int64),
            torch.randperm(size) - torch.arange(size),
            torch.multinomial(weights, size, replacement=True),
            torch.multinomial(weights.expand(size, -1), 2)[:, 1],
        ]

    model, x = traced(function, torch.rand(5), dynamic_shapes=all_dynamic(torch.rand(5))), torch.full((COUNT,), 0.3)
    results = model(x)
    for actual, again, expected in zip(results, model(x), function(x), strict=True):
        check_same_distribution(actual, expected)
        assert not torch.equal(actual, again)
    assert results[1].max() < 1
    assert results[-1].unique().tolist() == results[-2].unique().tolist() == [1, 3, 4]


def test_weights_that_are_no_distribution_are_an_error():
    model = traced(lambda weights: torch.multinomial(weights, 1), torch.ones(2))
    for weights in ([0.0, 0.0], [2.0, -1.0], [1.0, torch.nan]):
        with pytest.raises(td.Error, match="weights must be"):
            model(torch.tensor(weights))


def test_random_numbers_cannot_be_compared():
    with pytest.raises(td.Error, match="draws random numbers"):
        td.compare(lambda x: x + torch.rand(2), torch.ones(2))
