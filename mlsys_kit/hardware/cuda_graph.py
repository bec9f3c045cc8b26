"""CUDA graphs with IF and WHILE nodes (CUDA 12.4 or newer). These are all the driver calls that they need.

Torch captures each straight piece of work. The pieces go, as child graphs, into a graph built here.
"""

import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mlsys_kit.hardware import cuda
from mlsys_kit.hardware.cuda import check

SET_CONDITION = r"""
extern "C" __device__ __cudart_builtin__ void cudaGraphSetConditional(unsigned long long, unsigned int);

extern "C" __global__ void set_condition(
    unsigned long long handle, const long long* value, long long first, long long last) {
  cudaGraphSetConditional(handle, first <= *value && *value <= last);
}
"""

_one_capture_at_a_time = threading.Lock()  # they share a stream


@dataclass(frozen=True)
class Conditional:
    """Runs `nodes` if, or while, `first <= register <= last`. The register is a 0-d int64 tensor."""

    kind: str
    register: torch.Tensor
    first: int
    last: int
    nodes: Sequence["torch.cuda.CUDAGraph | Conditional"]


class CudaGraphs:
    def __init__(self, device: torch.device) -> None:
        from cuda.bindings import driver

        self.device, self._driver = device, driver
        self._pool = torch.cuda.graph_pool_handle()  # pieces run one at a time, so they can share scratch
        self._first: torch.cuda.CUDAGraph | None = None  # torch refuses a pool once all its graphs have gone

    def capture(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        """Record the kernels of `work` without running them. It must have run before, and return nothing."""
        piece = torch.cuda.CUDAGraph(keep_graph=True)
        with (
            _one_capture_at_a_time,
            _own_workspace(),
            torch.cuda.device(self.device),
            torch.cuda.stream(stream := _capture_stream(self.device)),  # restored even if the capture raises
            torch.cuda.graph(piece, self._pool, stream, capture_error_mode="thread_local"),
        ):
            work()
        self._first = self._first or piece
        return piece

    def when(self, register: torch.Tensor, first: int, last: int, nodes: Sequence[Any]) -> Conditional:
        return Conditional("IF", register, first, last, nodes)

    def repeat(self, register: torch.Tensor, first: int, last: int, nodes: Sequence[Any]) -> Conditional:
        return Conditional("WHILE", register, first, last, nodes)

    def instantiate(self, nodes: Sequence[Any]) -> Callable[[], None]:
        """A function that launches the nodes, in order, on torch's current stream."""
        driver = self._driver
        with torch.cuda.device(self.device):
            graph = check(driver.cuGraphCreate(0))
            try:
                self._chain(graph, nodes)
                executable = check(driver.cuGraphInstantiate(graph, 0))
            finally:
                driver.cuGraphDestroy(graph)

        def launch(_keeps_memory_alive: object = nodes) -> None:
            with torch.cuda.device(self.device):
                check(driver.cuGraphLaunch(executable, torch.cuda.current_stream().cuda_stream))

        weakref.finalize(launch, driver.cuGraphExecDestroy, executable)
        return launch

    def _chain(self, graph: Any, nodes: Sequence[Any]) -> list[Any]:
        """Add the nodes one after another. Returns what a further node would wait for."""
        driver = self._driver
        after: list[Any] = []
        for node in nodes:
            if isinstance(node, Conditional):
                after = self._conditional(graph, after, node)
            else:
                after = [
                    check(driver.cuGraphAddChildGraphNode(graph, after, len(after), node.raw_cuda_graph()))
                ]
        return after

    def _conditional(self, graph: Any, after: list[Any], node: Conditional) -> list[Any]:
        driver = self._driver
        context = check(driver.cuCtxGetCurrent())
        handle = check(driver.cuGraphConditionalHandleCreate(graph, context, 0, 0))
        params = driver.CUgraphNodeParams()
        params.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        params.conditional.handle, params.conditional.ctx, params.conditional.size = handle, context, 1
        params.conditional.type = getattr(
            driver.CUgraphConditionalNodeType, f"CU_GRAPH_COND_TYPE_{node.kind}"
        )
        add_node = getattr(driver, "cuGraphAddNode_v2", driver.cuGraphAddNode)  # CUDA 13 dropped the suffix
        added = check(add_node(graph, self._set_condition(graph, after, handle, node), None, 1, params))
        body = params.conditional.phGraph_out[0]
        end = self._chain(body, node.nodes)
        if node.kind == "WHILE":
            self._set_condition(body, end, handle, node)
        return [added]

    def _set_condition(self, graph: Any, after: list[Any], handle: Any, node: Conditional) -> list[Any]:
        numbers = (int(handle), node.register.data_ptr(), node.first, node.last)
        arguments = [ctypes.c_uint64(number) for number in numbers]
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        params = self._driver.CUDA_KERNEL_NODE_PARAMS()
        params.func, params.kernelParams = (
            _set_condition_kernel(self.device).handle,
            ctypes.addressof(pointers),
        )
        params.gridDimX = params.gridDimY = params.gridDimZ = 1
        params.blockDimX = params.blockDimY = params.blockDimZ = 1
        return [check(self._driver.cuGraphAddKernelNode(graph, after, len(after), params))]


@contextlib.contextmanager
def _own_workspace() -> Iterator[None]:
    """Make cuBLAS take its scratch from this capture's pool, as torch's own graph trees do.

    Torch keeps one workspace for each stream, and frees it with whichever graph of that stream goes first.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@functools.cache
def _set_condition_kernel(device: torch.device) -> cuda.Function:
    return cuda.Function(
        cuda.compile_source(SET_CONDITION, cuda.architecture(device)), "set_condition", device
    )


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
