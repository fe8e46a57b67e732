"""`td.jit` traces again when something that the function reads has changed, and only then."""

import dataclasses
import types

import numpy as np
import pytest
import treadle as td

from support import f32

X = f32([1])
SCALE = 2


class Settings:
    scale = 2


class Slotted:
    __slots__ = ("scale",)

    def __init__(self):
        self.scale = 2


@dataclasses.dataclass(eq=False)
class Nested:
    inner: object


@pytest.mark.parametrize("kind", [Settings, Slotted])
def test_an_arguments_attribute(kind):
    scaled, settings = td.jit(lambda x, nested: x * nested.inner.scale), kind()
    nested = Nested(settings)
    assert scaled(X, nested) == 2
    settings.scale = 3
    assert scaled(X, nested) == 3


def test_a_global(monkeypatch):
    scaled = td.jit(lambda x: x * SCALE)
    assert scaled(X) == 2
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert scaled(X) == 3


def test_a_variable_an_item_and_an_array_from_outside():
    scale, options, weight = 2, types.SimpleNamespace(table={"bias": 0}), f32([1])
    layer = td.jit(lambda x: x * scale * weight + options.table["bias"])
    assert layer(X) == 2
    scale = 3
    assert layer(X) == 3
    options.table["bias"] = 10
    assert layer(X) == 13
    weight[0] = 2
    assert layer(X) == 16


def test_the_object_of_a_method():
    class Layer(Settings):
        @td.jit
        def scaled(self, x):
            return x * self.scale

    layer = Layer()
    assert layer.scaled(X) == 2
    layer.scale = 3
    assert layer.scaled(X) == 3


def test_nothing_else_traces_again():
    traces = []

    @td.jit
    def scaled(x, settings):
        traces.append(x.shape)
        return x * settings.scale

    settings = Settings()
    for size in (1, 2, 1, 2):
        assert scaled(np.ones(size, "f4"), settings).tolist() == [2] * size
    assert traces == [(1,), (2,)]
