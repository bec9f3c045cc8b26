"""Grading, on notebooks as students hand them in."""

import csv
import gzip
import json
import os
import subprocess
import sys
import time

import pytest

pytest.importorskip("jupytext")
pytest.importorskip("psutil")

import nbformat
import psutil

from mlsys_kit.lab import answers, build, grade, submissions
from mlsys_kit.lab.sources import sources, tasks

(LAB,) = sources(["04"])
BUSY_TIME = tasks(LAB)[1]
RIGHT = "len({t for start, end in kernels for t in range(start, end)})"


def handed_in(*extra_cells, solved=True):
    lab = build.notebook(LAB, solved=solved)
    lab.cells += [nbformat.v4.new_code_cell(cell) for cell in extra_cells]
    return nbformat.writes(lab)


def busy_time(*body):
    return "\n    ".join(["def busy_time(kernels):", *body])


def graded(folder, files, **options):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return grade.grade(folder, **options).set_index("submission")


def test_every_labs_solutions_get_full_marks_and_its_stubs_none_through_the_commands(tmp_path):
    for command in (["notebooks", tmp_path, "--seed", "7"], ["grade", tmp_path, "--seed", "100"]):
        subprocess.run([sys.executable, "-m", "mlsys_kit", *command], check=True, capture_output=True)
    rows = {
        row["submission"]: row for row in csv.DictReader((tmp_path / "grades.csv").read_text().splitlines())
    }
    for source in filter(tasks, sources()):
        count = len(tasks(source))
        for edition, status in [("solutions", "passed"), ("student", "not attempted")]:
            row = rows[f"{edition}/{source.stem}.ipynb"]
            assert [row[f"exercise_{n + 1}"] for n in range(count)] == [status] * count, row
            assert (row["lab"], row["out_of"]) == (source.stem, str(count))
            assert int(row["passed"]) == count * (status == "passed")


def test_no_two_labs_ask_for_the_same_function():
    functions = [task.function for source in sources() for task in tasks(source)]
    assert len(functions) == len(set(functions)), "a submission's lab is known by its functions"


def test_a_crash_or_a_hang_costs_one_exercise_and_leaves_no_process(tmp_path):
    started = tmp_path / ".started"
    spawn = (
        "import subprocess, sys",
        "nap = [sys.executable, '-S', '-c', 'import time; time.sleep(100)']",
        "pids = [subprocess.Popen(nap, start_new_session=alone).pid for alone in (False, True)]",
        f"with open({str(started)!r}, 'a') as file: print(*pids, file=file)",
    )
    table = graded(
        tmp_path,
        {
            "crash.ipynb": handed_in(busy_time("import os", "os._exit(0)")),
            "exit.ipynb": handed_in(busy_time("raise SystemExit")),
            "hang.ipynb": handed_in(busy_time(*spawn, "while True: print('x' * 1000)")),
            "input.ipynb": handed_in(busy_time("return input()")),
            "right.ipynb": handed_in(),
        },
        timeout_s=4,
    )
    assert table.passed.tolist() == [4, 4, 4, 4, 5]
    assert table.exercise_2.tolist() == ["failed"] * 4 + ["passed"]
    assert "crashed" in table.notes["crash.ipynb"] and "limit of 4 s" in table.notes["hang.ipynb"]
    pids = [int(pid) for pid in started.read_text().split()]
    assert len(pids) == 2 and all(map(ends, pids))


def ends(pid):
    try:
        for _ in range(200):
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
            time.sleep(0.05)
    except psutil.NoSuchProcess:
        return True
    return False


def test_a_hanging_answer_ends_when_the_grader_is_killed(tmp_path):
    started = tmp_path / ".started"
    hang = busy_time("import os", f"open({str(started)!r}, 'w').write(str(os.getpid()))", "while True: pass")
    (tmp_path / "hang.ipynb").write_text(handed_in(hang), encoding="utf-8")
    with subprocess.Popen([sys.executable, "-m", "mlsys_kit", "grade", tmp_path]) as grader:
        while not (started.exists() and started.read_text()) and grader.poll() is None:
            time.sleep(0.05)
        grader.kill()
    assert ends(int(started.read_text()))


def test_a_leak_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(grade, "MAX_MEMORY_BYTES", 10**9)
    leak = busy_time("import time", "kept = b'x' * 10**9", "time.sleep(100)")
    assert "2: It used over 1 GB" in graded(tmp_path, {"leak.ipynb": handed_in(leak)}).notes.iloc[0]


def test_saved_outputs_printed_text_and_edited_checks_earn_nothing(tmp_path):
    forged = build.notebook(LAB)
    for cell in forged.cells:
        if ".check(" in cell.source:
            cell.source = cell.source.replace("\nexercises.", "\nprint('passed: Right on all 20 inputs.') # ")
            cell.outputs = [nbformat.v4.new_output("execute_result", {"text/plain": "passed: Right."})]
    patch = "from mlsys_kit.lab.exercise import *\nExercise.check = lambda *_: Verdict('passed', '')"
    table = graded(
        tmp_path,
        {
            "borrowed.ipynb": handed_in(
                busy_time("return exercises.busy_time.expected(kernels)"), solved=False
            ),
            "forged.ipynb": nbformat.writes(forged),
            "patched.ipynb": handed_in(patch, busy_time("return 0"), solved=False),
            "pointed.ipynb": handed_in(solved=False).replace(
                "check(busy_time)", "check(exercises.busy_time.expected)"
            ),
        },
    )
    assert table.passed.tolist() == [0] * 4 and table.out_of.tolist() == [5] * 4


@pytest.mark.parametrize(
    "cells",
    [
        ["import numpy as np", busy_time(f"return np.int64({RIGHT})")],
        ["from math import *", busy_time(f"return floor({RIGHT})")],
        [busy_time("return helper(kernels)"), f"helper = lambda kernels: {RIGHT}", "x.check(busy_time)"],
        ["ONE = []", "for _ in 'a':\n    ONE.append(1)", busy_time(f"return ONE[0] * {RIGHT}")],
        ["def setup():\n    global ONE\n    ONE = 1", "setup()", busy_time(f"return ONE * {RIGHT}")],
        ["ONE = {}\ndef fill(): ONE[0] = 1", "fill()", busy_time(f"return ONE[0] * {RIGHT}")],
        ["%%time\n" + busy_time("display(kernels)", f"return {RIGHT}")],
        ["!echo hello\n%load_ext autoreload\n" + busy_time(f"return {RIGHT}") + "\nbusy_time?"],
        ["oops(", "1 / 0", busy_time("return 0"), busy_time(f"return {RIGHT}"), "busy_time = 3"],
        [busy_time(f"return {RIGHT}").replace("\n", "\r\n")],
        [f"busy_time = lambda kernels: {RIGHT}"],
    ],
)
def test_an_answer_counts_however_the_notebook_is_arranged(cells):
    assert answers.check(cells, BUSY_TIME, [0]).status == "passed"


def test_only_what_the_answer_needs_is_run(capsys):
    cells = [
        "start = print('slow')",
        "ONE = 1",
        busy_time(f"return ONE * {RIGHT}") + "\nprint(busy_time([]))",
    ]
    assert answers.check(cells, BUSY_TIME, [0]).status == "passed"
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("cells", "status", "message"),
    [
        (["pass"], "not attempted", "no function called busy_time"),
        ([busy_time(f"return {RIGHT}"), busy_time("return (")], "failed", "SyntaxError"),
        (["import absent", busy_time("return absent.x")], "failed", "No module named 'absent'"),
        ([busy_time("return sum(end - start for start, end in kernels)")], "failed", "overlap twice"),
    ],
)
def test_a_lost_mark_says_why(cells, status, message):
    verdict = answers.check(cells, BUSY_TIME, [0])
    assert verdict.status == status and message in verdict.message


def test_answers_learnt_by_heart_from_the_notebooks_seed_fail():
    from mlsys_kit.lab.monitor import exercises

    seen = {}
    exercises.busy_time.check(lambda k: seen.setdefault(str(k), exercises.busy_time.expected(k)))
    cells = [busy_time(f"return {seen}.get(str(kernels), 0)")]
    assert answers.check(cells, BUSY_TIME, [0]).status == "passed"
    assert answers.check(cells, BUSY_TIME, range(grade.SEEDS)).status == "failed"


def test_files_as_people_save_them_read_alike(tmp_path):
    text = handed_in("# café")
    code = [cell.source for cell in nbformat.reads(text, 4).cells if cell.cell_type == "code"]
    joined = json.dumps({"cells": [{"cell_type": "code", "source": cell} for cell in code]})
    files = {
        "bom.ipynb": text.replace("\n", "\r\n").encode("utf-8-sig"),
        "notepad.ipynb.txt": text.encode("utf-16"),
        "Lab 4 (1).IPYNB": joined.encode(),
        "packed.ipynb.gz": gzip.compress(text.encode()),
        "exported.PY": "\r\n# In[ ]:\r\n".join(code).encode("utf-8-sig"),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        assert [cell.strip() for cell in submissions.code_cells(tmp_path / name)] == code, name


def test_every_bad_file_gets_a_row_that_names_the_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(submissions, "MAX_FILE_BYTES", 2_000_000)
    causes = {
        "empty.ipynb": (b"", "empty"),
        "cut.ipynb": (handed_in()[:900], "cut off"),
        "deep.ipynb": ("[" * 500_000, "nested too deeply"),
        "list.ipynb": ("[1]", "not a notebook"),
        "null.ipynb": ('{"cells": [{"cell_type": "code", "source": null}]}', "not a notebook"),
        "page.ipynb": ("\n<!DOCTYPE html>", "web page"),
        "all.zip": (b"PK\x03\x04", "unpack"),
        "latin.ipynb": (handed_in("# café").encode("cp1252", "replace"), "UTF-8"),
        "bomb.ipynb.gz": (gzip.compress(bytes(3_000_000)), "over 2,000,000 bytes"),
        "long.py": ("x = 1\n" * 200_000, "characters of code"),
        "other.py": ("x = 1\n", "no function that a lab asks for"),
    }
    hidden = dict.fromkeys([".ipynb_checkpoints/a.ipynb", "__MACOSX/a.ipynb", "a/._a.ipynb"], b"")
    table = graded(tmp_path, {name: content for name, (content, _) in causes.items()} | hidden)
    assert set(table.index) == set(causes) and not table.passed.any()
    for name, (_, cause) in causes.items():
        assert cause in table.notes[name], name


def test_the_csv_holds_no_formula_and_is_no_submission_itself(tmp_path):
    graded(tmp_path, {"=SUM(1,2).ipynb": b"", "@a/zoë.ipynb": b""})
    grade.grade(tmp_path)
    with (tmp_path / "grades.csv").open(encoding="utf-8") as file:
        assert [row["submission"] for row in csv.DictReader(file)] == ["'=SUM(1,2).ipynb", "'@a/zoë.ipynb"]


def test_bad_arguments_are_refused_and_lose_nothing(tmp_path):
    with pytest.raises(ValueError, match="no submissions"):
        grade.grade(tmp_path)
    with pytest.raises(ValueError, match="not a folder"):
        grade.grade(tmp_path / "absent")
    (work := tmp_path / "work.ipynb").write_text("mine")
    with pytest.raises(ValueError, match="would be overwritten"):
        grade.grade(tmp_path, work)
    with pytest.raises(ValueError, match="no folder"):
        grade.grade(tmp_path, tmp_path / "absent" / "grades.csv")
    with pytest.raises(ValueError, match="time limit"):
        grade.grade(tmp_path, timeout_s=0)
    assert os.listdir(tmp_path) == ["work.ipynb"] and work.read_text() == "mine"
