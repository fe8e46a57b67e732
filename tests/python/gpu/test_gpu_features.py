"""Segments, state, quantized weights and tuning on a GPU."""

import json

import devices
import numpy as np
import pytest
import treadle as td
from treadle import _compiler
from treadle._compiling.options import Options
from treadle._graphs.apply import apply_op
from treadle._tuning.job import Job

from support import assert_close, assert_equal, compiled, normal

CANDIDATE = {"format": "treadle-tuning", "version": 1, "status": "timed", "ratio": 0, "time": 0}


@pytest.mark.parametrize("fold", ["add", "max"])
def test_messages_along_the_edges_of_a_graph(fold, gpu):
    def layer(x, source, target):
        return td.scatter_nd(x, target[:, None], x[source] * 2, reduction=fold)

    specs = ("float32", ["n", 8]), ("int64", ["e"]), ("int64", ["e"])
    arrays = normal(50, 8), *np.random.default_rng(0).integers(50, size=(2, 900))
    assert_close(compiled(layer, *specs, target=gpu)(*arrays), compiled(layer, *specs)(*arrays))


def test_segments_from_offsets(gpu):
    specs = ("float32", ["n", 8]), ("int64", ["m"])
    model = compiled(lambda x, offsets: apply_op("fold_segments", x, offsets, "+"), *specs, target=gpu)
    x, offsets = normal(900, 8), np.int64([0, 3, 3, 700, 900])
    assert_close(model(x, offsets), np.stack([part.sum(axis=0) for part in np.split(x, offsets[1:-1])]))
    assert devices.devices_used(model, x, offsets) == {gpu}
    with pytest.raises(td.Error, match="a segment of 900 rows cannot run from 3 to 901"):
        model(x, np.int64([0, 3, 901]))


def test_a_matrix_for_each_row(gpu):
    stack, x, picks = normal(4, 16, 24), normal(30, 16), np.arange(30) % 4
    specs = ("float32", ["n", 16]), ("int64", ["n"])
    model = compiled(lambda x, picks: (x[:, None] @ td.constant(stack)[picks])[:, 0], *specs, target=gpu)
    assert_close(model(x, picks), np.einsum("nk,nkm->nm", x, stack[picks]))


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_quantized_weights(weights, gpu):
    matrix = normal(256, 320)
    model, on_cpu = (
        compiled(lambda x: x @ td.constant(matrix), ("float32", ["n", 256]), target=target, weights=weights)
        for target in (gpu, "native")
    )
    for x in (normal(1, 256), normal(33, 256)):
        assert_close(model(x), on_cpu(x))
        assert 1e-3 < np.abs(model(x) - x @ matrix).max() / np.abs(x @ matrix).max() < 0.3
    assert devices.devices_used(model, x) == {gpu}


@pytest.mark.parametrize("is_on_device", [False, True])
def test_a_state_that_grows_and_one_that_is_overwritten(is_on_device, gpu):
    x, place = td.input("x", (2, "new")), td.input("place", (1, 1), "int64")
    past, ring = td.input("past", (2, "old")), td.input("ring", (4, 2))
    present = td.concatenate([past, x], axis=1)
    written = td.scatter_nd(ring, place, td.sum(x, axis=1)[None])
    outputs = {"y": td.sum(present, axis=1) + 100 * td.sum(written, axis=0), "present": present, "written": written}
    graph, device = td.Graph([x, place, past, ring], outputs), devices.device_for(gpu)
    put, get = (device.put, device.get) if is_on_device else (np.asarray, np.asarray)
    ours, theirs = (
        td.compile(graph, target=t, state={"past": "present", "ring": "written"}).start() for t in (gpu, "native")
    )

    def step(ours, theirs, count):
        arrays = normal(2, count), np.int64([[count % 4]])
        assert_close(get(ours(*map(put, arrays))), theirs(*arrays))

    for count in (3, 1, 5):
        step(ours, theirs, count)
    with pytest.raises(td.Error, match="out of range"):
        ours(put(normal(2, 1)), put(np.int64([[4]])))
    step(ours.fork(), theirs.fork(), 2)
    step(ours, theirs, 4)
    assert ours.length == 13


def with_every_knob():
    x, row, matrix = td.input("x", (40, 96)), td.input("row", ("n",)), normal(96, 72)
    sparse = td.sparse.constant(matrix.T * (matrix.T > 1))
    outputs = [td.nn.softmax(x @ td.constant(matrix)), x @ sparse.T, td.cumsum(row), td.argsort(row), row[row > 0]]
    return td.Graph([x, row], outputs), {"x": normal(40, 96), "row": normal(7000)}


def test_the_generators_have_knobs_whose_options_are_all_right(gpu):
    graph, feeds = with_every_knob()
    bench = Job(graph, Options(gpu), feeds).bench()
    names = {name for knobs in bench.knobs.values() for name in knobs}
    assert names >= {"tile", "k_slice", "k_parts"}
    assert names >= {"row_lanes", "own_tokens", "scan_run", "sort_tile", "loads_in_flight"}
    for turn in range(2):
        trial = [
            CANDIDATE | {"kernel": key, "picks": {name: options[-turn] for name, options in knobs.items()}}
            for key, knobs in bench.knobs.items()
        ]
        results = bench.run("".join(json.dumps(each) + "\n" for each in trial))
        assert {json.loads(line)["status"] for line in results.splitlines()} == {"timed"}, results


def test_tuning_finds_a_wrong_candidate_and_its_records_apply(gpu, tmp_path):
    chosen, row, k = [], td.input("row", (1, 8)), td.reduce_axis(1, name="k")

    def schedule(s):
        chosen.append(way := s.choose("way", ["usual", "wrong", "other"]))

        def update(out, row):
            with td.ir.loop(8) as j:
                out[j] = out[j] + row[0, j] * (1.001 if way == "wrong" else 1)

        i, j, k = s.loops()
        s.reorder(k, j)
        s.tensorize(k, td.Intrinsic(way, add_row, update=update))
        s.bind(i, "threadIdx.x" if way == "usual" else "blockIdx.x")

    add_row = td.compute((8,), lambda j: td.sum(row[k, j], axis=k))
    x, path, values = td.input("x", (64, 8)), tmp_path / "records.jsonl", normal(64, 8)
    graph = td.Graph([x], [td.compute((64, 8), lambda i, j: td.sum(x[i, j + k], axis=k), name="y")])
    bench = Job(graph, Options(gpu, schedule=schedule)).bench()
    ((key, knobs),) = bench.knobs.items()
    trials = (json.dumps(CANDIDATE | {"kernel": key, "picks": {"way": way}}) for way in knobs["way"][1:])
    wrong, right = (json.loads(bench.run(trial).splitlines()[0]) for trial in trials)
    assert (wrong["status"], right["status"]) == ("wrong", "timed")
    path.write_text(json.dumps(right | {"status": "kept", "cpu": _compiler.this_cpu()}))
    model = td.compile(graph, target=gpu, schedule=schedule, tuning=path)
    assert_equal(model(values), values)
    assert (chosen[-1], devices.devices_used(model, values)) == ("other", {gpu})
    with pytest.warns(UserWarning, match="too short"):
        td.tune(graph, path, budget=0.001, target=gpu, schedule=schedule, progress=False)
