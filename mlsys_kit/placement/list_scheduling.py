"""Greedy schedulers, which place one op at a time and never look back. Both watch memory."""

import numpy as np

from mlsys_kit.placement.contest import Contest
from mlsys_kit.placement.simulator import LATENCY, MS_PER_BYTE, OVERHEAD
from mlsys_kit.placement.tables import Tables

ETF_WINDOW = 16  # ready ops compared at each turn, so that a wide graph does not take quadratic time


def heft(contest: Contest) -> None:
    """Heterogeneous Earliest Finish Time: the most urgent op goes wherever it would finish first.

    Devices keep the problem's order, not HEFT's, so that order is tried as the urgency too.
    """
    for order in (by_urgency(contest.tables), np.arange(len(contest.tables.listed))):
        schedule = _Schedule(contest)
        for op in order[~schedule.waits_for_nothing[order]].tolist():
            schedule.put(op, int((schedule.starts_ms(op) + schedule.work_ms[op]).argmin()))
        contest.score_units(schedule.device)


def etf(contest: Contest) -> None:
    """Earliest Task First: of all ready ops and all devices with room, take the pair that can start first."""
    t, schedule = contest.tables, _Schedule(contest)
    reader_of = np.repeat(np.arange(len(t.listed)), np.diff(t.inputs_at))
    waiting = np.bincount(reader_of, ~schedule.waits_for_nothing[t.source[t.inputs]], len(t.listed))
    ready = np.flatnonzero((waiting == 0) & ~schedule.waits_for_nothing).tolist()
    # Without this handicap an idle CPU would take anything.
    slower_ms = schedule.work_ms - schedule.work_ms.min(1, keepdims=True)
    while ready:
        window = ready[:ETF_WINDOW]
        starts = np.array([schedule.starts_ms(op) for op in window]) + slower_ms[window]
        index, device = divmod(int(starts.argmin()), len(t.link))
        op = ready.pop(index)
        schedule.put(op, device)
        for reader in t.readers[t.readers_at[t.outputs_at[op]] : t.readers_at[t.outputs_at[op + 1]]].tolist():
            waiting[reader] -= 1
            if not waiting[reader]:
                ready.append(reader)
    contest.score_units(schedule.device)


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


class _Schedule:
    """The ops placed so far. An op's two halves count as one task, and links never contend."""

    def __init__(self, contest: Contest) -> None:
        self.t, self.units = t, units = contest.tables, contest.units
        self.work_ms = t.forward_ms + t.backward_ms
        self.device = units.work_ms.argmin(1)
        self.is_placed = np.zeros(len(self.device), bool)
        self.clock_ms, self.room_bytes = np.zeros(len(t.link)), t.memory_bytes.copy()
        self.arrival_ms = np.zeros(t.port_ms.shape)  # [tensor, device]
        self.data_ready_ms: dict[int, np.ndarray] = {}
        # Weights and inputs are placed along with their first reader.
        self.waits_for_nothing = (np.diff(t.inputs_at) == 0) & ~self.work_ms.any(1)
        self.barred = np.where(np.isinf(units.work_ms), np.inf, 0.0)  # [unit, device]

    def starts_ms(self, op: int) -> np.ndarray:
        """When the op could start on each device: never, if it may not go there."""
        t, unit = self.t, self.units.of_op[op]
        if op not in self.data_ready_ms:
            inputs = t.inputs[t.inputs_at[op] : t.inputs_at[op + 1]]
            self.data_ready_ms[op] = self.arrival_ms[inputs].max(0, initial=0)
        starts = np.maximum(self.clock_ms, self.data_ready_ms[op]) + self.barred[unit]
        if not self.is_placed[unit]:
            starts[self.room_bytes < min(self.units.held_bytes[unit], self.room_bytes.max())] = np.inf
        return starts

    def put(self, op: int, device: int) -> None:
        units, unit = self.units, self.units.of_op[op]
        if not self.is_placed[unit]:
            self.is_placed[unit], self.device[unit] = True, device
            self.barred[unit], self.barred[unit, device] = np.inf, 0
            self.room_bytes[device] -= units.held_bytes[unit]
            for member in units.ops[units.ops_at[unit] : units.ops_at[unit + 1]]:
                if self.waits_for_nothing[member]:
                    self._publish(member, device, 0.0)
        self.clock_ms[device] = (
            max(self.clock_ms[device], self.data_ready_ms[op][device]) + self.work_ms[op, device]
        )
        self._publish(op, device, self.clock_ms[device])

    def _publish(self, op: int, device: int, end_ms: float) -> None:
        t, link = self.t, self.t.link[device]
        for tensor in range(t.outputs_at[op], t.outputs_at[op + 1]):
            one_way_ms = (
                t.size_bytes[tensor] * link[:, MS_PER_BYTE] + link[:, LATENCY] + 2 * link[:, OVERHEAD]
            )
            self.arrival_ms[tensor] = end_ms + one_way_ms * (1 + t.gradient[tensor])
