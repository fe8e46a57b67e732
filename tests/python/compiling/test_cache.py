import os
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import treadle as td

import onnx
from support import assert_close, assert_equal, compiled, f32, model_of, node, normal


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TREADLE_CACHE_MB")
    return tmp_path / "cache"


def entries(folder):
    return [path for path in folder.iterdir() if path.is_file()]


def objects(folder):
    return set(folder.glob("*/*.o"))


def adder(w):
    return model_of([node("Add", "x w")], {"x": ("n",)}, constants={"w": w})


def test_a_second_compile_is_a_load(folder):
    td.compile(adder(f32([1, 2])))
    (entry,) = entries(folder)
    # Only a load can give the result of the model that is planted here.
    td.compile(td.from_onnx(adder(f32([5, 5])))).save(entry)
    assert_equal(td.compile(adder(f32([1, 2])))([0, 0]), f32([5, 5]))


def scaled_sum(factor, **options):
    model = compiled(lambda x: td.cumsum(td.exp(x), 0).sum() * factor + x, ("float32", ["n"]), **options)
    assert_close(model(f32([0, 0])), f32([3 * factor] * 2))


def test_a_graph_finds_the_code_of_its_unchanged_kernels(folder):
    scaled_sum(2)
    first = {path: path.stat().st_ino for path in objects(folder)}
    scaled_sum(2)
    assert {path: path.stat().st_ino for path in objects(folder)} == first
    scaled_sum(3)
    assert len(objects(folder)) == len(first) + 1
    assert all(path.stat().st_mode & 0o077 == 0 for path in folder.rglob("*"))


def test_damaged_swapped_or_shared_objects_are_not_used(folder):
    scaled_sum(2)
    whole = {path: path.read_bytes() for path in objects(folder)}
    damaged, swapped, shared, *_ = whole
    damaged.write_bytes(whole[damaged][:-9])
    swapped.write_bytes(whole[shared])
    shared.chmod(0o666)
    scaled_sum(2)
    assert {path: path.read_bytes() for path in objects(folder)} == whole
    assert shared.stat().st_mode & 0o077 == 0


def test_all_that_changes_the_code_is_in_the_key(folder):
    source = adder(f32([1, 2]))
    for options in ({}, {"threads": 1}, {"dims": {"n": 2}}, {"shapes": {"x": (1,)}}, {"target": "aarch64-linux"}):
        td.compile(source, **options)
    td.compile(adder(f32([1, 3])))
    assert len(entries(folder)) == 5


def test_changed_external_data_is_noticed(folder, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(adder(normal(500)), path, save_as_external_data=True, location="weights")
    assert_equal(td.compile(path)([0]), normal(500))
    (tmp_path / "weights").write_bytes((-normal(500)).tobytes())
    assert_equal(td.compile(path)([0]), -normal(500))


def test_a_damaged_or_unusable_cache_costs_only_time(folder, monkeypatch):
    source = adder(f32([1, 2]))
    td.compile(source)
    (entry,) = entries(folder)
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-60] + bytes(60))
    assert_equal(td.compile(source)([0, 0]), f32([1, 2]))
    assert entry.read_bytes() == whole
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(entry / "not a folder"))
    assert_equal(td.compile(source)([0, 0]), f32([1, 2]))


def test_the_size_is_bounded_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_MB", "1")
    folder.mkdir()
    (folder / "mine.tdl").write_bytes(bytes(2 << 20))
    for i in range(4):
        td.compile(adder(normal(100_000) + i))
    assert len(entries(folder)) == 3
    assert (folder / "mine.tdl").exists()


def compile_in_another_process(path, limit=resource.RLIM_INFINITY, on_limit="SIG_IGN"):
    """`limit` is on the size of files."""
    program = f"""
import resource, signal, treadle
signal.signal(signal.SIGXFSZ, signal.{on_limit})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
for size in range(1, 9):
    assert treadle.compile({str(path)!r}, dims={{"n": size}})([size] * size).sum() == size * (size + 1) * 50_000
"""
    return subprocess.Popen([sys.executable, "-c", program])


@pytest.fixture
def wide_adder(tmp_path):
    onnx.save(adder(np.ones((50_000, 1), "f4")), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_processes_share_a_cache_that_is_too_small_for_them(folder, wide_adder, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_MB", "1")
    assert [process.wait() for process in [compile_in_another_process(wide_adder) for _ in range(4)]] == [0] * 4
    assert 0 < sum(entry.stat().st_size for entry in entries(folder)) <= 1 << 20
    assert all(td.load(entry).inputs for entry in entries(folder))


def test_a_full_disk_or_a_kill_leaves_no_entry(folder, wide_adder):
    assert compile_in_another_process(wide_adder, 100_000).wait() == 0
    assert compile_in_another_process(wide_adder, 100_000, "SIG_DFL").wait() == -signal.SIGXFSZ
    assert not list(folder.glob("*.tdl"))


def test_old_drafts_are_cleared_away(folder):
    folder.mkdir()
    for name, age in (("old", 7200), ("new", 0)):
        (folder / f".{name}.treadle-partial").touch()
        os.utime(folder / f".{name}.treadle-partial", (0, time.time() - age))
    td.compile(adder(f32([1])))
    assert [path.name for path in folder.glob(".*")] == [".new.treadle-partial"]


def test_a_read_only_cache_is_read_and_costs_only_time(folder):
    td.compile(adder(f32([1])))
    (entry,) = entries(folder)
    td.compile(td.from_onnx(adder(f32([5])))).save(entry)
    folder.chmod(0o555)
    # Root ignores permissions, unless it gives up its capabilities.
    powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
    program = "import sys, treadle; print(treadle.compile(sys.stdin.buffer.read())([0])[0])"
    for weight, expected in ((1, b"5.0\n"), (2, b"2.0\n")):
        source = adder(f32([weight])).SerializeToString()
        assert subprocess.check_output([*powerless, sys.executable, "-c", program], input=source) == expected
    assert entries(folder) == [entry]
