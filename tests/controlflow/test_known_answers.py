"""Programs whose values and gradients were worked out on paper, or that other tools get wrong."""

import _thread
import collections
import threading

import pytest
import torch

from mlsys_kit import controlflow as cf
from tests.controlflow.support import assert_same, gradients, leaf


def values(*tensors):
    return [tensor.tolist() for tensor in tensors]


def grow(v, a):
    return cf.while_loop(lambda v: v < 100, lambda v: (v * a,), (v,))[0]


def times(count, step, x):
    return cf.while_loop(lambda i, x: i < count, lambda i, x: (i + 1, step(x)), (0, x))[1]


def test_zero_trips(compile):
    v, a = leaf(200.0), leaf(3.0)
    result = compile(grow)(v, a)
    assert values(result, *gradients(result, [v, a])) == [200, 1, 0]
    assert result.data_ptr() != v.data_ptr()


def test_state_that_starts_without_a_gradient(compile):
    a = leaf(3.0)
    result = compile(grow)(leaf(2.0).detach(), a)
    assert values(result, *gradients(result, [a])) == [162, 216]


def test_rnn_from_zeros(compile):
    torch.manual_seed(0)
    w, xs = torch.randn(4, 4, requires_grad=True), torch.randn(6, 4)

    def python(xs):
        h = torch.zeros(4)
        for x in xs:
            h = torch.tanh(h @ w + x)
        return h

    def rnn(xs):
        body = lambda t, h: (t + 1, torch.tanh(h @ w + xs[t]))  # noqa: E731
        return cf.while_loop(lambda t, h: t < 6, body, (torch.tensor(0), torch.zeros(4)))[1]

    assert_same(compile(rnn), python, [xs], [w])


@pytest.mark.parametrize("inside", ["body", "branch"])
def test_dropout_gradient_uses_the_forward_mask(compile, inside):
    drop = torch.nn.Dropout(0.5)
    function = compile(
        lambda x: times(2, drop, x) if inside == "body" else cf.cond(x[0] > 0, drop, torch.neg, (x,))
    )
    x = leaf([1.0] * 200)
    first, second = function(x), function(x)
    assert torch.equal(gradients(first, [x])[0], first)
    assert 0 < first.count_nonzero() < 200 and not torch.equal(first, second)
    assert "A CUDA graph cannot hold it" in function.function.explain()
    assert "random" in function.function.explain()


def test_repeated_squaring_and_its_second_derivative(compile):
    def square(v):
        return cf.while_loop(lambda v: v < 100, lambda v: (v * v,), (v,))[0]

    v, function = leaf(2.0), compile(square)
    result = function(v)
    assert values(result, *gradients(result, [v])) == [256, 1024]
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(function(v), v, create_graph=True)
    (first,) = torch.autograd.grad(function.function.__wrapped__(v), v, create_graph=True)
    assert values(*gradients(first, [v])) == [3584]


def test_appending_rows(compile):
    x = leaf([1.0, 2.0])
    append = compile(
        lambda x: times(2, lambda h: torch.cat([h, x[None]]), x.new_empty(0, 2)), "a shape changes"
    )
    result = append(x)
    assert values(result, *gradients(result, [x])) == [[[1, 2], [1, 2]], [2, 2]]


def test_growth_by_broadcasting(compile):
    x = leaf([3.0, 4.0])
    result = compile(lambda v, x: times(5, lambda v: x * v, v), "a shape changes")(leaf([2.0]), x)
    assert values(result, *gradients(result, [x])) == [[486, 2048], [810, 2560]]


def test_branch_that_returns_its_input(compile):
    x, function = leaf(5.0), compile(lambda p, x: cf.cond(p, lambda x: x, lambda x: 2 * x, (x,)))
    for p, factor in ((True, 1), (False, 2), (True, 1)):
        result = function(torch.tensor(p), x)
        assert values(result, *gradients(result, [x])) == [5 * factor, factor]
        assert result.data_ptr() != x.data_ptr()


def test_inner_loop_sum(compile):
    def inner():
        return cf.while_loop(lambda i, s: i < 10, lambda i, s: (i + 1, s + i), (0, 0))[1]

    outer = compile(lambda x: cf.while_loop(lambda x: x < 200, lambda x: (x + inner(),), (x,))[0])
    assert outer(torch.tensor(0)).item() == 225


def test_nested_doubling_and_squaring(compile):
    def body(x):
        (x,) = cf.while_loop(lambda x: x < 20, lambda x: (x * 2,), (x,))
        return (x * x,)

    x = leaf(2.0)
    result = compile(lambda x: cf.while_loop(lambda x: x < 3000, body, (x,))[0])(x)
    assert values(result, *gradients(result, [x])) == [1048576, 4 * 1048576 / 2]


def test_coupled_variables_written_in_place(compile):
    def body(x, y):
        y = y + x
        x = x * y
        return x, y

    def in_place(x, y):
        y += x
        x *= y.detach()
        return x, y

    x, y = leaf(3.0), leaf(2.0)
    result = compile(lambda x, y: cf.while_loop(lambda x, y: x < 100, body, (x, y)))(x, y)
    assert values(*result, *gradients(result[0], [x, y])) == [300, 20, 295, 120]
    x, y = x.detach(), y.detach()
    result = compile(lambda x, y: cf.while_loop(lambda x, y: x < 100, in_place, (x, y)))(x, y)
    assert values(*result, x, y) == [300, 20, 3, 2]


def test_cond_in_a_loop_with_a_constant_branch(compile):
    function = compile(lambda p, x: times(3, lambda x: cf.cond(p, lambda: 2 * x, lambda: 10), x))
    for p, expected in ((True, [8, 8]), (False, [10, 0])):
        x = leaf(1.0)
        result = function(torch.tensor(p), x)
        assert values(result, *gradients(result, [x])) == expected


def test_loop_in_a_cond_in_a_loop(compile):
    def program(w, y):
        inner = lambda y: times(3, lambda z: z + w * w, y)  # noqa: E731
        return times(2, lambda y: y + cf.cond(torch.tensor(True), inner, torch.zeros_like, (y,)), y)

    w, y = leaf(3.0), leaf(0.0)
    result = compile(program)(w, y)
    assert values(result, *gradients(result, [y, w])) == [81, 4, 54]


def test_map_in_a_loop(compile):
    p = leaf(2.0)
    result = compile(lambda y: times(10, lambda y: cf.map_fn(lambda e: e * p, y), y))(
        leaf([1, 2, 3, 4, 5, 6])
    )
    assert values(*gradients(result, [p])) == [107520]


def test_state_keeps_its_types(compile):
    Pair = collections.namedtuple("Pair", "first second")

    def step(state):
        first, second = state["pair"]
        return {"name": "kept", "rest": (state["rest"][0] + 1, [None]), "pair": Pair(second, first + second)}

    start = {"pair": Pair(torch.tensor(0), torch.tensor(1)), "rest": (torch.zeros(1), [None]), "name": "kept"}
    result = compile(lambda state: times(10, step, state))(start)
    assert result == {"pair": (55, 89), "rest": (10, [None]), "name": "kept"}
    assert (type(result["pair"]), type(result["rest"]), type(result["rest"][1])) == (Pair, tuple, list)


def test_tensor_array_slot_read_twice(compile):
    def program(x, i):
        array = cf.TensorArray(3).write(i, x * x)
        return array.read(i) + 2 * array.read(1)

    x = leaf(3.0)
    result = compile(program)(x, torch.tensor(1))
    assert values(result, *gradients(result, [x])) == [27, 18]


def test_tensor_arrays_with_a_common_past_stay_apart(compile):
    def program(x):
        start = cf.TensorArray(3).write(0, x)
        first, second = start.write(1, 2 * x), start.write(-2, 3 * x).write(torch.tensor(2), 4 * x)
        return start.stack(), first.stack(), second.stack(), second.read(1)

    x = leaf(1.0)
    for function in (program, compile(program)):
        result = function(x)
        assert values(*result, *gradients(result, [x])) == [[1, 0, 0], [1, 2, 0], [1, 3, 4], 3, 15]
    made_outside = cf.TensorArray(2).write(1, x)
    assert compile(lambda x: made_outside.write(0, x + 1).stack())(x).tolist() == [2, 1]


def test_tensor_array_misuse(compile):
    def fill(x, stride):
        body = lambda i, array: (i + 1, array.write(i * stride, x))  # noqa: E731
        return cf.while_loop(lambda i, _: i < 2, body, (0, cf.TensorArray(3)))[1]

    x = torch.ones(())
    for function in (fill, compile(fill)):
        assert function(x, torch.tensor(2)).stack().tolist() == [1, 0, 1]
        with pytest.raises(RuntimeError, match="written twice"):
            function(x, torch.tensor(0))
        with pytest.raises(IndexError):
            function(x, torch.tensor(3))
    with pytest.raises(RuntimeError, match="read before"):
        compile(lambda x, i: fill(x, 2).read(i))(x, torch.tensor(1))


@pytest.mark.parametrize(
    "failing", [lambda x: x[x.long().sum()], lambda x: (1 // (x * 0).long()).sum().float()]
)
def test_untaken_branch_and_untaken_body_never_run(compile, failing):
    def program(x, n):
        total = cf.while_loop(lambda i, t: i < n, lambda i, t: (i + 1, t + failing(x)), (0, x.sum()))[1]
        return total + cf.cond(n > 0, failing, torch.sum, (x,))

    function = compile(program)
    assert [function(torch.full((2,), 9.0), torch.tensor(0)).item() for _ in range(3)] == [36] * 3


def test_backward_follows_the_trips_taken():
    graph = cf.function(grow).graph
    products = [
        sum(
            firing.vertex.name == "mul" and not firing.dead
            for firing in graph(leaf(v), leaf(3.0)).backward.firings()
        )
        for v in (200.0, 50.0, 2.0)
    ]
    assert products == [0, 1, 4]


def test_results_and_tapes_survive_the_next_call(compile):
    function, a = compile(grow), leaf(3.0)
    results = [function(leaf(v), a) for v in (2.0, 50.0, 1e-3)]
    assert values(*results[:2]) == [162, 150]
    assert values(*(gradients(result, [a])[0] for result in results[:2])) == [216, 50]


def test_errors_name_the_line(compile):
    x = torch.ones(())
    programs = {
        r"bool\(\) needs": lambda x: x if x > 0 else -x,
        r"item\(\) needs": lambda x: times(2, lambda x: x * x.item(), x),
        "different structures": lambda x: cf.cond(x > 0, lambda: (x, x), lambda: x),
        "carries 1 value.*returns 2": lambda x: cf.while_loop(lambda x: x < 3, lambda x: (x, x), (x,)),
        "one element": lambda x: cf.cond(x.expand(2) > 0, lambda: x, lambda: x),
        "must be a tuple": lambda x: cf.while_loop(lambda x: x < 3, lambda x: x + 1, x),
    }
    for message, program in programs.items():
        line = program.__code__.co_firstlineno
        with pytest.raises(cf.TraceError, match=rf"test_known_answers.py, line {line}: .*{message}"):
            compile(program)(x)


@pytest.mark.parametrize("body", [lambda x: (x + 1,), lambda x: (x,)])
def test_endless_loop_can_be_interrupted(compile, body):
    function = compile(lambda x: cf.while_loop(lambda x: x > 0, body, (x,))[0])
    assert function(torch.tensor(-1.0)).item() == -1
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, _thread.interrupt_main).start()
        function(torch.tensor(1.0))
    assert function(torch.tensor(-2.0)).item() == -2


def test_a_call_sees_changes(compile):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Tanh())

    def program(x, count):
        return times(count, model, x)

    function, optimizer = compile(program), torch.optim.SGD(model.parameters(), 0.1)
    for change in (lambda: None, optimizer.step, model.eval, optimizer.step, model.train):
        change()
        for rows, count in ((4, 2), (5, 2), (4, 3)):
            x = torch.randn(rows, 3)
            statistics = {name: buffer.clone() for name, buffer in model.named_buffers()}
            expected = program(x, count).detach(), [buffer.clone() for buffer in model.buffers()]
            model.load_state_dict(statistics, strict=False)
            result = function(x, count)
            result[0].sum().backward()
            torch.testing.assert_close((result, list(model.buffers())), expected)
