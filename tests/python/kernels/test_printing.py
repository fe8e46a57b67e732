"""The IR as users read it: repeated expressions have names, lines are wrapped, and checks are hidden."""

import re

import numpy as np
import pytest
import tensorize_roi_pool
import treadle as td


def widest(text):
    return max(map(len, text.splitlines()))


def tokens(text):
    """Without round brackets, which a name makes needless."""
    return re.findall(r'"(?:\\.|[^"\\])*"|[\w.]+|[^\s()]', text)


def expanded(text):
    """The tokens, with each name replaced by what it stands for."""
    statements, indent = [], 0
    for line in text.splitlines():
        own = len(line) - len(line.lstrip())
        if own == indent + 4:  # It continues a wrapped line.
            statements[-1] += line
        else:
            statements.append(line)
            indent = own
    result, names = [], {}
    for statement in statements:
        words = tokens(statement)
        is_name = words[:1] == ["let"] and re.fullmatch(r"t\d+", words[1])
        value = [part for word in words[3 if is_name else 0 :] for part in names.get(word, [word])]
        if is_name:
            names[words[1]] = value
        else:
            result += value
    return result


@pytest.fixture(scope="module")
def roi_schedule(tmp_path_factory):
    return tensorize_roi_pool.tensorize_with(tensorize_roi_pool.build_library(tmp_path_factory.mktemp("merge")))


@pytest.mark.parametrize("channels", [256, 40, "channels"])
def test_the_roi_schedule_fits_a_page(channels, roi_schedule):
    texts = []

    def schedule(s):
        roi_schedule(s)
        texts.extend([str(s), s.text(checks=True), s.text(exact=True)])

    graph = tensorize_roi_pool.make_graph(channels=channels)
    lowered = td.lower(
        graph, schedule={"pooled": schedule}, passes=[lambda kernel: texts.append(str(kernel)) or kernel]
    )
    short, checked, exact, in_pass = texts
    for text in (short, in_pass):
        assert len(text.splitlines()) < 80
        assert "merge_max" in text
        assert "check(" not in text
        assert text.endswith("# Run-time checks are hidden.\n")
    assert max(map(widest, [short, in_pass, checked, str(lowered)])) <= 120
    assert "hidden" not in checked
    assert widest(exact) > 4000
    assert "check(" in checked
    assert expanded(checked) == tokens(exact)


def test_a_mismatch_is_short():
    row, k = td.input("row", (1, 32), "float16"), td.reduce_axis(1)
    description = td.compute((32,), lambda i: td.max(-row[k, i], axis=k))

    def schedule(s):
        *_, c, rh, rw = s.loops("pooled")
        co, ci = s.split(c, 32)
        s.reorder(rh, rw, co, ci)
        s.tensorize(ci, td.Intrinsic("negated", description, update=lambda out, row: None))

    with pytest.raises(td.Error, match=r"(?s)data\[.*stands where the intrinsic has .*expected:.*found:") as error:
        td.lower(tensorize_roi_pool.make_graph(), schedule={"pooled": schedule})
    reason, loops = str(error.value).split("\n", 1)
    assert len(reason) < 240
    assert widest(loops) <= 120
    assert len(loops.splitlines()) < 40


def loops_of(body):
    x = td.input("x", (8,))
    texts = []
    graph = td.Graph([x], [td.loops((8,), "float32", lambda out: body(out, x), name="y")])
    td.lower(graph, passes=[lambda kernel: texts.append(str(kernel)) or kernel])
    return texts[0]


def test_a_name_does_not_outlive_a_store_to_what_it_reads():
    def body(out, x):
        out[0] = x[0]
        for i in (1, 0, 2):
            out[i] = td.exp(out[0] * 3 + 1) + td.exp(x[0] * 3 + 1)

    text = loops_of(body)
    assert (text.count("exp(y[0]"), text.count("exp(x[0]")) == (3, 1)


def test_calls_are_not_merged():
    def body(out, x):
        for i in range(2):
            out[i] = td.call(np.random.default_rng(0).normal, x[0] * 3 + 1, dtype="float32") + 1

    assert loops_of(body).count("call<") == 2


@pytest.mark.parametrize("op", [td.nn.softmax, td.sort, td.nonzero, lambda x: td.cumsum(x, 1), lambda x: x @ x.T])
def test_names_and_wrapping_lose_nothing(op):
    x = td.input('a "long, (odd" name', ("n", "m"))
    lowered = td.lower(td.Graph([x], op(x)))
    assert expanded(lowered.text(checks=True)) == tokens(lowered.text(exact=True))
    assert widest(str(lowered)) <= 120
