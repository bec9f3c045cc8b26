"""Local torch.distributed ranks, started from a notebook, a script or a test. They talk over loopback only.

    run_ranks(2, function, x)       # [function(x) on rank 0, function(x) on rank 1]

    with Ranks(4) as ranks:         # several calls share one start, which costs each rank an import of torch
        ranks.run(function, x)

Functions and results travel by cloudpickle over private pipes, so a function from a notebook cell will do.
"""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, Self, TypeVar

import cloudpickle

from mlsys_kit.hardware.devices import core_count

Result = TypeVar("Result")

GRACE_S = 2.0  # after one rank fails, how long the others have to notice and clean up


class RankError(RuntimeError):
    """A rank raised or was killed. `rank` is the one that started the trouble."""

    def __init__(self, rank: int, cause: str) -> None:
        super().__init__(f"Rank {rank} {cause}")
        self.rank = rank


class Ranks:
    """`count` processes in one process group. With "nccl", each rank takes the GPU of its own number."""

    def __init__(self, count: int, backend: str = "gloo") -> None:
        if count < 1:
            raise ValueError(f"There must be at least one rank, not {count}")
        self._folder = tempfile.TemporaryDirectory(prefix="mlsys-kit-ranks-")
        self._replies: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._listeners: list[threading.Thread] = []
        try:
            for rank in range(count):
                self._start(rank, count, backend)
        except BaseException:
            self.close()
            raise

    def run(self, function: Callable[..., Result], *arguments: Any, timeout_s: float = 600) -> list[Result]:
        """Each rank's `function(*arguments)`. A failure, a timeout or an interrupt ends every rank."""
        if not self._processes:
            raise RuntimeError("These ranks have ended; start new ones")
        job = cloudpickle.dumps((function, arguments))
        try:
            for process in self._processes:
                assert process.stdin
                with contextlib.suppress(OSError):  # a dead rank is reported by `_collect`
                    _send(process.stdin, job)
            return self._collect(timeout_s)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for process in self._processes:
            if sys.platform == "win32":
                process.kill()
            else:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)  # the group includes a rank's own children
        for process in self._processes:
            with contextlib.suppress(OSError), process:  # closes the pipes, and waits
                pass
        self._processes = []
        self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def _start(self, rank: int, count: int, backend: str) -> None:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment = {
            "OMP_NUM_THREADS": str(max(core_count() // count, 1)),
            **os.environ,
            **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
            **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback),
            "WORLD_SIZE": str(count),
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        # Meeting in a file opens no port. A TCP store would listen on every interface.
        store = Path(self._folder.name, "store").as_uri()
        command = [sys.executable, "-m", "mlsys_kit.hardware.ranks", backend, store]
        with self._output(rank).open("wb") as output:
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": output}
            process = subprocess.Popen(command, env=environment, start_new_session=True, **pipes)
        self._processes.append(process)
        self._listeners.append(
            threading.Thread(target=self._listen, args=(rank, process.stdout), daemon=True)
        )
        self._listeners[rank].start()

    def _output(self, rank: int) -> Path:
        return Path(self._folder.name, f"output-{rank}")

    def _listen(self, rank: int, pipe: IO[bytes]) -> None:
        with contextlib.suppress(ValueError):  # `close` got to the pipe first
            while reply := _receive(pipe):
                self._replies.put((rank, reply))

    def _collect(self, timeout_s: float) -> list[Any]:
        results: dict[int, Any] = {}
        failures: list[RankError] = []
        waiting = dict(enumerate(self._processes))
        deadline_s = time.monotonic() + timeout_s
        while waiting and time.monotonic() < deadline_s:
            try:
                rank, reply = self._replies.get(timeout=0.05)
            except queue.Empty:
                # A death goes first: it is the cause of the errors that the other ranks then raise.
                for rank in [rank for rank, process in waiting.items() if process.poll() is not None]:
                    self._listeners[rank].join(0.5)  # a last reply may still be in the pipe
                    if self._replies.empty():
                        failures.insert(0, RankError(rank, self._death(rank, waiting.pop(rank).returncode)))
            else:
                waiting.pop(rank, None)
                results[rank], error = cloudpickle.loads(reply)
                failures += [RankError(rank, f"raised:\n{error}")] if error else []
            if failures:
                deadline_s = min(deadline_s, time.monotonic() + GRACE_S)
        if failures:
            raise failures[0]
        if waiting:
            raise TimeoutError(f"Ranks {sorted(waiting)} had not finished after {timeout_s} s")
        return [results[rank] for rank in sorted(results)]

    def _death(self, rank: int, code: int) -> str:
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        output = self._output(rank).read_text(errors="replace")[-2000:]
        return f"{how}. Its last output:\n{output}" if output else how


def run_ranks(
    count: int,
    function: Callable[..., Result],
    *arguments: Any,
    backend: str = "gloo",
    timeout_s: float = 600,
) -> list[Result]:
    """Start `count` ranks, return each one's `function(*arguments)`, and end them."""
    with Ranks(count, backend) as ranks:
        return ranks.run(function, *arguments, timeout_s=timeout_s)


def _send(pipe: IO[bytes], message: bytes) -> None:
    pipe.writelines((len(message).to_bytes(8), message))
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes:
    """The next message; empty once the other end has gone."""
    size = int.from_bytes(pipe.read(8))
    message = pipe.read(size)
    return message if len(message) == size else b""


def _serve(backend: str, store: str) -> None:
    """The life of a rank: join the group, then run jobs until one raises or the parent goes."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a job prints must not mix with the replies
    jobs: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        while job := _receive(requests):
            jobs.put(job)
        os._exit(1)  # the parent has gone, perhaps killed, and a job may be stuck in a collective

    threading.Thread(target=listen, daemon=True).start()
    try:
        import torch.distributed

        rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if backend == "nccl":
            torch.cuda.set_device(rank)
        torch.distributed.init_process_group(backend, store, rank=rank, world_size=count)
        while True:
            function, arguments = cloudpickle.loads(jobs.get())
            _send(replies, cloudpickle.dumps((function(*arguments), None)))
    except BaseException:
        _send(replies, cloudpickle.dumps((None, traceback.format_exc())))
        os._exit(0)  # closing our connections wakes the ranks that wait for us


if __name__ == "__main__":
    _serve(*sys.argv[1:])
