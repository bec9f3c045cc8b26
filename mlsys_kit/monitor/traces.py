"""PyTorch profiler traces, from 2021 on and from ROCm too, as events."""

import re
from array import array
from ctypes import c_int32
from decimal import Decimal
from itertools import compress
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from mlsys_kit.monitor.events import EVENT, NONE, Kind, Names, api_kind, blank, book, kernel_kind, of_kind
from mlsys_kit.monitor.log import RankLog
from mlsys_kit.monitor.sweep import Sweep

ROWS = NAMES = 1 << 17  # more than a live run gets: a trace's events are in memory anyway
MAX_DURATION_US = 9e15  # in nanoseconds, this just fits in 64 bits

_CATEGORIES = {
    "user_annotation": Kind.REGION,
    **dict.fromkeys(("cpu_op", "Operator"), Kind.OP),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "Runtime"), Kind.API),
    **dict.fromkeys(("kernel", "Kernel"), Kind.KERNEL),
    **dict.fromkeys(("gpu_memcpy", "Memcpy"), Kind.COPY),
    **dict.fromkeys(("gpu_memset", "Memset"), Kind.MEMSET),
}
_ITEM_BYTES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}
_STEP_NUMBER = re.compile(r"(?<=^ProfilerStep)#\d+$")
_label = attrgetter("cat", "name", "tid")


class Arguments(msgspec.Struct, gc=False):
    """Each may be a number in one trace and a string in the next."""

    correlation: Any = 0
    device: Any = 0
    stream: Any = 0
    size: Any = msgspec.field(default=0, name="bytes")
    items: Any = msgspec.field(default=None, name="In msg nelems")
    dtype: Any = None


class Record(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    tid: int | str = 0
    ts: int | Decimal = 0  # microseconds; as a float, a time since 1970 resolves only 0.25 us
    dur: float = 0.0
    args: Arguments | None = None


class _Labels(dict[tuple[str, str, int | str], int]):
    """A trace repeats a few hundred triples of category, name and thread, so each is looked at once."""

    def __init__(self, names: Names) -> None:
        super().__init__()
        self.names = names
        self.meanings = array("i")  # for each label: kind, name and thread

    def __missing__(self, label: tuple[str, str, int | str]) -> int:
        kind, name = _meaning(*label[:2])
        # Device work gets its thread from its launch.
        thread = NONE if kind >= Kind.KERNEL else c_int32(_number(label[2], NONE)).value
        self.meanings.extend((kind, self.names[name], thread))
        self[label] = len(self)
        return self[label]


class Trace:
    """Takes records in any order, and keeps each as an event of 64 bytes until all have come."""

    def __init__(self) -> None:
        self.names, self.records = Names(NAMES), 0
        self._labels, self._events = _Labels(self.names), bytearray()

    def add(self, records: list[Record]) -> None:
        self.records += len(records)
        records = [record for record in records if record.ph == "X" and record.cat in _CATEGORIES]
        events, count = blank(len(records)), len(records)
        labels = np.fromiter(map(self._labels.__getitem__, map(_label, records)), np.intp, count)
        meanings = np.frombuffer(self._labels.meanings, np.intc).reshape(-1, 3)[labels]
        events["kind"], events["name"], events["thread"] = meanings.T
        events["site"] = np.where(events["kind"] == Kind.OP, events["name"], 0)
        events["start_ns"] = np.fromiter([record.ts * 1000 for record in records], np.int64, count)
        durations_us = np.fromiter([record.dur for record in records], float, count)
        if not (abs(durations_us) < MAX_DURATION_US).all():
            raise ValueError(f"a record has a duration of {abs(durations_us).max()} us")
        events["end_ns"] = events["start_ns"] + np.rint(durations_us * 1000).astype(np.int64)

        def arguments(chosen: np.ndarray) -> list[Arguments]:
            return [record.args or Arguments() for record in compress(records, chosen.tolist())]

        linked, on_device = events["kind"] >= Kind.API, events["kind"] >= Kind.KERNEL
        events["link"][linked] = _numbers([each.correlation for each in arguments(linked)])
        work = arguments(on_device)
        events["device"][on_device] = _numbers([each.device for each in work])
        events["stream"][on_device] = _numbers([each.stream for each in work])
        events["size_bytes"][on_device] = _numbers(
            [each.size if each.items is None else _message_bytes(each) for each in work]
        )
        self._events += events.tobytes()

    def fold(self, timeline: int, **fields: Any) -> RankLog:
        events = np.frombuffer(self._events, EVENT)
        _nest_regions(events, self.names)
        book(events, of_kind(events, Kind.REGION), of_kind(events, Kind.OP))
        sweep = Sweep(self.names, ROWS, timeline)
        sweep.add(events)
        sweep.sums["records"] = self.records
        timed = events["start_ns"] > 0
        wall_ns = int(events["end_ns"][timed].max() - events["start_ns"][timed].min()) if timed.any() else 0
        return RankLog.of(sweep, wall_ns, **fields)


def _meaning(category: str, name: str) -> tuple[Kind, str]:
    kind = _CATEGORIES[category]
    if kind == Kind.API:
        return api_kind(name), name
    if kind == Kind.KERNEL:
        return kernel_kind(name), name
    if name.startswith("enumerate(DataLoader)"):
        return Kind.INPUT, "DataLoader"
    if name.startswith(("nccl:", "gloo:", "mpi:")):
        return Kind.COMM, name
    if _STEP_NUMBER.search(name):  # an op, in 2021
        return Kind.REGION, "ProfilerStep"
    return kind, name


def _number(value: object, default: int) -> int:
    if isinstance(value, int):
        return value
    return int(value) if isinstance(value, str) and value.isdecimal() else default


def _numbers(values: list[Any]) -> np.ndarray:
    return np.array([value if type(value) is int else _number(value, 0) for value in values], np.int64)


def _message_bytes(arguments: Arguments) -> int:
    return _number(arguments.items, 0) * _ITEM_BYTES.get(str(arguments.dtype), 1)


def _nest_regions(events: np.ndarray, names: Names) -> None:
    """Give each region the path around it and its own."""
    chosen = np.flatnonzero(events["kind"] == Kind.REGION)
    chosen = chosen[np.lexsort((-events["end_ns"][chosen], events["start_ns"][chosen]))]
    stacks: dict[int, list[tuple[int, int]]] = {}  # by thread: the end and the path of each open region
    outer, own = [], []
    for thread, name, start_ns, end_ns in events.take(chosen)[
        ["thread", "name", "start_ns", "end_ns"]
    ].tolist():
        stack = stacks.setdefault(thread, [])
        while stack and stack[-1][0] <= start_ns:
            stack.pop()
        outer.append(stack[-1][1] if stack else 0)
        own.append(names.path(outer[-1], names.texts[name]))
        stack.append((end_ns, own[-1]))
    events["region"][chosen], events["link"][chosen] = outer, own
