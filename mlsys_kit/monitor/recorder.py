"""The hot path of a live run: an event is three items added to a list, which the sweep takes in batches."""

import contextlib
import functools
import os
import struct
import sys
import threading
import weakref
from collections.abc import Callable
from inspect import isasyncgenfunction, iscoroutinefunction, isgeneratorfunction
from time import perf_counter_ns as now_ns
from time import time_ns
from types import FrameType
from typing import Any

import numpy as np

from mlsys_kit.monitor.events import EVENT, NONE, OVERFLOW, Kind, Names, Queue, of_kind
from mlsys_kit.monitor.sweep import Sweep

BATCH_ITEMS = 3 * 8192
RECENT_SPANS = 1 << 16

# An EVENT without its times. That much is known before it starts, and for a region is packed only once.
_pack_head = struct.Struct("<8i2q16x").pack
_LIBRARIES = ("torch.", "mpi4py.", "mlsys_kit.monitor.", "contextlib.", "tqdm.")

active: "Recorder | None" = None
compiling: Callable[[], bool] = lambda: False  # noqa: E731  (torch's own test, once torch is imported)


class Scope:
    """One region at one place in one thread's tree of regions. It cannot be open twice at once."""

    __slots__ = ("head", "inner", "name", "path", "start_ns")

    def __init__(self, name: str | None, path: int, head: bytes) -> None:
        self.name, self.path, self.head, self.start_ns = name, path, head, 0
        self.inner: dict[str, Scope] = {}


class Stack:
    """One thread's open regions, above a root that never closes."""

    def __init__(self) -> None:
        self.scopes = [Scope(None, 0, b"")]
        self.thread, self.pthread = threading.get_native_id(), threading.get_ident()


class _PerThread(threading.local):
    def __init__(self, stacks: "weakref.WeakValueDictionary[int, Stack]") -> None:
        self.stack = stacks[threading.get_ident()] = Stack()


class Recorder:
    def __init__(self, rows: int, timeline: int) -> None:
        self.names = Names(limit=4 * rows + 1024)
        self.sweep = Sweep(self.names, rows, timeline)
        self.pending: list[bytes | int] = []  # head, start, end, head, ...
        self.lock = threading.RLock()  # of the sweep; adding to `pending` needs none
        self.notes: list[str] = []
        self.place: tuple[int, int] | None = None  # rank and world size, if a collector learns them
        self.spans = Queue(RECENT_SPANS)  # the latest regions and ops, for CUDA calls that are read later
        self._stacks: weakref.WeakValueDictionary[int, Stack] = weakref.WeakValueDictionary()
        self._scopes_left = rows
        self.local = _PerThread(self._stacks)

    def head(self, kind: Kind, name: str, size_bytes: int = 0, partner: int = NONE) -> bytes:
        """The description of an event of this thread, in its present region, at the user's present line."""
        stack, names = self.local.stack, self.names
        outer = stack.scopes[-1].path
        link = names.path(outer, name) if kind == Kind.REGION else 0
        texts = names[name], outer, names[_users_line()]
        return _pack_head(kind, *texts, stack.thread, NONE, NONE, partner, size_bytes, link)

    def record(self, head: bytes, start_ns: int, end_ns: int) -> None:
        if active is self:  # not so in a forked child, or after the stop
            self.pending += head, start_ns, end_ns
            if len(self.pending) >= BATCH_ITEMS:
                self.drain()

    def scope(self, outer: Scope, name: str) -> Scope:
        """Names such as f"step {i}" must neither fill memory nor leave kernels without names of their own."""
        room = self._scopes_left > 0
        label = name if room or name in self.names else OVERFLOW
        scope = Scope(name, self.names.path(outer.path, label), self.head(Kind.REGION, label))
        if room:
            outer.inner[name], self._scopes_left = scope, self._scopes_left - 1
        return scope

    def drain(self) -> None:
        with self.lock:
            batch = self.pending[:]
            del self.pending[: len(batch)]  # other threads may have added more since
            events = _events(batch)
            if self.sweep.window:
                self.spans.add(of_kind(events, Kind.REGION, Kind.OP))
            self.sweep.add(events)

    def stacks(self) -> list[Stack]:
        return [stack for reference in self._stacks.valuerefs() if (stack := reference()) is not None]

    def open_regions(self) -> np.ndarray:
        """As events that end now."""
        opened = [scope for stack in self.stacks() for scope in stack.scopes[1:]]
        return _events([item for scope in opened for item in (scope.head, scope.start_ns, now_ns())])


def _events(items: list) -> np.ndarray:
    events = np.frombuffer(bytearray().join(items[::3]), EVENT)
    events["start_ns"], events["end_ns"] = (np.fromiter(items[at::3], np.int64) for at in (1, 2))
    return events


class region(contextlib.ContextDecorator):
    """`with region("step"):`, or `@region("step")`. Regions nest, and what happens inside is booked to them.

    Without a running Monitor, or inside code that torch.compile compiles, a region does nothing.
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f'A region needs a name, as in region("step"), and got {name!r}')
        self.name = name

    def __call__(self, function: Any) -> Any:
        if any(test(function) for test in (isgeneratorfunction, iscoroutinefunction, isasyncgenfunction)):
            raise TypeError(f"{function.__name__} returns before it runs. Put `with region(...)` inside it.")
        return super().__call__(function)

    def __enter__(self) -> None:
        if not compiling() and (recorder := active) is not None:
            scopes = recorder.local.stack.scopes
            scope = scopes[-1].inner.get(self.name) or recorder.scope(scopes[-1], self.name)
            scope.start_ns = now_ns()
            scopes.append(scope)

    def __exit__(self, _type: object, _error: object, _traceback: object) -> None:
        if not compiling() and (recorder := active) is not None:
            end_ns, scopes = now_ns(), recorder.local.stack.scopes
            depth = len(scopes) - 1
            while depth and scopes[depth].name != self.name:  # generators close their regions in any order
                depth -= 1
            if depth:  # else the region began before the monitor did
                scope = scopes.pop(depth)
                recorder.record(scope.head, scope.start_ns, end_ns)


def epoch_ns() -> int:
    """What to add to our clock to get the time since 1970. A pause between two readings only lowers it."""
    return max(time_ns() - now_ns() for _ in range(5))


def _users_line() -> str:
    frame: FrameType | None = sys._getframe(2)
    while frame:
        if file := _users_file(frame.f_globals.get("__name__"), frame.f_code.co_filename):
            return f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


@functools.lru_cache(maxsize=4096)
def _users_file(module: str | None, path: str) -> str:
    if f"{module}.".startswith(_LIBRARIES):
        return ""
    file = os.path.basename(path)
    in_cell = file[:-3].isdigit() or file.startswith("<ipython-input")  # as Jupyter and IPython name them
    return "cell" if in_cell else file


def _stop_in_child() -> None:
    """A forked DataLoader worker has a copy of the recorder, perhaps locked, and must not use it."""
    global active
    active = None


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_stop_in_child)
