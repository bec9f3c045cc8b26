"""Imports go one way, and a technique is light to import."""

import ast
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1] / "mlsys_kit"
TECHNIQUES = ["controlflow", "placement", "schedule", "monitor", "binopt"]
LAYERS = [["__main__"], ["cli"], ["lab"], ["views", "experiments"], ["workloads"], TECHNIQUES, ["hardware"]]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
BETWEEN_TECHNIQUES = ("controlflow", "mlsys_kit.schedule.lower")  # the only such import


def imports(node):
    """Modules imported below `node`, except by the `_repr_*_` hooks, which may reach up for a picture."""
    if isinstance(node, ast.FunctionDef) and node.name.startswith("_repr_"):
        return
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports are absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imports(child)


def test_imports_go_down_only():
    wrong = []
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for module in imports(ast.parse(path.read_text(encoding="utf-8"))):
            top, other, *_ = [*module.split("."), ""]
            upward = top == "mlsys_kit" and other != own and DEPTH[other] <= DEPTH[own]
            if (upward and (own, module) != BETWEEN_TECHNIQUES) or (top == "ipywidgets" and own != "lab"):
                wrong.append(f"{path.relative_to(PACKAGE)} imports {module}")
    assert wrong == []


def test_techniques_load_no_plotting_or_widgets_and_start_no_cuda():
    program = (
        f"import sys, torch; from mlsys_kit import {', '.join(TECHNIQUES)};"
        "heavy = {'matplotlib', 'ipywidgets', 'pygraphviz'} & set(sys.modules);"
        "print(sorted(heavy), torch.cuda.is_initialized())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[] False"


def test_controlflow_loads_the_code_generator_only_when_it_compiles():
    program = (
        "import sys, mlsys_kit.controlflow; print({'mlsys_kit.schedule', 'llvmlite'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
