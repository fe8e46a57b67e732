"""What `td.explain` says of the loops that a user wrote or scheduled."""

import re

import numpy as np
import pytest
import torch
import treadle as td

X, PLACES = td.input("x", (64, 256)), td.input("places", (64,), "int32")


def compiled(element, schedule=None, **options):
    graph = td.Graph([X, PLACES], [td.compute((64, 64), element, name="y")])
    return td.compile(graph, schedule=schedule and {"y": schedule}, **options)


def vectorize_j(s):
    s.vectorize("j")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("element", "cost"),
    [
        (lambda i, j: X[i, j], "in order: one access for each vector"),
        (lambda i, j: X[i, 63 - j], "in order: one access for each vector"),
        (lambda i, j: X[i, 0], "at one place: one scalar serves all lanes"),
        (lambda i, j: X[i, j // 32], "at one place: one scalar serves all lanes"),
        (lambda i, j: X[i, 3 * j], "3 elements apart: one access for each lane"),
        (lambda i, j: X[j, i], "256 elements apart: one access and one cache line for each lane"),
        (lambda i, j: X[i, j // 3], "at uneven steps: one access for each lane"),
        (lambda i, j: X[i, td.clip(PLACES[j], 0, 255)], 'at places that "places" decides: one access for each lane'),
    ],
)
def test_the_cost_of_an_access(element, cost):
    text = td.explain(compiled(element, vectorize_j))
    assert '\n  loop "j" is vectorized\n' in text
    assert f'\n    reads "x" {cost}\n' in text
    assert text.endswith('writes "y" in order: one access for each vector')


def ragged(i, j):
    k = td.reduce_axis(td.clip(PLACES[j], 0, 256))
    return td.sum(X[i, k], axis=k)


@pytest.mark.parametrize(
    ("element", "reason"),
    [
        (lambda i, j: X[i, PLACES[j]], 'the index of "x" needs a run-time check in each lane'),
        (ragged, 'the length of loop "k" differs from lane to lane'),
    ],
)
def test_a_vectorize_that_has_no_effect_says_why(element, reason):
    sentence = f'loop "j" is not vectorized, since {reason}'
    with pytest.warns(UserWarning, match=re.escape(f'kernel "y": {sentence}')) as caught:
        assert sentence in td.explain(compiled(element, vectorize_j))
    assert caught[0].filename == __file__


def test_a_schedule_is_explained_as_it_stands():
    def row_sums(i, j):
        k = td.reduce_axis(64)
        return td.sum(X[k, j], axis=k)

    def schedule(s):
        texts.append(td.explain(s))
        s.reorder("k", "j")
        s.parallel("i")
        texts.append(td.explain(s))

    texts = []
    compiled(row_sums, schedule)
    assert texts[0].splitlines() == [
        'Kernel "y" runs on one thread, since no loop is parallel',
        '  loop "k" is not vectorized, since it is a reduction; move another loop inside it, or use rfactor',
        '    reads "x" 256 elements apart: a new cache line each time',
    ]
    assert texts[1].startswith('Kernel "y" shares loop "i" among threads')
    assert 'loop "j" is not vectorized, since no step asks for that' in texts[1]
    assert 'reads "x" in order: neighbours share a cache line' in texts[1]


def test_an_index_that_is_clipped_to_a_symbolic_size_is_checked_once_for_all_lanes():
    table = td.input("table", ("n",))
    y = td.compute((64,), lambda i: table[td.clip(PLACES[i].astype("int64"), 0, table.shape[0] - 1)])
    model, places = td.compile(td.Graph([table, PLACES], [y])), np.arange(-30, 34, dtype="int32")
    assert "is vectorized" in td.explain(model)
    assert model([5, 6, 7], places).tolist() == [5] * 31 + [6] + [7] * 32
    with pytest.raises(td.Error, match=r'it reads "table" .* whose size is 0'):
        model(np.ones(0, "f4"), places)


def test_an_intrinsic_and_its_tail():
    def schedule(s):
        s.tensorize(s.split("j", 24)[1], double)

    row = td.input("row", (24,))
    double = td.Intrinsic("double", td.compute((24,), lambda i: row[i] * 2), update=lambda y, x: y.store(x.load() * 2))
    text = td.explain(compiled(lambda i, j: X[i, j] * 2, schedule))
    assert 'loop "j.outer" runs vector code that is written out' in text
    assert 'loop "j.inner" is not vectorized' in text


def test_the_report_follows_the_passes():
    def watch(kernel):
        return kernel.rewrite(td.ir.Load, lambda load: td.call(abs, load, dtype="float32"))

    assert 'since it calls "abs"' in td.explain(compiled(lambda i, j: X[i, j], vectorize_j, passes=[watch]))


def test_loops_written_with_the_builder():
    def running_sum(out):
        with td.ir.loop(63) as i:
            out[i + 1] = out[i] + PLACES[i]

    model = td.compile(td.Graph([PLACES], [td.loops((64,), "int32", running_sum, name="sums")]))
    assert "is not vectorized, since its iterations must run in order" in td.explain(model)


def test_kernels_that_share_code_keep_their_own_names(tmp_path):
    a, b = td.input("a", (64, 9)), td.input("b", (64, 9))
    k = td.reduce_axis(9)
    tops = [td.compute((64,), lambda i, x=x: td.max(x[i, k], axis=k), name=f"top_{x.name}") for x in (a, b)]
    td.compile(td.Graph([a, b], [tops[0], td.sort(tops[0]), tops[1]])).save(tmp_path / "model.tdl")
    reports = td.explain(td.load(tmp_path / "model.tdl")).split("Kernel ")[1:]
    assert [re.findall(r'reads "([ab])"', report) for report in reports] == [["a"], ["b"]]


def test_a_generator_is_named():
    weight, k = td.constant(np.ones((256, 64), "f4")), td.reduce_axis(256)
    text = td.explain(compiled(lambda i, j: td.sum(X[i, k] * weight[k, j], axis=k)))
    assert text == 'Kernel "y" comes from the generator for matrix products and convolutions'


def test_built_in_ops_are_not_described():
    assert "Kernel" not in td.explain(td.compile(td.from_torch(torch.diagonal, (torch.ones(3, 3),))))
