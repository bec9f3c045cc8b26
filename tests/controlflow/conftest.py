"""The `compile` fixture: cf.function on each executor, failing if the call fell back to plain Python."""

import pytest
import torch

from mlsys_kit import controlflow as cf
from mlsys_kit.controlflow import buffers, cpu, device_loop, executors
from mlsys_kit.controlflow.plan import obstacle
from tests.controlflow.support import HostDriver

EXECUTORS = [
    "default",
    "generated",
    "tokens-1",
    "tokens-2",
    "tokens-32",
    "buffers",
    pytest.param("cuda", marks=pytest.mark.gpu),
]


@pytest.fixture
def on_buffers(monkeypatch):
    """Send "compiled" down the CUDA path, with a driver that works on CPU tensors."""
    choose = executors.choose

    def choose_buffers(joint, result_count, *options):
        if obstacle(*executors.halves(joint, result_count)):
            return choose(joint, result_count, *options)
        return executors.DeviceGraphs(joint, result_count, HostDriver(), "this is a test")

    monkeypatch.setattr(executors, "choose", choose_buffers)


@pytest.fixture(params=EXECUTORS)
def compile(request, monkeypatch):
    kind, _, limit = request.param.partition("-")
    if kind in ("buffers", "cuda"):  # small enough that ordinary tests stop and relaunch
        monkeypatch.setattr(buffers, "MAX_STACK_ENTRIES", 3)
        monkeypatch.setattr(device_loop, "TRIP_BUDGET", 5)
    if kind == "generated":
        monkeypatch.setattr(cpu, "compiled", cpu.GeneratedCode)
    if kind == "buffers":
        request.getfixturevalue("on_buffers")
    if kind == "cuda":
        torch.set_default_device("cuda")
        request.addfinalizer(lambda: torch.set_default_device(None))
    options = (
        {"executor": "dataflow", "parallel_iterations": int(limit)} if limit else {"executor": "compiled"}
    )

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
