"""The paper's method from end to end: rank every schedule by the model, and time only the top few."""

import functools
import math
import string
import time
from collections.abc import Callable, Iterator, Sequence

import llvmlite
import msgspec
import torch

from mlsys_kit.hardware import cache, llvm, timing
from mlsys_kit.schedule import lowering
from mlsys_kit.schedule.bench import Bench, Trial
from mlsys_kit.schedule.expressions import Read, Reduce, factors, free_indices
from mlsys_kit.schedule.kernel import Kernel
from mlsys_kit.schedule.lowering import Problem, Program, Step
from mlsys_kit.schedule.memory import allocate
from mlsys_kit.schedule.op import Op
from mlsys_kit.schedule.runner import first_pick, require_memory
from mlsys_kit.schedule.search import METHODS, in_order, search
from mlsys_kit.schedule.space import Schedule


class _Entry(msgspec.Struct):
    """What the disk cache holds. Code is built again from the schedules, so none is ever read from disk."""

    trials: list[list[Trial]]
    time_s: float | None = None
    torch_s: float | None = None
    version: int = 1


def tune(
    op: Op,
    *tensors: torch.Tensor,
    top_k: int = 8,
    method: str = "model",
    seconds: float = math.inf,
    seed: int = 0,
    against: Callable[..., object] | None = None,
    use_cache: bool = True,
) -> Kernel:
    """The fastest kernel found for these inputs, which are given in order of first appearance and only read.

    The "model" and "random" methods time `top_k` schedules of each statement; with the model, `top_k=1`
    times nothing. "genetic" and "exhaustive" run to their end. All stop in time to keep to `seconds`, once
    they have one kernel. The result is timed beside `against(*tensors)`, or beside `torch.einsum` where
    that is the same.
    """
    start_s = time.perf_counter()
    if top_k < 1 or not seconds > 0 or method not in METHODS:
        raise ValueError(
            f"top_k must be at least 1, seconds above 0, and method one of {', '.join(METHODS)}."
        )
    require_memory(op, tensors)
    inputs = [tensor.detach().resolve_neg() for tensor in tensors]
    posed = lowering.problem(op, *inputs)
    versions = llvmlite.__version__, torch.__version__
    key = repr((posed.nests, posed.device, llvm.host(), versions, top_k, method, seconds, seed))
    if (top_k, method) == (1, "model"):
        entry, stored = _Entry([[] for _ in posed.nests]), None
        steps = [first_pick(nest, posed.device) for nest in posed.nests]
    elif use_cache and (stored := cache.read("schedule", key)):
        entry = msgspec.msgpack.decode(stored, type=_Entry)
        steps = [
            Step(n, _best(t).schedule, posed.device) for n, t in zip(posed.nests, entry.trials, strict=True)
        ]
    else:
        entry, stored, steps = _Entry([]), None, []
        limit = top_k if method in ("model", "random") else None
        for step, trials in _search_each(posed, inputs, method, limit, seed, start_s + seconds):
            steps.append(step)
            entry.trials.append(trials)

    kernel = Kernel(Program(posed, tuple(steps)), entry.trials, inputs)
    searched = any(entry.trials) and not stored
    expected_s = sum(_best(trials).measured_s for trials in entry.trials if trials)
    has_time = time.perf_counter() + 10 * expected_s < start_s + seconds
    if searched and has_time and not against and (rival := _einsum(op, posed)):
        entry.time_s, entry.torch_s = _race(kernel, rival, inputs, expected_s)
    if searched and use_cache:
        cache.write("schedule", key, msgspec.msgpack.encode(entry))
    kernel.time_s, kernel.torch_s = (
        _race(kernel, against, inputs, expected_s) if against else (entry.time_s, entry.torch_s)
    )
    kernel.cached, kernel.tuning_s = bool(stored), time.perf_counter() - start_s
    return kernel


def build(op: Op, *tensors: torch.Tensor, schedules: Sequence[Schedule]) -> Kernel:
    """A kernel under schedules of your own, one for each nest, with no search. `rank` lists some to edit."""
    require_memory(op, tensors)
    inputs = [tensor.resolve_neg() for tensor in tensors]
    program = lowering.generate(op, *inputs, schedules=schedules)
    return Kernel(program, [[] for _ in program.steps], inputs)


def _best(trials: list[Trial]) -> Trial:
    return min(trials, key=lambda trial: trial.measured_s)


def _search_each(
    posed: Problem, inputs: list[torch.Tensor], method: str, limit: int | None, seed: int, deadline_s: float
) -> Iterator[tuple[Step, list[Trial]]]:
    """Nests are tuned in turn, each on what those before it wrote, and share the time that is left."""
    named = dict(zip(posed.op.inputs, inputs, strict=True))
    posed.op.check_lookups(named, {name: layout.shape for name, layout in posed.layouts.items()})
    named |= {
        name: allocate(layout, inputs[0].device)
        for name, layout in posed.layouts.items()
        if name not in named
    }
    for number, nest in enumerate(posed.nests):
        now_s = time.perf_counter()
        stop_s = now_s + (deadline_s - now_s) / (len(posed.nests) - number)
        bench, trials = Bench(nest, posed.device, named), []
        if method == "genetic":
            tried = search(nest, posed.device, bench.trial, method, seed)
        else:
            chosen = in_order(nest, posed.device, method, seed)[:limit]
            bench.compile_ahead(chosen if math.isinf(deadline_s) else ())
            tried = map(bench.trial, chosen)
        for trial in tried:
            trials.append(trial)
            out_of_time = time.perf_counter() + 1.5 * max(t.cost_s for t in trials) > stop_s
            if out_of_time and _best(trials).status == "ok":
                break
        if _best(trials).status != "ok":
            statuses = ", ".join(sorted({trial.status for trial in trials}))
            raise RuntimeError(f"Every kernel tried for {nest.output.tensor} was refused as: {statuses}.")
        if number + 1 < len(posed.nests):
            bench.runner(_best(trials).schedule)()
        yield bench.step(_best(trials).schedule), trials


def _race(
    kernel: Kernel, rival: Callable[..., object], inputs: list[torch.Tensor], expected_s: float
) -> tuple[float, float]:
    calls = {call: functools.partial(call, *inputs) for call in (kernel, rival)}
    short = expected_s < 0.005
    times = timing.compare(
        calls, inputs[0].device, warmup=expected_s < 0.1, repeats=3 if short else 1, sample_s=1e-3
    )
    return times[kernel].median_s, times[rival].median_s


def _einsum(op: Op, posed: Problem) -> Callable[..., torch.Tensor] | None:
    """Torch's own way, if the operator is a sum of a product of whole tensors."""
    statement, *others = op.statements
    value = statement.value
    reads = [*factors(value.body)] if isinstance(value, Reduce) and value.kind == "sum" else [None]
    plain = [
        read for read in reads if isinstance(read, Read) and read == Read.at(read.tensor, free_indices(read))
    ]
    if others or op.ranges or plain != reads:
        return None
    letters = dict(zip(free_indices(value) + value.indices, string.ascii_letters, strict=False))  # type: ignore[union-attr]
    *operands, result = (
        "".join(map(letters.__getitem__, i)) for i in (*map(free_indices, plain), statement.indices)
    )
    places = [op.inputs.index(read.tensor) for read in plain]
    return lambda *tensors: torch.einsum(
        f"{','.join(operands)}->{result}", *(tensors[place] for place in places)
    )
