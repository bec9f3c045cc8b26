"""Code that is easy to trace wrongly: Python's numbers and state, solvers, distributions, threads."""

import dataclasses
import importlib
import pickle
import random
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mlsys_kit import controlflow as cf
from mlsys_kit.controlflow import watch
from tests.controlflow.support import assert_same, leaf


def counted_in_place(i, t, x):
    before = i
    i += 1
    i //= 1
    t *= 0.5
    t **= 2
    return i, t, x * before + t


def summed_in_place(i, t, x):
    share = 1 - t
    share += x
    return i + 1, t / 3, share


BODIES = {
    "division": lambda i, t, x: (i + 1, t + i / 7, x + x * (1 / i) + 0.9**i + t),
    "in place": counted_in_place,
    "number += tensor": summed_in_place,
    "booleans": lambda i, t, x: (i + 1, t, x + ((i > 1) + (i > 2)) / 3 + i**2 % 3 - (-i // 2) * 0.1),
    "through a branch": lambda i, t, x: (i + 1, t, x + cf.cond(x > 0, lambda: 1 / i, lambda: 0.1) / 3),
}


@pytest.mark.parametrize("name", BODIES)
def test_numbers_keep_pythons_arithmetic(compile, name):
    def run(x):
        return cf.while_loop(lambda i, *_: i < 5, BODIES[name], (1, 0.7, x))[2]

    x = leaf(0.3)
    assert_same(compile(run), run, [x], [x], rtol=1e-13, atol=0)


@pytest.mark.parametrize("x", [torch.tensor(2.0), torch.tensor([1, 2])])
def test_a_number_does_not_widen_a_tensor(x):
    def run(x):
        return cf.while_loop(lambda t, _: t < 1, lambda t, y: (t + 0.3, y + t * x), (0.0, x * 1.0))[1]

    function = cf.function(run)
    assert_same(function, run, [x])
    assert function.explain().executor == "compiled"


def test_newtons_method_solves_and_reports_a_singular_matrix(compile):
    def newton(a, b):
        def step(x):
            return x - torch.linalg.solve(a + torch.diag(3 * x**2), a @ x + x**3 - b)

        return cf.while_loop(lambda x: (a @ x + x**3 - b).norm() > 1e-10, step, (torch.zeros_like(b),))[0]

    a, b, function = leaf([[4.0, 1.0], [0.5, 3.0]]), leaf([1.0, -2.0]), compile(newton)
    assert_same(function, newton, [a, b], [a, b])
    with pytest.raises(RuntimeError, match="singular"):
        function(leaf([[0.0, 0.0], [0.0, 0.0]]), b)


def test_distributions_check_their_arguments_as_the_graph_runs(compile):
    def score(scales):
        return cf.map_fn(
            lambda scale: torch.distributions.Normal(0.0, scale, True).log_prob(scale / 2), scales
        )

    scales, function = leaf([1.0, 2.0]), compile(score)
    assert_same(function, score, [scales], [scales])
    with pytest.raises(RuntimeError, match="invalid value"):
        function(leaf([1.0, -2.0]))


@dataclasses.dataclass
class State:
    x: torch.Tensor


def twice(body, x):
    return cf.while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, body(i, x)), (0, x))[1]


def seeded(x):
    torch.manual_seed(7)
    return x + torch.rand(2)


def remembering(x):
    latest = [x]
    return twice(lambda _, x: latest.append(x + latest[-1]) or latest[-1], x)


@pytest.mark.parametrize(
    ("plain", "reason"),
    [
        (lambda x: twice(lambda i, x: x + 2**-i, x), "2.0 ** i"),
        (lambda x: twice(lambda _, state: State(state.x * 2), State(x)).x, "NamedTuple"),
        (lambda x: torch.func.grad(lambda y: (y * x).sum())(x), "calls torch.func"),
        (remembering, "return it instead"),
        (seeded, "seeds a random generator"),
        (lambda x: twice(lambda _, x: x + random.random(), x), "use torch.rand"),
        (lambda x: x + np.random.rand(), "use torch.rand"),
    ],
)
def test_falls_back_with_a_reason_and_the_same_results(plain, reason):
    function, results = cf.function(plain), []
    for each in (plain, function):
        random.seed(0)
        np.random.seed(0)
        results.append([each(torch.ones(2)) for _ in range(3)])
    torch.testing.assert_close(*results)
    assert reason in function.explain()


def test_a_generator_passed_in_is_drawn_from_at_each_call():
    function, ours = cf.function(lambda x, rng: x + rng.random()), np.random.default_rng(0)
    drawn = [function(torch.zeros(()), ours).item() for _ in range(3)]
    assert drawn == pytest.approx(np.random.default_rng(0).random(3))


def test_arrays_sets_and_the_default_device_are_watched():
    rates, chosen = np.ones(2), {1}
    function = cf.function(lambda: torch.ones(()) * float(rates[0]) * max(chosen))
    assert function() == 1
    rates *= 3
    assert function() == 3
    chosen ^= {1, 5}
    assert function() == 15
    with torch.device("meta"):
        assert function().is_meta


class Scaled(list):
    scale = 2


# What the function captures, how it reads that, and a change.
CHANGES = {
    "order": (lambda: {"a": 2, "b": 3}, lambda c: next(iter(c.values())), lambda c: c.update(a=c.pop("a"))),
    "UserDict": (lambda: UserDict(a=2), lambda c: c["a"], lambda c: c.update(a=3)),
    "made-up name": (
        lambda: SimpleNamespace(z=2),
        lambda c: getattr(c, chr(122)),
        lambda c: vars(c).update(z=3),
    ),
    "first attribute": (SimpleNamespace, lambda c: 1 + hasattr(c, "a"), lambda c: setattr(c, "a", 3)),
    "a list's attribute": (Scaled, lambda c: c.scale, lambda c: setattr(c, "scale", 3)),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_inside_a_captured_object_is_not_ignored(case):
    make, read, change = CHANGES[case]
    held, x = make(), torch.ones(())
    function = cf.function(lambda x: x * read(held))
    first = function(x)
    change(held)
    assert function(x) == read(held) != first and function.explain().executor == "compiled"


def test_what_the_function_does_not_read_costs_no_new_trace():
    layer, x, inputs = torch.nn.Linear(2, 2), torch.ones(2), set()
    options = SimpleNamespace(scale=2.0)
    function = cf.function(lambda x, array: layer(x) * options.scale)
    for layer._steps in range(3):
        options.scale = float("2")
        inputs.add(function.graph(x, cf.TensorArray(2)).structured.inputs)
    assert len(inputs) == 1


def test_an_installed_package_has_its_flags_watched_but_is_not_explored(tmp_path):
    path = tmp_path / "site-packages" / "installed.py"
    package = {"__file__": str(path), "SCALE": 2, "TABLE": np.ones(watch.MAX_ARRAY_BYTES + 1, np.uint8)}
    exec("def scaled(x): return x * SCALE * int(TABLE[0])", package)
    function = cf.function(package["scaled"])
    for package["SCALE"] in (2, 3):
        assert function(torch.ones(())) == package["SCALE"] and function.explain().executor == "compiled"


def test_tracing_in_threads_leaves_torchs_flags_alone():
    enabled = torch.backends.mkldnn.enabled
    function = cf.function(lambda x: twice(lambda _, x: x * 2, x), executor="dataflow")
    with ThreadPoolExecutor(4) as pool:
        sums = [result.sum() for result in pool.map(function, map(torch.ones, range(1, 9)))]
    assert sums == list(range(4, 36, 4)) and torch.backends.mkldnn.enabled == enabled
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


def test_a_wrapped_model_pickles_after_a_call():
    function, x = cf.function(torch.nn.Linear(2, 2)), torch.ones(2)
    expected = function(x)
    torch.testing.assert_close(pickle.loads(pickle.dumps(function))(x), expected)


def test_a_decorated_function_of_a_module_pickles_by_name(tmp_path, monkeypatch):
    text = "from mlsys_kit import controlflow as cf\n@cf.function\ndef double(x): return 2 * x"
    (tmp_path / "users_module.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    double = importlib.import_module("users_module").double
    assert pickle.loads(pickle.dumps(double)) is double
