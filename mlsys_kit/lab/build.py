"""Build the notebooks from their sources: `python -m mlsys_kit.lab.build [NAME ...]`.

A source is a jupytext percent file. Lines between `# BEGIN SOLUTION` and `# END SOLUTION` become a stub,
and the answer goes into a folded cell below.
"""

import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jupytext
import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode

from mlsys_kit.hardware.files import shipped, write_atomically
from mlsys_kit.lab.sources import CHECK_LINE, sources

_SOLUTION = re.compile(r"^( *)# BEGIN SOLUTION\n(.*?)\n *# END SOLUTION$", re.MULTILINE | re.DOTALL)
_WIDGET = "application/vnd.jupyter.widget-view+json"
_KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


def notebook(source: Path, *, solved: bool = False, answers: bool = True, seed: int = 0) -> NotebookNode:
    """The lab as a student gets it or, if `solved`, with the answers in place of the stubs.

    Without `answers`, none is folded below its stub. `seed` chooses the inputs that the checks draw.
    """
    cells = []
    for cell in jupytext.read(source, fmt="py:percent").cells:
        if seed:
            cell.source = CHECK_LINE.sub(rf"exercises.\1.check(\2, seed={seed})", cell.source)
        answer = _SOLUTION.sub(r"\2", cell.source)
        stub = _SOLUTION.sub(r"\1raise NotImplementedError  # your code here", cell.source)
        cell.source, cell.metadata = answer if solved else stub, {}
        cells.append(cell)
        if answers and cell.source != answer:
            folded = f"<details><summary>Show the answer</summary>\n\n```python\n{answer}\n```\n\n</details>"
            cells.append(nbformat.v4.new_markdown_cell(folded))
    for number, cell in enumerate(cells):
        cell.id = f"cell-{number}"  # random ids would change every line of a diff
    return nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": _KERNEL})


def execute(lab: NotebookNode) -> NotebookNode:
    """Run All, in an empty folder. Widgets leave only their stills, since no kernel stands behind a file."""
    with tempfile.TemporaryDirectory() as folder:
        client = NotebookClient(lab, timeout=600, store_widget_state=False, record_timing=False)
        client.execute(cwd=folder)
    for cell in lab.cells:
        views = [output.get("data", {}).pop(_WIDGET, None) for output in cell.get("outputs", [])]
        if any(views):
            note = {"text/markdown": "*A still picture. Run this cell to get its controls.*"}
            cell.outputs.append(nbformat.v4.new_output("display_data", note))
    return lab


def write_course(
    folder: Path, labs: Sequence[str] = (), *, answers: bool = True, seed: int = 0
) -> list[Path]:
    """Write each lab, not yet run, to `folder`/student and solved to `folder`/solutions."""
    contents = {
        folder / edition / f"{source.stem}.ipynb": _as_bytes(
            notebook(source, solved=edition == "solutions", answers=answers, seed=seed)
        )
        for edition in ("student", "solutions")
        for source in sources(labs)
    }
    for path, content in contents.items():
        if path.exists() and path.read_bytes() != content:
            raise ValueError(f"{path} exists and differs, so nothing was written. Choose another folder.")
    for path, content in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    return list(contents)


def _as_bytes(lab: NotebookNode) -> bytes:
    return (nbformat.writes(lab) + "\n").encode()


def main(names: list[str]) -> None:
    try:
        chosen = sources(names)
    except ValueError as error:
        sys.exit(str(error))
    for source in chosen:
        target = shipped("notebooks") / f"{source.stem}.ipynb"
        write_atomically(target, _as_bytes(execute(notebook(source))))
        print(target)


if __name__ == "__main__":
    main(sys.argv[1:])
