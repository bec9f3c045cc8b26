"""PyTorch profiler traces, from 2021 on and from ROCm too, as events."""

import re
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np

from mlsys_kit.monitor.events import NONE, Kind, Names, api_kind, blank, book, kernel_kind, of_kind
from mlsys_kit.monitor.log import RankLog
from mlsys_kit.monitor.sweep import Sweep

ROWS = NAMES = 1 << 17  # more than a live run gets: the trace is in memory anyway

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


class Arguments(msgspec.Struct, gc=False):
    """Each may be a number in one trace and a string in the next."""

    correlation: Any = None
    device: Any = None
    stream: Any = None
    size: Any = msgspec.field(default=None, name="bytes")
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


def fold(records: list[Record], timeline: int, **fields: Any) -> RankLog:
    """Empties `records`, which take far more memory than their events."""
    names = Names(NAMES)
    events = _events(records, names)
    records.clear()
    sweep = Sweep(names, ROWS, timeline, window=0)
    sweep.add(events)
    timed = events["start_ns"] > 0
    wall_ns = int(events["end_ns"][timed].max() - events["start_ns"][timed].min()) if timed.any() else 0
    return RankLog.of(sweep, wall_ns, **fields)


def _events(records: list[Record], names: Names) -> np.ndarray:
    records = [record for record in records if record.ph == "X" and record.cat in _CATEGORIES]
    # A trace repeats a few hundred names and threads, so each is looked at once.
    labels: dict[tuple[str, str, int | str], int] = {}
    places = np.array([labels.setdefault((r.cat, r.name, r.tid), len(labels)) for r in records], np.intp)
    templates = blank(len(labels))
    meanings = [_meaning(category, name) for category, name, _ in labels]
    templates["kind"] = [kind for kind, _ in meanings]
    templates["name"] = [names[name] for _, name in meanings]
    templates["site"] = np.where(templates["kind"] == Kind.OP, templates["name"], 0)
    templates["thread"] = np.array([_number(thread, NONE) for _, _, thread in labels], np.int64)  # may wrap
    templates["thread"][templates["kind"] >= Kind.KERNEL] = NONE  # until the launch is found
    events = templates.take(places)
    events["start_ns"] = [int(record.ts * 1000) for record in records]
    events["end_ns"] = events["start_ns"] + np.rint(np.array([r.dur for r in records]) * 1000).astype(
        np.int64
    )

    def arguments(chosen: np.ndarray) -> list[Arguments]:
        return [records[index].args or Arguments() for index in np.flatnonzero(chosen).tolist()]

    linked, on_device = events["kind"] >= Kind.API, events["kind"] >= Kind.KERNEL
    events["link"][linked] = [_number(each.correlation, 0) for each in arguments(linked)]
    work = arguments(on_device)
    events["device"][on_device] = [_number(each.device, 0) for each in work]
    events["stream"][on_device] = np.array([_number(each.stream, 0) for each in work], np.int64)
    events["size_bytes"][on_device] = [_size_bytes(each) for each in work]

    _nest_regions(events, names)
    inside = (events["kind"] != Kind.REGION) & ~on_device
    calls = events.compress(inside)
    book(calls, of_kind(events, Kind.REGION), of_kind(events, Kind.OP))
    events["region"][inside], events["site"][inside] = calls["region"], calls["site"]
    return events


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


def _size_bytes(arguments: Arguments) -> int:
    if arguments.items is None:
        return _number(arguments.size, 0)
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
