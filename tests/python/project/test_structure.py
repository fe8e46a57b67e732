"""Rules about the source that no compiler or linter checks."""

import ast
import functools
import graphlib
import re

from deployed import ROOT

PACKAGE = ROOT / "python" / "treadle"
OPTIONAL = {"onnx", "onnxruntime", "ray", "scipy", "torch", "transformers"}
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in PACKAGE.rglob("*.py")
}


def imports_in(tree):
    """Those for type checkers and those inside functions count too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield whole if whole in MODULES or whole in ("treadle._runtime", "treadle._compiler") else node.module


@functools.cache
def needs_optional(module):
    if module not in MODULES:
        return module.split(".")[0] in OPTIONAL
    # Imports of such a package stand at the top, or in a `try` that explains how to install it.
    top = [node for node in MODULES[module].body if isinstance(node, ast.Import | ast.ImportFrom | ast.Try)]
    return any(needs_optional(name) for node in top for name in imports_in(node))


def test_imports_run_one_way():
    graph = {module: set(imports_in(tree)) & MODULES.keys() for module, tree in MODULES.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("treadle._error") < order.index("treadle._model") < order.index("treadle")


def test_a_function_imports_only_what_needs_an_optional_package():
    late = {
        (module, name)
        for module, tree in MODULES.items()
        for function in ast.walk(tree)
        if isinstance(function, ast.FunctionDef)
        for name in imports_in(function)
    }
    assert ("treadle._onnx.compare", "onnx") in late
    assert [each for each in late if not needs_optional(each[1])] == []
    assert not needs_optional("treadle")


def test_no_pass_compares_the_name_of_an_op():
    comparison = re.compile(r'op\.name\(\)(\s*[!=]=\s*"|\.(starts_with|ends_with|find))|"\s*[!=]=\s*\S*\bop\.name\(\)')
    assert comparison.search('if (node.op.name() == "matmul")')
    sources = list((ROOT / "src").rglob("*.cpp"))
    assert len(sources) > 100
    assert [path.name for path in sources if comparison.search(path.read_text())] == []
