"""The `compile` fixture: cf.function on each executor, failing if the call fell back to plain Python."""

import random

import pytest
import torch

from mlsys_kit import controlflow as cf
from mlsys_kit.controlflow import buffers, device_loop, executors
from mlsys_kit.controlflow.devices import placed
from mlsys_kit.controlflow.plan import obstacle
from tests.controlflow.support import HostDriver

TOKENS = {"executor": "dataflow"}
COMPILED = {"executor": "compiled"}
# Options, and the devices among which ops are dealt at random.
EXECUTORS = {
    "default": (COMPILED, []),
    "generated": (COMPILED, []),
    "swapping": (COMPILED | {"swap_memory": 64}, []),
    "buffers": (COMPILED, []),
    "tokens-1": (TOKENS | {"parallel_iterations": 1}, []),
    "tokens-2": (TOKENS | {"parallel_iterations": 2}, []),
    "tokens-32": (TOKENS, []),
    "two-devices": (TOKENS | {"parallel_iterations": 1}, ["cpu:0", "cpu:1"]),
    "three-devices": (TOKENS | {"swap_memory": 256}, ["cpu:0", "cpu:1", "cpu:2"]),
    "cuda": (COMPILED, []),
    "cuda-swapping": (COMPILED | {"swap_memory": 64}, []),
    "cuda-streams": (TOKENS | {"swap_memory": 256}, ["gpu:0", "gpu:0/stream:1", "gpu:0/stream:2"]),
}
if torch.distributed.is_initialized():  # test_ranks.py runs the corpus inside real ranks
    EXECUTORS = {"ranks": (TOKENS | {"parallel_iterations": 2}, ["rank:0", "rank:1"])}


@pytest.fixture
def on_buffers(monkeypatch):
    """Send "compiled" down the CUDA path, with a driver that works on CPU tensors."""
    choose = executors.choose

    def choose_buffers(joint, result_count, options, swap):
        if obstacle(*executors.halves(joint, result_count)):
            return choose(joint, result_count, options, swap)
        return executors.DeviceGraphs(joint, result_count, HostDriver(), "this is a test", swap)

    monkeypatch.setattr(executors, "choose", choose_buffers)


@pytest.fixture(params=[pytest.param(k, marks=[pytest.mark.gpu] * k.startswith("cuda")) for k in EXECUTORS])
def compile(request, monkeypatch):
    kind = request.param
    options, devices = EXECUTORS[kind]
    torch.manual_seed(0)
    monkeypatch.setattr(buffers, "MAX_STACK_ENTRIES", 3)  # so that ordinary tests stop and relaunch
    monkeypatch.setattr(device_loop, "TRIP_BUDGET", 5)
    if kind == "generated":
        monkeypatch.setattr(executors, "NativeCode", executors.GeneratedCode)
    if kind == "buffers":
        request.getfixturevalue("on_buffers")
    if kind.startswith("cuda"):
        torch.set_default_device("cuda")
        request.addfinalizer(lambda: torch.set_default_device(None))
    if devices:
        rng, choose = random.Random(request.node.name), executors.choose
        deal = lambda joint, *rest: choose(placed(joint, lambda _: rng.choice(devices)), *rest)  # noqa: E731
        monkeypatch.setattr(executors, "choose", deal)

    def compile(function, falls_back=None):
        compiled = cf.function(function, **options)

        def call(*args, **kwargs):
            result = compiled(*args, **kwargs)
            explanation = compiled.explain()
            assert explanation.executor == ("python" if falls_back else options["executor"]), explanation
            assert (falls_back or "") in explanation
            assert "capture failed" not in explanation and "could not fuse" not in explanation
            return result

        call.function = compiled
        return call

    return compile
