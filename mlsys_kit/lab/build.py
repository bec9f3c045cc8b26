"""Build the notebooks from their sources: `python -m mlsys_kit.lab.build [NAME ...]`.

A source is a jupytext percent file. Lines between `# BEGIN SOLUTION` and `# END SOLUTION` become a stub,
and the answer goes into a folded cell below.
"""

import re
import sys
import tempfile
from pathlib import Path

import jupytext
import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode

from mlsys_kit.hardware.files import shipped, write_atomically

_SOLUTION = re.compile(r"^( *)# BEGIN SOLUTION\n(.*?)\n *# END SOLUTION$", re.MULTILINE | re.DOTALL)
_KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


def sources() -> list[Path]:
    return sorted((shipped("notebooks") / "source").glob("*.py"))


def notebook(source: Path, *, solved: bool = False) -> NotebookNode:
    """The lab as a student gets it or, if `solved`, with the answers in place of the stubs."""
    cells = []
    for cell in jupytext.read(source, fmt="py:percent").cells:
        answer = _SOLUTION.sub(r"\2", cell.source)
        stub = _SOLUTION.sub(r"\1raise NotImplementedError  # your code here", cell.source)
        cell.source, cell.metadata = answer if solved else stub, {}
        cells.append(cell)
        if cell.source != answer:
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
        for output in cell.get("outputs", []):
            output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)
    return lab


def main(names: list[str]) -> None:
    chosen = [source for source in sources() if not names or source.name.startswith(tuple(names))]
    if not chosen:
        sys.exit(
            f"No lab starts with {' or '.join(names)}. There are: {', '.join(s.stem for s in sources())}"
        )
    for source in chosen:
        target = shipped("notebooks") / f"{source.stem}.ipynb"
        write_atomically(target, (nbformat.writes(execute(notebook(source))) + "\n").encode())
        print(target)


if __name__ == "__main__":
    main(sys.argv[1:])
