"""The collector for CUDA: CUPTI's records of calls, kernels and copies, from any library, as events."""

import ctypes
import functools
import re
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from mlsys_kit.monitor.cupti import LONGEST_READ_BYTES, Cupti, Unavailable
from mlsys_kit.monitor.events import (
    Kind,
    Names,
    api_kind,
    blank,
    book,
    joined,
    kernel_kind,
    of_kind,
    outermost,
)
from mlsys_kit.monitor.hooks import repeat
from mlsys_kit.monitor.recorder import Recorder, epoch_ns

POLL_S = 0.4  # the buffers hold 0.6 s of a CUDA graph that runs 500,000 kernels a second
WINDOW = 1 << 15  # a launch queue holds about a thousand kernels, and a buffer a few thousand records

# CUpti_ActivityKind
MEMCPY, MEMSET, DRIVER, RUNTIME, KERNEL, PEER_COPY = 1, 2, 4, 5, 10, 22


def _layout(**fields: tuple[str, int]) -> np.dtype:
    formats, offsets = zip(*fields.values(), strict=True)
    return np.dtype(
        {"names": list(fields), "formats": formats, "offsets": offsets, "itemsize": LONGEST_READ_BYTES}
    )


# The fields that we read, under their names in cupti_activity.h.
_WORK = {"start": ("u8", 16), "end": ("u8", 24)}
_MOVE = {**_WORK, "bytes": ("u8", 8), "deviceId": ("u4", 32), "streamId": ("u4", 40)}
_COPY = {**_MOVE, "copyKind": ("u1", 4), "srcKind": ("u1", 5), "dstKind": ("u1", 6)}
_CALL = _layout(
    cbid=("u4", 4), start=("u8", 8), end=("u8", 16), threadId=("u4", 28), correlationId=("u4", 32)
)
LAYOUTS = {
    KERNEL: _layout(
        **_WORK, deviceId=("u4", 40), streamId=("u4", 48), correlationId=("u4", 92), name=("u8", 104)
    ),
    MEMCPY: _layout(**_COPY, correlationId=("u4", 44)),
    PEER_COPY: _layout(**_COPY, correlationId=("u4", 60)),
    MEMSET: _layout(**_MOVE, correlationId=("u4", 44)),
    RUNTIME: _CALL,
    DRIVER: _CALL,
}
# The releases whose headers have these layouts. CUPTI numbers 12.6 to 12.9 as 24 to 28, and 13.x as 130x00.
KNOWN_VERSIONS = (range(24, 29), range(130000, 130600))

_COLUMNS = {
    "start": "start_ns",
    "end": "end_ns",
    "bytes": "size_bytes",
    "deviceId": "device",
    "streamId": "stream",
    "threadId": "thread",
    "correlationId": "link",
}
_DIRECTIONS = dict(
    enumerate(("HtoD", "DtoH", "HtoA", "AtoH", "AtoA", "AtoD", "DtoA", "DtoD", "HtoH", "PtoP"), 1)
)
_MEMORIES = dict(enumerate(("Pageable", "Pinned", "Device", "Array", "Managed", "Device", "Managed"), 1))
_DOMAINS = {DRIVER: 1, RUNTIME: 2}


class Collector:
    def __init__(self, recorder: Recorder, cupti: Cupti) -> None:
        if not any(cupti.version in known for known in KNOWN_VERSIONS):
            raise Unavailable(
                f"the record layouts of CUPTI version {cupti.version} are not known to this release"
            )
        self.recorder, self.cupti = recorder, cupti
        self.running = True
        cupti.start()
        with ExitStack() as undo:
            for kind in LAYOUTS:
                cupti.enable(kind)
                undo.callback(cupti.disable, kind)
            recorder.sweep.window = WINDOW
            repeat(undo, lambda: POLL_S, self.poll)
            self._undo = undo.pop_all()

    def stop(self, finish_work: Callable[[], object] = lambda: None) -> None:
        if self.running:
            self.running = False
            for kind in (RUNTIME, DRIVER):  # our own wait is no part of the program
                self.cupti.disable(kind)
            with self._undo:
                finish_work()
            self.poll(last=True)

    def poll(self, last: bool = False) -> None:
        self.cupti.flush(unfinished_too=last)
        recorder = self.recorder
        events = joined(
            blank(), *(decode(records, recorder.names, self.cupti) for records in self.cupti.records())
        )
        shift_ns = np.where(events["start_ns"] > 0, epoch_ns(), 0)
        events["start_ns"] -= shift_ns
        events["end_ns"] -= shift_ns
        calls = of_kind(events, Kind.API, Kind.SYNC)
        threads = {
            np.uint32(stack.pthread & 0xFFFFFFFF).view(np.int32): stack.thread for stack in recorder.stacks()
        }
        by_thread = [
            outermost(calls.compress(calls["thread"] == thread)) for thread in np.unique(calls["thread"])
        ]
        for own in by_thread:  # outermost, since a runtime call may show again as the driver call inside it
            own["thread"] = threads.get(own["thread"][0], own["thread"][0])
        calls = joined(blank(), *by_thread)
        with recorder.lock:
            opened = recorder.open_regions()  # before the drain, so that one which closes now is not missed
            recorder.drain()
            if len(calls):
                spans = recorder.spans.view()
                spans = spans.compress(spans["end_ns"] >= calls["start_ns"].min())
                book(calls, joined(opened, of_kind(spans, Kind.REGION)), of_kind(spans, Kind.OP))
            recorder.sweep.add(joined(calls, events.compress(events["kind"] >= Kind.KERNEL)))
            recorder.sweep.sums["dropped"] += self.cupti.dropped()


def decode(records: np.ndarray, names: Names, cupti: Cupti) -> np.ndarray:
    """`records` is uint8 [count, LONGEST_READ_BYTES]. Python runs once per distinct name, not per record."""
    activities, batches = records.view(np.uint32)[:, 0].copy(), [blank()]
    for activity, layout in LAYOUTS.items():
        fields = records.compress(activities == activity, axis=0).view(layout)[:, 0]
        if not len(fields):
            continue
        events = blank(len(fields))
        for field in _COLUMNS.keys() & set(layout.names or ()):
            events[_COLUMNS[field]] = fields[field]
        distinct, places = np.unique(_identity(activity, fields), return_inverse=True)
        meanings = [_meaning(activity, identity, cupti) for identity in distinct.tolist()]
        events["kind"] = np.array([kind for kind, _ in meanings])[places]
        events["name"] = np.array([names[name] for _, name in meanings])[places]
        batches.append(events)
    return joined(*batches)


def _identity(activity: int, fields: np.ndarray) -> np.ndarray:
    """A number for each record that decides its name."""
    if activity in (MEMCPY, PEER_COPY):
        return fields["copyKind"].astype(int) << 16 | fields["srcKind"].astype(int) << 8 | fields["dstKind"]
    if activity == MEMSET:
        return np.zeros(len(fields), int)
    return fields["name" if activity == KERNEL else "cbid"]


def _meaning(activity: int, identity: int, cupti: Cupti) -> tuple[Kind, str]:
    """Names are spelled as in the PyTorch profiler, so that a live run compares with a trace."""
    if activity == KERNEL:
        name = _demangled(ctypes.string_at(identity)) if identity else "(unnamed)"
        return kernel_kind(name), name
    if activity in _DOMAINS:
        name = re.sub(r"_v\d{4,}$", "", cupti.call_name(_DOMAINS[activity], identity))
        return api_kind(name), name
    if activity == MEMSET:
        return Kind.MEMSET, "Memset (Device)"
    direction, *memories = identity.to_bytes(3)
    source, target = (_MEMORIES.get(memory, "Unknown") for memory in memories)
    return Kind.COPY, f"Memcpy {_DIRECTIONS.get(direction, 'Unknown')} ({source} -> {target})"


@functools.lru_cache(maxsize=4096)
def _demangled(symbol: bytes) -> str:
    runtime = ctypes.CDLL("libstdc++.so.6")
    demangle = runtime["__cxa_demangle"]
    demangle.restype = ctypes.c_void_p
    if symbol.startswith(b"_Z") and (text := demangle(symbol, None, None, None)):
        symbol = ctypes.string_at(text)
        runtime.free(ctypes.c_void_p(text))
    return symbol.decode(errors="replace")
