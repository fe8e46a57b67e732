"""Whole models on a GPU, against the CPU; and as cubins from the real NVRTC."""

import functools
import re
import runpy
import struct

import detr
import gpu_samples
import masked_select
import models
import pytest
import scans
import sparse_weights
import tdl
import torch
import torchvision
import treadle as td
from treadle._running.devices import cuda_homes

from support import assert_close, normal, tokens


@functools.cache
def resnet18():
    torch.manual_seed(0)
    module = torchvision.models.resnet18().eval()
    return td.from_torch(module, (torch.zeros(1, 3, 224, 224),))


def test_resnet18(gpu):
    model, feeds = td.compile(resnet18(), target=gpu), {"x": normal(1, 3, 224, 224)}
    assert_close(model(**feeds), td.compile(resnet18())(**feeds), 1e-4)
    assert {row.device for row in model.profile(feeds, runs=1)} == {gpu}


@pytest.mark.slow
def test_minilm(gpu):
    model, on_cpu = td.compile(models.minilm(), target=gpu), td.compile(models.minilm())
    for feeds in (tokens(2, 70), tokens(1, 1)):
        assert_close(model(**feeds), on_cpu(**feeds), 1e-4)
    assert {row.device for row in model.profile(feeds, runs=1)} == {gpu}


def test_the_examples_print_what_they_do_on_the_cpu(gpu, monkeypatch, capsys):
    def printed(target):
        with monkeypatch.context() as patch:
            for name in ("compile", "jit"):
                patch.setattr(td, name, functools.partial(getattr(td, name), target=target))
            for example in (masked_select, scans, sparse_weights):
                runpy.run_path(example.__file__, run_name="__main__")
        parts = re.split(r"SciPy by (\S+)", capsys.readouterr().out)
        assert [float(error) < 1e-4 for error in parts[1::2]] == [True] * 4
        return parts[::2]

    assert printed(gpu) == printed("native")


def stack_frames(cubin):
    """The bytes of local memory that each kernel has, which is where registers spill to."""
    start, (count, names) = struct.unpack_from("<Q", cubin, 40)[0], struct.unpack_from("<HH", cubin, 60)
    headers = [struct.unpack_from("<I20xQQ", cubin, start + 64 * i) for i in range(count)]
    contents = [cubin[offset : offset + size] for _, offset, size in headers]

    def text(table, offset):
        return table[offset:].partition(b"\0")[0].decode()

    sections = {text(contents[names], header[0]): own for header, own in zip(headers, contents, strict=True)}
    frame_size = re.escape(struct.pack("<BBH", 4, 0x11, 8))  # EIATTR_FRAME_SIZE, then a symbol and a size.
    entries = (struct.unpack("<II", found) for found in re.findall(frame_size + b"(.{8})", sections[".nv.info"], re.S))
    return {
        text(sections[".strtab"], *struct.unpack_from("<I", sections[".symtab"], 24 * i)): size for i, size in entries
    }


def frames_of(source, **options):
    """For sm_80 and for sm_90."""
    signature = tdl.read(td.compile(source, target="cuda+sm_80+sm_90", **options)._image.to_bytes())[0].signature
    kernels = {next(tdl.fields(kernel, 1)).decode() for kernel in tdl.fields(signature, 10)}
    cubins = [code for code in tdl.fields(signature, 11) if next(tdl.fields(code, 1)) == b"cubin"]
    assert len(cubins) == 2
    for code in cubins:
        modules = tdl.fields(code, 3)
        frames = {name: size for module in modules for name, size in stack_frames(module).items() if name in kernels}
        assert frames.keys() == kernels
        yield frames


def all_samples():
    inputs, outputs = [], []
    for number, (function, *arrays) in enumerate(gpu_samples.SAMPLES.values()):
        own = [td.input(f"x{number}_{i}", array.shape, array.dtype) for i, array in enumerate(arrays)]
        inputs, outputs = inputs + own, [*outputs, function(*own)]
    return td.Graph(inputs, outputs)


def any_size():
    x, half, mask = (
        td.input("x", ("n", "m")),
        td.input("half", ("n", "m"), "float16"),
        td.input("mask", ("n", "m"), "bool"),
    )
    w, image = td.sparse.input("w", (64, 32, 3, 3)), td.input("image", ("n", 32, "h", "w"))
    scanned = [td.cumsum(each, axis=1) for each in (x, half, mask)]
    scanned += [td.cumsum(each.flatten()) for each in (x, half, mask)]
    return td.Graph(
        [x, half, mask, w, image], [*scanned, x @ x.T, td.masked_select(x, mask), td.nn.conv(image, w, padding=1)]
    )


SOURCES = {
    "samples": all_samples,
    "any size": any_size,
    "from smaller ops": masked_select.from_smaller_ops,
    "resnet18": resnet18,
    "minilm": models.minilm,
    "detr": detr.export,
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "detr")) for name in SOURCES])
def test_every_kernel_compiles_to_cubins_with_no_spills(name):
    for frames in frames_of(SOURCES[name]()):
        # Others may have a frame without spilling: a sine keeps a small table there.
        hot = {
            kernel: size
            for kernel, size in frames.items()
            if re.search("matmul|conv|attention|cumsum|scan|mask|compact|max", kernel)
        }
        assert set(hot.values()) == {0}, hot


@pytest.mark.parametrize("shape", gpu_samples.ROW_SHAPES)
def test_no_load_from_the_read_only_cache_is_merged_with_one_of_a_result(shape):
    ptx = td.compile(gpu_samples.beside_their_sums(shape), target="cuda+sm_90")._image.to_bytes()
    read_only = set(re.findall(rb"ld\.global\.nc\S* +\s*%\w+, \[(%\w+)", ptx))
    chosen = set(re.findall(rb"selp\.b64\s+(%\w+)", ptx))
    assert read_only
    assert not read_only & chosen


def test_a_toolkit_with_only_a_part_is_completed_or_passed_over(tmp_path, monkeypatch):
    """PyTorch's has NVRTC, and no CUB."""
    whole, partial = cuda_homes(), tmp_path / "partial"
    partial.mkdir()
    (partial / "lib").symlink_to(f"{whole[0]}/lib")
    x = td.input("x", ("n",))
    for home, others in [(tmp_path, whole), (partial, whole), ("", [str(partial), *whole])]:
        monkeypatch.setenv("CUDA_HOME", str(home))
        monkeypatch.setattr("treadle._compiling.options.cuda_homes", others.copy)
        assert repr(td.compile(td.Graph([x], [td.cumsum(x)]), target="cuda+sm_80")).endswith("+cuda>")


def test_a_spill_would_show():
    x, index = td.input("x", (64,)), td.input("index", (64,), "int64")

    def body(out):
        with td.ir.loop(64, kind="threadIdx.x") as t:
            own = td.ir.alloc((500,), "float32")
            own[index[t]] = x[t]
            out[t] = own[index[63 - t]]

    assert all(
        max(frames.values()) >= 2000 for frames in frames_of(td.Graph([x, index], [td.loops((64,), "float32", body)]))
    )
