"""The exercises of labs 1 and 1b."""

import functools
import operator
import random
from typing import Any

import torch

from mlsys_kit import controlflow as cf
from mlsys_kit.controlflow import tokens
from mlsys_kit.controlflow.tokens import DEAD
from mlsys_kit.lab.exercise import Answer, Exercise


def _token(rng: random.Random) -> Any:
    return rng.choice([DEAD, 0, rng.randint(1, 9), rng.randint(1, 9)])


switch = Exercise(
    inputs=lambda rng: (_token(rng), rng.choice([True, True, False, False, DEAD])),
    expected=tokens.switch,
    hints=[
        "There are three cases: an input is dead, the predicate is true, and it is false.",
        "Test with `is DEAD`, and do it first: DEAD counts as true in an `if`.",
    ],
    mistakes={
        "The outputs are the wrong way round: the false output comes first.": (
            lambda data, predicate: tokens.switch(data, predicate)[::-1]
        ),
        "A dead predicate picks neither side. That keeps a conditional in an untaken branch quiet.": (
            lambda data, predicate: (DEAD, data) if predicate else (data, DEAD)
        ),
    },
    trials=40,
)


def _fire(kind: str, a: Any, b: Any) -> Any:
    if kind == "Merge":
        return tokens.merge(a, b)[0]
    return DEAD if a is DEAD or b is DEAD else a + b


def _firing(rng: random.Random) -> tuple[Any, ...]:
    if rng.random() < 0.5:
        return "add", _token(rng), _token(rng)
    return "Merge", *rng.sample([DEAD, _token(rng)], 2)


fire = Exercise(
    inputs=_firing,
    expected=_fire,
    hints=[
        "One dead input is enough to stop an op. A Merge is the only node that outlives one.",
        "A Merge never has two live inputs, so return whichever is not dead, if either is.",
    ],
    mistakes={
        "A Merge with one dead input is live. Otherwise no conditional would ever have a result.": (
            lambda kind, a, b: _fire("add", a, b)
        ),
        "Zero is a live token. Test with `is DEAD`, not for truth.": (
            lambda kind, a, b: (_fire(kind, a, b) or DEAD) if kind == "Merge" else _fire(kind, a, b)
        ),
    },
    trials=40,
)


def _retag(kind: str, tag: tuple[int, ...]) -> tuple[int, ...]:
    return {"Enter": (*tag, 0), "NextIteration": (*tag[:-1], tag[-1] + 1), "Exit": tag[:-1]}.get(kind, tag)


retag = Exercise(
    inputs=lambda rng: (
        rng.choice(["Enter", "NextIteration", "Exit", "Switch", "Merge"]),
        tuple(rng.randint(0, 5) for _ in range(rng.randint(1, 3))),
    ),
    expected=_retag,
    hints=[
        "The tag is a stack of iteration numbers, with the innermost loop's last.",
        "Enter pushes a 0, NextIteration adds 1 to the top, and Exit pops. No other node touches it.",
    ],
    mistakes={
        "Exit leaves one loop, not all of them.": lambda kind, tag: (
            () if kind == "Exit" else _retag(kind, tag)
        ),
        "NextIteration advances the innermost loop, which is the last number.": (
            lambda kind, tag: (tag[0] + 1, *tag[1:]) if kind == "NextIteration" else _retag(kind, tag)
        ),
    },
    trials=40,
)


def _collatz(n: torch.Tensor) -> int:
    number, steps = int(n), 0
    while number != 1:
        number, steps = 3 * number + 1 if number % 2 else number // 2, steps + 1
    return steps


_traced = functools.lru_cache(maxsize=8)(lambda answer: cf.function(answer, executor="dataflow"))


def _as_graph(answer: Answer, n: torch.Tensor) -> Any:
    result = _traced(answer)(n)
    if _traced(answer).explain().executor == "python":
        raise TypeError(_traced(answer).explain())
    return result


collatz = Exercise(
    inputs=lambda rng: (torch.tensor(rng.randint(1, 30)),),
    expected=_collatz,
    hints=[
        "The loop carries two values, `n` and the count. Start the count at 0.",
        "`cf.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1)` is one step.",
        "`cf.while_loop` returns all that it carries. You want the second value.",
    ],
    mistakes={
        "That is the final `n`. Return the count, the other value that the loop carries.": lambda n: n // n
    },
    run=_as_graph,
    trials=8,
)


def _saved(v: float, a: float) -> list[float]:
    return [v, *_saved(v * a, a)] if v < 100 else []


def _slopes(stack: list[float], a: float) -> tuple[float, float]:
    """From the closed form, v * a ** n."""
    n = len(stack)
    return a**n, n * stack[0] * a ** (n - 1) if n else 0.0


def _loop_to_reverse(rng: random.Random) -> tuple[list[float], float]:
    a = rng.choice([2.0, 3.0, 5.0])
    return _saved(rng.choice([1.0, 2.0, 7.0, 40.0, 200.0]), a), a


backward = Exercise(
    inputs=_loop_to_reverse,
    expected=_slopes,
    hints=[
        "Start with `dv = 1` and `da = 0`, and make one trip for each entry of the stack.",
        "A trip computed `v * a`. So it adds `dv * v` to `da`, and multiplies `dv` by `a`, in that order.",
    ],
    mistakes={
        "`a` is used in every trip, so its gradient is a sum over the trips, not the last one's term.": (
            lambda stack, a: (a ** len(stack), _slopes(stack, a)[1] / max(len(stack), 1))
        ),
        "The backward loop pops: it meets the last trip's `v` first.": (
            lambda stack, a: (a ** len(stack), float(sum(v * a**k for k, v in enumerate(stack))))
        ),
        "Add to `da` before multiplying `dv` by `a`.": lambda stack, a: (
            a ** len(stack),
            a * _slopes(stack, a)[1],
        ),
    },
)


def _placed_graph(rng: random.Random) -> tuple[list[tuple[str, str]], dict[str, str]]:
    names = "abcdef"
    edges = [(a, b) for k, a in enumerate(names) for b in names[k + 1 :] if rng.random() < 0.4]
    return edges, {name: f"gpu:{rng.randrange(3)}" for name in names}


sends = Exercise(
    inputs=_placed_graph,
    expected=lambda edges, device: len({(a, device[b]) for a, b in edges if device[a] != device[b]}),
    hints=[
        "Only an edge whose ends are on different devices is cut.",
        "Two readers on one device share a Recv. Count the distinct pairs of source and target device.",
    ],
    mistakes={
        "A value goes to a device once, however many ops read it there.": (
            lambda edges, device: sum(device[a] != device[b] for a, b in edges)
        ),
        "A value needs a Send for each device that reads it.": (
            lambda edges, device: len({a for a, b in edges if device[a] != device[b]})
        ),
    },
)


def _messages(trips: int, taken: int) -> tuple[int, int]:
    """Counted on the real executor."""
    firings = _branch_graph().graph(torch.tensor(trips), torch.tensor(taken), torch.ones(2)).firings()
    arrivals = [f for f in firings if f.vertex.kind == "Recv" and f.vertex.device and f.tag]
    data = [f for f in arrivals if (value := f.vertex.inputs[0].node.value) and value.shape]
    return sum(not f.dead for f in data), sum(f.dead for f in data)


@functools.cache
def _branch_graph() -> cf.Function:
    def remote(x: torch.Tensor) -> torch.Tensor:
        with cf.device("cpu:1"):
            x = x.sin()
        return x.cos()

    def program(trips: torch.Tensor, taken: torch.Tensor, x: torch.Tensor) -> Any:
        return cf.while_loop(
            lambda i, x: i < trips,
            lambda i, x: (i + 1, cf.cond(i < taken, remote, operator.neg, (x,))),
            (0, x),
        )

    return cf.function(program)


arrivals = Exercise(
    inputs=lambda rng: (trips := rng.randint(0, 9), rng.randint(0, trips)),
    expected=_messages,
    hints=[
        "A Recv gets exactly one token for each tag, live or dead.",
        "A loop of n trips tests its condition n + 1 times, and the last time the whole body is dead.",
    ],
    mistakes={
        "The iteration that leaves the loop has a tag too, and its body is dead.": lambda n, taken: (
            taken,
            n - taken,
        ),
        "The Recv cannot know that the branch was not taken unless a dead token says so.": lambda n, taken: (
            taken,
            0,
        ),
    },
    trials=8,
)


def _pipeline_time(stages: list[int], trips: int, limit: int) -> int:
    ends = [[0] * len(stages)] * limit
    for _ in range(trips):
        row = [ends[-limit][-1]]
        for before, time in zip(ends[-1], stages, strict=True):
            row.append(max(row[-1], before) + time)
        ends = [*ends, row[1:]]
    return ends[-1][-1]


pipeline_time = Exercise(
    inputs=lambda rng: (
        [rng.randint(1, 5) for _ in range(rng.randint(2, 4))],
        rng.randint(3, 9),
        rng.randint(1, 4),
    ),
    expected=_pipeline_time,
    hints=[
        "Fill in a table `end[i, k]`: when trip `i` leaves stage `k`.",
        "It starts at the latest of `end[i, k - 1]`, `end[i - 1, k]` and `end[i - limit, last stage]`.",
    ],
    mistakes={
        "That ignores the limit: trip `i` cannot start until trip `i - limit` has ended.": (
            lambda stages, trips, limit: sum(stages) + (trips - 1) * max(stages)
        ),
        "That is the time with a barrier. With a limit above 1, the stages work at once.": (
            lambda stages, trips, limit: trips * sum(stages)
        ),
    },
)


def _swap_time(trips: int, compute_ms: float, entry_mb: float, budget_mb: float, mb_per_ms: float) -> float:
    return max(trips * compute_ms, (trips * entry_mb - budget_mb) / mb_per_ms)


swap_time = Exercise(
    inputs=lambda rng: tuple(
        map(
            rng.choice, [(100, 500, 1000), (1.0, 2.0, 5.0), (10.0, 40.0, 80.0), (2000.0, 8000.0), (4.0, 12.0)]
        )
    ),
    expected=_swap_time,
    hints=[
        "Only what does not fit in the budget has to move.",
        "Copies and kernels run at the same time, so the pass takes as long as the slower of the two.",
    ],
    mistakes={
        "The copies have a stream of their own, so the times overlap and do not add.": (
            lambda n, ms, entry, budget, rate: n * ms + max(n * entry - budget, 0) / rate
        ),
        "The newest entries, a budget's worth, never leave.": (
            lambda n, ms, entry, budget, rate: _swap_time(n, ms, entry, 0, rate)
        ),
    },
)
