"""Torch code as people write it means under cf.function what it means outside."""

import copy
import dataclasses
import gc
import weakref

import pytest
import torch
from torch import nn

from mlsys_kit import controlflow as cf
from tests.controlflow.support import assert_same, gradients, leaf


def twice(step, x):
    return cf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, step(x)), (0, x))[1]


class Wrapped(nn.Module):
    def __init__(self, module, call):
        super().__init__()
        self.module, self.call = module, call

    def forward(self, x):
        return self.call(self.module, x)


LAYERS = {
    "conv": lambda: nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU(inplace=True)),
    "transformer": lambda: nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0, batch_first=True),
    "lstm": lambda: Wrapped(nn.LSTM(6, 6), lambda lstm, x: lstm(x)[0]),
    "pooling": lambda: nn.Sequential(
        nn.MaxPool1d(2), nn.Upsample(scale_factor=2), nn.PReLU(), nn.LayerNorm(6)
    ),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(compile, name):
    torch.manual_seed(0)
    layer, x = LAYERS[name](), torch.randn(2, 4, 6, requires_grad=True)
    function = compile(lambda x: twice(layer, x) * x)
    assert_same(function, lambda x: layer(layer(x)) * x, [x], [x, *layer.parameters()], rtol=1e-4, atol=1e-4)


INDICES = [
    lambda i: i,
    lambda i: -i - 1,
    lambda i: (slice(None), i),
    lambda i: (..., i),
    lambda i: (i, None, i + 1),
    lambda i: (torch.tensor([0, 2]), slice(1, None), i.int()),
]


@pytest.mark.parametrize("index", INDICES)
def test_reading_and_writing_at_a_traced_index(compile, index):
    def program(x, i):
        y = x * 2
        view = y[i]
        y[index(i)] += x[index(i)].sin()
        y[0][i].zero_()
        return y, view * 1

    x = torch.randn(3, 4, 5, dtype=torch.float64, requires_grad=True)
    function = compile(program)
    for i in (0, 2):
        assert_same(function, program, [x, torch.tensor(i)], [x])


def test_writes_to_an_outer_tensor(compile):
    def program(x, cache):
        out = torch.zeros(3, 2, dtype=x.dtype)

        def body(i):
            out[i] = x * i
            cf.cond(i != 1, lambda: cache[i].fill_(7).sum(), lambda: cache.sum())
            return (i + 1,)

        cf.while_loop(lambda i: i < 3, body, (torch.tensor(0),))
        return out

    x, cache = leaf([1.0, 2.0]), torch.zeros(4)
    result = compile(program)(x, cache)
    assert (result.tolist(), cache.tolist()) == ([[0, 0], [1, 2], [2, 4]], [7, 0, 7, 0])
    assert gradients(result, [x])[0].tolist() == [3, 3]


class Round(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, grad: 3 * grad)


def test_custom_gradients(compile):
    x, w = leaf([1.2, 2.7]), leaf([1.4, 0.6])
    inside = lambda x: twice(lambda x: Round.apply(x * w), x)  # noqa: E731
    outside = lambda x: twice(lambda x: x * Round.apply(w), x)  # noqa: E731
    assert_same(compile(inside), inside, [x], [x, w])
    assert_same(compile(outside, "custom autograd Function"), outside, [x], [x, w])


def test_gradient_descent_inside_the_graph(compile):
    def step(x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(twice(torch.sin, x).sum(), x)
        return (x - 0.1 * slope).detach()

    program = lambda x: twice(step, x)  # noqa: E731
    assert_same(compile(program), program, [torch.tensor([1.0, 2.0])])


def test_scans_and_folds(compile):
    def program(xs):
        pairs = {"x": xs, "y": (xs * 2,)}
        total, ys = cf.scan(lambda c, e: (c + e["x"], [c * e["y"][0], None]), xs[0] * 0, pairs, reverse=True)
        digits = lambda number, digit: 10 * number + digit  # noqa: E731
        return total, ys[0], cf.foldl(digits, 0, xs), cf.foldr(digits, 0, xs), cf.foldl(digits, total, xs[:0])

    xs = leaf([1.0, 2.0, 3.0])
    assert [each.tolist() for each in program(xs)] == [6, [10, 12, 0], 123, 321, 6]
    assert_same(compile(program), program, [xs], [xs])


def test_python_floats_count_in_double_precision(compile):
    count = compile(lambda: cf.while_loop(lambda t, n: t < 1, lambda t, n: (t + 0.1, n + 1), (0.0, 0))[1])
    assert count() == 11


def test_unused_result_gives_no_nan_and_no_gradient(compile):
    x, y = leaf([0.0, 1.0]), leaf(1.0)
    used, _ = compile(lambda x, y: (twice(lambda x: 2 * x, x), twice(torch.sqrt, x) * y))(x, y)
    used.sum().backward()
    assert (x.grad.tolist(), y.grad) == ([4, 4], None)


def test_writes_between_forward_and_backward(compile):
    x, w = leaf([0.5]), torch.tensor([2.0], dtype=torch.float64)
    function = compile(lambda x, w: twice(lambda x: torch.exp(x * w), x))
    result = function(x, w)
    expected = torch.autograd.grad(result, x, retain_graph=True)
    result.detach().zero_()
    assert torch.autograd.grad(result, x) == expected
    with pytest.raises(RuntimeError, match="second time"):
        result.backward()
    result = function(x, w)
    w.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()


def test_strides_and_aliases_of_arguments(compile):
    def program(a, b):
        return twice(lambda x: x.T + b, a).flatten()

    function, x = compile(program), torch.arange(9.0).reshape(3, 3).requires_grad_()
    for a, b in ((x, x), (x, x * 2), (x.T, x), (x, x[:1].expand(3, 3))):
        assert_same(function, program, [a.detach(), b.detach()])
    assert_same(function, program, [x, x], [x])


def test_modes(compile):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    program = lambda x: twice(lambda x: layer(x).float(), x)  # noqa: E731
    function = compile(program)
    for mode in (
        torch.inference_mode,
        torch.no_grad,
        torch.enable_grad,
        lambda: torch.autocast(x.device.type),
    ):
        with mode():
            assert_same(function, program, [x])
            assert function(x).requires_grad == program(x).requires_grad


SCALE = 2.0


def scaled(x):
    return x * SCALE


def test_python_state_is_watched(monkeypatch):
    @dataclasses.dataclass(slots=True)
    class Settings:
        shift: float

    settings, table, w, traces = Settings(1.0), {"steps": [torch.sin]}, torch.ones(2), []
    layer = nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU(0.5))

    def program(x):
        for step in table["steps"]:
            x = twice(step, x)
        return layer(scaled(x) * w + settings.shift)

    function, x = cf.function(program), torch.tensor([-3.0, 3.0])
    changes = [
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "SCALE", 3.0),
        lambda: setattr(settings, "shift", -5.0),
        lambda: table["steps"].append(torch.cos),
        lambda: setattr(layer[1], "negative_slope", 0.1),
        lambda: layer.register_forward_hook(lambda module, x, y: -y),
        lambda: layer[0].requires_grad_(False),
        lambda: setattr(layer[0], "weight", nn.Parameter(torch.eye(2), requires_grad=False)),
    ]
    for change in changes:
        change()
        w = w + 1
        assert_same(function, program, [x])
        assert function.explain().executor == "compiled"
        traces.append(function.graph(x).structured.inputs)
    assert len(set(traces)) == len(changes) - 1  # a new tensor in an old place needs no new trace


def test_what_no_graph_can_hold_runs_as_python(compile):
    x, history = leaf([1.0, -2.0]), []
    shared = torch.zeros(2)

    def remember(x):
        history.append(x + 1)
        return x

    def bump(a, b):
        return a.add_(1) * b

    assert compile(lambda x: x[x > 0], "depends on a tensor's data")(x).tolist() == [1]
    assert compile(lambda x: cf.cond(x[0] > 0, lambda: x[0], lambda: x[5]), "IndexError")(x) == 1
    assert compile(bump, "share memory")(shared, shared).tolist() == [1, 1]
    compile(remember, "stores a tensor")(x)
    assert [each.tolist() for each in history] == [[2, -1]]
    compile(lambda x: (x * x).sum().backward(), "backward")(x)
    assert x.grad.tolist() == [2, -4]
    with pytest.raises(RuntimeError, match="size of tensor"):
        compile(lambda x: x + torch.ones(3))(x)


def test_other_transforms_see_plain_python():
    function = cf.function(lambda x: twice(lambda x: x * x, x))
    assert torch.func.jvp(function, (torch.tensor(2.0),), (torch.tensor(1.0),)) == (16, 32)
    assert torch.func.grad(torch.func.grad(function))(torch.tensor(2.0)) == 48


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    @cf.function
    def forward(self, x, scale=1.0):
        return twice(self.layer, x) * scale


def test_methods_copies_and_freed_models():
    first, x = Model(), torch.ones(2)
    second = copy.deepcopy(first)
    nn.init.zeros_(second.layer.weight)
    for model in (first, second, first):
        torch.testing.assert_close(model(x, scale=2.0), 2 * model.layer(model.layer(x)))
        assert model.forward.explain().executor == "compiled"
    assert "while True" in str(first.forward.graph(x))
    weight = weakref.ref(second.layer.weight)
    del second
    gc.collect()
    assert weight() is None


def test_bad_options():
    for options in ({"executor": "fast"}, {"parallel_iterations": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            cf.function(**options)
    with pytest.raises(cf.TraceError, match="different lengths"):
        cf.map_fn(sum, (torch.ones(2), torch.ones(3)))
