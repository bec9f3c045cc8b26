"""IPM's table: one row of count, total, min and max for each signature of event, and never too many rows."""

import msgspec
import numpy as np

from mlsys_kit.monitor.events import NONE, OVERFLOW, Kind, Names

SIGNATURE = ("kind", "name", "region", "site", "thread", "device", "stream", "partner")
_MIXER = 0x5851F42D4C957F2D  # any large odd number


class Row(msgspec.Struct, array_like=True, gc=False):
    kind: str
    name: str
    region: str
    site: str
    thread: int
    device: int
    stream: int
    partner: int
    bucket_bytes: int  # sizes from this power of two up to the next
    count: int
    size_bytes: int
    total_ns: int
    min_ns: int
    max_ns: int


class Table:
    """At most `limit` rows, and one overflow row for each kind, so that no event is ever lost."""

    def __init__(self, names: Names, limit: int) -> None:
        self.names, self.limit = names, limit
        self.entries: dict[tuple[int, ...], tuple[int, ...]] = {}

    def add(self, events: np.ndarray) -> None:
        """Sorting by a hash brings equal signatures together, so Python runs per signature and not per event.

        A collision would only split a signature's run in several, which `_update` joins again.
        """
        buckets = (1 << np.frexp(events["size_bytes"])[1].astype(np.int64)) >> 1
        columns = [*(np.ascontiguousarray(events[field]) for field in SIGNATURE), buckets]
        varying = [column for column in columns if (column != column[0]).any()] or columns[:1]
        hashes = np.zeros(len(events), np.int64)
        for column in varying:
            hashes = hashes * _MIXER + column
        order = np.argsort(hashes)
        changes = np.any([np.diff(column[order]) != 0 for column in varying], axis=0)
        firsts = np.flatnonzero(np.append(True, changes))
        durations_ns = (events["end_ns"] - events["start_ns"])[order]
        figures = (
            np.diff(firsts, append=len(events)),
            np.add.reduceat(events["size_bytes"][order], firsts),
            *(fold.reduceat(durations_ns, firsts) for fold in (np.add, np.minimum, np.maximum)),
        )
        earliest = np.minimum.reduceat(order, firsts)
        turn = np.argsort(earliest)  # rows go to those that came first
        signatures = zip(*(column[earliest[turn]].tolist() for column in columns), strict=True)
        entries = zip(*(figure[turn].tolist() for figure in figures), strict=True)
        for signature, entry in zip(signatures, entries, strict=True):
            self._update(signature, entry)

    def _update(self, signature: tuple[int, ...], entry: tuple[int, ...]) -> None:
        if len(self.entries) >= self.limit and signature not in self.entries:
            signature = (signature[0], self.names[OVERFLOW], 0, 0, NONE, NONE, NONE, NONE, 0)
        if old := self.entries.get(signature):
            count, size, total, low, high = entry
            entry = old[0] + count, old[1] + size, old[2] + total, min(old[3], low), max(old[4], high)
        self.entries[signature] = entry

    def copy(self) -> "Table":
        twin = Table(self.names, self.limit)
        twin.entries = self.entries.copy()
        return twin

    def rows(self) -> list[Row]:
        texts, kinds = self.names.texts, [kind.name.lower() for kind in Kind]
        return [
            Row(kinds[key[0]], texts[key[1]], texts[key[2]], texts[key[3]], *key[4:], *entry)
            for key, entry in self.entries.items()
        ]
