"""How graphs, schedules and profiles draw themselves."""

import itertools
import random
import re
from xml.etree import ElementTree

import numpy as np
import pytest
import tensorize_roi_pool
import treadle as td

from support import model_of, node

NAMES = ['<script>"&', "名前\n\x01\uffff {", "x" * 500]


def boxes(picture):
    """The lines of text in each, and its left, top, right and bottom."""
    for group in ElementTree.fromstring(picture).findall("{*}g"):
        x, y, width, height = (float(group.find("{*}rect").get(key)) for key in ("x", "y", "width", "height"))
        yield [text.text for text in group.findall("{*}text")], (x, y, x + width, y + height)


def test_a_graph_has_a_box_for_each_op():
    x = td.input("x", ("n", 4))
    graph = td.Graph([x], {"y": td.tanh(x @ np.ones((4, 2), "f4")) + x[:, :2]})
    assert graph.picture() in graph._repr_html_()
    lines, places = zip(*boxes(graph.picture()), strict=True)
    assert lines[:2] == (["x", "float32[n, 4]"], ["matmul", "constant float32[4, 2]", "float32[n, 2]"])
    assert [each[0] for each in lines[2:]] == ["tanh", "index", "add", "y"]
    assert places[0][3] < places[1][1] < places[2][1] < places[4][1] < places[5][1]
    assert graph.picture().count("l3 6l3 -6") == 6


@pytest.mark.parametrize("seed", range(5))
def test_boxes_never_overlap_or_leave_the_picture(seed):
    rng, values = random.Random(seed), [td.input(f"x{i}", (3,)) for i in range(4)]
    for _ in range(80):
        values.append(rng.choice(values[-9:]) + rng.choice(values))
    picture = td.Graph(values[:4], values[-12:]).picture()
    left, _, width, height = map(float, ElementTree.fromstring(picture).get("viewBox").split())
    places = [place for _, place in boxes(picture)]
    assert all(left <= a[0] and a[2] <= left + width and a[3] <= height for a in places)
    for a, b in itertools.combinations(places, 2):
        assert a[2] < b[0] or b[2] < a[0] or a[3] < b[1] or b[3] < a[1]


def test_a_picture_grows_no_faster_than_its_graph():
    def picture(count):
        """Each tensor of a chain is read again at the far end of another."""
        nodes = [node("Tanh", f"down{i}", f"down{i + 1}") for i in range(count)]
        nodes += [node("Add", f"down{count + i} down{count - i - 1}", f"down{count + i + 1}") for i in range(count)]
        return td.from_onnx(model_of(nodes, {"down0": (3,)}, f"down{2 * count}")).picture()

    assert len(picture(1000)) < 11 * len(picture(100))
    assert "← down0" in picture(100)


@pytest.mark.parametrize("name", NAMES, ids=["markup", "odd", "long"])
def test_names_stay_text(name):
    x = td.input(name, (3,))
    graph = td.Graph([x], [td.compute((3,), lambda i: x[i] * 2, name=name + "!")])
    assert next(boxes(graph.picture()))[0][0][-1] == name[-1]
    for drawn in (graph, td.lower(graph), td.compile(graph).profile({name: [1, 2, 3]})):
        assert "<script" not in drawn._repr_html_()


def test_a_name_that_is_not_utf8():
    source = model_of([node("Relu", "x", name="marker")], {"x": (3,)}).SerializeToString()
    assert "mark\ufffdr" in td.from_onnx(source.replace(b"marker", b"mark\xffr")).picture()


def test_loops_are_nested_boxes_with_all_the_text():
    def schedule(s):
        s.parallel("roi")
        s.vectorize("c")
        drawn.extend([s._repr_html_(), str(s)])

    drawn = []
    graph = tensorize_roi_pool.make_graph(lambda x, rois: td.vision.roi_pool(x, rois, 4, 0.5, layout="NHWC"), 40)
    td.lower(graph, schedule={"pooled": schedule})
    page = ElementTree.fromstring(drawn[0].replace("<details open", "<details"))
    assert re.sub(r"\s", "", "".join(page.itertext())) == re.sub(r"[\s{}]", "", drawn[1])
    threaded = page.find("details/details")
    assert threaded.find("summary").text.startswith("for roi in range(")
    styles = {box.find("summary").text.split()[1]: box.get("style") for box in threaded.iter("details")}
    assert len({styles["roi"], styles["c"], styles["rh"]}) == 3


def test_a_profile_is_a_list_that_shows_as_a_table():
    x = td.input("x", (300, 300))
    profile = td.compile(td.Graph([x], [td.sort(x @ x)])).profile({"x": np.eye(300, dtype="f4")})
    assert isinstance(profile, list)
    assert "matmul" in profile[0].kernel
    slowest_first = [entry.kernel for entry in sorted(profile, key=lambda entry: -entry.seconds)]
    assert [line.split()[4] for line in str(profile).splitlines()[1:]] == slowest_first
    rows = ElementTree.fromstring(profile._repr_html_()).findall("table/tr")[1:]
    assert [row[5].text for row in rows] == slowest_first
    assert "width:10.00em" in rows[0].find("td/div").get("style")
