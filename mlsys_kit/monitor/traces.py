"""PyTorch profiler traces, from 2021 on and from ROCm too, as events."""

import functools
from array import array
from ctypes import c_int32
from decimal import Decimal
from itertools import compress
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from mlsys_kit.monitor.events import NONE, Kind, Names, Queue, api_kind, blank, book, kernel_kind, of_kind
from mlsys_kit.monitor.log import RankLog
from mlsys_kit.monitor.sweep import Sweep

ROWS = NAMES = 1 << 17  # more than a live run gets: a trace's events are in memory anyway
MAX_DURATION_US = 9e15  # in nanoseconds, this just fits in 64 bits
FLOAT_EXACT_US = 2**43  # up to here, which is 100 days, a float resolves nanoseconds

_CATEGORIES = {
    "user_annotation": Kind.REGION,
    **dict.fromkeys(("cpu_op", "Operator"), Kind.OP),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "Runtime"), Kind.API),
    **dict.fromkeys(("kernel", "Kernel"), Kind.KERNEL),
    **dict.fromkeys(("gpu_memcpy", "Memcpy"), Kind.COPY),
    **dict.fromkeys(("gpu_memset", "Memset"), Kind.MEMSET),
}
_ITEM_BYTES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}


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


class _QuickRecord(Record):
    ts: float = 0.0  # type: ignore[assignment]


_parse_exactly = msgspec.json.Decoder(list[Record], strict=False).decode
_parse_quickly = msgspec.json.Decoder(list[_QuickRecord], strict=False).decode


class _Labels(dict[tuple[str, str, int | str], int]):
    """A trace repeats a few hundred triples of category, name and thread, so each is looked at once."""

    def __init__(self, names: Names) -> None:
        super().__init__()
        self.names = names
        self.meanings = array("i")  # for each label: kind, name and thread

    def __missing__(self, label: tuple[str, str, int | str]) -> int:
        kind, name = _meaning(*label[:2])
        self.meanings.extend((kind, self.names[name], c_int32(_number(label[2], NONE)).value))
        return self.setdefault(label, len(self))


class Trace:
    """Takes records in any order, and keeps each as an event of 64 bytes until all have come."""

    def __init__(self) -> None:
        self.names, self.records = Names(NAMES), 0
        self._labels, self._events = _Labels(self.names), Queue()
        self._floats_will_do = True

    def parse(self, text: str) -> list[Any]:
        """Newer traces count from a recent base time, and then the slow decimals are not needed."""
        if self._floats_will_do:
            records = _parse_quickly(text)
            if max(map(attrgetter("ts"), records), default=0) < FLOAT_EXACT_US:
                return records
            self._floats_will_do = False
        return _parse_exactly(text)

    def add(self, records: list[Record]) -> None:
        self.records += len(records)
        records = [record for record in records if record.ph == "X" and record.cat in _CATEGORIES]
        events, count, known = blank(len(records)), len(records), self._labels
        labels = np.fromiter([known[each.cat, each.name, each.tid] for each in records], np.intp, count)
        meanings = np.frombuffer(self._labels.meanings, np.intc).reshape(-1, 3)[labels]
        events["kind"], events["name"], events["thread"] = meanings.T
        events["site"] = np.where(events["kind"] == Kind.OP, events["name"], 0)
        events["start_ns"] = _nanoseconds([record.ts for record in records])
        durations_us = np.fromiter([record.dur for record in records], float, count)
        if not (abs(durations_us) < MAX_DURATION_US).all():
            raise ValueError(f"a record has a duration of {abs(durations_us).max()} us")
        events["end_ns"] = events["start_ns"] + np.rint(durations_us * 1000).astype(np.int64)

        def arguments(chosen: np.ndarray) -> list[Arguments]:
            return [record.args or Arguments() for record in compress(records, chosen.tobytes())]

        linked, on_device = events["kind"] >= Kind.API, events["kind"] >= Kind.KERNEL
        events["link"][linked] = _numbers([each.correlation for each in arguments(linked)])
        work = arguments(on_device)
        events["thread"][on_device] = NONE  # it comes from the launch
        events["device"][on_device] = _numbers([each.device for each in work])
        events["stream"][on_device] = _numbers([each.stream for each in work])
        events["size_bytes"][on_device] = _numbers(
            [each.size if each.items is None else _message_bytes(each) for each in work]
        )
        self._events.add(events)

    def fold(self, timeline: int, **fields: Any) -> RankLog:
        events = self._events.view()
        _nest_regions(events, self.names)
        book(events, of_kind(events, Kind.REGION), of_kind(events, Kind.OP))
        sweep = Sweep(self.names, ROWS, timeline)
        sweep.add(events)
        sweep.sums["records"] = self.records
        timed = events["start_ns"] > 0
        wall_ns = int(events["end_ns"][timed].max() - events["start_ns"][timed].min()) if timed.any() else 0
        return RankLog.of(sweep, wall_ns, **fields)


@functools.lru_cache(maxsize=4096)  # the ranks of a job have the same names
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
    if name.startswith("ProfilerStep#"):  # an op, in 2021
        return Kind.REGION, "ProfilerStep"
    return kind, name


def _nanoseconds(times_us: list[Any]) -> np.ndarray:
    if times_us and isinstance(times_us[0], float):
        fractions, wholes = np.modf(np.array(times_us).clip(min=0))
        return wholes.astype(np.int64) * 1000 + np.rint(fractions * 1000).astype(np.int64)
    return np.array([time_us * 1000 for time_us in times_us], np.int64)


def _number(value: object, default: int) -> int:
    if isinstance(value, int):
        return value
    return int(value) if isinstance(value, str) and value.isdecimal() else default


def _numbers(values: list[Any]) -> np.ndarray:
    try:
        return np.fromiter(values, np.int64, len(values))
    except (TypeError, ValueError):
        return np.array([_number(value, 0) for value in values], np.int64)


def _message_bytes(arguments: Arguments) -> int:
    return _number(arguments.items, 0) * _ITEM_BYTES.get(str(arguments.dtype), 1)


def _nest_regions(events: np.ndarray, names: Names) -> None:
    """Give each region the path around it and its own."""
    chosen = np.flatnonzero(events["kind"] == Kind.REGION)
    chosen = chosen[np.lexsort((-events["end_ns"][chosen], events["start_ns"][chosen]))]
    stacks: dict[int, list[tuple[int, int]]] = {}  # by thread: the end and the path of each open region
    outer, own = [], []
    regions = events.take(chosen)[["thread", "name", "start_ns", "end_ns"]]
    for thread, name, start_ns, end_ns in regions.tolist():
        stack = stacks.setdefault(thread, [])
        while stack and stack[-1][0] <= start_ns:
            stack.pop()
        outer.append(stack[-1][1] if stack else 0)
        own.append(names.path(outer[-1], names.texts[name]))
        stack.append((end_ns, own[-1]))
    events["region"][chosen], events["link"][chosen] = outer, own
