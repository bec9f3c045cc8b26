"""One pass over events in order of time, which fills the table and the totals, and then forgets the events.

Every total is a sum of durations, or the length of a union of intervals. In order of start, a union needs one
number of memory: how far it has reached. Overlaps follow from unions, as |A and B| = |A| + |B| - |A or B|.
"""

import copy
from collections import Counter
from numbers import Integral

import msgspec
import numpy as np

from mlsys_kit.monitor.events import (
    AHEAD,
    FIRST_BATCH,
    NONE,
    Kind,
    Names,
    Queue,
    blank,
    in_order,
    joined,
    of_kind,
)
from mlsys_kit.monitor.table import Table

TIMELINE_EVENTS = 200_000
HANDOVER_NS = 1_500_000  # about what it takes to fetch inputs and labels that a worker has ready
TINY_KERNEL_NS = 10_000  # about what one launch costs the host
QUEUED_GAP_NS = 2_000  # a device leaves about this much between kernels that are already queued
EMPTY_KERNEL_NS = 2_000  # the part of a kernel's time that is not its work, and that fusing removes
PINNED_SPEEDUP = 2  # roughly, since a pageable copy first passes through the driver's own pinned buffer
LAUNCH_GAP_NS = 200_000  # a longer gap between two kernels is other work of the host, which fusing leaves


class Totals(msgspec.Struct):
    wall_ns: int = 0
    gpu_span_ns: int = 0  # from the first start on the device to the last end
    gpu_busy_ns: int = 0
    gpu_compute_ns: int = 0
    gpu_comm_ns: int = 0
    gpu_copy_ns: int = 0
    comm_overlap_ns: int = 0  # compute and NCCL at once
    copy_overlap_ns: int = 0  # compute and a copy at once
    sync_wait_ns: int = 0
    host_idle_ns: int = 0
    input_wait_ns: int = 0
    host_comm_ns: int = 0
    # What each fault costs; see `advice`.
    missed_overlap_ns: int = 0
    pageable_copies_ns: int = 0
    tiny_kernels_ns: int = 0
    slow_input_ns: int = 0
    records: int = 0  # collected, or read from a trace
    # Records that the figures above lack, in whole or in part.
    dropped: int = 0
    untimed: int = 0
    late: int = 0


def timeline_limit(timeline: int) -> int:
    if not isinstance(timeline, Integral) or timeline < 0:
        raise ValueError(f"timeline must be True, False or a whole number of events, not {timeline!r}")
    return TIMELINE_EVENTS if timeline is True else timeline


class Sweep:
    """Device records come out of order, so the newest `window` events wait for any that precede them."""

    def __init__(self, names: Names, rows: int, timeline: int = 0, window: int = 0) -> None:
        self.names, self.table, self.window = names, Table(names, rows), window
        self.timeline, self.waiting, self.launches = Queue(timeline), Queue(), blank()
        self.sums: Counter[str] = Counter()
        self.reach_ns: dict[str, int] = {}
        self.last_start_ns = 0  # of work on the device
        self.after_tiny = False
        self.leads_ns: Counter[str] = Counter()

    def add(self, events: np.ndarray) -> None:
        timed = (events["start_ns"] > 0) & (events["end_ns"] >= events["start_ns"])
        self.sums["records"] += len(events)
        self.sums["untimed"] += len(events) - int(timed.sum())
        events = events if timed.all() else events.compress(timed)
        if len(self.waiting) + len(events) > 2 * self.window:
            self._fold(events, self.window)
        else:
            self.waiting.add(events)

    def finished(self, last: np.ndarray) -> "Sweep":
        """A copy that has also seen the events `last`, and has nothing left waiting. This sweep can go on."""
        twin = copy.copy(self)
        twin.table, twin.sums, twin.reach_ns = self.table.copy(), self.sums.copy(), self.reach_ns.copy()
        twin.leads_ns, twin.timeline = self.leads_ns.copy(), copy.deepcopy(self.timeline)
        if len(self.waiting) + len(last):
            twin._fold(last, 0)
        return twin

    def totals(self, wall_ns: int) -> Totals:
        sums = self.sums
        # The last wait for input may be followed by no device work that would end its gap.
        tail_ns = max(self.reach_ns.get("input", 0) - self.reach_ns.get("work or marks", 0), 0)
        pageable_ns = sums["compute or pageable"] - sums["compute"]
        return Totals(
            wall_ns=wall_ns,
            gpu_span_ns=sums["busy"] + sums["gaps"],
            gpu_busy_ns=sums["busy"],
            gpu_compute_ns=sums["compute"],
            gpu_comm_ns=sums["comm"],
            gpu_copy_ns=sums["copy"],
            comm_overlap_ns=sums["compute"] + sums["comm"] - sums["compute or comm"],
            copy_overlap_ns=sums["compute"] + sums["copy"] - sums["compute or copy"],
            sync_wait_ns=sums["sync"],
            host_idle_ns=sums["idle"],
            input_wait_ns=sums["input"],
            host_comm_ns=sums["host comm"],
            missed_overlap_ns=sums["syncs"],
            # Pinned, the copies would be shorter, and would hide behind what compute there is.
            pageable_copies_ns=pageable_ns - max(pageable_ns // PINNED_SPEEDUP - sums["compute"], 0),
            tiny_kernels_ns=sums["tiny"],
            slow_input_ns=sums["loading"] + min(self.leads_ns["loading"], tail_ns),
            records=sums["records"],
            dropped=sums["dropped"],
            untimed=sums["untimed"],
            late=sums["late"],
        )

    def _fold(self, new: np.ndarray, keep: int) -> None:
        events = in_order(joined(self.waiting.view(), new))
        due, kept = np.split(events, [len(events) - keep])
        self.waiting = Queue()
        self.waiting.add(kept)
        if self.window or (due["kind"] >= Kind.KERNEL).any():
            launches = joined(self.launches, of_kind(due, Kind.API))
            due = joined(due, self._link(due, joined(launches, of_kind(kept, Kind.API))))
            self.launches = launches[max(len(launches) - self.window, 0) :].copy()
        self.table.add(due)
        self.timeline.add(due)
        rest = due.compress((due["kind"] > Kind.OP) & (due["kind"] != Kind.API))
        if len(rest):
            self._measure(in_order(rest))

    def _link(self, events: np.ndarray, launches: np.ndarray) -> np.ndarray:
        """Book device work to the call that launched it, and return the host-idle events that this shows."""
        if not len(launches):
            return blank()
        work = np.flatnonzero((events["kind"] >= Kind.KERNEL) & (events["link"] != 0))
        order = np.argsort(launches["link"], kind="stable")
        at = np.searchsorted(launches["link"][order], events["link"][work]).clip(max=len(order) - 1)
        calls = launches.take(order[at])
        found = calls["link"] == events["link"][work]
        work, calls = work[found], calls.compress(found)
        for field in ("region", "site", "thread"):
            events[field][work] = calls[field]

        to_host = self.names.contain(events["name"][work], "DtoH")
        to_host &= self.names.contain(calls["name"], "Memcpy")
        idle = calls.compress(to_host)
        idle["end_ns"] = events["start_ns"][work[to_host]].clip(idle["start_ns"], idle["end_ns"])
        idle["kind"], idle["stream"] = Kind.IDLE, NONE
        if len(idle):
            idle["name"] = self.names["host idle"]
        return idle

    def _measure(self, events: np.ndarray) -> None:
        kind = events["kind"]
        device, compute, copies = kind >= Kind.KERNEL, kind == Kind.KERNEL, kind == Kind.COPY
        comm, loading = kind == Kind.NCCL, kind == Kind.INPUT
        sync, idle = kind == Kind.SYNC, kind == Kind.IDLE
        for name, chosen in {"sync": sync, "idle": idle}.items():
            self.sums[name] += int((events["end_ns"] - events["start_ns"])[chosen].sum())
        unions = {
            "compute": compute,
            "comm": comm,
            "copy": copies,
            "compute or comm": compute | comm,
            "compute or copy": compute | copies,
            "compute or pageable": compute | (copies & self.names.contain(events["name"], "Pageable")),
            "input": loading,
            "host comm": (kind == Kind.COMM) | (kind == Kind.SEND),
        }
        for name, chosen in unions.items():
            self._unite(name, events["start_ns"][chosen], events["end_ns"][chosen])

        work = events.compress(device)
        gaps_ns, added_ns = self._unite("busy", work["start_ns"], work["end_ns"])
        self.sums["gaps"] += int(gaps_ns.sum())
        self.sums["late"] += int((work["start_ns"] < self.last_start_ns).sum())
        self.last_start_ns = work["start_ns"].max(initial=self.last_start_ns)
        self._count_tiny(work, gaps_ns, added_ns)
        self._replay(events.compress(device | sync | idle | loading))

    def _unite(self, name: str, starts_ns: np.ndarray, ends_ns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Extend a union. For each interval: the gap before it, and the length that it adds."""
        if not len(starts_ns):
            return starts_ns, ends_ns
        reach_ns = np.maximum.accumulate(np.append(self.reach_ns.get(name, starts_ns[0]), ends_ns))
        self.reach_ns[name], before_ns = int(reach_ns[-1]), reach_ns[:-1]
        added_ns = (ends_ns - np.maximum(starts_ns, before_ns)).clip(min=0)
        self.sums[name] += int(added_ns.sum())
        return (starts_ns - before_ns).clip(min=0), added_ns

    def _count_tiny(self, work: np.ndarray, gaps_ns: np.ndarray, added_ns: np.ndarray) -> None:
        """Fusing a tiny kernel into a tiny one just before it removes its start-up, and the gap between."""
        tiny = (work["kind"] == Kind.KERNEL) & (work["end_ns"] - work["start_ns"] < TINY_KERNEL_NS)
        tiny = np.append(self.after_tiny, tiny)
        self.after_tiny = bool(tiny[-1])
        costs_ns = gaps_ns + added_ns.clip(max=EMPTY_KERNEL_NS)
        self.sums["tiny"] += int(costs_ns[tiny[1:] & tiny[:-1] & (gaps_ns < LAUNCH_GAP_NS)].sum())

    def _replay(self, events: np.ndarray) -> None:
        """What the run would gain without its syncs, and without its waits for input.

        The start of each wait is marked on the device's timeline, so that a gap lies before it or after it.
        """
        device, loading = events["kind"] >= Kind.KERNEL, events["kind"] == Kind.INPUT
        starts_ns, lengths_ns = events["start_ns"], events["end_ns"] - events["start_ns"]
        gaps_ns, _ = self._unite("work or marks", starts_ns, starts_ns + lengths_ns * device)
        gaps_ns = (gaps_ns - QUEUED_GAP_NS * device).clip(min=0)
        syncing = ~device & ~loading
        self._spend_lead("syncs", gaps_ns, lengths_ns * syncing)
        # A loader may wrap another, so only the part of a wait that is inside no other counts.
        waits = np.flatnonzero(loading & ~self.names.contain(events["name"], AHEAD))
        gains_ns = np.zeros_like(lengths_ns)
        gains_ns[waits] = self._unite("waits", starts_ns[waits], events["end_ns"][waits])[1]
        # No number of workers has the first batch ready in advance.
        gains_ns = (gains_ns - HANDOVER_NS).clip(min=0) * ~self.names.contain(events["name"], FIRST_BATCH)
        # At a sync the device catches up, so all the lead is lost.
        gains_ns[syncing] = -(self.leads_ns["loading"] + gains_ns.sum())
        self._spend_lead("loading", gaps_ns, gains_ns)

    def _spend_lead(self, name: str, gaps_ns: np.ndarray, gains_ns: np.ndarray) -> None:
        """A host that skips a wait leads by its length, and spends that lead on the device's later gaps:

        for gap, gain in zip(gaps, gains):
            saved += min(lead, gap)
            lead = max(max(lead - gap, 0) + gain, 0)
        """
        balance_ns = np.cumsum(np.append(self.leads_ns[name], np.column_stack([-gaps_ns, gains_ns])))
        leads_ns = balance_ns - np.minimum.accumulate(balance_ns).clip(max=0)  # that loop, in closed form
        self.sums[name] += int(np.minimum(leads_ns[:-1:2], gaps_ns).sum())
        self.leads_ns[name] = int(leads_ns[-1])
