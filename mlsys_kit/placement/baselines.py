"""Placements that need no search, and the search that needs no thought."""

import numpy as np

from mlsys_kit.placement.contest import Contest
from mlsys_kit.placement.simulator import encode
from mlsys_kit.placement.units import Units, neighbours


def single(contest: Contest) -> None:
    """Everything on one device: whichever is best."""
    ops, devices = contest.tables.forward_ms.shape
    contest.score(np.arange(devices).repeat(ops).reshape(devices, ops))


def expert(contest: Contest) -> None:
    if contest.problem.expert is None:
        raise ValueError(
            "This problem has no expert's placement. `capture` and `load` take one as `expert=`."
        )
    contest.score(encode(contest.problem, contest.problem.expert)[None])


def random(contest: Contest) -> None:
    """The best of many placements, each unit on any device."""
    shape = contest.units.work_ms.shape
    while True:
        rows = contest.affordable(1 if contest.measured else max(100_000 // shape[0], 1))
        contest.score_units(contest.rng.integers(shape[1], size=(rows, shape[0])))
        if contest.spent >= 1:
            return


def equal_work(contest: Contest) -> None:
    """Consecutive units, cut so that all devices compute for equally long. Transfers are ignored."""
    contest.score_units(equal_work_split(contest.units))


def equal_work_split(units: Units) -> np.ndarray:
    work_ms = units.work_ms.min(1) + 1e-12
    middle = (work_ms.cumsum() - work_ms / 2) / work_ms.sum()
    return runnable(units, np.searchsorted(speeds(units).cumsum()[:-1], middle))


def fill(contest: Contest) -> None:
    """Fill the fastest device's memory with consecutive units, then the next device's.

    A unit too large for what is left is passed on alone. Room for activations is found by trying.
    """
    units, fastest_first = contest.units, np.argsort(-speeds(contest.units), kind="stable").tolist()
    for share in (1.0, 0.95, 0.9, 0.8, 0.65, 0.5):
        room, devices = (contest.tables.memory_bytes * share).tolist(), []
        for held in units.held_bytes.tolist():
            devices.append(next((d for d in fastest_first if held <= room[d]), fastest_first[-1]))
            room[devices[-1]] -= held
        if not contest.score_units(runnable(units, np.array(devices))).shortfall_bytes[0]:
            return


def metis(contest: Contest) -> None:
    """METIS balances work and cuts few bytes. It does not know what runs at the same time."""
    import pymetis

    units, (count, devices) = contest.units, contest.units.work_ms.shape
    a, b, tensor = neighbours(contest.tables, units).T
    pairs, pair = np.unique(np.concatenate([a * count + b, b * count + a]), return_inverse=True)
    cut_bytes = np.bincount(pair, np.tile(contest.tables.size_bytes[tensor], 2))
    share = speeds(units)
    used = np.argsort(-share, kind="stable")[: min(devices, count)]
    used = used[share[used] > 0.01 / devices]
    if len(used) == 1 or not len(pairs):
        return equal_work(contest)

    def whole(weights: np.ndarray) -> list[int]:
        return (1 + 1e6 * weights / (weights.sum() or 1)).astype(int).tolist()

    _, part = pymetis.part_graph(
        len(used),
        pymetis.CSRAdjacency(np.searchsorted(pairs // count, np.arange(count + 1)), pairs % count),
        vweights=whole(units.work_ms.min(1)),
        eweights=whole(cut_bytes),
        tpwgts=(share[used] / share[used].sum()).tolist(),
        options=pymetis.Options(seed=int(contest.rng.integers(2**31))),
    )
    contest.score_units(runnable(units, used[np.asarray(part)]))


def speeds(units: Units) -> np.ndarray:
    """Each device's share of the cluster's speed."""
    everywhere = np.isfinite(units.work_ms).all(1)
    speed = 1 / (units.work_ms[everywhere].sum(0) + 1e-12)
    return speed / speed.sum()


def runnable(units: Units, devices: np.ndarray) -> np.ndarray:
    """Units that cannot run where they were put go to their fastest device."""
    stuck = np.isinf(units.work_ms[np.arange(len(devices)), devices])
    return np.where(stuck, units.work_ms.argmin(1), devices)
