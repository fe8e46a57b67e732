"""One file for several kinds of CPU, and the weights that builds and models share."""

import gc
import pickle
import subprocess
import sys

import deployed
import numpy as np
import pytest
import tdl
import treadle as td

from support import model_of, node, resident_megabytes

pytestmark = pytest.mark.skipif(not deployed.IS_X86, reason="the builds are chosen as on x86-64")

FLEET = ["x86-64-v3", "aarch64-linux+dotprod", "x86-64-v4+avx512vnni"]
IDS = np.array([3, 999, 0, 41, 500])


def tables(rows=1000, width=128, columns=512, seed=0):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((rows, width), "f4"), rng.standard_normal((width, columns), "f4")


def network(table, matrix, finish=lambda y: y):
    ids = td.input("ids", ("n",), "int64")
    return td.Graph([ids], [finish(td.constant(table)[ids] @ matrix)])


TABLE, MATRIX = tables()


def check(result, tolerance=1e-5):
    expected = TABLE[IDS] @ MATRIX
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.fixture(scope="module")
def saved():
    return td.compile(network(TABLE, MATRIX), target=FLEET, precision="int16")._image.to_bytes()


@pytest.fixture
def path(saved, tmp_path):
    (tmp_path / "fleet.tdl").write_bytes(saved)
    return tmp_path / "fleet.tdl"


def test_the_best_build_comes_first_and_equal_weights_are_stored_once(saved):
    builds = tdl.read(saved)
    assert [next(tdl.fields(b.signature, 1)) for b in builds] == [b"x86-64-v4", b"x86-64-v3", b"aarch64-linux"]
    assert all(TABLE.tobytes() in build.weights for build in builds)
    assert saved.count(TABLE.tobytes()) == 1
    assert tdl.write(builds) == saved


@pytest.mark.parametrize("mmap", [False, True])
def test_loading_takes_the_best_build_and_saving_keeps_them_all(path, saved, mmap):
    model = td.load(path, mmap=mmap)
    best = td.compile(network(TABLE, MATRIX), precision="int16")._image.target
    with open("/proc/cpuinfo") as info:
        assert model._image.target == (best if "avx512_vnni" in info.read() else "x86-64-v3")
    check(model(IDS), 1e-3)
    path.unlink()
    model.save(path)
    assert path.read_bytes() == saved
    assert pickle.loads(pickle.dumps(model))._image.to_bytes() == saved


def test_other_cpus_run_their_own_builds(saved):
    for example in (deployed.emulator(), deployed.Emulator("Haswell", "x86_64")):
        check(deployed.run_saved(example, saved, [IDS])[0], 1e-3)


def test_a_cpu_with_no_build_is_told_of_all(saved, path):
    builds = tdl.read(saved)
    for build in builds:
        build.signature += b"\x42\x05novel"
    path.write_bytes(tdl.write(builds))
    with pytest.raises(td.Error, match=r"for x86-64-v4\+avx512vnni\+novel, x86-64-v3.*none of which this CPU can run"):
        td.load(path)


def test_a_write_over_the_file_leaves_the_model_running_but_cannot_be_saved_as_it(path, tmp_path):
    model = td.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    check(model(IDS), 1e-3)
    with pytest.raises(td.Error, match=r"fleet.tdl: .* has changed since it was loaded"):
        model.save(tmp_path / "copy.tdl")
    assert not (tmp_path / "copy.tdl").exists()


def test_the_command_and_the_cache_take_several_targets(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_MB", "100")
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "cache"))
    source = model_of([node("MatMul", "x w")], {"x": ("n", 128)}, constants={"w": MATRIX})
    (tmp_path / "m.onnx").write_bytes(source.SerializeToString())
    td.compile(tmp_path / "m.onnx", target=FLEET[0])
    command = [sys.executable, "-m", "treadle", "compile", "m.onnx", "--target", ",".join(FLEET)]
    subprocess.run(command, cwd=tmp_path, check=True)
    td.compile(tmp_path / "m.onnx", target=FLEET[::-1] * 2).save(tmp_path / "cached.tdl")
    assert len(list((tmp_path / "cache").glob("*.tdl"))) == 2
    assert len(tdl.read((tmp_path / "m.tdl").read_bytes())) == 3
    assert (tmp_path / "cached.tdl").read_bytes() == (tmp_path / "m.tdl").read_bytes()
    check(td.load(tmp_path / "m.tdl")(TABLE[IDS]))


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ([], "empty list"),
        (["x86-64-v3", "x86-64-v5"], 'unknown target "x86-64-v5"'),
        (["x86-64-v3", "opencl"], "differ in their GPUs"),
    ],
)
def test_a_bad_list_is_refused(targets, message):
    with pytest.raises(td.Error, match=message):
        td.compile(network(TABLE, MATRIX), target=targets)


def test_only_a_compile_takes_several_targets():
    with pytest.raises(td.Error, match="only a compile takes several targets"):
        td.lower(network(TABLE, MATRIX), target=FLEET)


def test_a_loaded_model_holds_only_its_own_build(tmp_path):
    td.compile(network(*tables(width=1024, columns=8192, seed=1)), target=FLEET).save(tmp_path / "large.tdl")
    assert (tmp_path / "large.tdl").stat().st_size > 70e6
    gc.collect()
    before = resident_megabytes()
    model = td.load(tmp_path / "large.tdl")
    assert 30 < resident_megabytes() - before < 50
    assert model(IDS).shape == (5, 8192)


def test_models_share_equal_weights_and_outlive_each_other():
    table, matrix = tables(width=1024, columns=8192, seed=2)
    first = td.compile(network(table, matrix))
    expected = first(IDS)
    gc.collect()
    before = resident_megabytes()
    others = [td.compile(network(table, matrix, lambda y, k=k: y + np.full(8192, k, "f4"))) for k in (1, 2, 3)]
    gc.collect()
    assert resident_megabytes() - before < 25
    del first
    gc.collect()
    for k, model in enumerate(others, 1):
        np.testing.assert_array_equal(model(IDS), expected + k)


def test_a_shared_table_does_not_keep_the_rest_of_a_model():
    table, matrix = tables(width=1024, columns=8192, seed=3)
    large, small = td.compile(network(table, matrix)), td.compile(network(table, matrix[:, :8]))
    gc.collect()
    before = resident_megabytes()
    del large
    gc.collect()
    assert before - resident_megabytes() > 25
    np.testing.assert_allclose(small(IDS), table[IDS] @ matrix[:, :8], atol=1e-3)
