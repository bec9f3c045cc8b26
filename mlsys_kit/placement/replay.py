"""A placement on the streams of one GPU, recorded as CUDA graphs so that launches cost no Python."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mlsys_kit.placement.executor import Executor

Recorder = Callable[[Callable[[], Any], torch.device], tuple[Any, Callable[[], None]]]


def record_cuda_graph(work: Callable[[], Any], gpu: torch.device) -> tuple[Any, Callable[[], None]]:
    """What `work` returns, and a function that does the work again into the same tensors.

    Workers' streams join the capture by waiting for the capturing stream, and leave when it waits for them.
    """
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(gpu):
        current = torch.cuda.current_stream()
        stream = torch.cuda.Stream() if current == torch.cuda.default_stream() else current
        # The outer context restores the stream even if the capture fails.
        with torch.cuda.stream(current), torch.cuda.graph(graph, stream=stream):
            result = work()
    return result, graph.replay


class Ticket:
    """Held by the call whose activations the graph's memory now has."""


class Replay:
    """Has an Executor's `forward` and `backward`, for one pattern of tracked leaves."""

    def __init__(
        self, executor: Executor, leaves: Sequence[Tensor], tracked: Sequence[bool], record: Recorder
    ) -> None:
        graph, gpu = executor.graph, executor.memories[0]
        self.executor = executor
        self.copied = [index for index, leaf in enumerate(graph.leaves) if leaf not in graph.state]
        self.fixed = [x.detach().clone() if i in self.copied else x.detach() for i, x in enumerate(leaves)]
        self.ticket: Callable[[], Ticket | None] = lambda: None
        tapes: list[Any] = []

        def forward() -> list[Any]:
            results, tapes[:] = executor.forward(self.fixed, tracked)
            return results

        def backward() -> list[Tensor | None]:
            return executor.backward(tapes, self.gradients, keep=True)

        # Libraries set themselves up in a first, real run. It must leave no trace in buffers or seeds.
        written = [x for leaf, x in zip(graph.leaves, self.fixed, strict=True) if leaf in graph.written]
        before = [x.clone() for x in written]
        try:
            with torch.random.fork_rng([gpu] if gpu.type == "cuda" else []):
                self.gradients = [torch.zeros_like(x) if _is_tracked(x) else None for x in forward()]
                if any(tracked):
                    backward()
                self.results, self.replay_forward = record(forward, gpu)
                if any(tracked):
                    self.answers, self.replay_backward = record(backward, gpu)
        finally:
            for x, original in zip(written, before, strict=True):
                x.copy_(original)

    def serves(self, leaves: Sequence[Tensor]) -> bool:
        """False once a weight has moved, since a graph holds addresses."""
        moved = {
            i for i, (a, b) in enumerate(zip(leaves, self.fixed, strict=True)) if a.data_ptr() != b.data_ptr()
        }
        return moved.issubset(self.copied)

    def forward(self, leaves: Sequence[Tensor], tracked: Sequence[bool]) -> tuple[list[Any], Any]:
        if self.ticket() is not None:  # a replay would overwrite what an earlier call's backward pass needs
            return self.executor.forward(leaves, tracked)
        for index in self.copied:
            self.fixed[index].copy_(leaves[index])
        self.replay_forward()
        ticket = Ticket()
        self.ticket = weakref.ref(ticket)
        # The next replay overwrites the graph's own tensors, so callers get copies.
        copies = [
            x.detach().clone().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x
            for x in self.results
        ]
        return copies, ticket

    def backward(self, tapes: Any, gradients: Sequence[Tensor | None], keep: bool) -> list[Tensor | None]:
        if not isinstance(tapes, Ticket):
            return self.executor.backward(tapes, gradients, keep)
        for fixed, gradient in zip(self.gradients, gradients, strict=True):
            if fixed is not None:
                fixed.zero_() if gradient is None else fixed.copy_(gradient)
        self.replay_backward()
        return [None if answer is None else answer.clone() for answer in self.answers]


def _is_tracked(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad
