"""Simulated annealing that moves clusters of units.

Moving one op usually cuts a large tensor and is refused. So a move floods outwards from a random unit along
the tensors above a random size, and takes all that it reaches.
"""

import math
import time

import numpy as np

from mlsys_kit.placement.baselines import equal_work_split
from mlsys_kit.placement.contest import Contest
from mlsys_kit.placement.simulator import (
    Trace,
    blank_trace,
    compiled,
    excess_bytes,
    largest,
    softened,
    step_ms,
    step_shortfall_bytes,
)
from mlsys_kit.placement.tables import Tables
from mlsys_kit.placement.units import Units, net_change, unit_devices

# The first and the last temperature, as fractions of the cost.
TEMPERATURES = {"pipeline": (0.02, 3e-4), "step": (0.002, 3e-5)}
ROUNDS = 4
SLICE_S = 0.02  # between returns to Python, for progress and interrupts
OVERFLOW_PENALTY = 10.0  # overflowing by a tenth of a device's memory counts as doubling the time


def anneal(contest: Contest) -> None:
    """Improves on the best entry so far. Each round starts from the best again, and cooler than the last."""
    t, units = contest.tables, contest.units
    if not contest.entries:
        contest.score_units(equal_work_split(units))
    trace, begun = blank_trace(t), contest.spent
    penalty = OVERFLOW_PENALTY / (1 + t.memory_bytes.min())
    hottest, cold = TEMPERATURES[contest.problem.objective]
    current_round, moves = -1.0, 20
    while (spent := contest.spent) < 1 and len(t.link) > 1:
        this_round, cooled = divmod(ROUNDS * (spent - begun) / (1 - begun), 1)
        if this_round != current_round:
            current_round, device = this_round, unit_devices(units, contest.ranking()[0].where)
        hot = hottest * 0.5**this_round
        moves, best, start_s = contest.affordable(moves), device.copy(), time.perf_counter()
        seed, temperature = int(contest.rng.integers(2**31)), hot * (cold / hot) ** cooled
        sharpness = (this_round / (ROUNDS - 1)) ** 2
        _walk(t, units, trace, penalty, device, best, moves, temperature, sharpness, seed)
        contest.evaluations += moves - 1
        if contest.max_evaluations < math.inf:  # the result must not depend on the clock
            moves = int(min(contest.max_evaluations // 200 + 1, 2000))
        else:
            moves = int(moves * min(SLICE_S / (time.perf_counter() - start_s), 4)) + 1
        contest.score_units(best)


@compiled
def _below(limit: int) -> int:
    return int(np.random.random() * limit)


@compiled
def _propose(units: Units, device: np.ndarray, moved: np.ndarray, target: np.ndarray) -> int:
    """Choose a move: list its units in `moved`, set their `target`, and return how many there are."""
    (count, devices), nets = units.work_ms.shape, len(units.net_ms)
    size, first, there = 0, _below(count), _below(devices)
    for _ in range(20 * _below(2) if nets else 0):  # half of the time, look for a border to shift
        net = _below(nets)
        start, pins = units.pins_at[net], units.pins_at[net + 1] - units.pins_at[net]
        first, there = units.pins[start + _below(pins)], device[units.pins[start + _below(pins)]]
        if there != device[first]:
            break
    while target[first] < 0:
        here, head = device[first], size
        if there == here:
            there = (here + 1 + _below(devices - 1)) % devices
        limit = size + int((count / 2 + 1) ** np.random.random())
        threshold_ms = units.net_weight_ms[_below(nets)] if nets else 0.0
        moved[size], target[first], size = first, there, size + 1
        is_second = head > 0
        while head < size < limit:
            for k in range(units.nets_at[moved[head]], units.nets_at[moved[head] + 1]):
                net = units.nets[k]
                if units.net_weight_ms[net] >= threshold_ms:
                    for pin in range(units.pins_at[net], units.pins_at[net + 1]):
                        unit = units.pins[pin]
                        if size < limit and device[unit] == here and target[unit] < 0:
                            moved[size], target[unit], size = unit, there, size + 1
            head += 1
        if is_second or _below(2):
            break
        for _ in range(4 * devices):  # a second cluster leaves the target, to make room for the first
            if device[first] != there:
                first = _below(count)
        there = here if _below(2) else _below(devices)
    return size


@compiled
def _walk(
    t: Tables,
    units: Units,
    trace: Trace,
    penalty: float,
    device: np.ndarray,
    best: np.ndarray,
    moves: int,
    temperature: float,
    sharpness: float,
    seed: int,
) -> None:
    """Try `moves` moves from `device[unit]`, and leave in `best` the best placement passed on the way.

    A pipeline's walk follows the softened loads at `sharpness` 0, and the true objective at 1.
    """
    count, devices = units.work_ms.shape
    where = np.zeros(len(units.of_op), np.uint8)
    load_ms, held_bytes = np.zeros(devices), np.zeros(devices)
    inside = np.zeros((len(units.net_ms), devices), np.int32)  # how many of a net's units a device has
    moved, target = np.zeros(count, np.int32), np.zeros(count, np.int32)
    np.random.seed(seed)

    def book(unit: int, step: int) -> None:
        """Add a unit to its device's account (`step` 1) or take it off (-1)."""
        d = device[unit]
        if t.pipeline:
            load_ms[d] += step * units.work_ms[unit, d]
            held_bytes[d] += step * units.held_bytes[unit]
            for k in range(units.nets_at[unit], units.nets_at[unit + 1]):
                net = units.nets[k]
                pins = units.pins_at[net + 1] - units.pins_at[net]
                load_ms[d] += net_change(inside[net, d], step, pins) * units.net_ms[net, d]
                inside[net, d] += step
        else:
            for k in range(units.ops_at[unit], units.ops_at[unit + 1]):
                where[units.ops[k]] = d

    def swap(size: int) -> None:
        """Make the move or, the second time, undo it."""
        for k in range(size):
            unit = moved[k]
            if units.work_ms[unit, target[unit]] < np.inf:
                book(unit, -1)
                device[unit], target[unit] = target[unit], device[unit]
                book(unit, 1)

    for unit in range(count):
        target[unit] = -1
        book(unit, 1)
    energy = best_ms = least_excess = np.inf
    for move in range(moves + 1):
        size = _propose(units, device, moved, target) if move else 0  # move 0 scores the start
        swap(size)
        acceptable = energy * (1 - temperature * np.log(np.random.random()))
        if t.pipeline:
            cost_ms, excess = largest(load_ms), excess_bytes(t, held_bytes)
            proposed = sharpness * cost_ms + (1 - sharpness) * softened(load_ms)
        else:
            proposed = cost_ms = step_ms(t, where, trace)
            excess = 0.0
            if t.tight:  # memory can take as long to simulate as time, and most moves have failed by now
                excess = step_shortfall_bytes(t, where, trace) if proposed <= acceptable else np.inf
        if excess < least_excess or (excess == least_excess and cost_ms < best_ms):
            best_ms, least_excess = cost_ms, excess
            for unit in range(count):
                best[unit] = device[unit]
        proposed *= 1 + penalty * excess
        if proposed <= acceptable:
            energy = proposed
        else:
            swap(size)
        for k in range(size):
            target[moved[k]] = -1
