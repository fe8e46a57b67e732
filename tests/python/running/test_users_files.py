"""No save destroys a source or shows it to others, and no write to a file reaches a loaded model."""

import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
import treadle as td
from forked import in_child
from test_cli import treadle

import onnx
from support import assert_equal, model_of, node, normal

WEIGHT = normal(5000)


def adder(weight):
    return model_of([node("Add", "x w")], {"x": ("n",)}, constants={"w": weight})


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(adder(WEIGHT), "m.onnx", save_as_external_data=True, location="m.onnx.data")
    np.save("x.npy", np.zeros(1, "f4"))
    usual = os.umask(0o022)
    yield
    os.umask(usual)


def contents():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize("damage", [lambda: shutil.copyfile("other.tdl", "m.tdl"), lambda: os.truncate("m.tdl", 0)])
@pytest.mark.parametrize("check_weights", [True, False])
def test_a_loaded_model_is_untouched_by_writes_to_its_file(damage, check_weights):
    td.compile("m.onnx").save("m.tdl")
    td.compile(adder(-WEIGHT)).save("other.tdl")
    model = td.load("m.tdl", check_weights=check_weights)
    damage()
    in_child(lambda: assert_equal(model([0]), WEIGHT))


def test_sharing_pages_with_the_file_is_a_choice():
    td.compile("m.onnx").save("m.tdl")
    for mmap in (False, True):
        model = td.load("m.tdl", mmap=mmap)
        assert_equal(model([0]), WEIGHT)
        assert (os.path.abspath("m.tdl") in Path("/proc/self/maps").read_text()) == mmap


def test_a_model_from_the_cache_is_untouched_by_writes_to_it(monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_DIR", "cache")
    monkeypatch.setenv("TREADLE_CACHE_MB", "10")
    td.compile("m.onnx")
    model = td.compile("m.onnx")
    (entry,) = Path("cache").glob("*.tdl")
    os.truncate(entry, 0)
    in_child(lambda: assert_equal(model([0]), WEIGHT))


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_the_cache_is_private(monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_DIR", "cache")
    monkeypatch.setenv("TREADLE_CACHE_MB", "10")
    td.compile("m.onnx")
    (entry,) = Path("cache").glob("*.tdl")
    assert (mode_of("cache"), mode_of(entry)) == (0o700, 0o600)
    # An entry that is open to others is closed by the next compile of any model.
    os.chmod("cache", 0o755)
    entry.chmod(0o644)
    td.compile(adder(-WEIGHT))
    assert mode_of(entry) == 0o600


@pytest.mark.parametrize("private", ["m.onnx", "m.onnx.data"])
def test_a_saved_model_is_as_private_as_its_sources(private):
    os.chmod("m.onnx.data", 0o644)
    td.compile("m.onnx").save("open.tdl")
    os.chmod(private, 0o600)
    td.compile("m.onnx").save("a.tdl")
    td.compile(td.from_onnx("m.onnx")).save("b.tdl")
    td.compile("m.onnx", schedule=lambda s: None).save("c.tdl")
    treadle("compile", "m.onnx", "-o", "d.tdl")
    assert [mode_of(f"{name}.tdl") for name in ("open", *"abcd")] == [0o644] + [0o600] * 4


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize("source", ["m.onnx", "m.onnx.data"])
def test_no_save_replaces_a_source(source, link):
    path = "link.tdl" if link else source
    if link:
        link(source, path)
    before = contents()
    assert "choose another output" in treadle("compile", "m.onnx", "-o", path, code=1)
    for save in [
        td.compile("m.onnx").save,
        td.compile(td.from_onnx("m.onnx")).save,
        lambda path: td.tune("m.onnx", path, dims={"n": 1}, progress=False),
    ]:
        with pytest.raises(td.Error, match="choose another output"):
            save(path)
    assert contents() == before


def test_no_save_replaces_a_file_of_another_kind():
    before = contents()
    for save in (td.compile(adder(WEIGHT)).save, td.Trace([]).save):
        with pytest.raises(td.Error, match="so it is not replaced"):
            save("m.onnx")
    assert contents() == before


@pytest.mark.parametrize("given", ["y.npy", "link.npy"])
def test_no_result_replaces_an_input(given):
    os.rename("x.npy", "y.npy")
    os.symlink("y.npy", "link.npy")
    before = contents()
    assert 'this is the file of input "x"' in treadle("run", "m.onnx", "-i", f"x={given}", "-o", ".", code=1)
    assert contents() == before


def test_each_result_gets_a_file_of_its_own():
    names = ["a/b", "a_b", "結果" * 50, "結果" * 50 + "2", "../up"]
    nodes = [node("Add", ["x", f"c{i}"], [name]) for i, name in enumerate(names)]
    onnx.save(model_of(nodes, {"x": (1,)}, names, {f"c{i}": np.float32(i) for i in range(5)}), "names.onnx")
    lines = treadle("run", "names.onnx", "-i", "x.npy", "-o", "out").splitlines()
    assert [np.load(line.rpartition("-> ")[2]).item() for line in lines] == [0, 1, 2, 3, 4]
    assert np.load("out/a_b.npy") == 1
    assert len([name.decode() for name in os.listdir(b"out")]) == 5
