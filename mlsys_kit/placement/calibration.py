"""Fit costs that were timed one by one to whole steps, really run.

An op timed alone has the caches to itself, and a transfer timed alone never waits for Python's lock.
"""

import bisect
import math
from dataclasses import replace
from typing import Any

import numpy as np

from mlsys_kit.placement.contest import Contest
from mlsys_kit.placement.list_scheduling import heft
from mlsys_kit.placement.problem import Placement, Problem
from mlsys_kit.placement.simulator import OVERHEAD, decode, score_batch

# Capped, or the noise of a step with few transfers would all be blamed on those few.
EXTRA_OVERHEADS_MS = np.linspace(0, 0.1, 101).tolist()


def calibrated(problem: Problem) -> Problem:
    """Scales each kind's costs to a step on one device, then the links' overhead to a step on several."""
    cluster, contest = problem.cluster, Contest(problem, math.inf, math.inf, seed=0)
    probes: dict[str | None, np.ndarray] = {
        device.kind: np.full(len(problem.ops), index) for index, device in enumerate(cluster.devices)
    }
    contest.enter("heft", heft)
    if len(set(mixed := contest.ranking()[0].where)) > 1:
        probes[None] = mixed
    probes = {key: where for key, where in probes.items() if 0 < _step_ms(problem, where) < math.inf}
    placements = [Placement(decode(problem, where), math.nan) for where in probes.values()]
    times_ms = zip(probes, problem.stopwatch.times_ms(placements), strict=True)
    measured_ms = {key: time_ms for key, time_ms in times_ms if time_ms < math.inf}
    scale = {kind: ms / _step_ms(problem, probes[kind]) for kind, ms in measured_ms.items() if kind}

    def scaled(cost: Any) -> Any:
        return {kind: ms and ms * scale.get(kind, 1.0) for kind, ms in cost.items()}

    ops = (
        replace(o, forward_ms=scaled(o.forward_ms), backward_ms=scaled(o.backward_ms)) for o in problem.ops
    )
    problem = replace(problem, ops=tuple(ops))
    if None not in measured_ms:
        return problem
    found = bisect.bisect(EXTRA_OVERHEADS_MS, measured_ms[None], 1, key=lambda x: _step_ms(problem, mixed, x))
    extra_ms = EXTRA_OVERHEADS_MS[found - 1]
    links = {
        source: {
            target: replace(link, overhead_ms=link.overhead_ms + extra_ms) for target, link in row.items()
        }
        for source, row in cluster.links.items()
    }
    return replace(problem, cluster=replace(cluster, links=links))


def _step_ms(problem: Problem, where: np.ndarray, extra_overhead_ms: float = 0.0) -> float:
    """Infinite if it does not fit."""
    link = problem.tables.link.copy()
    link[..., OVERHEAD] += extra_overhead_ms
    (cost_ms,), (shortfall,), _ = score_batch(problem.tables._replace(link=link), where[None])
    return math.inf if shortfall else float(cost_ms)
