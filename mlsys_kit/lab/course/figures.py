"""`mlsys-kit figures` and `mlsys-kit record`: run the catalogue's experiments, and keep what they give."""

import io
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import matplotlib
import pandas as pd
import torch

from mlsys_kit.experiments import monitor, recordings
from mlsys_kit.hardware import devices, files
from mlsys_kit.lab.course.catalogue import Figure
from mlsys_kit.monitor.export import csv

FORMATS = ("pdf", "svg", "png")
PNG_DPI = 200
Job = Callable[[], str]  # says what it wrote


def draw(figures: Sequence[Figure], out: Path, quick: bool) -> list[str]:
    """Each figure as this machine gives it and, if it has one, as recorded. Returns those that failed."""

    def here(figure: Figure) -> str:
        # A name of its own, so that a quick run never replaces a full one.
        stem = out / (f"{figure.name}.quick" if quick else figure.name)
        return _save(figure, figure.run(quick, devices.default_device()), stem, "quick sizes" * quick)

    def recorded(figure: Figure, file: Path) -> str:
        return _save(figure, recordings.read(file).table, out / f"{figure.name}.recorded")

    _make_writable(out)
    if len({figure.technique for figure in figures}) > 1:
        return _apart(figures, "figures", f"--out={out}", "--quick" if quick else "--full")
    jobs: dict[str, Job] = {}
    for figure in figures:
        jobs[figure.name] = partial(here, figure)
        if (file := recordings.path(files.shipped("data"), figure.name)).exists():
            jobs[f"{figure.name}.recorded"] = partial(recorded, figure, file)
    return _run_each(jobs)


def record(figures: Sequence[Figure], data: Path) -> list[str]:
    """Measure at full size on this machine's GPU, for the folder `data`. Returns those that failed."""
    if not torch.cuda.is_available():
        raise ValueError(
            "There is no GPU to record: torch sees no CUDA device. Nothing was written.\n"
            "`mlsys-kit doctor` says what is missing, and `mlsys-kit figures` measures the CPU."
        )

    def table(figure: Figure) -> str:
        if figure.gpus > torch.cuda.device_count():
            return f"left as it was: it needs {figure.gpus} GPUs"
        measured, file = figure.run(False, "cuda"), recordings.path(data, figure.name)
        figure.draw(measured)  # what cannot be drawn must not replace a recording that can
        recordings.write(file, measured, devices.describe("cuda"))
        return str(file)

    def logs() -> str:
        monitor.record(data)
        return str(data / "monitor")

    if not (on_gpus := [figure for figure in figures if figure.gpus]):
        raise ValueError(f"{figures[0].name} uses no GPU, so there is nothing to record.")
    _make_writable(data)
    if len({figure.technique for figure in on_gpus}) > 1:
        return _apart(on_gpus, "record", f"--out={data}")
    jobs: dict[str, Job] = {figure.name: partial(table, figure) for figure in on_gpus}
    return _run_each(jobs | ({"monitor's logs": logs} if on_gpus[0].technique == "monitor" else {}))


def _apart(figures: Sequence[Figure], *command: str) -> list[str]:
    """A process for each technique. Thread pools left behind by one would slow the next,
    and a CUDA error would fail all that follows it."""
    failed = []
    for technique in dict.fromkeys(figure.technique for figure in figures):
        names = [figure.name for figure in figures if figure.technique == technique]
        if subprocess.run([sys.executable, "-P", "-m", "mlsys_kit", *command, *names]).returncode:
            failed.append(technique)
    return failed


def _save(figure: Figure, table: pd.DataFrame, stem: Path, note: str = "") -> str:
    files.write_atomically(Path(f"{stem}.csv"), csv(table).encode())
    chart = figure.draw(table)
    chart.text(0.995, 0.005, note, ha="right", va="bottom", fontsize=8, color="#555555")
    for suffix in FORMATS:
        content = io.BytesIO()
        with matplotlib.rc_context({"pdf.fonttype": 42}):  # publishers refuse the default Type 3 fonts
            chart.savefig(content, format=suffix, dpi=PNG_DPI)
        files.write_atomically(Path(f"{stem}.{suffix}"), content.getvalue())
    return f"{stem}.*  ({', '.join(table['origin'].str.partition(':')[0].unique())})"


def _make_writable(folder: Path) -> None:
    """Fail now, and not after minutes of measuring."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"Cannot write in {folder}: {error.strerror}. Name another with --out.") from None


def _run_each(jobs: Mapping[str, Job]) -> list[str]:
    """One experiment's failure does not cost the others their results."""
    failed = []
    for name, job in jobs.items():
        print(f"{name:32}", end=" ", flush=True)
        start_s = time.perf_counter()
        try:
            outcome = job()
        except Exception as error:
            failed.append(name)
            outcome = f"FAILED: {type(error).__name__}: {error}"
            traceback.print_exc()
        print(f"{time.perf_counter() - start_s:5.1f} s  {outcome}", flush=True)
    return failed
