"""The table of `benchmarks.interfaces`. `interfaces_calls` and `interfaces_tools` fill it."""

import math
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    """`make(size)` prepares inputs, and returns the call to time, or that call and its peer's."""

    part: str
    name: str
    make: Callable
    sizes: tuple[int, ...] = (1,)
    unit: str = ""
    target_s: float = math.nan
    peer: str = ""
    faster: float = math.nan  # than the peer, by target
    warm: bool = False  # whether each size has a first call that is not timed; the smallest always has


CASES: list[Case] = []


def add(part: str, makers: dict[str, Callable], *sizes: int, **fields) -> None:
    """Cases that share their sizes and targets. After the small and the large size comes ten times that."""
    sizes = (*sizes, 10 * sizes[-1]) if sizes else (1,)
    CASES.extend(Case(part, name, make, sizes, **fields) for name, make in makers.items())
