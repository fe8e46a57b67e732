"""Packs the folder that `make gpu-kit` gives. Takes the build folder and the folder to write."""

import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from link_package import ROOT, write_metadata

LARGEST = 45_000_000
SOURCES = ["python/treadle", "tests/python/helpers", "tests/python/gpu", "tests/python/ops", "bench", "tools/gpu_kit"]
# These belong with the C library, and programs that were built for an older one ask for them.
SPLIT_FROM_LIBC = ["libdl.so.2", "libpthread.so.0", "librt.so.1", "libutil.so.1"]


def libraries_of(modules: list[Path]) -> set[Path]:
    listing = subprocess.check_output(["ldd", *modules], text=True)
    found = {Path(path) for path in re.findall(r"(/\S+) \(0x", listing)}
    libc = next(path for path in found if path.name == "libc.so.6")
    return found | {libc.with_name(name) for name in SPLIT_FROM_LIBC}


def gather(build: Path, contents: Path) -> None:
    generated = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(build / "packages", contents / "packages", ignore=generated)
    for folder in SOURCES:
        shutil.copytree(ROOT / folder, contents / folder, ignore=generated)
    for file in ("tests/python/conftest.py", "pyproject.toml", "LICENSE"):
        shutil.copy(ROOT / file, contents / file)
    write_metadata(contents / "python")
    modules = list(build.glob("python/treadle/*.so"))
    for module in modules:
        subprocess.run(["strip", module, "-o", contents / "python/treadle" / module.name], check=True)
    (contents / "lib").mkdir()
    for library in libraries_of(modules):
        shutil.copy(library, contents / "lib")
    commit = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
    (contents / "commit").write_text(commit.stdout.strip() or "unknown")


def main() -> None:
    build, kit = map(Path, sys.argv[1:])
    kit.mkdir(parents=True, exist_ok=True)
    shutil.copy(ROOT / "tools/gpu_kit/kit_runner.py", kit / "run.py")
    with tempfile.TemporaryDirectory() as contents, tarfile.open(kit / "contents.tar.xz", "w:xz", preset=2) as archive:
        gather(build, Path(contents))
        archive.add(contents, ".")
    size = sum(file.stat().st_size for file in kit.iterdir())
    if size > LARGEST:
        raise SystemExit(f"{kit} has {size / 1e6:.1f} MB, which is over {LARGEST / 1e6:.0f}")
    print(f"wrote {kit}, {size / 1e6:.1f} MB; copy it to the GPU machine, and run `python3.12 run.py` there")


if __name__ == "__main__":
    main()
