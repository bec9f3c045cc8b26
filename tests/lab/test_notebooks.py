"""Every lab, whatever its subject, is held to the same shape."""

import pytest

pytest.importorskip("jupytext")
pytest.importorskip("nbclient")

import nbformat

from mlsys_kit.lab import build
from mlsys_kit.lab.sources import sources, tasks

each_lab = pytest.mark.parametrize("source", sources(), ids=lambda path: path.stem)
TOUR = "00_start_here"  # it has no exercises and needs no explorers

MOVE_EVERY_CONTROL = """
from mlsys_kit.lab.explorer import Explorer

for explorer in list(Explorer.alive):
    pictures = {explorer.picture.value}
    for control in explorer.controls.values():
        if hasattr(control, "options"):
            control.index = len(control.options) - 1 if control.index == 0 else 0
        else:
            control.value = not control.value
        pictures.add(explorer.picture.value)
    if explorer.button:
        explorer.refresh()  # a click would swallow exceptions
        pictures.add(explorer.picture.value)
    assert len(pictures) > 1 or not explorer.controls, f"{explorer} ignores its controls"
"""


def code(lab):
    return [cell for cell in lab.cells if cell.cell_type == "code"]


def verdicts(cells):
    texts = [output.get("data", {}).get("text/plain", "") for cell in cells for output in cell.outputs]
    starts = [text.partition(":")[0] for text in texts]
    return [start for start in starts if start in ("passed", "failed", "not attempted")]


@each_lab
def test_saved_notebook_is_built_from_its_source(source):
    saved = nbformat.read(source.parents[1] / f"{source.stem}.ipynb", as_version=4)
    assert [cell.source for cell in saved.cells] == [cell.source for cell in build.notebook(source).cells]
    outputs = [output for cell in code(saved) for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [output for output in outputs if output.get("name") == "stderr"]
    assert "widgets" not in saved.metadata


@each_lab
def test_untouched_lab_runs_every_control_moves_and_the_answers_pass(source, monkeypatch):
    monkeypatch.setenv("MLSYS_KIT_QUICK", "1")
    lab = build.notebook(source)
    untouched = code(lab)
    solved = code(build.notebook(source, solved=True))
    answers = [new for old, new in zip(untouched, solved, strict=True) if old.source != new.source]
    explorers = f"assert len(Explorer.alive) >= {0 if source.stem == TOUR else 2}"
    lab.cells += [nbformat.v4.new_code_cell(MOVE_EVERY_CONTROL + explorers)]
    lab.cells += [nbformat.v4.new_code_cell(answer.source) for answer in answers]

    cells = code(build.execute(lab))

    assert source.stem == TOUR or 4 <= len(answers) <= 6
    assert len(tasks(source)) == len(answers), "the grader must find every exercise"
    assert verdicts(cells[: len(untouched)]) == ["not attempted"] * len(answers)
    assert verdicts(cells[len(untouched) :]) == ["passed"] * len(answers)
