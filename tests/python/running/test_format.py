"""Saved models: the format, what loading checks, and how files are written."""

import dataclasses
import os
import pickle
import resource
import signal
import subprocess
import sys

import deployed
import models
import numpy as np
import pytest
import tdl
import treadle as td
from treadle._error import Kind

from support import assert_equal, f32, i64, model_of, node, normal

FORMATS = deployed.ROOT / "tests" / "formats"
OWN, FOREIGN = ("x86-64-v3", "aarch64-linux")[:: 1 if deployed.IS_X86 else -1]
SAVED = (FORMATS / f"1-{OWN}.tdl").read_bytes()
SAVED_FOREIGN = (FORMATS / f"1-{FOREIGN}.tdl").read_bytes()


def check_results(run):
    """The files in tests/formats never change. Their model uses most of the runtime's table."""
    x, weight = np.arange(-200, 800, dtype="f4"), np.arange(512, dtype="f4").reshape(16, 32)
    positive, table, trail, first, noise = run(x, i64(3))
    assert_equal(positive, x[x > 0])
    assert_equal(table, np.tile(x[:, None], 16) @ weight)
    assert_equal(trail, f32([1, 2, 3]))
    assert_equal(first, f32([-200]))
    assert len(set(noise)) == 4
    assert ((noise >= 0) & (noise < 1)).all()
    with pytest.raises(td.Error, match="out of range"):
        run(x[:0], i64(1))


@pytest.fixture
def load(tmp_path):
    def load(data, **options):
        (tmp_path / "draft").write_bytes(data)
        return td.load((tmp_path / "draft").rename(tmp_path / "model.tdl"), **options)

    return load


def test_format_1_loads_and_runs(load):
    model = load(SAVED)
    assert [(info.name, info.dtype, info.shape) for info in model.inputs] == [("x", "f4", ("n",)), ("steps", "i8", ())]
    assert model.metadata == {"purpose": "format test"}
    check_results(model)


def test_format_1_is_saved_again_whole(load, tmp_path):
    load(SAVED).save(tmp_path / "again.tdl")
    assert tdl.read((tmp_path / "again.tdl").read_bytes()) == tdl.read(SAVED)
    check_results(td.load(tmp_path / "again.tdl"))


def test_format_2_loads_and_runs():
    """It has a build for each architecture, and they share a table."""
    rows = td.load(FORMATS / "2-fleet.tdl")(i64([0, 299]))
    assert_equal(rows, np.arange(9600, dtype="f4").reshape(300, 32)[[0, 299]] @ np.eye(32, 40, dtype="f4") + 1)


def test_table_2_loads_and_runs():
    """The model's long loop polls, and its random op has a seed."""
    model = td.load(FORMATS / f"1-table-2-{OWN}.tdl")
    (total, first), (_, second) = (model(np.ones(5_000_000, "f4")) for _ in range(2))
    assert total == 5_000_000
    assert len({*first, *second}) == 8


def test_table_3_loads_and_runs():
    """Its product and its attention ask the runtime to split their work, and its check fails with a kind."""
    model = td.load(FORMATS / f"1-table-3-{OWN}.tdl")
    x = np.ones((100, 8), "f4")
    assert_equal(model(x, x), np.full((100, 8), 8, "f4"))
    with pytest.raises(td.Error, match="dimension") as raised:
        model(x, x[:7])
    assert raised.value._kind == Kind.DIMENSION_MISMATCH


@pytest.mark.skipif(not deployed.IS_X86, reason="the pickle holds code for x86-64")
def test_a_pickle_of_the_first_release_keeps_its_structure():
    """It is of `{"y": a - b, "n": 3}`, traced from PyTorch."""
    model = pickle.loads((FORMATS / "pickle-1-x86-64-v3.pkl").read_bytes())
    for result in (model(f32([5, 7]), f32([1, 2])), model(b=f32([1, 2]), a=f32([5, 7]))):
        assert (result["y"].tolist(), result["n"]) == ([4, 5], 3)


def test_one_file_serves_several_targets(load):
    (own,), (foreign,) = tdl.read(SAVED), tdl.read(SAVED_FOREIGN)
    both = tdl.write([dataclasses.replace(own, abi_version=99, code=b"from the future"), foreign, own])
    check_results(load(both))
    for data in (both, SAVED_FOREIGN) * deployed.IS_X86:
        check_results(lambda *arrays, data=data: deployed.run_saved(deployed.emulator("cortex-a53"), data, arrays))


def test_the_manual_describes_what_is_written(tmp_path):
    td.compile(model_of([node("Add", "x w")], {"x": (1,)}, constants={"w": normal(3_000_000)})).save(tmp_path / "m")
    data = (tmp_path / "m").read_bytes()
    assert tdl.write(tdl.read(data)) == data


@pytest.mark.parametrize("data", [SAVED, tdl.write(tdl.read(SAVED))], ids=["format 1", "format 2"])
def test_every_truncation_and_every_altered_byte_is_refused(data):
    open_bytes = td._runtime.Image.from_bytes
    for position in range(len(data)):
        with pytest.raises(td.Error, match="truncated" if position else "empty"):
            open_bytes(data[:position])
        with pytest.raises(td.Error, match=r"damaged|newer Treadle|not a compiled"):
            open_bytes(data[:position] + bytes([data[position] ^ (1 << position % 8)]) + data[position + 1 :])


def changed(**parts):
    return tdl.write([dataclasses.replace(tdl.read(SAVED)[0], **parts)])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (SAVED + b"\n", "damaged: it has"),
        (tdl.write(tdl.read(SAVED), version=3), "saved by a newer Treadle, in format 3"),
        (changed(abi_version=99), "saved by a newer Treadle, for runtime interface 99"),
        (SAVED_FOREIGN, f"compiled for {FOREIGN}, which this CPU cannot run"),
        (changed(signature=tdl.read(SAVED)[0].signature + b"\x42\x05novel"), "compiled for novel, which this CPU"),
        (changed(signature=b"\x12\x02\x10\x7e"), "damaged: .* unknown dtype 63"),
        (changed(signature=b"\x12\x7f"), "damaged: its signature"),
        (tdl.write([]), "damaged"),
        (changed(weights=[]), "damaged: the parts of build 0"),
        (model_of([node("Relu", "x")], {"x": (1,)}).SerializeToString(), "compiled first"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_refusal_says_why(data, message, load):
    with pytest.raises(td.Error, match=f"model.tdl: .*{message}"):
        load(data)


def test_only_the_check_of_the_weights_can_be_left_out(load):
    damaged = SAVED[:-1] + bytes([SAVED[-1] ^ 1])
    with pytest.raises(td.Error, match="weights do not match"):
        load(damaged)
    assert_equal(load(damaged, check_weights=False)(f32([1, -1]), 0)[0], f32([1]))
    with pytest.raises(td.Error, match="code does not match"):
        load(SAVED[:900] + bytes([SAVED[900] ^ 1]) + SAVED[901:], check_weights=False)


def test_saves_are_reproducible(tmp_path):
    """Across processes, core counts, and whatever else was compiled before."""
    td.compile(models.minilm()).save(tmp_path / "first.tdl")
    command = [sys.executable, "-m", "treadle", "compile", models.minilm(), "-o", tmp_path / "second.tdl"]
    subprocess.run(["taskset", "-c", str(min(os.sched_getaffinity(0))), *command], check=True)
    assert tdl.xxh3((tmp_path / "first.tdl").read_bytes()) == tdl.xxh3((tmp_path / "second.tdl").read_bytes())


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_save_that_runs_out_of_space_keeps_the_old_file(tmp_path):
    model = td.load(FORMATS / f"1-{OWN}.tdl")
    (tmp_path / "model.tdl").write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(td.Error, match=r"model.tdl: cannot write the file: File too large"):
            model.save(tmp_path / "model.tdl")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == {"model.tdl": b"old"}


def test_a_kill_in_the_middle_of_a_save_keeps_the_old_file(tmp_path):
    (tmp_path / "model.tdl").write_bytes(b"old")
    program = f"""
import resource, signal, treadle
model = treadle.load({str(FORMATS / f"1-{OWN}.tdl")!r})
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
model.save("model.tdl")
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == -signal.SIGXFSZ
    assert (tmp_path / "model.tdl").read_bytes() == b"old"


def test_a_save_keeps_links_and_permissions_and_a_running_model(tmp_path):
    real, link = tmp_path / "real.tdl", tmp_path / "link.tdl"
    real.write_bytes(SAVED)
    real.chmod(0o600)
    link.symlink_to("real.tdl")
    running = td.load(link)
    td.compile(model_of([node("Neg", "x")], {"x": (1,)})).save(link)
    assert (link.is_symlink(), real.stat().st_mode & 0o777, len(contents(tmp_path))) == (True, 0o600, 2)
    assert_equal(td.load(real)([1]), f32([-1]))
    check_results(running)


def test_a_save_follows_links_to_a_file_that_is_not_there_yet(tmp_path):
    model = td.compile(model_of([node("Neg", "x")], {"x": (1,)}))
    (tmp_path / "store").mkdir()
    (tmp_path / "latest.tdl").symlink_to(tmp_path / "store/current.tdl")
    (tmp_path / "store/current.tdl").symlink_to("first.tdl")
    model.save(tmp_path / "latest.tdl")
    assert_equal(td.load(tmp_path / "store/first.tdl")([1]), f32([-1]))
    (tmp_path / "loop.tdl").symlink_to("loop.tdl")
    with pytest.raises(td.Error, match=r"loop\.tdl: cannot write the file: its links form a loop"):
        model.save(tmp_path / "loop.tdl")
