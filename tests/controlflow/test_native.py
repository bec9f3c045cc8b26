"""What only the native path could get wrong: what it takes on, its memory, and its updates in place."""

import _thread
import gc
import random
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mlsys_kit import controlflow as cf
from mlsys_kit.controlflow import native
from mlsys_kit.schedule.native import costs
from mlsys_kit.workloads import loops
from tests.controlflow.support import assert_same


def times(count, step, *state):
    return cf.while_loop(lambda i, *_: i < count, lambda i, *state: (i + 1, *step(i, *state)), (0, *state))[
        1:
    ]


def checked(program, *arguments, path="native code", tolerance=1e-9):
    function = cf.function(program)
    wrt = [x for x in arguments if x.requires_grad]
    assert_same(function, program, arguments, wrt, rtol=tolerance, atol=tolerance)
    assert function.explain().path == path, function.explain()
    return function


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def allocated_bytes():
    """Native code takes its memory from Python's raw allocator, which tracemalloc sees."""
    yield lambda: tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()


@pytest.mark.parametrize("name", loops.WORKLOADS)
def test_the_workloads_call_torch_for_nothing(name):
    work = loops.workload(name, width=19, length=10)
    function = cf.function(work.function)
    assert_same(function, work.function, work.arguments, work.parameters, rtol=1e-3, atol=1e-3)
    assert function.explain().path == "native code" and "calls torch" not in function.explain()


def chain(x, w):
    return torch.tanh(x @ w) * torch.sigmoid(x) + (x * x).mean(0) - x.abs().sum(1, keepdim=True) / 9


def test_an_op_that_does_not_lower_is_named_and_the_rest_is_still_native():
    def program(x, w):
        def step(i, x):
            (x,) = times(i, lambda _, x: (chain(x, w),), x)
            # The first branch has no native gradient, so what the second saves goes through Python.
            return (
                cf.cond(i == 1, lambda: x.sort(1).values, lambda: times(2, lambda _, x: (x.sin(),), x)[0]),
            )

        return times(3, step, x)

    explanation = checked(
        program, randn(3, 4), randn(4, 4), path="generated Python with native blocks"
    ).explain()
    assert "`while` stays in Python: there is no native code for sort (test_native.py, line" in explanation
    assert "It calls torch for sort" in explanation and "tanh" not in explanation


def test_a_loop_whose_gradient_does_not_lower_keeps_its_stack_in_python():
    class Sorted(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad.sort().values)

    def program(x, w):
        return times(3, lambda _, x: (chain(Sorted.apply(chain(x, w)), w),), x)

    checked(program, randn(3, 4), randn(4, 4), path="generated Python with native blocks")


def test_large_bodies_and_long_ones_call_torch(monkeypatch):
    def program(x):
        return times(2, lambda _, x: (torch.tanh(x @ x),), x)

    large = checked(program, torch.eye(1024), path="generated Python")
    assert "large enough for torch to be faster" in large.explain()
    monkeypatch.setattr(native, "MAX_OPS", 2)
    assert "too long to compile" in checked(program, torch.eye(2), path="generated Python").explain()


def test_errors_are_torchs_and_name_the_line():
    def program(x, start, divisor):
        return times(3, lambda i, total: (total + x[start + i] * (6 // (divisor - i)),), x[0])[0]

    function, x = cf.function(program), torch.arange(8.0).reshape(4, 2)
    for start, message in ((2, "index 4 is out of range"), (-5, "index -5 "), (2**62, f"index {2**62} ")):
        with pytest.raises(IndexError, match=message) as caught:
            function(x, torch.tensor(start), torch.tensor(9))
        assert f"test_native.py, line {program.__code__.co_firstlineno + 1}" in caught.value.__notes__[0]
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        function(x, torch.tensor(0), torch.tensor(2))
    checked(program, x, torch.tensor(-2), torch.tensor(-1))


def test_a_long_scan_and_its_gradient_touch_one_row_a_trip():
    """A copy of the whole on each trip would move about a terabyte."""
    xs = torch.ones(100_000, 8, dtype=torch.float64, requires_grad=True)
    sums = cf.function(lambda xs: cf.scan(lambda total, x: (total + x * x,) * 2, xs[0] * 0, xs)[1])(xs)
    (gradient,) = torch.autograd.grad(sums.sum(), xs)
    assert torch.equal(sums, xs.cumsum(0)) and torch.equal(gradient, 2 * sums.flip(0))


def test_sorting_in_place():
    def bubble_sort(x):
        def compare(j, x):
            x, low, high = x.clone(), x[j].minimum(x[j + 1]), x[j].maximum(x[j + 1])
            x[j], x[j + 1] = low, high
            return (x,)

        return times(len(x), lambda i, x: times(len(x) - 1 - i, compare, x), x)[0]

    x = randn(9)
    assert torch.equal(checked(bubble_sort, x)(x), x.sort().values)


def with_row(x, i, row):
    x = x.clone()
    x[i] = row
    return x


STEPS = [
    lambda a, b, i: a,
    lambda a, b, i: a.T,
    lambda a, b, i: a + a.T / 2,
    lambda a, b, i: torch.addmm(a, b.tanh(), b.tanh().T, alpha=1) / len(a),
    lambda a, b, i: a + a.tanh() @ b.tanh() / len(a),
    lambda a, b, i: a.tanh() - b[i % len(a)],
    lambda a, b, i: a - a[0],
    lambda a, b, i: a - a.mean(1, keepdim=True) + b.amax(0),
    lambda a, b, i: with_row(a, i % len(a), a[(i + 1) % len(a)]),
    lambda a, b, i: with_row(a, i % len(a), b[:, i % len(a)]) + a[i % len(a)],
    lambda a, b, i: torch.cat([a[:, 1:].sigmoid(), b[:, :1]], 1),
    lambda a, b, i: torch.cat([b[1:], a[:1]]) * 0.5,
    lambda a, b, i: a.roll(1, 1) + a.flip(0),
    lambda a, b, i: torch.where(a > 0.1234, a, b) * (i % 2),
    lambda a, b, i: a.index_add(0, (torch.arange(len(a)) * i) % len(a), b),
    lambda a, b, i: a.log_softmax(0).tril(),
]


def random_block(rng, depth):
    """From three matrices to three, which may be the same ones in another order."""
    statements = []
    for _ in range(rng.randint(2, 4)):
        kind = rng.choice(["op", "op", "op", "cond", "while"] if depth else ["op"])
        inner = rng.choice(STEPS) if kind == "op" else [random_block(rng, depth - 1) for _ in range(2)]
        statements.append((kind, inner, [rng.choice([-1, -1, -2, 0, 1, 2]) for _ in range(3)]))
    results = [-1, *(rng.randrange(-4, 3) for _ in range(2))]
    rng.shuffle(results)

    def run(i, *pool):
        for kind, inner, picks in statements:
            three = [pool[k] for k in picks]
            if kind == "op":
                pool += (inner(*three[:2], i),)
            else:
                pool += (
                    times(i % 3 + 1, inner[0], *three)
                    if kind == "while"
                    else cf.cond(i % 2 == 0, *inner, (i, *three))
                )
        return tuple(pool[k] for k in results)

    return run


@pytest.mark.parametrize("seed", range(10))
def test_random_programs_that_swap_shift_and_overwrite(seed, monkeypatch):
    rng = random.Random(seed)
    if seed % 2:
        monkeypatch.setattr(costs, "THREADS_PAY_FROM_S", 1e-12)
    body, size = random_block(rng, 1), rng.choice([2, 5, 8, 17, 37])
    checked(lambda *state: times(4, body, *state), *(randn(size, size) for _ in range(3)), tolerance=1e-7)


@pytest.mark.parametrize("shape", [(128, 64), (167, 61), (1, 331)])
def test_products_and_chains_large_enough_for_threads(shape):
    w = (randn(shape[1], shape[1]) / 8).detach().requires_grad_()
    checked(lambda x, w: times(3, lambda _, x: (torch.tanh(x @ w) + 1,), x), randn(*shape), w)


def test_calls_from_several_threads():
    w = randn(6, 6)

    def program(x, count):
        return times(count, lambda _, x: (torch.tanh(x @ w / 3) + 0.1,), x)[0]

    def train(function, x, count):
        return (y := function(x, count)), torch.autograd.grad(y.sum(), w)

    function = checked(program, torch.zeros(2, 6, dtype=torch.float64), torch.tensor(1))
    cases = [(randn(2, 6).detach(), torch.tensor(count)) for count in (0, 7, 300, 600)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda case: train(function, *case), cases * 25))
    torch.testing.assert_close(found[1:4], [train(program, *case) for case in cases[1:]])
    torch.testing.assert_close(found, found[:4] * 25, rtol=0, atol=0)


def test_stacks_are_freed_however_the_call_ends(allocated_bytes):
    def program(x, last):
        return times(2000, lambda i, x: (x.tanh() * x[i // last],), x)[0]

    function, x, fine = cf.function(program), randn(2, 100), torch.tensor(5000)
    function(x, fine).sum().backward()
    tracemalloc.start()
    result = function(x, fine)
    assert allocated_bytes() > 2000 * x.nbytes
    result.sum().backward()
    function(x, fine)
    with pytest.raises(IndexError):
        function(x, torch.tensor(900))
    gc.collect()
    assert allocated_bytes() < 100_000


def test_stacks_made_and_spent_within_a_trip_do_not_pile_up(allocated_bytes):
    def descend(_, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(times(50, lambda _, x: (x.tanh(),), x)[0].sum(), x)
        return ((x - 0.1 * slope).detach(),)

    x = randn(200).detach()
    function = checked(lambda x, count: times(count, descend, x), x, torch.tensor(3))
    tracemalloc.start()
    function(x, torch.tensor(500))
    assert tracemalloc.get_traced_memory()[1] < 10 * 50 * x.nbytes


def test_other_threads_run_meanwhile_and_an_inner_loop_can_be_interrupted():
    def program(x):
        return times(2, lambda _, x: cf.while_loop(lambda x: x[0] > 0, lambda x: (x.abs(),), (x,)), x)

    function = checked(program, -torch.ones(3))
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, _thread.interrupt_main).start()
        function(torch.ones(3))


def test_a_product_without_scratch_memory_raises_and_the_loop_works_afterwards(monkeypatch, heap):
    monkeypatch.setattr(costs, "lost_s", lambda _: 0)

    def program(x, w):
        return times(2, lambda _, x: (x @ w,), x)[0]

    function, x, w = cf.function(program), randn(301, 1003).detach(), randn(1003, 1003).detach()
    with pytest.raises(MemoryError, match="native loop"):
        function(x, w)
    heap.is_full = False
    torch.testing.assert_close(function(x, w), x @ w @ w)
