"""Run an unmodified script under a Monitor, alone or as one rank of torchrun or mpiexec."""

import os
import re
import signal
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType

from mlsys_kit.monitor.log import RUNNING
from mlsys_kit.monitor.profile import Profile, load
from mlsys_kit.monitor.session import CHECKPOINT_S, Monitor, launched_as

OTHERS_TIMEOUT_S = 5.0  # how long rank 0 waits for the other logs before it prints what there is


def run(script: Path, arguments: list[str], folder: Path, *, ops: bool, timeline: bool) -> None:
    """Each rank writes its log to `folder`, and rank 0 prints the banner. The exit status is kept."""
    rank, world_size = launched_as()
    folder, process = folder.absolute(), os.getpid()
    _set_aside(folder, rank, world_size)
    sys.argv = [str(script), *arguments]
    script = script.absolute()
    sys.path.insert(0, str(script.resolve().parent))
    monitor, failed = Monitor(ops=ops, timeline=timeline, log=folder, program=script.name), False
    try:
        with monitor, ExitStack() as undo:
            _log_on_sigterm(undo, monitor)
            # Unlike runpy, this leaves the script as __main__ for its threads and exit handlers to find.
            main = sys.modules["__main__"] = ModuleType("__main__")
            main.__file__ = str(script)
            exec(compile(script.read_bytes(), script, "exec"), vars(main))
    except BaseException as error:
        failed = not isinstance(error, SystemExit) or bool(error.code)
        if failed and "mpi4py.MPI" in sys.modules and world_size > 1:
            # At exit MPI would wait for ranks that wait for us. Abort instead, after their next checkpoint.
            from mpi4py.run import set_abort_status

            set_abort_status(error)
            time.sleep(2 * CHECKPOINT_S[0])
        if not isinstance(error, Exception):
            raise
        _show_as_python_would(error, script)
        raise SystemExit(1) from None
    finally:
        if rank == 0 and os.getpid() == process:
            profile = _gather(folder, 0 if failed else OTHERS_TIMEOUT_S)
            print(
                f"\n{profile.banner()}\n\nLogs are in {folder}; see `mlsys-kit report --help`.",
                file=sys.stderr,
            )


def _show_as_python_would(error: Exception, script: Path) -> None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != str(script):
        frames = frames.tb_next
    if frames or isinstance(error, SyntaxError):  # else the error is our own, such as a full disk
        error.__traceback__ = frames
    sys.excepthook(type(error), error, error.__traceback__)


def _set_aside(folder: Path, rank: int, world_size: int) -> None:
    """The last run's logs move to `previous`. The ranks share the job, as that run may have had more."""
    previous = folder / "previous"
    previous.mkdir(parents=True, exist_ok=True)
    for path in [*previous.iterdir(), *folder.iterdir()]:
        if (ours := re.fullmatch(r"rank-(\d+)\.json", path.name)) and int(ours[1]) % world_size == rank:
            path.unlink() if path.parent == previous else path.replace(previous / path.name)


def _gather(folder: Path, timeout_s: float) -> Profile:
    deadline_s = time.monotonic() + timeout_s
    while True:
        profile = load(folder)
        waiting = profile.missing_ranks or any(log.ending == RUNNING for log in profile.logs)
        if not waiting or time.monotonic() >= deadline_s:
            return profile
        time.sleep(0.1)


def _log_on_sigterm(undo: ExitStack, monitor: Monitor) -> None:
    """When one rank fails, torchrun and Slurm send SIGTERM to the rest. Write the log, and then die as asked.

    A Python handler runs only once the main thread returns from C, which in a collective may be never. But
    the signal's number goes at once to the wake-up pipe, where a thread waits for it.
    """
    if sys.platform == "win32" or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def handler(*_signal: object) -> None:
        os.write(writer, bytes([signal.SIGTERM]))  # in case the script has taken the wake-up pipe for itself

    def watch() -> None:
        while number := os.read(reader, 1):
            if number[0] == signal.SIGTERM and signal.getsignal(signal.SIGTERM) is handler:
                try:
                    monitor.checkpoint("stopped by SIGTERM")
                finally:
                    os._exit(128 + signal.SIGTERM)

    def restore() -> None:
        if signal.getsignal(signal.SIGTERM) is handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.set_wakeup_fd(-1)

    signal.signal(signal.SIGTERM, handler)
    signal.set_wakeup_fd(writer)
    threading.Thread(target=watch, name="monitor", daemon=True).start()
    os.register_at_fork(after_in_child=restore)
    undo.callback(restore)
