"""Partitions on core groups. The corpus runs on random devices too; see conftest.py."""

import threading

import pytest
import torch
from torch import nn

from mlsys_kit import controlflow as cf
from mlsys_kit import placement
from mlsys_kit.workloads.spread_loops import Pipeline, StackedLSTM
from tests.controlflow.support import assert_same, gradients, leaf

TWO = ["cpu:0", "cpu:1"]
threads = []


@torch.library.custom_op("controlflow_tests::note_thread", mutates_args=())
def note_thread(x: torch.Tensor) -> torch.Tensor:
    threads.append(threading.get_ident())
    return x.clone()


note_thread.register_fake(torch.empty_like)
note_thread.register_autograd(lambda ctx, gradient: note_thread(gradient))


def on(device, function):
    def call(*arguments):
        with cf.device(device):
            return function(*arguments)

    return call


def test_nested_loops_with_the_square_on_another_device():
    def body(x):
        (x,) = cf.while_loop(lambda x: x < 20, lambda x: (x * 2,), (x,))
        return (on("cpu:1", torch.square)(x),)

    x, function = leaf(2.0), cf.function(lambda x: cf.while_loop(lambda x: x < 3000, body, (x,))[0])
    result = function(x)
    assert (result.item(), gradients(result, [x])[0].item()) == (1048576, 2 * 1048576)
    assert "token executor on cpu:0, cpu:1" in function.explain()


def test_each_op_and_its_gradient_run_on_the_devices_own_thread():
    first, second = on("cpu:0", note_thread), on("cpu:1", note_thread)
    function = cf.function(lambda xs: cf.map_fn(lambda x: second(first(x)), xs), parallel_iterations=1)
    threads.clear()
    function(leaf([1.0, 2.0])).sum().backward()
    a, b = threads[:2]
    assert threads == [a, b, a, b, b, a, b, a]
    assert len({a, b, threading.get_ident()}) == 3


def test_untaken_branch_on_another_device_gets_only_dead_tokens():
    function = cf.function(lambda x, i: cf.cond(i < 2, on("cpu:1", lambda: x[i] * 2), lambda: x.sum()))
    x = torch.ones(2)
    assert [function(x, torch.tensor(i)).item() for i in (7, 1)] == [2, 2]
    there = [f for f in function.graph(x, torch.tensor(7)).firings() if f.vertex.device == "cpu:1"]
    ops = [firing for firing in there if firing.vertex.op]
    assert len(ops) == 2 and all(firing.dead for firing in (*ops, there[0]))


def test_weights_cross_once_and_stacks_never():
    model, xs = StackedLSTM(2, 7, TWO), torch.randn(5, 3, 7)
    assert_same(cf.function(model), model, [xs], list(model.parameters()))
    graph = cf.function(model).graph(xs)
    for half in (graph, graph.backward):
        sends = [vertex for vertex in half.vertices if vertex.kind == "Send" and vertex.value]
        assert {vertex.value.shape for vertex in sends if vertex.frame} == {(), (3, 7)}
        assert not [vertex for vertex in sends if vertex.value.kind == "stack" and vertex.frame]
        assert {v.device for v in half.vertices if v.name.startswith(("push", "pop"))} == {"", "cpu:1"}
        crossing = {v.kind for v in half.vertices for port in v.sources if port.node.device != v.device}
        assert crossing == {"Recv"}


@pytest.mark.parametrize("limit", [1, 2, 5])
def test_limit_bounds_how_far_one_device_runs_ahead(limit):
    function = cf.function(Pipeline(TWO, 4).requires_grad_(False))
    firings = function.graph(torch.ones(1, 4), torch.tensor(30)).firings(limit)
    done, leads = {"": 0, "cpu:1": 0}, []
    for firing in firings:
        if firing.vertex.name.startswith("addmm") and not firing.dead:
            done[firing.vertex.device] += 1
            leads.append(done[""] - done["cpu:1"])
    assert done == {"": 30, "cpu:1": 30} and max(leads) <= limit


def test_second_stage_need_not_end_before_the_first_goes_on():
    """The second stage waits for something that only a later trip's first stage does."""
    third_trip = threading.Event()

    @torch.library.custom_op("controlflow_tests::meet", mutates_args=())
    def meet(x: torch.Tensor, waits: bool) -> torch.Tensor:
        if x == 2 and not waits:
            third_trip.set()
        assert not waits or third_trip.wait(20)
        return x.clone()

    meet.register_fake(lambda x, waits: torch.empty_like(x))
    function = cf.function(lambda xs: cf.map_fn(lambda x: on("cpu:1", meet)(meet(x, False), True), xs))
    assert function(torch.arange(4.0)).tolist() == [0, 1, 2, 3]
    assert function.explain().iterations_in_flight >= 3


def test_error_on_one_device_names_its_line_and_the_next_call_works():
    function = cf.function(lambda x, indices: cf.map_fn(on("cpu:1", lambda i: x[i]), indices))
    with pytest.raises(IndexError) as caught:
        function(torch.ones(3), torch.tensor([0, 9, 1]))
    assert "test_devices.py" in caught.value.__notes__[0]
    assert function(torch.arange(3.0), torch.tensor([0, 2, 1])).tolist() == [0, 2, 1]


def test_which_executor_runs():
    x = torch.ones(2)
    for device, options, expected in (
        ("cpu:0", {}, "compiled"),
        ("cpu:1", {}, "dataflow"),
        ("cpu:1", {"executor": "compiled"}, "compiled"),
    ):
        function = cf.function(on(device, torch.neg), **options)
        assert function(x).tolist() == [-1, -1] and function.explain().executor == expected
    assert "ignored cf.device" in function.explain()
    function = cf.function(torch.neg)
    for device, expected in (("cpu:1", "dataflow"), ("cpu", "compiled")):
        on(device, function)(x)
        assert function.explain().executor == expected


def test_bad_devices():
    with pytest.raises(ValueError, match="'tpu:0'"):
        cf.function(on("tpu:0", torch.neg))(torch.ones(1))
    with pytest.raises(ValueError, match="no 'gpu:63'"):
        cf.function(on("gpu:63", torch.neg))(torch.ones(1))
    with pytest.raises(RuntimeError, match=r"rank:1.*torchrun"):
        cf.function(on("rank:1", torch.neg))(torch.ones(1))
    with pytest.raises(cf.TraceError, match=r"'while\.tanh'"):
        cf.function(torch.neg, devices={"while.tanh": "cpu:1"})(torch.ones(1))


def test_loop_body_goes_to_placement_and_the_map_comes_back():
    layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def program(xs):
        def step(h, x):
            h = torch.tanh(layers[1](h) + layers[0](x))
            return h, cf.cond(h.sum() > 0, layers[2], torch.neg, (h,))

        return cf.scan(step, xs[0], xs)

    xs = torch.randn(6, 4, 8)
    body = cf.function(program).graph(xs).loop_body()
    ops = {op["name"]: op for op in body.ops}
    recurrence = {name for name, op in ops.items() if op["colocate"]}
    assert recurrence == {"while.linear", "while.add", "while.tanh"}
    assert {"source": "while.tanh", "target": "while.cond", "size_bytes": 128, "output": 0} in body.edges
    for name in ("while.linear", "while.linear2", "while.tanh", "while.cond"):
        assert ops[name]["forward_ms"] > 0 < ops[name]["backward_ms"]

    cluster = placement.Cluster(tuple(placement.Device(name, "cpu") for name in TWO))
    edges = tuple(placement.Edge(**edge) for edge in body.edges)
    problem = placement.Problem(tuple(placement.Op(**op) for op in body.ops), edges, cluster, "pipeline")
    devices = placement.search(problem, "contiguous", progress=False).devices
    spread = cf.function(program, devices=devices)
    assert_same(spread, program, [xs], list(layers.parameters()))
    graph = spread.graph(xs)
    for half in (graph, graph.backward):
        for vertex in half.vertices:
            if vertex.op and (call := ".".join(vertex.op.call.split(".")[:2])) in devices:
                assert (vertex.device or "cpu:0") == devices[call]
    with torch.no_grad():  # names do not depend on the mode or the shapes
        assert_same(spread, program, [xs[:2, :1]])
    with pytest.raises(ValueError, match="no loop is called"):
        graph.loop_body("for")


@pytest.mark.gpu
def test_layers_on_the_cpu_and_a_gpu():
    model, xs = StackedLSTM(2, 16, ["cpu:0", "gpu:0"]), torch.randn(9, 4, 16)
    assert_same(cf.function(model), model, [xs], list(model.parameters()), rtol=1e-3, atol=1e-4)
