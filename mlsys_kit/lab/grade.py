"""Grade a folder of submissions, each in a process of its own.

The process keeps accidents from spreading: a crash, a hang, a leak. It is no sandbox against malice.
"""

import contextlib
import importlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import pandas as pd
import psutil

from mlsys_kit.hardware.files import write_atomically
from mlsys_kit.lab import answers, submissions
from mlsys_kit.lab.exercise import Verdict
from mlsys_kit.lab.sources import Task, sources, tasks
from mlsys_kit.monitor.export import csv

SEEDS = 3  # an answer must be right on each, so that no lucky draw passes it
MAX_MEMORY_BYTES = 4 * 10**9
MAX_NOTE_CHARACTERS = 500

_COLUMNS = ["submission", "lab", "passed", "out_of"]
# A fork server imports torch once for the whole class. Forking is safe only on Linux.
_PROCESSES: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")


def grade(
    folder: Path,
    out: Path | None = None,
    *,
    seed: int = 0,
    timeout_s: float = 30,
    report: Callable[[str], object] = print,
) -> pd.DataFrame:
    """A row for each file under `folder`, also written to `out`. `timeout_s` is for each exercise."""
    if not timeout_s > 0:
        raise ValueError(f"The time limit must be above 0 s, not {timeout_s}")
    files = [path for path in submissions.find(folder) if not _holds_grades(path)]
    out = out or folder / "grades.csv"
    if out.is_file() and not _holds_grades(out):
        raise ValueError(f"{out} is not a table of grades, and would be overwritten. Choose another name.")
    if not out.parent.is_dir():
        raise ValueError(f"There is no folder {out.parent} to write {out.name} in")
    if not files:
        raise ValueError(f"There are no submissions in {folder}")

    labs = {source.stem: tasks(source) for source in sources()}
    opened = [_open(path, labs) for path in files]  # all of them, before any student's code can touch one
    modules = {task.module for lab, _, _ in opened for task in labs.get(lab, [])}
    # Torch would import its tracer on first use, which is slower than all of a lab's checks.
    multiprocessing.set_forkserver_preload([__name__, "torch._dynamo", *sorted(modules)])
    rows = []
    for path, (lab, cells, problem) in zip(files, opened, strict=True):
        verdicts = _verdicts(cells, labs.get(lab, []), range(seed, seed + SEEDS), timeout_s)
        rows.append(_row(_printable(path.relative_to(folder).as_posix()), lab, verdicts, problem))
        report("{submission}: ".format(**rows[-1]) + (problem or "{passed} of {out_of}".format(**rows[-1])))

    numbers = range(1, max(row["out_of"] for row in rows) + 1)
    table = pd.DataFrame(rows, columns=[*_COLUMNS, *(f"exercise_{n}" for n in numbers), "notes"]).fillna("")
    write_atomically(out, csv(table).encode())
    report(f"Wrote {out}")
    return table


def _holds_grades(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(100).startswith(",".join(_COLUMNS).encode())
    return False


def _open(path: Path, labs: dict[str, list[Task]]) -> tuple[str, list[str], str]:
    """The lab that a file answers, known by the functions it defines; its code; and any problem with it."""
    try:
        cells = submissions.code_cells(path)
    except ValueError as error:
        return "", [], _printable(str(error))
    code = "\n".join(cells)
    found = {lab: sum(answers.defines(code, task.function) for task in labs[lab]) for lab in labs}
    lab = max(found, key=found.__getitem__)
    return (lab, cells, "") if found[lab] else ("", [], "It defines no function that a lab asks for.")


def _row(name: str, lab: str, verdicts: list[Verdict], problem: str) -> dict[str, Any]:
    numbered = list(enumerate(verdicts, 1))
    notes = [f"{n}: {_printable(v.message)}" for n, v in numbered if v.status == "failed"]
    passed = sum(verdict.status == "passed" for verdict in verdicts)
    return {
        **dict(zip(_COLUMNS, (name, lab, passed, len(verdicts)), strict=True)),
        **{f"exercise_{number}": verdict.status for number, verdict in numbered},
        "notes": problem or " | ".join(notes),
    }


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _verdicts(cells: list[str], todo: list[Task], seeds: Sequence[int], timeout_s: float) -> list[Verdict]:
    """An answer that crashes or hangs loses only its own mark: a new process takes up the rest."""
    verdicts: list[Verdict] = []
    while len(verdicts) < len(todo):
        verdicts += _until_one_breaks(cells, todo[len(verdicts) :], seeds, timeout_s)
    return verdicts


def _until_one_breaks(
    cells: list[str], todo: list[Task], seeds: Sequence[int], timeout_s: float
) -> Iterator[Verdict]:
    ours, theirs = _PROCESSES.Pipe()
    with ours, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        worker = _PROCESSES.Process(target=_work, args=(theirs, scratch, cells, todo, seeds))
        worker.start()
        theirs.close()
        family = {psutil.Process(worker.pid)}
        try:
            ours.recv_bytes()  # its imports are done, and are not on the student's time
            for _ in todo:
                yield _await(ours, worker, family, timeout_s)
        except ChildProcessError as error:
            yield Verdict("failed", str(error))
        finally:
            _end(worker, family)


def _await(pipe: Connection, worker: Any, family: set[psutil.Process], timeout_s: float) -> Verdict:
    deadline_s = time.monotonic() + timeout_s
    while not pipe.poll(0.1) and worker.is_alive():
        if time.monotonic() > deadline_s:
            raise ChildProcessError(f"It ran past the time limit of {timeout_s:g} s.")
        if _survey(family) > MAX_MEMORY_BYTES:
            raise ChildProcessError(f"It used over {MAX_MEMORY_BYTES / 1e9:g} GB of memory.")
    with contextlib.suppress(EOFError, OSError, ValueError, TypeError):
        if pipe.poll():
            return Verdict(*json.loads(pipe.recv_bytes(2**16)))  # not `recv`, which would unpickle
    raise ChildProcessError("It crashed or ended Python.")


def _survey(family: set[psutil.Process]) -> int:
    """Add new descendants to `family`, where they stay if orphaned. Returns the memory of them all."""
    memory_bytes = 0
    for process in list(family):
        with contextlib.suppress(psutil.Error):
            family.update(process.children(recursive=True))
            memory_bytes += process.memory_info().rss
    return memory_bytes


def _end(worker: Any, family: set[psutil.Process]) -> None:
    _survey(family)
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(worker.pid, signal.SIGKILL)  # also the orphans that no survey saw
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.kill()
    worker.join()


def _work(pipe: Connection, scratch: str, cells: list[str], todo: list[Task], seeds: Sequence[int]) -> None:
    """The life of a submission's process. It stays until it is ended, so its children can be found."""
    if sys.platform != "win32":
        os.setsid()
    os.chdir(scratch)
    os.environ["MLSYS_KIT_CACHE"] = scratch
    importlib.import_module(todo[0].module)
    for output in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), output)
    watcher = threading.Thread(target=_end_with_the_grader, daemon=True)
    watcher.start()
    pipe.send_bytes(b"")
    for task in todo:
        verdict = answers.check(cells, task, seeds)
        pipe.send_bytes(json.dumps([verdict.status, verdict.message[:MAX_NOTE_CHARACTERS]]).encode())
    watcher.join()


def _end_with_the_grader() -> None:
    grader = multiprocessing.parent_process()
    assert grader
    grader.join()
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
