"""A traced function, ready to run and joined to torch's autograd."""

import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch

from mlsys_kit.controlflow import executors, ops
from mlsys_kit.controlflow import torch_internals as internals
from mlsys_kit.controlflow.devices import placed
from mlsys_kit.controlflow.graph import Graph, Op, Value, walk
from mlsys_kit.controlflow.simplify import dependencies, reachable, simplify, without_cotangents
from mlsys_kit.controlflow.swap import Swap, Tape
from mlsys_kit.controlflow.trace import Trace


class Program:
    def __init__(self, trace: Trace, options: executors.Options) -> None:
        self.written, self.differentiable = trace.written, trace.differentiable
        self.reached, self.rebuild = trace.reached, trace.rebuild
        self.result_count = len(trace.differentiable)
        graph = placed(trace.graph, lambda op: op.device)
        self.joint = Graph(graph.inputs, simplify(graph.body))
        self.swap = None if options.swap_bytes is None else Swap(options.swap_bytes)
        self.executor = executors.choose(self.joint, self.result_count, options, self.swap)
        self._forward = self.executor.build(self.executor.forward, self.result_count, "forward")
        self._backwards: dict[tuple[bool, ...], tuple[Callable[..., list[Any]], list[int]]] = {}
        self.needed_later = _saved_inputs(self.executor.forward, self.result_count)

    def __call__(self, inputs: list[torch.Tensor]) -> Any:
        targets = [inputs[k] for k in self.written]
        if self.reached:
            for k in self.written:  # the backward pass may need what it held before
                inputs[k] = inputs[k].clone()
            results = _Call.apply(self, *inputs)
        else:
            results = self.forward(inputs)
        for target, content in zip(targets, results[self.result_count - len(targets) :], strict=False):
            target.copy_(content)
        return self.rebuild(results)

    def writes_to_shared_memory(self, inputs: Sequence[torch.Tensor]) -> bool:
        storages = [tensor.untyped_storage().data_ptr() for tensor in inputs] if self.written else []
        return any(storages[k] and storages.count(storages[k]) > 1 for k in self.written)

    def forward(self, inputs: Sequence[torch.Tensor]) -> list[Any]:
        if self.swap:
            self.swap.transfers = []
        try:
            with internals.below_autograd(), internals.without_autocast():  # the casts are in the graph
                return self._forward(*inputs)
        except BaseException as error:
            if self.swap:  # a notebook keeps the last traceback, which would keep the file
                traceback.clear_frames(error.__traceback__)
            raise

    def backward(self, saved: Sequence[Any], cotangents: Sequence[torch.Tensor | None]) -> list[Any]:
        present = tuple(cotangent is not None for cotangent in cotangents)
        if present not in self._backwards:
            graph = self.executor.backward
            seeds = graph.inputs[len(saved) :]
            absent = {seed for seed, there in zip(seeds, present, strict=True) if not there}
            graph, remains = without_cotangents(graph, absent, set(seeds) - absent)
            built = self.executor.build(graph, len(graph.body.results), "backward")
            self._backwards[present] = built, list(compress(self.reached, remains))
        run, reached = self._backwards[present]
        with internals.below_autograd(), internals.without_autocast():
            found = run(
                *saved, *(cotangent.contiguous() for cotangent in cotangents if cotangent is not None)
            )
        by_input = dict(zip(reached, found, strict=True))
        return [by_input.get(k) for k in range(len(self.joint.inputs))]


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = program.forward(inputs)
        ctx.program, ctx.saved = program, results[program.result_count :]
        ctx.save_for_backward(*(inputs[k] for k in program.needed_later))
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(r for r, flag in zip(results, program.differentiable, strict=False) if not flag)
        )
        return tuple(results[: program.result_count])

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "A cf.function has no second derivative, so it refuses create_graph=True. "
                "The undecorated function, its __wrapped__, runs as plain Python and has one."
            )
        _ = ctx.saved_tensors  # raises if one of them has been written to since
        saved = ctx.saved
        if saved is None:
            raise RuntimeError("Trying to backward through the graph a second time; pass retain_graph=True.")
        if not internals.backward_keeps_graph():
            ctx.saved = None  # or the stacks would live as long as the loss does
        return None, *ctx.program.backward(saved, list(compress(cotangents, ctx.program.differentiable)))


def _saved_inputs(forward: Graph, result_count: int) -> list[int]:
    """The inputs whose memory the backward pass may read."""
    shares: dict[Value, list[Value]] = defaultdict(list, dependencies(forward.body))
    for op in walk(*forward.body.nodes):
        if isinstance(op, Op) and not (ops.is_view(op) or op.target in (ops.push, Tape.push)):
            shares |= {output: [] for output in op.outputs}
    saved = reachable(list(forward.body.results[result_count:]), shares)
    return [k for k, value in enumerate(forward.inputs) if value in saved]
