"""A simulated step in detail, and the bounds that no placement can beat."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mlsys_kit.placement.list_scheduling import upward_ranks_ms
from mlsys_kit.placement.problem import Problem
from mlsys_kit.placement.simulator import BACKWARD, FORWARD, START, blank_trace, encode, loads_ms, step_ms

if TYPE_CHECKING:
    import pandas as pd


class Bounds(NamedTuple):
    work_ms: float  # all work shared perfectly, with free transfers
    critical_path_ms: float  # the longest chain of ops; in a pipeline, the longest op


def lower_bounds(problem: Problem) -> Bounds:
    t = problem.tables
    work_ms = t.forward_ms + t.backward_ms
    shared_ms = float(work_ms.min(1).sum() / len(t.link))
    if t.pipeline:
        return Bounds(shared_ms, float(work_ms.min(1).max()))
    free, barred = np.zeros(len(t.source)), np.where(t.gradient, 0, -np.inf)
    halves = (t.forward_ms, free), (t.backward_ms, barred)
    return Bounds(shared_ms, float(sum(upward_ranks_ms(t, ms.min(1), edges).max() for ms, edges in halves)))


def loads(problem: Problem, devices: Mapping[str, str]) -> dict[str, float]:
    """Each device's milliseconds per sample as a pipeline stage."""
    return dict(
        zip(problem.cluster.names, loads_ms(problem.tables, encode(problem, devices)).tolist(), strict=True)
    )


def simulate(problem: Problem, devices: Mapping[str, str]) -> "pd.DataFrame":
    """One step: a row for each half of an op and for each transfer.

    The columns are op, activity (forward, backward or transfer), device, target (of a transfer), start_ms,
    end_ms, and critical: whether the row is on the chain of waits that ends last.
    """
    import pandas as pd

    t, where, trace = problem.tables, encode(problem, devices), blank_trace(problem.tables)
    step_ms(t, where, trace)
    names, places = problem.running_order, problem.cluster.names
    rows: list[tuple[Any, ...]] = []
    causes: list[tuple[int, ...]] = []  # for each row, the rows that it may have waited for
    latest: dict[int | tuple[int, int], int] = {}  # the last row on each device and on each link
    arriving: dict[tuple[int, int], list[int]] = {}

    def add(lane: int | tuple[int, int], waits: list[int], row: tuple[Any, ...]) -> int:
        causes.append((*waits, latest[lane]) if lane in latest else tuple(waits))
        rows.append(row)
        latest[lane] = len(rows) - 1
        return latest[lane]

    # [half, sending op]: (tensor, reading device, receiving op)
    transfers: dict[tuple[int, int], list[tuple[int, int, int]]] = {}
    for tensor, device in np.argwhere(trace.first_reader >= 0).tolist():
        source, reader = int(t.source[tensor]), int(trace.first_reader[tensor, device])
        transfers.setdefault((FORWARD, source), []).append((tensor, device, reader))
        if t.gradient[tensor]:
            transfers.setdefault((BACKWARD, reader), []).append((tensor, device, source))
    for half, activity in enumerate(["forward", "backward"][: 1 + t.training]):
        barrier = [row for lane, row in latest.items() if isinstance(lane, int)]
        starts_ms, ends_ms = trace.op_ms[half].T.tolist()  # numpy's scalars are slow one at a time
        for op in range(len(where))[:: -1 if half else 1]:
            here = int(where[op])
            waits = arriving.get((half, op), []) + barrier
            row = add(here, waits, (names[op], activity, places[here], "", starts_ms[op], ends_ms[op]))
            outgoing = transfers.get((half, op), [])
            outgoing.sort(key=lambda copy: trace.transfer_ms[half, copy[0], copy[1], START])
            for tensor, device, receiver in outgoing:
                there = int(where[receiver])
                times = trace.transfer_ms[half, tensor, device].tolist()
                if not t.link[here, there, -1]:
                    latest.pop((here, there), None)
                sent = add(
                    (here, there),
                    [row],
                    (names[t.source[tensor]], "transfer", places[here], places[there], *times),
                )
                arriving.setdefault((half, receiver), []).append(sent)

    table = pd.DataFrame(rows, columns=["op", "activity", "device", "target", "start_ms", "end_ms"])
    critical, candidates = np.zeros(len(rows), bool), tuple(range(len(rows)))
    while candidates:
        row = max(candidates, key=lambda index: (rows[index][-1], index))
        critical[row], candidates = True, causes[row]
    return table.assign(critical=critical)
