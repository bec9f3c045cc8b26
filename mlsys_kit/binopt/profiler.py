"""The value profiler: which launch values have become determined."""

import operator
from collections import Counter
from collections.abc import Callable

Key = tuple[int, ...]
"""The bits of one launch's dimensions and scalars."""
Guard = tuple[int | None, ...]
"""A key with None for each value that may be anything."""

DETERMINED_AFTER = 3  # launches with the same values
WINDOW = 32
MAX_REMEMBERED = 1024


class ValueProfiler:
    """Sees the launches that have no variant of their own.

    Values that come back are determined, even if others come between, as when layers share a kernel. A
    value that keeps changing, such as a seed, stops any launch from coming back whole. It is found over a
    window of launches and then left out.
    """

    def __init__(self) -> None:
        self._mask: Callable[[Guard], Guard] | None = None
        self._recent: list[Key] = []
        self._counts: Counter[Guard] = Counter()

    def masked(self, key: Key) -> Guard:
        """The key without the values that keep changing; empty if none does."""
        mask = self._mask
        return mask((*key, None)) if mask else ()

    def observe(self, key: Key) -> None:
        self._recent.append(key)
        if len(self._recent) >= WINDOW:
            columns = enumerate(zip(*self._recent, strict=True))
            places = [-1 if len(set(column)) > WINDOW // 4 else place for place, column in columns]
            self._mask, self._recent = operator.itemgetter(*places) if -1 in places else None, []

    def is_determined(self, guard: Guard) -> bool:
        """Count one more launch with these values."""
        if len(self._counts) >= MAX_REMEMBERED:
            self._counts.clear()
        count = self._counts[guard] = self._counts.get(guard, 0) + 1
        return count >= DETERMINED_AFTER
