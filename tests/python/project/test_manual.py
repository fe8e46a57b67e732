"""The README and docs/: their code runs, and their links lead somewhere."""

import dataclasses
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import onnx
from support import assert_close, model_of, node, normal

ROOT = Path(__file__).resolve().parents[3]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
IMAGE, WEIGHT = normal(1, 3, 8, 8), normal(8, 16)


def snippets(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))


def commands(page):
    return re.findall(r"^treadle .*", snippets(page, "sh"), re.MULTILINE)


def pages_with(find):
    return pytest.mark.parametrize("page", [page for page in PAGES if find(page)], ids=lambda page: page.stem)


@pytest.fixture(autouse=True)
def _the_readers_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = model_of([node("MatMul", "pixel_values w")], {"pixel_values": ("batch", 3, 8, 8)}, constants={"w": WEIGHT})
    for name in ("model.onnx", "resnet50.onnx"):
        onnx.save(model, name)
    np.save("x.npy", IMAGE)


@pages_with(lambda page: snippets(page, "python"))
def test_the_python_code_runs(page):
    code, names = snippets(page, "python"), {"image": IMAGE, "module": torch.nn.ReLU()}
    exec(code, names)
    if "assert" not in code:
        assert_close(names["logits"], IMAGE @ WEIGHT)


@pages_with(commands)
def test_the_commands_run(page):
    for command in commands(page):
        program, *arguments = shlex.split(command.replace("--budget 5m", "--budget 1s"))
        result = subprocess.run([Path(sys.prefix, "bin", program), *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr


@pages_with(lambda page: "](" in page.read_text())
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"]\(([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.fixture(scope="module")
def reference_tool():
    return runpy.run_path(str(ROOT / "tools" / "reference.py"))


def test_the_reference_is_that_of_the_code(reference_tool):
    """tools/reference.py writes it, and refuses to if a public name has no docstring."""
    assert reference_tool["PAGE"].read_text() == reference_tool["page"]()


def test_a_name_with_no_description_stops_the_reference(reference_tool):
    @dataclasses.dataclass
    class Bare:
        size: int

    class Described:
        """Its member has no docstring."""

        @property
        def size(self):
            return 1

    for name, value in [("function", lambda: None), ("Bare", Bare)]:
        with pytest.raises(ValueError, match="needs a docstring"):
            reference_tool["entry"](name, value)
    with pytest.raises(ValueError, match="size needs a docstring"):
        list(reference_tool["members"](Described))
