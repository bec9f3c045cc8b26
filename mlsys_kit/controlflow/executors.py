"""The ways to run a graph. Each turns a graph into a function from its inputs to its results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from mlsys_kit.controlflow import wire
from mlsys_kit.controlflow.cpu import GeneratedCode, NativeCode
from mlsys_kit.controlflow.dataflow import lower
from mlsys_kit.controlflow.device_loop import DeviceLoop, Driver
from mlsys_kit.controlflow.devices import device_of, home_name, placed, rank_of
from mlsys_kit.controlflow.graph import Graph, Value, all_ops, definitions
from mlsys_kit.controlflow.partition import Partitions, partition
from mlsys_kit.controlflow.plan import obstacle
from mlsys_kit.controlflow.rendezvous import PartitionedExecutor
from mlsys_kit.controlflow.reuse import reuse_buffers
from mlsys_kit.controlflow.stacks import halves
from mlsys_kit.controlflow.swap import Swap
from mlsys_kit.controlflow.tokens import TokenExecutor
from mlsys_kit.hardware import cuda
from mlsys_kit.hardware.cuda_graph import CudaGraphs
from mlsys_kit.hardware.doctor import missing_for_triton


@dataclass(frozen=True)
class Options:
    executor: str
    parallel_iterations: int
    swap_bytes: int | None
    devices: Mapping[str, str] = field(default_factory=dict)


class Tokens(GeneratedCode):
    """The paper's executor, on one device or several."""

    name = "dataflow"

    def __init__(
        self,
        joint: Graph,
        result_count: int,
        parallel_iterations: int,
        reason: str = "",
        swap: Swap | None = None,
    ) -> None:
        super().__init__(joint, result_count, reason, swap)
        self.parallel_iterations, self.home = parallel_iterations, home_name(joint)
        self.devices = sorted({"", *(op.device for op in all_ops(joint.body))})
        self.path = "the token executor"
        if len(self.devices) > 1:
            self.path += f" on {', '.join(name or self.home for name in self.devices)}"
        made_by = definitions(*self.forward.body.nodes)
        self.saved_on: dict[Value, str] = {
            value: device_of(value, made_by) for value in self.forward.body.results[result_count:]
        }
        self.built: list[TokenExecutor | PartitionedExecutor] = []

    def partitions(self, graph: Graph, private_results: int) -> Partitions:
        ranks = range(1, wire.rank_count()) if any(map(rank_of, self.devices)) else ()
        callers = ["", *(f"rank:{rank}" for rank in ranks)]
        return partition(lower(graph, self.saved_on), private_results, callers)

    def wired(self, partitions: Partitions, limit: int) -> TokenExecutor | PartitionedExecutor:
        if len(self.devices) == 1:
            return TokenExecutor(partitions.vertices, limit)
        return PartitionedExecutor(partitions, limit, self.home)

    def build(self, graph: Graph, private_results: int, name: str) -> Callable[..., list[Any]]:
        partitions = self.partitions(reuse_buffers(graph, private_results), private_results)
        self.built.append(self.wired(partitions, self.parallel_iterations))
        return self.built[-1]

    def backward_arguments(self, saved: Sequence[Any]) -> list[Any]:
        """For the gradient of the sum of the results."""
        seeds = self.backward.inputs[len(saved) :]
        return [*saved, *(torch.ones(v.shape, dtype=v.dtype, device=v.device) for v in seeds)]

    def in_flight(self) -> int:
        return max(executor.most_in_flight for executor in self.built)


class DeviceGraphs:
    """One CUDA graph for the forward pass, and one for the backward."""

    name = "compiled"
    path = "a CUDA graph"

    def __init__(
        self,
        joint: Graph,
        result_count: int,
        driver: Driver,
        unfused_because: str = "",
        swap: Swap | None = None,
    ) -> None:
        self.forward, self.backward = halves(joint, result_count)
        self.driver, self.unfused_because, self.swap = driver, unfused_because, swap
        self.built: dict[str, DeviceLoop] = {}

    def build(self, graph: Graph, private_results: int, name: str) -> Callable[..., list[Any]]:
        loop = self.built[name] = DeviceLoop(
            graph, private_results, self.driver, fuse=not self.unfused_because, swap=self.swap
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


def choose(joint: Graph, result_count: int, options: Options, swap: Swap | None) -> Executor:
    spans_devices = any(op.device for op in all_ops(joint.body))
    notes = []
    if spans_devices and options.executor == "compiled":
        notes.append('It ignored cf.device: the compiled executor has one device. Use executor="auto".')
        joint, spans_devices = placed(joint, lambda _: ""), False
    why_not = obstacle(*halves(joint, result_count))
    notes += [f"A CUDA graph cannot hold it: {why_not}."] if why_not else []
    if spans_devices or options.executor == "dataflow":
        return Tokens(joint, result_count, options.parallel_iterations, "\n".join(notes), swap)
    device = None if why_not else _only_gpu(joint)
    if device and cuda.nvrtc_version() is None:
        notes.append("A CUDA graph needs NVRTC and cuda-bindings, which are missing.")
    elif device:
        missing = " and ".join(missing_for_triton())
        unfused = missing and f"Inductor needs {missing}"
        return DeviceGraphs(joint, result_count, CudaGraphs(device), unfused, swap)
    return NativeCode(joint, result_count, "\n".join(notes), swap)


def _only_gpu(graph: Graph) -> torch.device | None:
    devices = {value.device for value in (*graph.inputs, *definitions(*graph.body.nodes))} - {
        torch.device("cpu")
    }
    device = devices.pop() if len(devices) == 1 else None
    return device if device and device.type == "cuda" else None
