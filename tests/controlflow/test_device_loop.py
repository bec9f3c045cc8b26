"""The CUDA path, as far as it runs without a card."""

from unittest import mock

import pytest
import torch

from mlsys_kit import controlflow as cf
from mlsys_kit.controlflow import buffers, device_loop, executors
from mlsys_kit.hardware import cuda, cuda_graph
from mlsys_kit.hardware.doctor import missing_for_triton
from tests.controlflow.support import HostDriver, assert_same, gradients, leaf


def decay(x, trips):
    def body(i, x):
        return i + 1, cf.cond(i % 2 == 0, torch.sin, lambda x: x * 0.99, (x,))

    return cf.while_loop(lambda i, x: i < trips, body, (0, x))[1]


def launches(function):
    return [loop.launches for loop in function._cache.latest.executor.built.values()]


@pytest.mark.parametrize(("budget", "entries", "expected"), [(4096, 4096, 1), (10, 4096, 10), (4096, 25, 4)])
def test_host_steps_in_only_when_the_budget_or_a_stack_ends(
    on_buffers, monkeypatch, budget, entries, expected
):
    monkeypatch.setattr(device_loop, "TRIP_BUDGET", budget)
    monkeypatch.setattr(buffers, "MAX_STACK_ENTRIES", entries)
    function, x = cf.function(decay), leaf([1.0, 2.0])
    assert_same(function, decay, [x, torch.tensor(100)], [x])
    assert launches(function) == [expected, expected]


def test_branch_first_taken_in_a_later_call(on_buffers):
    function, x = cf.function(decay), leaf([1.0, 2.0])
    for trips in (0, 1, 6):
        assert_same(function, decay, [x, torch.tensor(trips)], [x])
    assert launches(function) == [1, 1]


def test_failed_capture_falls_back_and_says_why(on_buffers, monkeypatch):
    monkeypatch.setattr(HostDriver, "capture", mock.Mock(side_effect=RuntimeError("not permitted")))
    function, x = cf.function(decay), leaf([1.0, 2.0])
    assert_same(function, decay, [x, torch.tensor(5)], [x])
    assert "capture failed: not permitted" in function.explain()


@pytest.mark.skipif(bool(missing_for_triton()), reason="Inductor needs a compiler")
def test_inductor_fuses_the_blocks(monkeypatch):
    choose = lambda joint, count, *_: executors.DeviceGraphs(joint, count, HostDriver())  # noqa: E731
    monkeypatch.setattr(executors, "choose", choose)
    function = cf.function(lambda v, a: cf.while_loop(lambda v: v < 100, lambda v: (v * a,), (v,))[0])
    v, a = leaf(2.0), leaf(3.0)
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):
        result = function(v, a)
        assert (result.item(), gradients(result, [a])[0].item()) == (162, 216)
    assert "could not fuse" not in function.explain()


@pytest.mark.skipif(cuda.nvrtc_version() is None, reason="needs NVRTC")
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
def test_condition_kernel_compiles(architecture):
    cubin = cuda.compile_source(cuda_graph.SET_CONDITION, architecture)
    assert cubin.startswith(b"\x7fELF") and b"set_condition" in cubin


def test_while_node_sets_its_condition_before_it_and_after_its_body(monkeypatch):
    """With the driver's real structures, and its calls replaced."""
    real = pytest.importorskip("cuda.bindings.driver")
    driver, ok = mock.Mock(), real.CUresult.CUDA_SUCCESS
    for name in ("CUgraphNodeType", "CUgraphConditionalNodeType", "CUDA_KERNEL_NODE_PARAMS"):
        setattr(driver, name, getattr(real, name))
    params = driver.CUgraphNodeParams.return_value
    params.conditional.phGraph_out = ["body"]
    added = []
    for name, node in (("Node_v2", "while"), ("KernelNode", "set"), ("ChildGraphNode", "work")):
        add = lambda graph, after, *_, node=node: (added.append((graph, after, node)), (ok, node))[1]  # noqa: E731
        setattr(driver, f"cuGraphAdd{name}", add)
    driver.cuCtxGetCurrent.return_value = driver.cuGraphConditionalHandleCreate.return_value = ok, 7
    monkeypatch.setattr(cuda_graph, "_set_condition_kernel", lambda _: mock.Mock(handle=real.CUfunction(1)))
    graphs = object.__new__(cuda_graph.CudaGraphs)
    graphs.device, graphs._driver = None, driver

    graphs._chain("top", [graphs.repeat(torch.tensor(2), 2, 2, [mock.Mock()]), mock.Mock()])

    assert added == [
        ("top", [], "set"),
        ("top", ["set"], "while"),
        ("body", [], "work"),
        ("body", ["work"], "set"),
        ("top", ["while"], "work"),
    ]
    assert params.conditional.type == real.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_WHILE
