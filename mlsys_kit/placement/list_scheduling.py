"""Greedy schedulers, which place one op at a time and never look back. Both watch memory."""

import numpy as np

from mlsys_kit.placement.contest import Contest
from mlsys_kit.placement.simulator import LATENCY, MS_PER_BYTE, OVERHEAD, compiled
from mlsys_kit.placement.tables import Tables
from mlsys_kit.placement.units import Units

ETF_WINDOW = 16  # ready ops compared at each turn, so that a wide graph does not take quadratic time


def heft(contest: Contest) -> None:
    """Heterogeneous Earliest Finish Time: the most urgent op goes wherever it would finish first.

    Devices keep the problem's order, not HEFT's, so that order is tried as the urgency too.
    """
    t = contest.tables
    never_ready = np.full(len(t.listed), -1)  # every op is in the queue from the start
    for order in (by_urgency(t), np.arange(len(t.listed))):
        _schedule(contest, order[~_is_given(t)[order]], never_ready, 1, t.forward_ms + t.backward_ms)


def etf(contest: Contest) -> None:
    """Earliest Task First: of all ready ops and all devices with room, take the pair that can start first."""
    t = contest.tables
    reader_of = np.repeat(np.arange(len(t.listed)), np.diff(t.inputs_at))
    waiting = np.bincount(reader_of[~_is_given(t)[t.source[t.inputs]]], minlength=len(t.listed))
    work_ms = t.forward_ms + t.backward_ms
    slower_ms = work_ms - work_ms.min(1, keepdims=True)  # without this, an idle CPU would take anything
    _schedule(contest, np.flatnonzero((waiting == 0) & ~_is_given(t)), waiting, ETF_WINDOW, slower_ms)


def upward_ranks_ms(t: Tables, work_ms: np.ndarray, transfer_ms: np.ndarray) -> np.ndarray:
    """The longest path from the start of each op to the end of the graph."""
    rank, transfer = work_ms.tolist(), transfer_ms.tolist()
    outputs_at, readers_at, readers = t.outputs_at.tolist(), t.readers_at.tolist(), t.readers.tolist()
    for op in reversed(range(len(rank))):
        tails = (
            transfer[tensor] + rank[reader]
            for tensor in range(outputs_at[op], outputs_at[op + 1])
            for reader in readers[readers_at[tensor] : readers_at[tensor + 1]]
        )
        rank[op] += max(tails, default=0.0)
    return np.array(rank)


def by_urgency(t: Tables) -> np.ndarray:
    """Ops by falling upward rank, with each cost averaged over the devices."""
    link = t.link.sum((0, 1)) / max(len(t.link) * (len(t.link) - 1), 1)
    work_ms = np.ma.masked_invalid(t.forward_ms + t.backward_ms).mean(1).data
    transfer_ms = (t.size_bytes * link[MS_PER_BYTE] + link[LATENCY]) * (1 + t.gradient)
    return np.argsort(-upward_ranks_ms(t, work_ms, transfer_ms), kind="stable")


def _is_given(t: Tables) -> np.ndarray:
    """[op] Weights and inputs wait for nothing, and are placed along with their first reader."""
    return (np.diff(t.inputs_at) == 0) & ~(t.forward_ms + t.backward_ms).any(1)


def _schedule(
    contest: Contest, ready: np.ndarray, waiting: np.ndarray, window: int, added_ms: np.ndarray
) -> None:
    """Of the first `window` ready ops, place the one whose start plus `added_ms[op, device]` is least.

    An op joins the `ready` ones once it has got the number of tensors that it is `waiting` for.
    """
    t, units = contest.tables, contest.units
    queue, device = np.resize(ready, len(t.listed)), units.work_ms.argmin(1)
    _place_all(t, units, _is_given(t), queue, len(ready), waiting, window, added_ms, device)
    contest.score_units(device)


@compiled
def _place_all(
    t: Tables,
    units: Units,
    is_given: np.ndarray,
    queue: np.ndarray,
    queued: int,
    waiting: np.ndarray,
    window: int,
    added_ms: np.ndarray,
    device: np.ndarray,
) -> None:
    """Fills in `device[unit]`. An op's two halves count as one task, and links never contend."""
    link, devices = t.link, len(t.link)
    clock_ms, room_bytes, is_placed = (
        np.zeros(devices),
        t.memory_bytes.copy(),
        np.zeros(len(device), np.int32),
    )
    inputs_ms = np.zeros((len(queue), devices))  # [op, device] when the last of its inputs arrives there

    def publish(op: int, here: int, end_ms: float) -> None:
        for tensor in range(t.outputs_at[op], t.outputs_at[op + 1]):
            for there in range(devices):
                one_way_ms = (
                    t.size_bytes[tensor] * link[here, there, MS_PER_BYTE] + link[here, there, LATENCY]
                )
                one_way_ms += 2 * link[here, there, OVERHEAD]
                arrival_ms = end_ms + one_way_ms * (1 + t.gradient[tensor])
                for k in range(t.readers_at[tensor], t.readers_at[tensor + 1]):
                    inputs_ms[t.readers[k], there] = max(inputs_ms[t.readers[k], there], arrival_ms)

    head = 0
    while head < queued:
        least_ms, chosen, here, most_room = np.inf, head, 0, room_bytes[0]
        for d in range(devices):
            most_room = max(most_room, room_bytes[d])
        for place in range(head, min(head + window, queued)):
            op = queue[place]
            unit = units.of_op[op]
            for d in range(devices):
                fits = units.held_bytes[unit] <= room_bytes[d] or room_bytes[d] >= most_room
                may_go = d == device[unit] if is_placed[unit] else fits and units.work_ms[unit, d] < np.inf
                time_ms = max(clock_ms[d], inputs_ms[op, d]) + added_ms[op, d]
                if may_go and time_ms < least_ms:
                    least_ms, chosen, here = time_ms, place, d
        op = queue[chosen]
        for place in range(chosen, head, -1):  # the others keep their order
            queue[place] = queue[place - 1]
        head += 1

        unit = units.of_op[op]
        if not is_placed[unit]:
            is_placed[unit], device[unit] = True, here
            room_bytes[here] -= units.held_bytes[unit]
            for k in range(units.ops_at[unit], units.ops_at[unit + 1]):
                if is_given[units.ops[k]]:
                    publish(units.ops[k], here, 0.0)
        work_ms = t.forward_ms[op, here] + t.backward_ms[op, here]
        clock_ms[here] = max(clock_ms[here], inputs_ms[op, here]) + work_ms
        publish(op, here, clock_ms[here])
        for k in range(t.readers_at[t.outputs_at[op]], t.readers_at[t.outputs_at[op + 1]]):
            waiting[t.readers[k]] -= 1
            if waiting[t.readers[k]] == 0:
                queue[queued], queued = t.readers[k], queued + 1
