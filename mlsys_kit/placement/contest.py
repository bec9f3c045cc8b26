"""What all methods share during one search: the budget, the scoring, and each method's best so far."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba.core.event import TimingListener

from mlsys_kit.placement.problem import Moment, Placement, Problem
from mlsys_kit.placement.simulator import Scores, decode, score_batch
from mlsys_kit.placement.units import smallest_units


class Entry(NamedTuple):
    shortfall_bytes: float
    cost_ms: float
    method: str
    where: np.ndarray


class Contest:
    """A method is a function that hands placements to `score` until `spent` reaches 1."""

    def __init__(
        self, problem: Problem, seconds: float, evaluations: float, seed: int, measured: bool = False
    ) -> None:
        self.start_s = time.perf_counter()
        self.problem, self.tables, self.units = problem, problem.tables, smallest_units(problem.tables)
        self.seconds, self.max_evaluations, self.measured = seconds, evaluations, measured
        self.rng = np.random.default_rng(seed)
        self.method, self.evaluations = "", 0
        self.entries: dict[str, Entry] = {}
        self.history: list[Moment] = []
        self.on_score: Callable[[], None] = lambda: None
        self.compiling = TimingListener()

    @property
    def elapsed_s(self) -> float:
        """Without numba's compiling, which would use up the budget of a user's first search."""
        return time.perf_counter() - self.start_s - (self.compiling.duration if self.compiling.done else 0)

    @property
    def spent(self) -> float:
        return max(self.elapsed_s / self.seconds, self.evaluations / self.max_evaluations)

    def enter(self, method: str, run: Callable[["Contest"], None]) -> None:
        self.method = method
        run(self)

    def affordable(self, wanted: int) -> int:
        return int(max(min(wanted, self.max_evaluations - self.evaluations), 1))

    def ranking(self) -> list[Entry]:
        """Best first. Of equals, the earlier and simpler method wins."""
        return sorted(
            self.entries.values(), key=lambda e: (math.isinf(e.cost_ms), e.shortfall_bytes, e.cost_ms)
        )

    def score_units(self, batch: np.ndarray) -> Scores:
        return self.score(np.atleast_2d(batch).astype(np.int32, copy=False).take(self.units.of_op, axis=1))

    def score(self, batch: np.ndarray) -> Scores:
        """Scores `batch[placement, op]`, and keeps the best."""
        cost_ms, shortfall, soft_ms = score_batch(self.tables, batch)
        shortfall[np.isinf(cost_ms)] = math.inf
        if self.measured:
            for row in np.flatnonzero(shortfall == 0):
                drawn = Placement(
                    decode(self.problem, batch[row]), math.nan, among=self.problem.cluster.names
                )
                (cost_ms[row],) = self.problem.stopwatch.times_ms([drawn], repeats=2)
        row = np.lexsort((cost_ms, shortfall))[0]
        entry = Entry(float(shortfall[row]), float(cost_ms[row]), self.method, batch[row].astype(np.int32))
        if self.method not in self.entries or entry[:2] < self.entries[self.method][:2]:
            self.entries[self.method] = entry
        self.evaluations += len(batch)
        best, fitting = self.ranking()[0], cost_ms[shortfall == 0]
        median_ms = float(np.median(fitting)) if len(fitting) else None
        best_ms = None if best.shortfall_bytes else best.cost_ms
        self.history.append(Moment(self.elapsed_s, self.evaluations, median_ms, best_ms))
        self.on_score()
        return Scores(cost_ms, shortfall, cost_ms if self.measured else np.nan_to_num(soft_ms, nan=math.inf))
