"""What one op costs, forward and backward: timed on a device, or estimated from a datasheet."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils.flop_counter import FlopCounterMode

from mlsys_kit.hardware.timing import measure
from mlsys_kit.placement import private
from mlsys_kit.placement.clusters import Roofline
from mlsys_kit.placement.graph import on_memory, region, writes
from mlsys_kit.placement.private import tensors
from mlsys_kit.placement.replay import record_cuda_graph

CALLS_PER_GRAPH = 8
META = torch.device("meta")


class Facts(NamedTuple):
    """What autograd makes of an op. Tensors are counted through its inputs and then its outputs."""

    tracked: list[bool]  # for each output: whether it needs a gradient
    kept: list[bool]  # for each input and output: whether the backward pass needs its value
    hidden_bytes: int  # what else is saved, such as a dropout's mask


class Call:
    """One op, with inputs of its own in some memory, so that running it disturbs nothing."""

    def __init__(
        self, node: fx.Node, values: dict[fx.Node, Any], tracked: set[fx.Node], memory: torch.device
    ) -> None:
        self.memory, self.leaves, self.inputs = memory, list[Tensor](), list[Tensor]()
        written = writes(node)

        def own(source: fx.Node, x: Tensor) -> Tensor:
            x = x.detach().to(memory)
            if source in tracked and (x.is_floating_point() or x.is_complex()):
                self.leaves.append(x.requires_grad_())
            self.inputs.append(x.clone() if source in written else x)
            return self.inputs[-1]

        owned = {n: private.tree_map_only(Tensor, functools.partial(own, n), x) for n, x in values.items()}
        self.forward = bind(node, owned, memory)

    def backward(self, result: Any) -> Callable[[], Any] | None:
        outputs = [x for x in tensors(result) if x.requires_grad]
        if not outputs or not self.leaves:
            return None
        seeds = [torch.ones_like(x) for x in outputs]
        return lambda: torch.autograd.grad(outputs, self.leaves, seeds, retain_graph=True, allow_unused=True)

    def facts(self) -> Facts:
        saved: dict[int, Tensor] = {}

        def note(x: Tensor) -> Tensor:
            return saved.setdefault(private.storage_id(x), x.detach())

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):  # nothing is ever unpacked
            outputs = tensors(self.forward())
        visible = [private.storage_id(x) for x in (*self.inputs, *outputs)]
        hidden_bytes = sum(x.untyped_storage().nbytes() for key, x in saved.items() if key not in visible)
        return Facts([x.requires_grad for x in outputs], [key in saved for key in visible], hidden_bytes)


def bind(node: fx.Node, values: dict[fx.Node, Any], memory: torch.device) -> Callable[[], Any]:
    arguments = on_memory((node.args, node.kwargs), memory)
    args, kwargs = fx.node.map_arg(
        arguments, lambda n: region(n, memory) if n.op == "get_attr" else values[n]
    )
    target: Any = node.target
    return functools.partial(target, *args, **kwargs)


def timed_ms(call: Call, graphed: bool) -> tuple[float, float]:
    """Runs on the device's worker, and so with its threads or its stream."""
    backward = call.backward(call.forward())
    backward_ms = time_ms(backward, call.memory, graphed) if backward else 0.0
    return time_ms(call.forward, call.memory, graphed), max(
        backward_ms - _engine_start_ms(call.memory, graphed), 0.0
    )


def timed_sum_ms(size_bytes: int, memory: torch.device, graphed: bool) -> float:
    """Adding one gradient to another."""
    total, more = torch.zeros(2, size_bytes // 4, device=memory)
    return time_ms(lambda: total.add_(more), memory, graphed)


def time_ms(work: Callable[[], Any], memory: torch.device, graphed: bool) -> float:
    """`graphed` leaves out the host's time to launch, as a placement inside a CUDA graph does."""
    if graphed:
        work()
        try:
            _, replay = record_cuda_graph(lambda: [id(work()) for _ in range(CALLS_PER_GRAPH)], memory)
        except RuntimeError:  # an op that waits for the host
            return time_ms(work, memory, graphed=False)
        return time_ms(replay, memory, graphed=False) / CALLS_PER_GRAPH
    return 1e3 * min(measure(work, memory, repeats=3, sample_s=2e-4).samples_s)


@functools.cache
def _engine_start_ms(memory: torch.device, graphed: bool) -> float:
    """A step starts autograd's engine once, not once for each op."""
    x = torch.ones(1, device=memory, requires_grad=True)
    view = x.view(1)
    return time_ms(lambda: torch.autograd.grad(view, x, x.detach(), retain_graph=True), memory, graphed)


def flops(call: Call) -> tuple[int, int]:
    with FlopCounterMode(display=False) as counter:
        backward = call.backward(call.forward())
        forward_flops = counter.get_total_flops()
        if backward:
            backward()
    return forward_flops, counter.get_total_flops() - forward_flops


def estimated_ms(
    card: Roofline, work: tuple[int, int], moved_bytes: int, gradient_bytes: int
) -> tuple[float, float]:
    """One kernel each way. The backward one moves what the forward one did, and the inputs' gradients."""
    backward_ms = card.time_ms(work[1], moved_bytes + gradient_bytes) if gradient_bytes else 0.0
    return card.time_ms(work[0], moved_bytes), backward_ms
