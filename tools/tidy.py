"""Runs clang-tidy on every source file, and remembers which ones passed, by content, across clones."""

import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PASSED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "treadle-tidy"


def with_headers(path: Path, found: dict[Path, bytes]) -> dict[Path, bytes]:
    """The contents of a file and of the project's headers that it includes."""
    if path not in found and path.is_file():
        found[path] = path.read_bytes()
        for name in re.findall(r'#include ["<](.+)[">]', found[path].decode()):
            for folder in (path.parent, ROOT / "src", ROOT / "include", ROOT / "tests" / "cpp"):
                with_headers(folder / name, found)
    return found


def main(tidy: str) -> int:
    setup = subprocess.run([tidy, "--version"], capture_output=True, check=True).stdout
    setup += (ROOT / ".clang-tidy").read_bytes()

    def check(entry: dict[str, str]) -> bool:
        command = entry["command"].replace(str(ROOT), "").encode()
        sources = with_headers(Path(entry["file"]), {}).values()
        stamp = PASSED / hashlib.sha256(b"\0".join([setup, command, *sources])).hexdigest()
        if stamp.exists():
            return True
        result = subprocess.run([tidy, "--quiet", "-p", ROOT / "build", entry["file"]], capture_output=True, text=True)
        if result.returncode == 0:
            stamp.touch()
        else:
            print(result.stdout or result.stderr, flush=True)
        return result.returncode == 0

    PASSED.mkdir(parents=True, exist_ok=True)
    entries = json.loads((ROOT / "build" / "compile_commands.json").read_text())
    folders = [ROOT / name for name in ("src", "python", "tests", "examples")]
    own = {e["file"]: e for e in entries if any(Path(e["file"]).is_relative_to(folder) for folder in folders)}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(check, own.values())).count(False)
    print(f"clang-tidy: {len(own)} files, {failures} with findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
