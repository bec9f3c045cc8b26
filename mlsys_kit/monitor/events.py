"""The one event format. Every collector, and the trace reader, emits arrays of `EVENT`."""

import enum
import re
import sys
import threading

import numpy as np


class Kind(enum.IntEnum):
    REGION = 0
    OP = 1  # a torch op, on the host
    INPUT = 2  # waiting for a DataLoader
    COMM = 3  # a call of MPI or torch.distributed, or the wait for one
    SEND = 4  # such a call that sends to one partner
    API = 5  # a call of the CUDA runtime or driver
    SYNC = 6  # such a call that waits for the device
    IDLE = 7  # the part of a blocking copy that waits for earlier device work
    KERNEL = 8  # this kind and those below it run on the device
    NCCL = 9
    COPY = 10
    MEMSET = 11


NONE = -1  # no stream, no partner
OVERFLOW = "(overflow)"
FIRST_BATCH = "DataLoader, first batch"
AHEAD = "DataLoader, on another thread"
LONGEST_PATH = 1000  # characters; deeper regions are booked to the one around them

EVENT = np.dtype(
    [
        ("kind", "<i4"),
        ("name", "<i4"),  # the three texts are numbers given out by `Names`
        ("region", "<i4"),  # the path of the regions around the event, such as "step/forward"
        ("site", "<i4"),  # the user's line or op
        ("thread", "<i4"),
        ("device", "<i4"),
        ("stream", "<i4"),
        ("partner", "<i4"),
        ("size_bytes", "<i8"),
        ("link", "<i8"),  # ties device work to the call that launched it; for a region, its own path
        ("start_ns", "<i8"),
        ("end_ns", "<i8"),
    ]
)

_SYNC_CALL = re.compile(r"(cuda|hip|cu)(Device|Stream|Event|Ctx|Thread)Synchronize")


def api_kind(name: str) -> Kind:
    return Kind.SYNC if _SYNC_CALL.match(name) else Kind.API


def kernel_kind(name: str) -> Kind:
    return Kind.NCCL if "nccl" in name.lower() else Kind.KERNEL


def blank(count: int = 0) -> np.ndarray:
    events = np.zeros(count, EVENT)
    events["device"] = events["stream"] = events["partner"] = NONE
    return events


def joined(*batches: np.ndarray) -> np.ndarray:
    """May be one of `batches` itself, and not a copy."""
    if len(filled := [batch for batch in batches if len(batch)]) == 1:
        return filled[0]
    # numpy copies records field by field, but opaque bytes in one move.
    return np.concatenate([batch.view(f"V{EVENT.itemsize}") for batch in batches]).view(EVENT)


class Queue:
    """The last `limit` events. A bytearray grows at its end and drops its front without copying the rest."""

    def __init__(self, limit: int = sys.maxsize // EVENT.itemsize) -> None:
        self.limit, self.content = limit, bytearray()

    def __len__(self) -> int:
        return len(self.content) // EVENT.itemsize

    def add(self, events: np.ndarray) -> None:
        self.content += np.ascontiguousarray(events[max(len(events) - self.limit, 0) :]).view(np.uint8).data
        del self.content[: max(len(self) - self.limit, 0) * EVENT.itemsize]

    def view(self) -> np.ndarray:
        """Nothing can be added until it is let go."""
        return np.frombuffer(self.content, EVENT)


def of_kind(events: np.ndarray, *kinds: Kind) -> np.ndarray:
    return events.compress(np.bincount(kinds, minlength=len(Kind)).astype(bool)[events["kind"]])


def in_order(events: np.ndarray) -> np.ndarray:
    return events.take(np.argsort(events["start_ns"], kind="stable"))


def writable(text: str) -> str:
    """A file's name may hold bytes that are not UTF-8, and one such would keep the log from being written."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


class Names(dict[str, int]):
    """`names[text]` is a text's number, and `names.texts[number]` the text. Past `limit`, all share one."""

    def __init__(self, limit: int) -> None:
        super().__init__({"": 0, OVERFLOW: 1})
        self.texts, self.limit, self._adding = list(self), limit, threading.Lock()

    def __missing__(self, text: str) -> int:
        with self._adding:
            if text not in self and len(self) < self.limit:
                self.texts.append(writable(text))
                self[text] = len(self.texts) - 1
        return self.get(text, 1)

    def path(self, outer: int, name: str) -> int:
        if len(self.texts[outer]) > LONGEST_PATH:  # or a deep recursion would fill memory with its paths
            return outer
        return self[f"{self.texts[outer]}/{name}" if outer else name]

    def contain(self, numbers: np.ndarray, word: str) -> np.ndarray:
        found = np.bincount(numbers) > 0
        found[found] = [word in self.texts[number] for number in np.flatnonzero(found).tolist()]
        return found[numbers]


def outermost(events: np.ndarray) -> np.ndarray:
    """Those of one thread's events that lie inside no other, in order."""
    order = np.lexsort((-events["end_ns"], events["start_ns"]))
    ends_ns, keep = events["end_ns"][order], np.ones(len(events), bool)
    keep[1:] = ends_ns[1:] > np.maximum.accumulate(ends_ns)[:-1]
    return events.take(order[keep])


def book(events: np.ndarray, regions: np.ndarray, ops: np.ndarray) -> None:
    """Fill in the region and the site of the host's calls, which know only their thread and time.

    Autograd launches the backward pass from threads of its own. So a call outside its own thread's regions
    takes the region of the main thread, which is the one that spends longest in regions.
    """
    their_regions, their_ops = _by_thread(regions["thread"]), _by_thread(ops["thread"])
    lengths_ns = regions["end_ns"] - regions["start_ns"]
    main = max(their_regions.values(), key=lambda own: lengths_ns[own].sum(), default=np.arange(0))
    calls = np.flatnonzero((events["kind"] != Kind.REGION) & (events["kind"] < Kind.KERNEL))
    events["region"][calls] = _path_at(regions.take(main), events["start_ns"][calls])
    for thread, places in _by_thread(events["thread"][calls]).items():
        own = calls[places]
        times_ns = events["start_ns"][own]
        if thread in their_regions and their_regions[thread] is not main:
            path = _path_at(regions.take(their_regions[thread]), times_ns)
            events["region"][own] = np.where(path, path, events["region"][own])
        if thread in their_ops:
            outer = outermost(ops.take(their_ops[thread]))
            at = np.searchsorted(outer["start_ns"], times_ns, "right") - 1
            events["site"][own] = np.where((at >= 0) & (times_ns < outer["end_ns"][at]), outer["site"][at], 0)


def _by_thread(threads: np.ndarray) -> dict[int, np.ndarray]:
    """The places of each thread. One sort finds all, as a server may have a thread for each request."""
    order = np.argsort(threads, kind="stable")
    distinct, firsts = np.unique(threads[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, firsts)[1:], strict=True))


def _path_at(regions: np.ndarray, times_ns: np.ndarray) -> np.ndarray:
    """A region's start changes the path to its own, and its end changes the path back."""
    regions = regions.compress(regions["end_ns"] > regions["start_ns"])
    regions = regions.take(np.lexsort((-regions["end_ns"], regions["start_ns"])))
    # At one instant: ends first, from the inside out, and then starts, from the outside in.
    changes_ns = np.concatenate([regions["end_ns"][::-1], regions["start_ns"]])
    paths = np.concatenate([regions["region"][::-1], regions["link"]])
    order = np.argsort(changes_ns, kind="stable")
    return np.append(0, paths[order])[np.searchsorted(changes_ns[order], times_ns, "right")]
