"""Devices that work at the same time: their names, and one long-lived thread for each.

| name | device |
|---|---|
| `cpu:0`, `cpu:1` | groups of cores; the groups that are named together share the cores equally |
| `gpu:0` or `cuda:0` | a GPU, with a stream of its own |
| `gpu:0/stream:1` | one of several streams of a GPU |

`cpu` and `gpu` mean number 0. `hardware.copies` moves tensors between workers.
"""

import os
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from typing import NamedTuple, TypeVar

import torch

from mlsys_kit.hardware.devices import core_count

Result = TypeVar("Result")

MAX_DEFAULT_GROUPS = 4  # more Python threads than this mostly wait for the interpreter's lock
WAIT_SLICE_S = 0.1
_NAME = re.compile(r"(cpu)(?::(\d+))?|(?:gpu|cuda)(?::(\d+))?(?:/stream:(\d+))?")


class Address(NamedTuple):
    memory: torch.device
    lane: int  # which core group, or which stream


def address(name: str) -> Address:
    """What a name means, whether or not this machine has the device."""
    match = _NAME.fullmatch(name) if isinstance(name, str) else None
    if match is None:
        raise ValueError(f"Unknown device {name!r}. Names look like 'cpu:0', 'gpu:0' or 'gpu:0/stream:1'.")
    cpu, group, gpu, stream = match.groups()
    if cpu:
        return Address(torch.device("cpu"), int(group or 0))
    return Address(torch.device("cuda", int(gpu or 0)), int(stream or 0))


def devices_here() -> list[str]:
    """The CPU and every GPU or, without a GPU, a few core groups."""
    gpus = [f"gpu:{index}" for index in range(torch.cuda.device_count())]
    groups = 1 if gpus else min(core_count(), MAX_DEFAULT_GROUPS)
    return [*gpus, *(f"cpu:{index}" for index in range(groups))]


class Worker:
    """A thread that runs one device's tasks in order, with its own intra-op threads or its own stream."""

    def __init__(self, memory: torch.device, threads: int) -> None:
        self.memory, self.threads = memory, threads
        self.stream = torch.cuda.Stream(memory) if memory.type == "cuda" else None
        self._thread: ThreadPoolExecutor | None = None
        self._starting = threading.Lock()

    def _started(self) -> ThreadPoolExecutor:
        if self._thread is None:
            self._thread = ThreadPoolExecutor(1, f"worker on {self.memory}")
            callers_threads = torch.get_num_threads()
            self._thread.submit(self._settle).result()
            torch.set_num_threads(callers_threads)  # threads made later inherit the last count set anywhere
        return self._thread

    def rest(self) -> None:
        """End the thread, once its tasks are done. The next task starts another."""
        with self._starting:
            if self._thread is not None:
                self._thread.shutdown(wait=False)
            self._thread = None

    def _settle(self) -> None:
        torch.get_num_threads()  # a thread's first use of torch would overwrite the count set below
        torch.set_num_threads(self.threads)
        torch.autograd.set_multithreading_enabled(False)  # a backward pass stays on this thread
        if self.stream is not None:
            torch.cuda.set_device(self.memory)
            torch.cuda.set_stream(self.stream)

    def submit(self, task: Callable[[], Result]) -> Future[Result]:
        """Queue a task. It sees the caller's gradient and inference modes, which are per thread."""
        gradients, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()

        def run() -> Result:
            with torch.inference_mode() if inference else torch.set_grad_enabled(gradients):
                return task()

        with self._starting:
            return self._started().submit(run)


_workers: dict[tuple[Address, int], Worker] = {}
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_workers.clear)  # a child has none of its parent's threads


def workers(names: Iterable[str]) -> dict[str, Worker]:
    """The workers of devices that are used together. They start on first use and are then shared."""
    addresses = {name: address(name) for name in names}
    groups = {lane for memory, lane in addresses.values() if memory.type == "cpu"}
    found = {}
    for name, (memory, _) in addresses.items():
        if memory.type == "cuda" and memory.index >= (count := torch.cuda.device_count()):
            raise ValueError(f"This machine has no {name!r}: torch sees {count} GPUs.")
        threads = max(core_count() // len(groups), 1) if memory.type == "cpu" else 1
        with _lock:
            if (key := (addresses[name], threads)) not in _workers:
                _workers[key] = Worker(memory, threads)
        found[name] = _workers[key]
    return found


def release_cores() -> None:
    """End the idle intra-op threads of core groups, which slow down the caller's own parallel ops.

    OpenMP stops spinning, and sleeps in every op, while it has more threads than there are cores.
    """
    with _lock:
        for worker in _workers.values():
            if worker.threads > 1:
                worker.rest()


def run_together(
    tasks: Mapping[Worker, Callable[[], Result]], cancel: Callable[[], None] = lambda: None
) -> list[Result]:
    """Run one task on each worker, all at once, as if on the caller's own thread and streams.

    If one fails or the caller is interrupted, `cancel` must release the tasks that wait for the others.
    The first error is raised once all have ended.
    """
    if [(worker.stream, worker.threads) for worker in tasks] == [(None, torch.get_num_threads())]:
        return [task() for task in tasks.values()]  # the caller's own threads are that very device
    streams = [(worker.stream, torch.cuda.current_stream(worker.memory)) for worker in tasks if worker.stream]
    for own, callers in streams:
        own.wait_stream(callers)
    futures: list[Future[Result]] = []
    try:
        with _lock:  # two callers whose tasks were queued in opposite orders would wait for each other
            for worker, task in tasks.items():
                futures.append(worker.submit(task))
        while True:  # in slices, since on Windows one long wait is deaf to an interrupt
            done, running = wait(futures, WAIT_SLICE_S, FIRST_EXCEPTION)
            for future in done:
                future.result()
            if not running:
                break
    except BaseException:
        cancel()
        wait(futures)
        raise
    finally:
        for own, callers in streams:
            callers.wait_stream(own)
    return [future.result() for future in futures]
