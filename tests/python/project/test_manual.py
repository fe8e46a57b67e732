"""The README and docs/: their code runs and prints what they show, and their links lead somewhere."""

import dataclasses
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import fast_matmul
import models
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


def examples(page, language):
    """Each block of code, and the output that the page shows right after it, if any."""
    return re.findall(rf"```{language}\n(.*?)```\n(?:\n```text\n(.*?)```)?", page.read_text(), re.DOTALL)


def commands(script):
    return re.findall(r"^treadle .*", script, re.MULTILINE)


def assert_shown(output, shown):
    """Three dots stand for any text."""
    pattern = ".*".join(map(re.escape, shown.rstrip().split("...")))
    if not re.fullmatch(pattern, output.rstrip(), re.DOTALL):
        assert output.rstrip() == shown.rstrip()


def without_measurements(text):
    """Times differ between runs. So do the widths of their columns, and which kernel is the slowest."""
    text = re.sub(r"\d+(\.\d+)?(e[+-]\d+)?|(compute|memory) +k\d+_.*", "N", text)
    return re.sub(r"\s+", " ", text).replace("threads", "thread")


def pages_with(find):
    return pytest.mark.parametrize("page", [page for page in PAGES if find(page)], ids=lambda page: page.stem)


@pytest.fixture(autouse=True)
def _the_readers_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = model_of([node("MatMul", "pixel_values w")], {"pixel_values": ("batch", 3, 8, 8)}, constants={"w": WEIGHT})
    for name in ("model.onnx", "resnet50.onnx"):
        onnx.save(model, name)
    np.save("x.npy", IMAGE)
    Path("minilm").symlink_to(models.minilm().parents[1])


@pages_with(lambda page: snippets(page, "python"))
def test_the_python_code_runs(page, capsys):
    names = {"image": IMAGE, "module": torch.nn.ReLU()}
    for code, shown in examples(page, "python"):
        exec(compile(code, "example.py", "exec"), names)
        output = capsys.readouterr().out
        if shown or page.stem in ("guides", "tutorial"):
            assert_shown(output, shown)
    if page.stem == "README":
        assert_close(names["logits"], IMAGE @ WEIGHT)
    if page.stem == "tutorial":
        script = names["after"](*fast_matmul.STEPS[1:]).trace
        assert script.to_json() == names["trace"].to_json()


@pages_with(lambda page: commands(snippets(page, "sh")))
def test_the_commands_run(page):
    for script, shown in examples(page, "sh"):
        output = ""
        for command in commands(script):
            program, *arguments = shlex.split(command.replace("--budget 5m", "--budget 1s"))
            result = subprocess.run([Path(sys.prefix, "bin", program), *arguments], capture_output=True, text=True)
            assert result.returncode == 0, result.stderr
            output += result.stdout
        if shown:
            assert_shown(*(map(without_measurements, (output, shown)) if "bench" in script else (output, shown)))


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
