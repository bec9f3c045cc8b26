"""The value profiler: which launch values have become determined."""

from collections import Counter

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
        self.changing: tuple[bool, ...] = ()
        self._recent: list[Key] = []
        self._counts: Counter[Guard] = Counter()

    def masked(self, key: Key) -> Guard:
        return tuple([None if changes else value for value, changes in zip(key, self.changing, strict=False)])

    def observe(self, key: Key) -> None:
        self._recent.append(key)
        if len(self._recent) >= WINDOW:
            changing = tuple(len(set(column)) > WINDOW // 4 for column in zip(*self._recent, strict=True))
            self.changing, self._recent = changing if any(changing) else (), []

    def is_determined(self, guard: Guard) -> bool:
        """Count one more launch with these values."""
        if len(self._counts) >= MAX_REMEMBERED:
            self._counts.clear()
        count = self._counts[guard] = self._counts.get(guard, 0) + 1
        return count >= DETERMINED_AFTER
