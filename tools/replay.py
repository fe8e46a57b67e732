"""Shows whether a change alters the generated code. Record before the change, and compare after it.

python tools/replay.py record FOLDER
python tools/replay.py compare FOLDER
"""

import argparse
import difflib
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import treadle as td
from replay_cases import Case, all_cases

SHOWN_CASES, SHOWN_LINES = 5, 24

# The workers are forked, so they inherit the cases, which do not pickle.
cases: dict[str, Case] = {}


def lowered(name: str) -> str:
    """The case's loops, or the error that refuses it."""
    case = cases[name]
    try:
        return td.lower(case.source(), **case.options).text(exact=True)
    except td.Error as error:
        return f"error: {error}\n"


def compare(folder: Path, texts: dict[str, str]) -> int:
    """Writes each changed text beside the recorded one. Returns how many there are."""
    changed = []
    for name, text in texts.items():
        path = folder / f"{name}.txt"
        before = path.read_text("utf-8") if path.exists() else ""
        if text == before:
            path.with_suffix(".new").unlink(missing_ok=True)
            continue
        changed.append(name)
        path.with_suffix(".new").write_text(text, "utf-8")
        if len(changed) <= SHOWN_CASES:
            diff = difflib.unified_diff(before.splitlines(), text.splitlines(), name, name, lineterm="", n=1)
            print(*(line[:200] for line in islice(diff, SHOWN_LINES)), sep="\n")
    print(f"{len(changed)} of {len(texts)} cases changed{':' * bool(changed)}", *changed)
    return len(changed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", metavar="PREFIX", help="take only the cases whose names start so")
    parser.add_argument("--files", nargs="+", type=Path, default=[], metavar="ONNX", help="more models to take")
    arguments = parser.parse_args()

    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
    cases.update((name, case) for name, case in all_cases(arguments.files) if name.startswith(arguments.only))
    with ProcessPoolExecutor() as pool:
        texts = dict(zip(cases, pool.map(lowered, cases, chunksize=4), strict=True))

    arguments.folder.mkdir(parents=True, exist_ok=True)
    if arguments.action == "compare":
        sys.exit(compare(arguments.folder, texts) > 0)
    for name, text in texts.items():
        (arguments.folder / f"{name}.txt").write_text(text, "utf-8")
    print(f"recorded {len(texts)} cases")


if __name__ == "__main__":
    main()
