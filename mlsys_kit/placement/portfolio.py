"""`search`: one method, or all that the budget allows."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from numba.core.event import install_listener
from tqdm import tqdm

from mlsys_kit.placement import baselines, learning, list_scheduling
from mlsys_kit.placement.annealing import anneal
from mlsys_kit.placement.contest import Contest, Entry
from mlsys_kit.placement.contiguous import contiguous
from mlsys_kit.placement.problem import Placement, Problem, Trial
from mlsys_kit.placement.simulator import DoesNotFit, decode, score_batch, shortfalls

METHODS: dict[str, Callable[[Contest], None]] = {
    "single": baselines.single,
    "expert": baselines.expert,
    "fill": baselines.fill,
    "equal": baselines.equal_work,
    "contiguous": contiguous,
    "metis": baselines.metis,
    "heft": list_scheduling.heft,
    "etf": list_scheduling.etf,
    "random": baselines.random,
    "anneal": anneal,
    "rl": learning.learn,
    "rl-plain": functools.partial(learning.learn, recipe=learning.PLAIN),
    "rl-untrained": functools.partial(learning.learn, recipe=learning.UNTRAINED),
    "rl-regrouping": functools.partial(learning.learn, recipe=learning.REGROUPING),
}
QUICK_METHODS = ("single", "expert", "fill", "equal", "contiguous", "metis", "heft", "etf")
ALL_CORES = "all cores"  # the core groups joined into one device: how torch runs a model by itself
DEFAULT_SECONDS = 10.0
FINALISTS = 3
HOPELESS = 1.25  # times the favourite's simulated cost: not worth timing
FEWEST_REPEATS, MOST_REPEATS = 3, 9
BUILD_S_PER_OP = 2e-4  # roughly what it takes to cut a graph into programs
CLEAR_WIN = 0.97  # a smaller gain over one device may be noise
REPORT_EVERY_S = 0.25

Progress = Callable[[float, Placement | None], object]


def search(
    problem: Problem,
    method: str | learning.Recipe = "auto",
    *,
    seconds: float | None = None,
    evaluations: int | None = None,
    seed: int = 0,
    reward: Literal["simulated", "measured"] = "simulated",
    progress: Progress | bool = True,
) -> Placement:
    """The best placement that a method finds. An interrupt ends the search and returns the best so far.

    It stops after `seconds` (by default 10) or `evaluations`; with only the latter, a seed repeats exactly.
    `reward="measured"` really runs each placement. `progress(fraction, best)` replaces the progress bar.
    """
    methods = METHODS
    if isinstance(method, learning.Recipe):
        methods, method = {"rl": functools.partial(learning.learn, recipe=method)}, "rl"
    if method != "auto" and method not in methods:
        raise ValueError(f"Unknown method {method!r}. There are: auto, {', '.join(METHODS)}.")
    if seconds is None:
        seconds = DEFAULT_SECONDS if evaluations is None else math.inf
    limit = math.inf if evaluations is None else evaluations
    if not (seconds > 0 and limit > 0) or min(seconds, limit) == math.inf:
        raise ValueError(
            f"A budget is positive and finite, not seconds={seconds}, evaluations={evaluations}."
        )
    can_time = problem.is_real and problem.objective == "step"
    if reward not in ("simulated", "measured"):
        raise ValueError(f"The reward is 'simulated' or 'measured', not {reward!r}.")
    if reward == "measured" and (not can_time or method in ("auto", "anneal")):
        raise ValueError(
            "A measured reward needs a model captured on this machine's devices, the objective 'step', and a "
            "method other than auto and anneal, which try far too many placements."
        )
    contest = Contest(problem, seconds, limit, seed, reward == "measured")
    _refuse_the_impossible(contest)
    measured_ms: dict[str, float] = {}
    layout = "{desc} {percentage:3.0f}%|{bar}|"
    with (
        tqdm(total=1.0, bar_format=layout, delay=1, leave=False, disable=progress is not True) as bar,
        install_listener("numba:compiler_lock", contest.compiling),
    ):
        contest.on_score = _reporter(contest, progress, bar)
        try:
            if method == "auto":
                _auto(contest, can_time)
            else:
                contest.enter(method, methods[method])
            if contest.measured or (method == "auto" and can_time):
                measured_ms = _time_finalists(contest, seconds)
        except KeyboardInterrupt:
            if not contest.entries:
                raise
    if (best := _result(contest, measured_ms)) is None:
        closest = contest.ranking()[0]
        why = shortfalls(problem, closest.where) or "some op cannot run where it was put"
        raise DoesNotFit(f"{method} found no placement that fits. In the closest, {why}.")
    return best


def _auto(contest: Contest, can_time: bool) -> None:
    """The quick methods, then annealing from the best of them, which gains more per second than learning."""
    for method in QUICK_METHODS:
        in_time = contest.spent < 0.7 or not contest.entries or contest.ranking()[0].shortfall_bytes
        if in_time and (method != "expert" or contest.problem.expert):
            contest.enter(method, METHODS[method])
    reserved_s = 0.0
    if can_time:
        building_s = len(contest.tables.listed) * BUILD_S_PER_OP
        reserved_s = (FINALISTS + 2) * (building_s + (MOST_REPEATS + 1) * contest.ranking()[0].cost_ms / 1e3)
    contest.seconds = max(contest.seconds * 0.98 - reserved_s, contest.seconds / 3)
    contest.enter("anneal", anneal)


def _time_finalists(contest: Contest, seconds: float) -> dict[str, float]:
    """The favourites and the best single device, by the clock. The best of many noisy times is timed anew."""
    distinct: dict[bytes, Entry] = {}
    ranking = contest.ranking()
    for entry in ranking:
        has_a_chance = len(distinct) < FINALISTS and entry.cost_ms <= HOPELESS * ranking[0].cost_ms
        if not entry.shortfall_bytes and (has_a_chance or entry.method == "single"):
            distinct.setdefault(entry.where.tobytes(), entry)
    finalists = list(distinct.values())
    single, kinds = contest.entries.get("single"), [device.kind for device in contest.problem.cluster.devices]
    if single and not single.shortfall_bytes and kinds[single.where[0]] == "cpu" and kinds.count("cpu") > 1:
        contest.entries[ALL_CORES] = single._replace(method=ALL_CORES)
        finalists.append(contest.entries[ALL_CORES])
    placements = [_placement(contest.problem, entry) for entry in finalists]
    left_s = seconds - contest.elapsed_s - len(finalists) * len(contest.tables.listed) * BUILD_S_PER_OP
    rounds = left_s / (sum(entry.cost_ms for entry in finalists) / 1e3 + 1e-9) - 1  # one is to warm up
    repeats = int(min(max(rounds, FEWEST_REPEATS), MOST_REPEATS))
    times_ms = contest.problem.stopwatch.times_ms(placements, repeats) if placements else []
    return {entry.method: time_ms for entry, time_ms in zip(finalists, times_ms, strict=True)}


def _placement(problem: Problem, entry: Entry) -> Placement:
    among = (problem.cluster.names[entry.where[0]],) if entry.method == ALL_CORES else problem.cluster.names
    return Placement(decode(problem, entry.where), entry.cost_ms, entry.method, among)


def _result(contest: Contest, measured_ms: dict[str, float]) -> Placement | None:
    problem, winner = contest.problem, contest.ranking()[0]
    if winner.shortfall_bytes:
        return None
    if measured_ms:
        winner = contest.entries[
            min(measured_ms, key=lambda m: measured_ms[m] * (CLEAR_WIN if m in ("single", ALL_CORES) else 1))
        ]
    elif contest.measured:
        measured_ms = {winner.method: winner.cost_ms}

    def simulated_ms(entry: Entry) -> float | None:
        if entry.shortfall_bytes:
            return None
        if contest.measured:  # so the entry's cost is by the clock
            return float(score_batch(contest.tables, entry.where[None]).cost_ms[0])
        return entry.cost_ms

    ran_ms = {method: time_ms for method, time_ms in measured_ms.items() if time_ms < math.inf}
    trials = {name: Trial(name, simulated_ms(e), ran_ms.get(name)) for name, e in contest.entries.items()}
    won = trials[winner.method]
    assert won.cost_ms is not None
    best = replace(_placement(problem, winner), cost_ms=won.cost_ms, measured_ms=won.measured_ms)
    return replace(best, trials=tuple(trials.values()), history=tuple(contest.history))


def _reporter(contest: Contest, progress: Progress | bool, bar: tqdm) -> Callable[[], None]:
    due_s = 0.0

    def report() -> None:
        nonlocal due_s
        if contest.elapsed_s >= due_s:
            best, fraction = contest.ranking()[0], min(contest.spent, 1.0)
            bar.set_description_str(f"{contest.method}: best {best.cost_ms:.4g} ms", refresh=False)
            bar.update(fraction - bar.n)
            if callable(progress):
                progress(fraction, _result(contest, {}))
            due_s = contest.elapsed_s + REPORT_EVERY_S

    return report


def _refuse_the_impossible(contest: Contest) -> None:
    held, memory = contest.units.held_bytes, contest.tables.memory_bytes
    if held.max() > memory.max():
        t, ops = contest.tables, contest.units.of_op == held.argmax()
        name = contest.problem.ops[t.listed[(ops * (1 + t.resident_bytes + t.saved_bytes)).argmax()]].name
        raise DoesNotFit(
            f"{name!r} and the ops that go with it need {held.max():,.0f} bytes: "
            f"the largest device is {held.max() - memory.max():,.0f} short."
        )
    if held.sum() > memory.sum():
        raise DoesNotFit(
            f"The ops need {held.sum():,.0f} bytes: "
            f"all devices together are {held.sum() - memory.sum():,.0f} short."
        )
