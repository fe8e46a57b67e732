"""Makes the checkout's package importable in this environment, with its entry points, without copying it."""

import re
import site
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def main() -> None:
    packages, project = Path(site.getsitepackages()[0]), (ROOT / "pyproject.toml").read_text()
    (packages / "treadle.pth").write_text(str(ROOT / "python"))
    version = re.findall(r'^version = "(.*)"', project, re.MULTILINE)[0]
    folder = packages / f"treadle-{version}.dist-info"
    folder.mkdir(exist_ok=True)
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: treadle\nVersion: {version}\n")
    groups = re.findall(r"^\[project\.entry-points\.(\w+)]\n(.*\n)", project, re.MULTILINE)
    (folder / "entry_points.txt").write_text("".join(f"[{group}]\n{line}".replace('"', "") for group, line in groups))


if __name__ == "__main__":
    main()
