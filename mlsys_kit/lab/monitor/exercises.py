"""Lab 4's exercises. Each is a piece of the monitor, and is checked against the monitor itself."""

import random
from collections.abc import Iterable

import numpy as np

from mlsys_kit.lab.exercise import Exercise
from mlsys_kit.monitor.events import Kind, Names, blank
from mlsys_kit.monitor.sweep import QUEUED_GAP_NS, Sweep

Interval = tuple[int, int]


def _swept(events: Iterable[tuple[Kind, str, int, int, int]]) -> Sweep:
    """Events are (kind, name, link, start, end)."""
    names, listed = Names(100), list(events)
    batch = blank(len(listed))
    batch[["kind", "name", "link", "start_ns", "end_ns"]] = [
        (kind, names[name], *rest) for kind, name, *rest in listed
    ]
    sweep = Sweep(names, rows=100)
    sweep.add(batch)
    return sweep


def _intervals(rng: random.Random, count: int) -> list[Interval]:
    return [(start, start + rng.choice([1, 2, 3, 5, 12])) for start in rng.choices(range(1, 30), k=count)]


def _table(calls: list[tuple[str, int]]) -> dict[str, tuple[int, ...]]:
    rows = _swept((Kind.API, name, 0, 1, 1 + time) for name, time in calls).table.rows()
    return {row.name: (row.count, row.total_ns, row.min_ns, row.max_ns) for row in rows}


table = Exercise(
    inputs=lambda rng: ([(rng.choice(["send", "recv", "wait"]), rng.randint(1, 9)) for _ in range(6)],),
    expected=_table,
    hints=[
        "Keep a dict from name to the four numbers, and update one entry per call.",
        "A new name starts at (1, time, time, time).",
    ],
    mistakes={
        "Your minimum starts at 0, so no call can ever lower it.": lambda calls: {
            name: (count, total, 0, high) for name, (count, total, _, high) in _table(calls).items()
        }
    },
)


def _busy(kernels: list[Interval]) -> int:
    return _swept((Kind.KERNEL, "kernel", 0, *kernel) for kernel in kernels).totals(0).gpu_busy_ns


def _forgetful(kernels: list[Interval]) -> int:
    ordered = sorted(kernels)
    reaches = [0, *(end for _, end in ordered)]
    return sum(max(end - max(start, reach), 0) for (start, end), reach in zip(ordered, reaches, strict=False))


busy_time = Exercise(
    inputs=lambda rng: (_intervals(rng, 5),),
    expected=_busy,
    hints=[
        "Sort by start. Then one number is all that you need to remember: the latest end so far.",
        "A kernel adds the part of it that lies past that end, if any does.",
    ],
    mistakes={
        "Kernels on different streams overlap, and you count the overlap twice.": lambda kernels: sum(
            end - start for start, end in kernels
        ),
        "That is the span, which includes the gaps.": lambda kernels: (
            max(end for _, end in kernels) - min(kernels)[0]
        ),
        "A short kernel inside a long one moves your latest end backwards.": _forgetful,
    },
)


def _call_and_copy(rng: random.Random) -> tuple[Interval, Interval]:
    start, copy_start = rng.randint(1, 9), rng.randint(10, 40)
    blocking = rng.random() < 0.6
    return (start, copy_start + 4 if blocking else start + 1), (copy_start, copy_start + 3)


def _host_idle(call: Interval, copy: Interval) -> int:
    return (
        _swept([(Kind.API, "cudaMemcpy", 1, *call), (Kind.COPY, "Memcpy DtoH", 1, *copy)])
        .totals(0)
        .host_idle_ns
    )


host_idle = Exercise(
    inputs=_call_and_copy,
    expected=_host_idle,
    hints=[
        "The host is idle from the start of the call until the copy begins.",
        "Unless the call has returned by then.",
    ],
    mistakes={
        "The time of the copy itself is not idle: no overlap can remove it.": lambda call, copy: (
            call[1] - call[0]
        ),
        "An asynchronous call returns before its copy starts, and the host works on.": lambda call, copy: (
            copy[0] - call[0]
        ),
    },
)


def _saving(steps: list[Interval]) -> int:
    events, now = [(Kind.KERNEL, "kernel", 0, 1, 2)], 2
    for wait, gap in steps:
        events += [(Kind.SYNC, "sync", 0, now, now + wait), (Kind.KERNEL, "kernel", 0, now, now + wait)]
        now += wait + gap + QUEUED_GAP_NS
        events.append((Kind.KERNEL, "kernel", 0, now, now))
    return _swept(events).totals(0).missed_overlap_ns


missed_overlap = Exercise(
    inputs=lambda rng: ([(rng.choice([0, 1, 4, 9]), rng.choice([0, 2, 3, 7])) for _ in range(4)],),
    expected=_saving,
    hints=[
        "Keep the host's lead. Each wait that it skips adds to the lead.",
        "A gap shrinks by the lead or by its whole length, whichever is less, and that much lead is used up.",
    ],
    mistakes={
        "Skipping a wait saves nothing unless the GPU is idle afterwards.": lambda steps: sum(
            w for w, _ in steps
        ),
        "Lead that one gap does not use is still there for the next.": lambda steps: sum(map(min, steps)),
        "A wait can fill only the gaps that come after it.": lambda steps: min(
            map(sum, zip(*steps, strict=True))
        ),
    },
)

straggler = Exercise(
    inputs=lambda rng: ([float(rng.randint(1, 20)) for _ in range(rng.choice([2, 4, 5]))],),
    expected=lambda waits: (int(np.argmin(waits)), float(np.mean(waits) - min(waits))),
    hints=[
        "All ranks finish together, so a rank that waits less must have worked more.",
        "With even work, each rank would do the mean work, and wait as little as the straggler does now.",
    ],
    mistakes={
        "The rank that waits longest is the victim.": lambda waits: (
            int(np.argmax(waits)),
            float(np.mean(waits) - min(waits)),
        ),
        "The straggler's extra work does not vanish: the others have to take it on.": lambda waits: (
            int(np.argmin(waits)),
            max(waits) - min(waits),
        ),
    },
)
