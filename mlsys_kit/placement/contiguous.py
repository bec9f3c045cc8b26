"""The best split into pipeline stages, by dynamic programming (Tarnawski et al., NeurIPS 2020).

A prefix is a set of units that holds the producers of all its members, and a stage is the difference of two
prefixes. The least load with which some devices can run a prefix is

    best[prefix, devices] = min over shorter and last of
        max(best[shorter, devices - last], load(prefix - shorter, on last))

A wide graph has too many prefixes. Then only those of the running order are used, and the split is not exact.
"""

import math

import numpy as np

from mlsys_kit.placement.contest import Contest
from mlsys_kit.placement.simulator import compiled
from mlsys_kit.placement.tables import flatten
from mlsys_kit.placement.units import Units, merged, neighbours, net_change

MAX_PREFIXES = 5000
MAX_CUT_POINTS = 1500
MAX_DEVICE_SETS = 256

Lattice = list[list[tuple[int, int]]]
"""For each prefix, its (unit, prefix without that unit). The empty one is first, the whole graph last."""


def contiguous(contest: Contest) -> None:
    t, units = contest.tables, contest.units
    count = len(units.work_ms)
    blocks = merged(t, units.of_op.astype(np.int64) * min(count, MAX_CUT_POINTS) // count)
    chain: Lattice = [[], *([(block, block)] for block in range(len(blocks.work_ms)))]
    bound_ms = _solve(contest, blocks, chain, math.inf)
    if lattice := _all_prefixes(count, neighbours(t, units)):
        _solve(contest, units, lattice, bound_ms * (1 + 1e-9))  # the chain's answer prunes this search


def _all_prefixes(count: int, edges: np.ndarray) -> Lattice | None:
    if count >= MAX_PREFIXES:
        return None
    needs, feeds = [0] * count, [set[int]() for _ in range(count)]  # a set of units is an integer's bits
    for earlier, later, _ in edges.tolist():
        needs[later] |= 1 << earlier
        feeds[earlier].add(later)
    queue, number = [(0, {unit for unit in range(count) if not needs[unit]})], {0: 0}
    lattice: Lattice = [[]]
    for index, (prefix, ready) in enumerate(queue):
        for unit in ready:
            longer = prefix | 1 << unit
            if longer not in number:
                if len(queue) == MAX_PREFIXES:
                    return None
                number[longer] = len(queue)
                queue.append((longer, ready - {unit} | {u for u in feeds[unit] if not needs[u] & ~longer}))
                lattice.append([])
            lattice[number[longer]].append((unit, index))
    return lattice


def _solve(contest: Contest, units: Units, lattice: Lattice, bound_ms: float) -> float:
    """Scores the best split whose stages are within the bound, and returns its load."""
    memory_bytes = contest.tables.memory_bytes
    alike: dict[tuple[bytes, bytes, float], list[int]] = {}
    for d, memory in enumerate(memory_bytes):
        alike.setdefault((units.work_ms[:, d].tobytes(), units.net_ms[:, d].tobytes(), memory), []).append(d)
    pools = list(alike.values())
    # Equal devices are interchangeable, so a set of devices is a count for each pool. fewer[set, pool] is
    # the set with one less from that pool, or -1.
    shape = [len(pool) + 1 for pool in pools]
    if math.prod(shape) <= MAX_DEVICE_SETS:
        sets = list(np.ndindex(*shape))
    else:  # too many kinds of device to try them in every order
        ends = np.cumsum([len(pool) for pool in pools])
        sets = [tuple(np.clip(n - ends + shape - 1, 0, np.subtract(shape, 1))) for n in range(ends[-1] + 1)]
    number = {counts: index for index, counts in enumerate(sets)}
    fewer = np.array(
        [[number.get((*s[:p], s[p] - 1, *s[p + 1 :]), -1) for p in range(len(pools))] for s in sets]
    )

    steps_at, removed = flatten([[unit for unit, _ in steps] for steps in lattice])
    _, shorter = flatten([[prefix for _, prefix in steps] for steps in lattice])
    best = np.full((len(lattice), len(sets)), math.inf)
    best[0] = 0
    choice = np.zeros((*best.shape, 2), np.int32)
    examples = np.array([pool[0] for pool in pools])
    _fill_table(units, steps_at, removed, shorter, examples, memory_bytes, fewer, bound_ms, best, choice)

    device_set = int(best[-1].argmin())
    load_ms, prefix, devices = best[-1, device_set], len(lattice) - 1, np.zeros(len(units.work_ms), np.int32)
    while prefix and load_ms < math.inf:
        start, pool = choice[prefix, device_set]
        device_set = fewer[device_set, pool]
        inner = prefix
        while inner:  # all of the prefix goes to this device; earlier stages then take their part back
            unit, inner = lattice[inner][0]
            devices[unit] = pools[pool][sets[device_set][pool]]
        prefix = start
    contest.score(devices[units.of_op][None])
    return float(load_ms)


@compiled
def _fill_table(
    units: Units,
    steps_at: np.ndarray,
    removed: np.ndarray,
    shorter: np.ndarray,
    examples: np.ndarray,
    memory_bytes: np.ndarray,
    fewer: np.ndarray,
    bound_ms: float,
    best: np.ndarray,
    choice: np.ndarray,
) -> None:
    """From each prefix, walk depth first through the shorter ones, growing the last stage unit by unit."""
    depths = len(units.work_ms) + 1
    inside, seen = np.zeros(len(units.net_ms), np.int32), np.zeros(len(best), np.int32)
    path, next_step = np.zeros(depths, np.int32), np.zeros(depths, np.int32)
    work_ms, ports_ms, held = np.zeros(depths), np.zeros(depths), np.zeros(depths)

    def count(unit: int, step: int, device: int) -> float:
        change_ms = 0.0
        for k in range(units.nets_at[unit], units.nets_at[unit + 1]):
            net = units.nets[k]
            size = units.pins_at[net + 1] - units.pins_at[net]
            change_ms += net_change(inside[net], step, size) * units.net_ms[net, device]
            inside[net] += step
        return change_ms

    for prefix in range(1, len(best)):
        for pool in range(len(examples)):
            device, walk = examples[pool], prefix * len(examples) + pool
            depth, path[0], next_step[0] = 0, prefix, steps_at[prefix]
            while depth >= 0:
                step = next_step[depth]
                if step == steps_at[path[depth] + 1]:
                    depth -= 1
                    if depth >= 0:
                        count(removed[next_step[depth] - 1], -1, device)
                    continue
                next_step[depth] += 1
                unit, start = removed[step], shorter[step]
                if seen[start] == walk:
                    continue
                seen[start] = walk
                work_ms[depth + 1] = work_ms[depth] + units.work_ms[unit, device]
                held[depth + 1] = held[depth] + units.held_bytes[unit]
                if work_ms[depth + 1] > bound_ms or held[depth + 1] > memory_bytes[device]:
                    continue
                ports_ms[depth + 1] = ports_ms[depth] + count(unit, 1, device)
                depth += 1
                path[depth], next_step[depth] = start, steps_at[start]
                for device_set in range(len(fewer)):
                    if fewer[device_set, pool] >= 0:
                        load_ms = max(best[start, fewer[device_set, pool]], work_ms[depth] + ports_ms[depth])
                        if load_ms < best[prefix, device_set]:
                            best[prefix, device_set] = load_ms
                            choice[prefix, device_set, 0], choice[prefix, device_set, 1] = start, pool
