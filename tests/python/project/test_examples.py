import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import attributes
import call_python
import chat
import embeddings
import fast_matmul
import fault_campaign
import fault_injection
import graph_network
import masked_select
import models
import numpy as np
import pytest
import real_inputs
import scans
import scipy.io.wavfile
import sparse_weights
import tensorize_roi_pool
import torch
import torchvision
import transcribe
import treadle as td

from support import assert_close, assert_equal, normal

EXAMPLES = Path(__file__).resolve().parents[3] / "examples"


@pytest.mark.parametrize("offline", [False, True])
def test_demo(offline, tmp_path):
    environment = os.environ | ({"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)} if offline else {})
    output = subprocess.check_output([sys.executable, EXAMPLES / "demo.py"], env=environment, text=True)
    assert ("out of reach" in output) == offline
    assert re.search(r"faster\?\n +\S+  A compiler can", output)
    assert float(re.search(r"difference: (\S+)", output)[1]) < 1e-4


@pytest.mark.parametrize("built_in", [False, True])
@pytest.mark.parametrize(("channels", "counts"), [(256, [256]), (40, [40]), ("channels", [1, 31, 32, 40, 95])])
def test_tensorized_roi_pooling(built_in, channels, counts, tmp_path):
    example = tensorize_roi_pool
    library = example.build_library(tmp_path)
    pool = (lambda x, rois: td.vision.roi_pool(x, rois, 4, 0.5, layout="NHWC")) if built_in else example.roi_pool
    model = td.compile(example.make_graph(pool, channels), schedule={"pooled": example.tensorize_with(library)})
    calls = ctypes.c_int64.in_dll(ctypes.CDLL(library), "merge_max_calls")
    for count in counts:
        data, rois = example.make_inputs(count)
        expected = torchvision.ops.roi_pool(
            torch.tensor(data).float().permute(0, 3, 1, 2), torch.tensor(rois).float(), 4, 0.5
        )
        is_empty = (expected == 0).all(dim=1)
        assert is_empty.flatten(1).all(dim=1).any()
        assert not is_empty.all()
        calls.value = 0
        assert_equal(model(data, rois), expected.permute(0, 2, 3, 1).half().numpy())
        assert calls.value > 1000 * (count // 32) if count >= 32 else calls.value == 0


def test_the_tag_changes_the_loops_and_not_the_result():
    options = {"schedule": attributes.schedule, "passes": [attributes.peel_borders]}
    tagged, plain = (attributes.make_graph(tagged=tag) for tag in (True, False))
    assert "for w.outer in range(478)" in str(td.lower(tagged, **options))
    assert str(td.lower(plain, **options)) == str(td.lower(plain))
    image = np.random.default_rng(1).integers(-128, 128, (1, 3, 1080, 1920), np.int8)
    expected = (
        torch.conv2d(torch.tensor(image).double(), torch.tensor(attributes.WEIGHT).double(), padding=1).float().numpy()
    )
    assert_equal(td.compile(tagged, **options)(image), expected)
    assert_equal(td.compile(plain, **options)(image), expected)


def test_callbacks_see_the_loop_values_in_order():
    assert call_python.run(trace=False) == [(i,) for i in range(4) for _ in range(12)]
    assert call_python.run(trace=True) == [(outer, fused) for outer in range(2) for fused in range(6) for _ in range(4)]


def test_selecting_by_a_mask(capsys):
    masked_select.main()
    output = capsys.readouterr().out
    assert "symbol count" in output
    assert output.splitlines()[-4:] == [
        "From smaller ops: [5.0, 10.0, 15.0]",
        "Built in: [0.0, 5.0, 10.0, 15.0]",
        "Largest at: [[3, 3], [2, 2]]",
        "Largest at: []",
    ]


def test_sparse_weights(capsys):
    sparse_weights.main()
    errors = re.findall(r"SciPy by (\S+)", capsys.readouterr().out)
    assert [float(error) < 1e-4 for error in errors] == [True] * 4
    image, matrix = normal(2, 32, 9, 11), sparse_weights.random_matrix((64, 288), 0)
    expected = torch.conv2d(torch.tensor(image), torch.tensor(matrix.toarray()).reshape(64, 32, 3, 3), padding=1)
    assert_close(sparse_weights.convolution()(image, matrix), expected.numpy())


def test_scans(capsys):
    scans.main()
    assert capsys.readouterr().out.splitlines() == [
        "Positions: [[[1.0, 1.0], [2.0, 1.0]], [[1.0, 2.0], [1.0, 1.0]]]",
        "Drawdown: [0, 0, 1, 0, 5]",
        "Decayed sums: [8.0, 12.0, 14.0, 15.0]",
        "States: [0.762, 0.234, 0.645]",
    ]


@pytest.mark.parametrize(("example", "remark"), [(embeddings, "hides are skipped"), (graph_network, "Segments: ")])
def test_the_examples_of_skipped_work(example, remark, capsys):
    example.main()
    output = capsys.readouterr().out
    assert remark in output
    assert float(re.search(r"difference: (\S+)", output)[1]) < 1e-5


@pytest.mark.slow
def test_chat(capsys):
    chat.main(["What is the capital of France?", "And of Italy?"])
    assert re.search("Paris.*Rome", capsys.readouterr().out, re.DOTALL)


@pytest.mark.slow
def test_transcription(capsys, tmp_path):
    scipy.io.wavfile.write(tmp_path / "loom.wav", 16000, np.int16(real_inputs.sound() * 20000))
    transcribe.main([str(tmp_path / "loom.wav")], "openai/whisper-tiny")
    assert "threads under tension" in capsys.readouterr().out


def test_fault_injection(capsys):
    fault_injection.main(str(models.resnet50()))
    assert float(re.search(r"up to (\S+)\.$", capsys.readouterr().out)[1]) > 0


@pytest.mark.slow
def test_fault_campaign(capsys):
    torch.manual_seed(0)
    fault_campaign.campaign(torchvision.models.resnet18().eval(), torch.randn(1, 3, 64, 64), 40)
    summary, _, *rows = capsys.readouterr().out.splitlines()
    masked, *visible = np.array([row.split()[-4:] for row in rows], int).sum(0)
    assert summary == "40 flips in 20 tensors, on one compile."
    assert 0 < sum(visible) == 40 - masked < 40


@pytest.mark.parametrize("count", range(1, len(fast_matmul.STEPS) + 1))
def test_each_step_of_the_tutorial(count):
    a = normal(fast_matmul.M, fast_matmul.K)
    assert_close(fast_matmul.compile_steps(count)(a), a @ fast_matmul.WEIGHT)
