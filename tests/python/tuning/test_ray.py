"""Tuning and inference on a cluster of two nodes, with a CPU each."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile

import local_cluster
import numpy as np
import pytest
import treadle as td
from test_tuning import X, choosing, graph, importing_environment, lines_of, tune, tune_until_timed, way_with

import onnx
from support import model_of, node, normal


@pytest.fixture(scope="module")
def address():
    # A socket's path must be short.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        own = {"RAY_TMPDIR": folder, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        for name, value in (own | importing_environment()).items():
            patch.setenv(name, value)
        command = [sys.executable, local_cluster.__file__]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as cluster:
            found = cluster.stdout.readline().strip()
            assert found.startswith("127.0.0.1:")
            yield found


@pytest.mark.slow
def test_both_nodes_work_and_a_killed_worker_loses_nothing(address, tmp_path):
    path, tuner, ways = tmp_path / "records.jsonl", os.getpid(), ("slow", "fast", "wrong", "crashes", "plain")

    def schedule(s):
        choosing(*ways, chosen=(chosen := []))(s)
        if os.getpid() == tuner or chosen == ["slow"]:
            return
        # This is the process that a worker forked for a candidate.
        (tmp_path / f"node-{os.environ['RAY_RAYLET_PID']}").touch()
        if path.stat().st_size and not (tmp_path / "before").exists():
            (tmp_path / "before").write_bytes(path.read_bytes())
            os.kill(os.getppid(), signal.SIGKILL)

    assert tune(path, schedule=schedule, threads=1, ray_address=address) > 1
    assert len(list(tmp_path.glob("node-*"))) == 2
    assert path.read_bytes().startswith((tmp_path / "before").read_bytes())
    statuses = {line["picks"]["way"]: line["status"] for line in lines_of(path) if line["status"] != "kept"}
    assert statuses == {"fast": "timed", "plain": "timed", "wrong": "wrong", "crashes": "crashed"}
    assert way_with(path, *ways) in ("fast", "plain")


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.slow
def test_an_onnx_file_reaches_the_nodes(is_external, address, tmp_path):
    source = model_of([node("MatMul", "x w")], {"x": X}, constants={"w": normal(8, 400)})
    onnx.save(source, tmp_path / "model.onnx", save_as_external_data=is_external)
    path, options = tmp_path / "records.jsonl", {"threads": 1, "ray_address": address}
    tune_until_timed(path, lambda seconds: td.tune(tmp_path / "model.onnx", path, budget=seconds, **options))
    assert {line["status"] for line in lines_of(path)} - {"kept"} == {"timed"}


def test_nodes_that_do_not_match_time_nothing(address, tmp_path, monkeypatch):
    from treadle._tuning import cluster

    with pytest.raises(td.Error, match=r"no node of the Ray cluster has 2 CPUs .*127.0.0.1 \(it has 1 CPUs\)"):
        tune(tmp_path / "records.jsonl", "slow", "fast", threads=2, ray_address=address)
    with pytest.raises(td.Error, match="give an ONNX model, or a function that returns the graph"):
        tune(tmp_path / "records.jsonl", "slow", "fast", source=graph(), threads=1, ray_address=address)
    tuner = os.getpid()
    monkeypatch.setattr(cluster, "_this_cpu", lambda: "abacus" if os.getpid() == tuner else "slide rule")
    with pytest.raises(td.Error, match=r'of the kind "abacus": 127.0.0.1 \(its CPU is "slide rule"\)'):
        tune(tmp_path / "records.jsonl", "slow", "fast", threads=1, ray_address=address)


def test_batch_inference(address):
    import ray
    import ray_inference

    texts = ["A cat sat on the mat.", "The kitten lay on a rug.", "Bonds fell on Tuesday."] * 20
    with ray.init(address=address, log_to_driver=False):
        rows = ray_inference.embed(texts, workers=1)
    assert sorted(row["text"] for row in rows) == sorted(texts)
    cat, kitten, bonds = (np.array([row["embedding"] for row in rows if row["text"] == text]) for text in texts[:3])
    np.testing.assert_allclose(cat, cat[:1].repeat(20, axis=0), atol=1e-5)
    assert cat[0] @ kitten[0] > cat[0] @ bonds[0] + 0.3
