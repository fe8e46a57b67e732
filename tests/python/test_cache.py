import pytest
import treadle as td

import onnx
from support import assert_equal, f32, model_of, node, normal


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TREADLE_CACHE_MB")
    return tmp_path / "cache"


def adder(w):
    return model_of([node("Add", "x w")], {"x": ("n",)}, constants={"w": w})


def test_a_second_compile_is_a_load(folder):
    td.compile(adder(f32([1, 2])))
    (entry,) = folder.iterdir()
    # Only a load can give the result of the model that is planted here.
    td.compile(td.from_onnx(adder(f32([5, 5])))).save(entry)
    assert_equal(td.compile(adder(f32([1, 2])))([0, 0]), f32([5, 5]))


def test_all_that_changes_the_code_is_in_the_key(folder):
    source = adder(f32([1, 2]))
    for options in ({}, {"threads": 1}, {"dims": {"n": 2}}, {"shapes": {"x": (1,)}}, {"target": "aarch64-linux"}):
        td.compile(source, **options)
    td.compile(adder(f32([1, 3])))
    assert len(list(folder.iterdir())) == 5


def test_changed_external_data_is_noticed(folder, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(adder(normal(500)), path, save_as_external_data=True, location="weights")
    assert_equal(td.compile(path)([0]), normal(500))
    (tmp_path / "weights").write_bytes((-normal(500)).tobytes())
    assert_equal(td.compile(path)([0]), -normal(500))


def test_a_damaged_or_unusable_cache_costs_only_time(folder, monkeypatch):
    source = adder(f32([1, 2]))
    td.compile(source)
    (entry,) = folder.iterdir()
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
    assert len(list(folder.iterdir())) == 3
    assert (folder / "mine.tdl").exists()
