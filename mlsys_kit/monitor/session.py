"""A live run: attach the collectors, keep a log on disk if asked, and take everything off at the end."""

import datetime
import importlib
import os
import sys
import threading
import time
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from mlsys_kit.hardware import origin
from mlsys_kit.monitor import cupti, gpu
from mlsys_kit.monitor import recorder as recording
from mlsys_kit.monitor.events import writable
from mlsys_kit.monitor.hooks import repeat, when_imported
from mlsys_kit.monitor.log import FINISHED, RUNNING, RankLog, write_logs
from mlsys_kit.monitor.profile import Profile
from mlsys_kit.monitor.recorder import Recorder
from mlsys_kit.monitor.sweep import timeline_limit

CHECKPOINT_S = 0.5, 30.0  # the interval is a tenth of the time so far, within these bounds
DEVICE_TIMEOUT_S = 10.0

# What torchrun, MPICH, Open MPI and Slurm call a rank and the world size.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_PROFILER = "torch.profiler was running, and CUPTI serves one tool at a time."


def launched_as() -> tuple[int, int]:
    """This process's rank and the world size, as its launcher states them."""
    for variables in _LAUNCHERS:
        rank, size = (os.environ.get(variable, "") for variable in variables)
        if rank.isdecimal() and size.isdecimal():
            return int(rank), int(size)
    return 0, 1


class Monitor:
    """Watches this process: regions, CUDA, torch.distributed, mpi4py and DataLoaders.

    `ops` also times each torch op, which costs microseconds an op. `timeline` keeps the last so many events,
    or 200,000 if True. `rows` bounds the table. `log` is a folder for this rank's log, written at the end and
    at checkpoints, so that even a killed rank leaves one. Ranks never talk to each other on our account.
    """

    def __init__(
        self,
        *,
        ops: bool = False,
        timeline: int = 0,
        rows: int = 8192,
        log: str | os.PathLike[str] | None = None,
        program: str = "",
    ) -> None:
        if rows < 1:
            raise ValueError(f"rows must be at least 1, not {rows}")
        self.ops, self.rows, self.program = ops, rows, writable(program)
        self.timeline = timeline_limit(timeline)
        self.folder = None if log is None else Path(log).expanduser().absolute()
        self.place: tuple[int, int] | None = None  # rank and world size, for a process with no launcher
        self._recorder: Recorder | None = None
        self._profile: Profile | None = None
        self._gpu: gpu.Collector | None = None
        self._writing = threading.RLock()

    @property
    def profile(self) -> Profile:
        """This rank's figures: final after the stop, and so far while it runs."""
        if self._recorder is not None:
            return Profile([self._snapshot(RUNNING, time.perf_counter_ns())])
        if self._profile is None:
            raise RuntimeError("This Monitor has not run. Use it as `with Monitor() as run:`.")
        return self._profile

    def start(self) -> Self:
        if recording.active is not None:
            raise RuntimeError("A Monitor is already running in this process. Use monitor.region inside it.")
        if self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)
        self._recorder = recorder = Recorder(self.rows, self.timeline)
        self._undo, self._pid, self._start_ns = ExitStack(), os.getpid(), time.perf_counter_ns()
        try:
            self._attach_gpu(recorder)
            when_imported(self._undo, "torch", lambda: self._attach_torch(recorder))
            when_imported(self._undo, "mpi4py.MPI", lambda: self._attach_mpi(recorder))
            if self.folder:
                self.checkpoint()
                repeat(self._undo, self._checkpoint_interval_s, self._routine_checkpoint)
        except BaseException:
            self._undo.close()
            self._recorder = None
            raise
        recording.active, self._start_ns = recorder, time.perf_counter_ns()
        return self

    def stop(self, ending: str = FINISHED) -> None:
        if self._recorder is None or self._pid != os.getpid():  # a forked child leaves the log to its parent
            return
        try:
            with self._undo:
                self._stop_gpu(DEVICE_TIMEOUT_S if ending == FINISHED else 0)
                end_ns = time.perf_counter_ns()
        finally:
            recording.active = None
        with self._writing:
            log = self._snapshot(ending, end_ns)
            self._profile, self._recorder, self._gpu = Profile([log]), None, None
            self._write(log)

    def checkpoint(self, ending: str = RUNNING) -> None:
        """Write the figures so far to the log folder."""
        with self._writing:
            if self._recorder is not None:
                self._write(self._snapshot(ending, time.perf_counter_ns()))

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        fine = error is None or (isinstance(error, SystemExit) and not error.code)
        self.stop(FINISHED if fine else f"raised {type(error).__name__}")

    def _attach_gpu(self, recorder: Recorder) -> None:
        if "torch" in sys.modules and _pytorch().profiler_is_on():
            _warn(recorder, f"The GPU was not monitored: {_PROFILER}")
        elif cupti.has_driver():
            try:
                self._gpu = gpu.Collector(recorder, cupti.shared())
                self._undo.callback(self._gpu.stop)
            except cupti.Unavailable as reason:
                _warn(recorder, f"The GPU was not monitored: {reason}.")

    def _stop_gpu(self, timeout_s: float) -> None:
        if self._gpu:
            self._gpu.stop(lambda: "torch" in sys.modules and _pytorch().finish_device_work(timeout_s))

    def _attach_torch(self, recorder: Recorder) -> None:
        def make_way() -> None:
            if self._gpu and self._gpu.running:
                self._stop_gpu(DEVICE_TIMEOUT_S)
                _warn(recorder, f"The GPU was monitored for part of the run only: {_PROFILER}")

        _pytorch().attach(self._undo, recorder, self.ops)
        _pytorch().before_profiler(self._undo, make_way)

    def _attach_mpi(self, recorder: Recorder) -> None:
        from mlsys_kit.monitor import mpi

        mpi.attach(self._undo, recorder)

    def _snapshot(self, ending: str, end_ns: int) -> RankLog:
        recorder = self._recorder
        assert recorder is not None
        with recorder.lock:
            recorder.drain()
            sweep = recorder.sweep.finished(recorder.open_regions())
        rank, world_size = recorder.place or self.place or launched_as()
        on_gpu = sweep.sums["busy"] and "torch" in sys.modules and _pytorch().cuda_is_started()
        return RankLog.of(
            sweep,
            end_ns - self._start_ns,
            rank=rank,
            world_size=world_size,
            program=self.program,
            origin=origin.measured("cuda" if on_gpu else "cpu"),
            date=datetime.date.today().isoformat(),
            ending=ending,
            notes=list(recorder.notes),
            epoch_ns=recording.epoch_ns(),
        )

    def _write(self, log: RankLog) -> None:
        if self.folder:
            write_logs(self.folder / f"rank-{log.rank}.json", [log])

    def _checkpoint_interval_s(self) -> float:
        shortest_s, longest_s = CHECKPOINT_S
        return min(max((time.perf_counter_ns() - self._start_ns) / 1e10, shortest_s), longest_s)

    def _routine_checkpoint(self) -> None:
        with suppress(OSError):  # the disk may have room again by the next one, and the last write does raise
            self.checkpoint()


def _pytorch() -> Any:
    return importlib.import_module("mlsys_kit.monitor.pytorch")


def _warn(recorder: Recorder, note: str) -> None:
    recorder.notes.append(note)
    warnings.warn(note, RuntimeWarning, stacklevel=5)
