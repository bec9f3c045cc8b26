"""Run an unmodified script under a Monitor, alone or as one rank of torchrun or mpiexec."""

import functools
import inspect
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

from mlsys_kit.monitor.hooks import when_imported, wrap
from mlsys_kit.monitor.log import RUNNING
from mlsys_kit.monitor.profile import load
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
    new_monitor = functools.partial(Monitor, ops=ops, timeline=timeline, program=script.name)
    monitor, folders, failed = new_monitor(log=folder), [folder], False
    try:
        with monitor, ExitStack() as undo:
            _log_on_sigterm(undo, monitor)
            if world_size == 1:
                when_imported(undo, "torch", lambda: _follow_spawn(undo, new_monitor, folders))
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
            for each in folders:
                print(f"\n{_banner(each, 0 if failed else OTHERS_TIMEOUT_S)}", file=sys.stderr)


def _follow_spawn(undo: ExitStack, new_monitor: Callable[..., Monitor], folders: list[Path]) -> None:
    """A script may start its own ranks with torch.multiprocessing.spawn. Each such job gets a folder."""

    def start(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        call = inspect.signature(original).bind(*arguments, **keywords)
        call.apply_defaults()
        given = call.arguments
        if given["start_method"] != "fork":  # a forked child would have our hooks twice
            folders.append(folders[0] / f"spawn-{len(folders)}")
            _set_aside(folders[-1], 0, 1)
            new_rank = functools.partial(new_monitor, log=folders[-1])
            given["fn"] = functools.partial(_run_spawned, new_rank, given["nprocs"], given["fn"])
        return original(*call.args, **call.kwargs)

    for module in ("torch.multiprocessing", "torch.multiprocessing.spawn"):
        wrap(undo, sys.modules[module], "start_processes", start)


def _run_spawned(
    new_monitor: Callable[[], Monitor], count: int, function: Callable[..., Any], index: int, *arguments: Any
) -> None:
    monitor = new_monitor()
    monitor.place = index, count
    with monitor, ExitStack() as undo:
        _log_on_sigterm(undo, monitor)
        function(index, *arguments)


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


def _banner(folder: Path, timeout_s: float) -> str:
    """Waits for the other ranks' logs. Trouble with those must not change how the script ends."""
    deadline_s = time.monotonic() + timeout_s
    while True:
        try:
            profile = load(folder)
        except (OSError, ValueError) as error:  # perhaps a rank has yet to set its old log aside
            text, waiting = f"No banner: {error}", True
        else:
            text = f"{profile.banner()}\n\nLogs are in {folder}; see `mlsys-kit report --help`."
            waiting = bool(profile.missing_ranks) or any(log.ending == RUNNING for log in profile.logs)
        if not waiting or time.monotonic() >= deadline_s:
            return text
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
