"""Makes the checkout's package importable in this environment, with its entry points, without copying it."""

import re
import site
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def write_metadata(packages: Path) -> None:
    project = (ROOT / "pyproject.toml").read_text()
    version = re.findall(r'^version = "(.*)"', project, re.MULTILINE)[0]
    folder = packages / f"treadle-{version}.dist-info"
    folder.mkdir(exist_ok=True)
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: treadle\nVersion: {version}\n")
    groups = re.findall(r"^\[project\.entry-points\.(\w+)]\n(.*\n)", project, re.MULTILINE)
    (folder / "entry_points.txt").write_text("".join(f"[{group}]\n{line}".replace('"', "") for group, line in groups))


def main() -> None:
    packages = Path(site.getsitepackages()[0])
    (packages / "treadle.pth").write_text(str(ROOT / "python"))
    write_metadata(packages)


if __name__ == "__main__":
    main()
