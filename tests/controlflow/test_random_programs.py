"""Seeded nested programs, against the same programs run by Python's own `if`, `while` and `for`."""

import random
import types

import pytest
import torch

from mlsys_kit import controlflow as cf
from tests.controlflow.support import assert_same


def _while(test, body, state):
    while test(*state):
        state = body(*state)
    return state


def _scan(step, carry, xs):
    ys = []
    for x in xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


PYTHON = types.SimpleNamespace(cond=lambda p, a, b: a() if p else b(), while_loop=_while, scan=_scan)


def _with_row(x, i, row):
    x = x.clone()
    x[i] = row
    return x


STEPS = [
    lambda a, b, i: torch.tanh(a @ b),
    lambda a, b, i: torch.sin(a) * b,
    lambda a, b, i: (a + b) / 2,
    lambda a, b, i: a.T,
    lambda a, b, i: a.detach() - b,
    lambda a, b, i: a + b[i % 3],
    lambda a, b, i: _with_row(a, i % 3, b[:, (i + 1) % 3]),
    lambda a, b, i: torch.sigmoid(a.clone().mul_(0.5).add_(b)),
    lambda a, b, i: torch.ones_like(a) * i / 4,
    lambda a, b, i: torch.softmax(a - b, 0),
]


def block(rng, depth):
    """A random function from (control, pool of 3x3 matrices, counter) to a longer pool."""
    statements = [statement(rng, depth) for _ in range(rng.randint(1, 3))]

    def run(control, pool, i):
        for each in statements:
            pool = [*pool, *each(control, pool, i)]
        return pool

    return run


def statement(rng, depth):
    kind = rng.choice(["op", "cond", "while", "scan"] if depth else ["op"])
    a, b, c, d = (rng.choice([-1, -1, -2, -3, 0, 1, 2]) for _ in range(4))
    if kind == "op":
        step = rng.choice(STEPS)
        return lambda control, pool, i: [step(pool[a], pool[b], i)]
    first, second, trips = block(rng, depth - 1), block(rng, depth - 1), rng.randint(0, 4)

    def cond(control, pool, i):
        true = lambda: (first(control, pool, i)[-1], pool[c])  # noqa: E731
        false = lambda: (second(control, pool, i)[d], pool[b])  # noqa: E731
        return control.cond((pool[a].sum() > 0.123) ^ (i % 2 == 0), true, false)

    def loop(control, pool, i):
        def body(j, x, y):
            inner = first(control, [*pool, x, y], j)
            return j + 1, inner[-1], inner[d]

        def test(j, x, y):
            return control.cond(x.sum() > 0.321, lambda: j < trips, lambda: j + 1 < trips)

        return control.while_loop(test, body, (i % 2, pool[a], pool[b]))[1:]

    def scan(control, pool, i):
        def step(carry, row):
            inner = first(control, [*pool, carry * row], i)
            return inner[-1], inner[d][1]

        return control.scan(step, pool[a], pool[b])

    return {"cond": cond, "while": loop, "scan": scan}[kind]


@pytest.mark.parametrize("seed", range(12))
def test_values_and_gradients(compile, seed):
    rng = random.Random(seed)
    program = block(rng, 2)
    torch.manual_seed(seed)
    pool = [torch.randn(3, 3, dtype=torch.float64, requires_grad=k < 2) for k in range(3)]
    compiled = compile(lambda i, *pool: program(cf, list(pool), i)[-3:])
    for i in map(torch.tensor, (0, 1)):
        assert_same(compiled, lambda i, *pool: program(PYTHON, list(pool), i)[-3:], [i, *pool], pool[:2])
