"""ROI pooling written with td.compute, and tensorized with an instruction of one's own, from a C library."""

import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import treadle as td

HEIGHT, WIDTH, CHANNELS, ROIS, BINS, SCALE = 32, 18, 256, 100, 4, 0.5


def round_ties_away(x: Any) -> Any:
    whole = td.floor(abs(x))
    return (td.sign(x) * (whole + (abs(x) - whole >= 0.5))).astype("int32")


def roi_pool(data: td.Tensor, rois: td.Tensor) -> Any:
    def bounds(low: Any, high: Any, bin_index: Any, size: int) -> tuple[Any, Any]:
        start, end = round_ties_away(low * SCALE), round_ties_away(high * SCALE)
        step = td.maximum(end - start + 1, 1) / BINS
        first, last = td.floor(bin_index * step).astype("int32"), td.ceil((bin_index + 1) * step).astype("int32")
        return td.clip(first + start, 0, size), td.clip(last + start, 0, size)

    def element(roi: Any, ph: Any, pw: Any, c: Any) -> Any:
        image, x1, y1, x2, y2 = (rois[roi, i].astype("float32") for i in range(5))
        (top, bottom), (left, right) = bounds(y1, y2, ph, HEIGHT), bounds(x1, x2, pw, WIDTH)
        rh, rw = td.reduce_axis(top, bottom, name="rh"), td.reduce_axis(left, right, name="rw")
        is_empty = (bottom <= top) | (right <= left)
        return td.max(data[image.astype("int32"), rh, rw, c], axis=[rh, rw], init=td.where(is_empty, 0, -np.inf))

    return td.compute((ROIS, BINS, BINS, data.shape[3]), element, name="pooled")


def build_library(folder: Path) -> Path:
    library = folder / "libmerge.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", Path(__file__).with_name("merge.c"), "-o", library], check=True)
    return library


def tensorize_with(library: Path) -> Callable[[td.Schedule], None]:
    row, k = td.input("row", (1, 32), "float16"), td.reduce_axis(1, name="k")
    merge_max = td.CFunction(library, "merge_max")
    merge = td.Intrinsic(
        "vector_merge_max",
        td.compute((32,), lambda i: td.max(row[k, i], axis=k)),
        update=lambda out, row: td.call(merge_max, out.pointer, row.pointer),
    )

    def schedule(s: td.Schedule) -> None:
        _roi, _ph, _pw, c, rh, rw = s.loops("pooled")
        co, ci = s.split(c, 32)
        s.reorder(rh, rw, co, ci)
        s.tensorize(ci, merge)  # Channels past the last multiple of 32 run as a plain loop.

    return schedule


def make_graph(pool: Callable[[td.Tensor, td.Tensor], Any] = roi_pool, channels: int | str = CHANNELS) -> td.Graph:
    data, rois = td.input("data", (1, HEIGHT, WIDTH, channels), "float16"), td.input("rois", (ROIS, 5), "float16")
    return td.Graph([data, rois], {"pooled": pool(data, rois)})


def make_inputs(channels: int = CHANNELS) -> tuple[Any, Any]:
    """Odd coordinates are ties once they are scaled, and some regions lie partly or wholly outside the image."""
    rng = np.random.default_rng(0)
    corners = rng.integers(-20, 70, (ROIS, 2))
    rois = np.column_stack([np.zeros(ROIS), corners, corners + rng.integers(-2, 30, (ROIS, 2))])
    return rng.standard_normal((1, HEIGHT, WIDTH, channels)).astype("float16"), rois.astype("float16")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = td.compile(make_graph(), schedule={"pooled": tensorize_with(build_library(Path(folder)))})
    built_in = td.compile(make_graph(lambda data, rois: td.vision.roi_pool(data, rois, BINS, SCALE, layout="NHWC")))
    print("Equal to td.vision.roi_pool:", np.array_equal(model(*make_inputs()), built_in(*make_inputs())))


if __name__ == "__main__":
    main()
