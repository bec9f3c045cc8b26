"""The imports, the commands and the explorers."""

import itertools
import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks import interfaces_calls as calls
from benchmarks.interfaces_cases import add
from mlsys_kit import controlflow as cf
from mlsys_kit import monitor
from mlsys_kit.lab import build
from mlsys_kit.lab.controlflow.explorers import step_through
from mlsys_kit.lab.monitor.explorers import timeline
from mlsys_kit.lab.placement.explorers import by_hand
from mlsys_kit.lab.sources import sources

REDRAW_S = 0.2
# A child's ru_maxrss starts at its parent's size, so it reads its own peak.
REPORT_PEAK = """
import atexit, os
if os.path.exists("/proc/self/status"):
    atexit.register(lambda: print("\\npeak", open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
"""
# Each value is visited once, so that a cache cannot hide its cost.
MOVE_CONTROLS = """
import json, time
from mlsys_kit.lab.explorer import Explorer

rows = []
for explorer in [each for each in Explorer.alive if each.controls and not each.button]:
    moves = []
    for name, control in explorer.controls.items():
        first, options = control.value, list(getattr(control, "options", [True, False]))
        for value in {options[n * (len(options) - 1) // 3] for n in range(4)} - {first}:
            start_s, start_cpu_s = time.perf_counter(), time.process_time()
            control.value = value
            times_s = time.perf_counter() - start_s, time.process_time() - start_cpu_s
            moves.append((*times_s, f"{name}={value}"))
        control.value = first
    time_s, cpu_s, move = max(moves)
    maker = explorer.draw.__qualname__.split(".")[0]
    rows.append({"detail": f"{maker}, {move}", "time_s": time_s, "cpu_s": cpu_s})
print(json.dumps(rows))
"""
_folders = (f"out-{n}" for n in itertools.count())


def in_a_new_process(program, *arguments, peer=None):
    """The quicker of two runs, since the first may read the disk. Its memory is the whole process's."""

    def run(code):
        command = [
            sys.executable,
            "-c",
            REPORT_PEAK + code,
            *(str(each).format(next(_folders)) for each in arguments),
        ]
        start_s = time.perf_counter()
        _, found, peak_kb = subprocess.run(
            command, capture_output=True, text=True, check=True
        ).stdout.rpartition("\npeak")
        return time.perf_counter() - start_s, int(peak_kb) / 1024 if found else None

    time_s, peak_mb = min(run(program), run(program))
    return [{"time_s": time_s, "peak_mb": peak_mb, "peer_s": peer and min(run(peer), run(peer))[0]}]


def command(*words, peer=None):
    """A word "{}" becomes the name of a new folder."""
    return in_a_new_process("from mlsys_kit.cli import app; app()", *words, peer=peer)


def script(steps):
    Path("loop.py").write_text(f"import torch\nfor _ in range({steps}): torch.ones(64, 64).sum()")
    return command("monitor", "--out", "{}", "loop.py", peer=Path("loop.py").read_text())


def submissions(students):
    folder = Path(next(_folders))
    solution = build.write_course(folder, ["04"])[1]
    for student in range(students):
        (solution.parent / f"{student}.ipynb").write_bytes(solution.read_bytes())
    solution.unlink()
    return command("grade", solution.parent, "--out", "{}.csv")


def redraws(source, _size):
    """The slowest move of each explorer's controls. Those with a button may take their time."""
    os.environ.setdefault("MLSYS_KIT_QUICK", "1")
    lab = build.notebook(source)
    lab.cells.append(build.nbformat.v4.new_code_cell(MOVE_CONTROLS))
    return json.loads(build.execute(lab).cells[-1].outputs[-1].text)


add("imports", {"import monitor": lambda _: in_a_new_process("import mlsys_kit.monitor")}, target_s=1)
for package in ("controlflow", "placement", "schedule", "binopt"):
    program = f"import mlsys_kit.{package}"
    makers = {f"import {package}": lambda _, program=program: in_a_new_process(program, peer="import torch")}
    add("imports", makers, peer="import torch")

add("commands", {"--help": lambda _: command("--help")}, target_s=1)
for words in (
    "doctor",
    "lab {} --version",
    "notebooks {}",
    "figures --list",
    "figures monitor.three_views --out {}",
):
    add("commands", {words.replace(" {}", ""): lambda _, words=words: command(*words.split())})
if torch.cuda.is_available():
    add("commands", {"record": lambda _: command("record", "--out", "{}")}, target_s=600)
add("commands", {"monitor": script}, 5000, unit="steps", peer="python")
report = {"report --html": lambda kernels: command("report", calls.trace(kernels), "--html", "{}.html")}
add("commands", report, 700, 7000, unit="kernels")
add("commands", {"grade": submissions}, 3, unit="students")

add("labs", {source.stem: partial(redraws, source) for source in sources()[1:]}, target_s=REDRAW_S)

# The explorers that take the user's own data.
for name, make, sizes, unit in (
    (
        "step_through",
        lambda n: step_through(cf.function(calls.long_body(n)).graph(calls.ROWS)),
        (6, 15),
        "ops",
    ),
    ("by_hand", lambda n: by_hand(calls.problem(n), {"some": ("m1",), "rest": ("",)}), (17, 1700), "ops"),
    ("timeline", lambda n: timeline(monitor.Profile(calls.watched(n))), (900, 90_000), "events"),
):
    add("explorers", {name: lambda n, make=make: make(n).refresh}, *sizes, unit=unit, target_s=REDRAW_S)
