"""The idle core: one thread at low priority, shared by all kernels, that does jobs in order of urgency."""

import atexit
import contextlib
import ctypes
import itertools
import os
import queue
import sys
import threading
from collections.abc import Callable

import torch

from mlsys_kit.hardware import cuda


class Worker:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._reset()

    def _reset(self) -> None:
        self._jobs: queue.PriorityQueue[tuple[int, int, Callable[[], object]]] = queue.PriorityQueue()
        self._wake, self._busy = threading.Semaphore(0), threading.RLock()
        self._start = threading.Lock()  # taken once, by whoever starts the thread

    def submit(self, job: Callable[[], object], *, urgent: bool = True) -> None:
        """`job` must not raise."""
        self._jobs.put((not urgent, next(self._numbers), job))
        self._wake.release()
        if self._start.acquire(blocking=False):
            threading.Thread(target=self._serve, name="binopt", daemon=True).start()

    def wait(self) -> None:
        """Finish every job. The caller has nothing better to do, so it does them at its own priority."""
        with self._busy:
            while not self._jobs.empty():
                self._jobs.get()[-1]()

    def _serve(self) -> None:
        _lower_this_threads_priority()
        while self._wake.acquire():
            with self._busy:
                if not self._jobs.empty():
                    if torch.cuda.is_initialized():
                        cuda.ignore_other_threads_captures()
                    self._jobs.get()[-1]()


def _lower_this_threads_priority() -> None:
    """Not to the very lowest: the thread sometimes holds Python's lock, and the program then waits for it."""
    with contextlib.suppress(OSError):
        if sys.platform == "linux":
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), max(10, os.nice(0)))
        elif sys.platform == "darwin":
            ctypes.CDLL(None).pthread_set_qos_class_self_np(0x11, 0)  # QOS_CLASS_UTILITY
        elif sys.platform == "win32":
            ctypes.windll.kernel32.SetThreadPriority(ctypes.c_void_p(-2), -2)  # this thread, LOWEST


WORKER = Worker()

# Neither an exit nor a fork may cut a compiler off in mid-job.
atexit.register(lambda: WORKER._busy.acquire())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: WORKER._busy.acquire(),
        after_in_parent=lambda: WORKER._busy.release(),
        after_in_child=WORKER._reset,
    )
