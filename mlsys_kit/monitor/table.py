"""IPM's table: one row of count, total, min and max for each signature of event, and never too many rows."""

import msgspec
import numpy as np

from mlsys_kit.monitor.events import NONE, OVERFLOW, Kind, Names

SIGNATURE = ("kind", "name", "region", "site", "thread", "device", "stream", "partner")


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
        self.entries: dict[tuple[int, ...], tuple[int, int, int, int, int]] = {}

    def add(self, events: np.ndarray) -> None:
        """Sorting brings equal signatures together, so Python runs once per signature and not per event."""
        buckets = (1 << np.frexp(events["size_bytes"])[1].astype(np.int64)) >> 1
        columns = [*(np.ascontiguousarray(events[field]) for field in SIGNATURE), buckets]
        varying = [column for column in columns if (column != column[0]).any()] or columns[:1]
        order = np.lexsort(varying)
        changes = np.any([np.diff(column[order]) != 0 for column in varying], axis=0)
        firsts = np.flatnonzero(np.append(True, changes))
        durations_ns = (events["end_ns"] - events["start_ns"])[order]
        figures = (
            np.diff(firsts, append=len(events)),
            np.add.reduceat(events["size_bytes"][order], firsts),
            *(fold.reduceat(durations_ns, firsts) for fold in (np.add, np.minimum, np.maximum)),
        )
        signatures = np.stack([column[order[firsts]] for column in columns], axis=1).tolist()
        for signature, entry in zip(signatures, np.stack(figures, axis=1).tolist(), strict=True):
            self._update(tuple(signature), *entry)

    def _update(
        self, signature: tuple[int, ...], count: int, size: int, total: int, low: int, high: int
    ) -> None:
        if signature not in self.entries and len(self.entries) >= self.limit:
            signature = (signature[0], self.names[OVERFLOW], 0, 0, NONE, NONE, NONE, NONE, 0)
        old = self.entries.get(signature, (0, 0, 0, low, high))
        self.entries[signature] = (
            old[0] + count,
            old[1] + size,
            old[2] + total,
            min(old[3], low),
            max(old[4], high),
        )

    def copy(self) -> "Table":
        twin = Table(self.names, self.limit)
        twin.entries = self.entries.copy()
        return twin

    def rows(self) -> list[Row]:
        texts, kinds = self.names.texts, [kind.name.lower() for kind in Kind]
        return [
            Row(kinds[kind], texts[name], texts[region], texts[site], *rest, *entry)
            for (kind, name, region, site, *rest), entry in self.entries.items()
        ]
