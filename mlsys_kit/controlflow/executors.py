"""The ways to run a graph. Each turns a graph into a function from its inputs to its results."""

from collections.abc import Callable
from typing import Any

import torch

from mlsys_kit.controlflow import cpu
from mlsys_kit.controlflow.cpu import GeneratedCode
from mlsys_kit.controlflow.dataflow import lower
from mlsys_kit.controlflow.device_loop import DeviceLoop, Driver
from mlsys_kit.controlflow.graph import Graph, definitions
from mlsys_kit.controlflow.plan import obstacle
from mlsys_kit.controlflow.reuse import reuse_buffers
from mlsys_kit.controlflow.stacks import halves
from mlsys_kit.controlflow.tokens import TokenExecutor
from mlsys_kit.hardware import cuda
from mlsys_kit.hardware.cuda_graph import CudaGraphs
from mlsys_kit.hardware.doctor import missing_for_triton


class Tokens(GeneratedCode):
    """The paper's executor."""

    name = "dataflow"
    path = "the token executor"

    def __init__(self, joint: Graph, result_count: int, parallel_iterations: int, reason: str = "") -> None:
        super().__init__(joint, result_count, reason)
        self.parallel_iterations = parallel_iterations
        self.built: list[TokenExecutor] = []

    def build(self, graph: Graph, private_results: int, name: str) -> TokenExecutor:
        self.built.append(
            TokenExecutor(lower(reuse_buffers(graph, private_results)), self.parallel_iterations)
        )
        return self.built[-1]

    def in_flight(self) -> int:
        return max(executor.most_in_flight for executor in self.built)


class DeviceGraphs:
    """One CUDA graph for the forward pass, and one for the backward."""

    name = "compiled"
    path = "a CUDA graph"

    def __init__(self, joint: Graph, result_count: int, driver: Driver, unfused_because: str = "") -> None:
        self.forward, self.backward = halves(joint, result_count)
        self.driver, self.unfused_because = driver, unfused_because
        self.built: dict[str, DeviceLoop] = {}

    def build(self, graph: Graph, private_results: int, name: str) -> Callable[..., list[Any]]:
        loop = self.built[name] = DeviceLoop(
            graph, private_results, self.driver, fuse=not self.unfused_because
        )
        return loop

    def notes(self) -> list[str]:
        notes = [f"Its blocks are not fused: {self.unfused_because}."] if self.unfused_because else []
        for name, loop in self.built.items():
            notes += [f"The {name} graph was launched {loop.launches} time(s).", *loop.problems]
        return notes

    def in_flight(self) -> int:
        return 1


Executor = GeneratedCode | DeviceGraphs


def choose(joint: Graph, result_count: int, executor: str, parallel_iterations: int) -> Executor:
    why_not = obstacle(*halves(joint, result_count))
    reason = f"A CUDA graph cannot hold it: {why_not}." if why_not else ""
    if executor == "dataflow":
        return Tokens(joint, result_count, parallel_iterations, reason)
    device = None if why_not else _only_gpu(joint)
    if device and cuda.nvrtc_version() is None:
        reason = "A CUDA graph needs NVRTC and cuda-bindings, which are missing."
    elif device:
        missing = " and ".join(missing_for_triton())
        return DeviceGraphs(joint, result_count, CudaGraphs(device), missing and f"Inductor needs {missing}")
    return cpu.compiled(joint, result_count, reason)


def _only_gpu(graph: Graph) -> torch.device | None:
    devices = {value.device for value in (*graph.inputs, *definitions(*graph.body.nodes))} - {
        torch.device("cpu")
    }
    device = devices.pop() if len(devices) == 1 else None
    return device if device and device.type == "cuda" else None
