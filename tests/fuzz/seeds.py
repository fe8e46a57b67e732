"""Writes the fuzzers' first inputs, a folder for each."""

import io
import re
import sys
from pathlib import Path

import numpy as np
import treadle as td

TESTS = Path(__file__).resolve().parent.parent
sys.path += [str(TESTS / "python" / name) for name in ("helpers", "graphs", "onnx")]


def onnx_models():
    from misused_ops import misused_model, valid_graph
    from test_limits import functions, nested_loops

    yield from (model.SerializeToString() for model in (functions(2, 2), nested_loops(2)))
    yield from map(valid_graph, range(1000))
    yield from (misused_model(seed, 1000).SerializeToString() for seed in range(4000))


def compiled_models():
    import tdl

    builds = [tdl.read(path.read_bytes())[0] for path in sorted((TESTS / "formats").glob("*.tdl"))]
    for build in builds:
        build.code, build.weights = b"", [b"weights", b"more"]
    yield from (tdl.write(builds), tdl.write(builds[:1]))


def arrays():
    for dtype in ("?", "i1", ">i2", "<u8", "f2", ">f4", "f8", "c8", "U2"):
        for version, shape in enumerate([(), (3, 0), (2, 3, 2)], 1):
            np.lib.format.write_array(file := io.BytesIO(), np.ones(shape, dtype, "F"), (version, 0))
            yield file.getvalue()


def kernels():
    for path in sorted((TESTS / "cpp").glob("*.cpp")):
        yield from re.findall(rb'R"\((\s*kernel .*?)\)"', path.read_bytes(), re.DOTALL)
    for value in (
        "shuffle(v, v, 0, 5, 2, 7)",
        "compress(v, pack_bits(v < v))",
        "masked(a[ramp<4>(0, 1)], broadcast<4>(true))",
        'broadcast<4>(check("{}", n < 2, reduce_add(v), n))',
        "bitcast<int32>(cast<float32>(cast<float8_e5m2>(v)))",
    ):
        yield f"kernel k(n: size, a: int32[n] strides(1)) {{ let v = a[ramp<4>(n, 1)] eval {value} }}".encode()
    x, w = td.input("x", ("n", 20)), np.ones((20, 9), "f4")
    for y in (td.nn.softmax(x @ w), td.cumsum(x, 1), td.nonzero(x), td.sort(x), x.T, td.argmax(x, 1)):
        text = td.lower(td.Graph([x], [y])).text(exact=True)
        yield from re.findall(rb"^kernel .*?^}", text.encode(), re.DOTALL | re.MULTILINE)


if __name__ == "__main__":
    for name, make in {"onnx": onnx_models, "tdl": compiled_models, "npy": arrays, "ir": kernels}.items():
        folder = Path(sys.argv[1]) / name
        folder.mkdir(parents=True, exist_ok=True)
        for number, data in enumerate(make()):
            if len(data) < 16_000:
                (folder / f"seed{number}").write_bytes(data)
