"""A graph cut into one straight-line program for each device, all run at once, forward and backward."""

import collections
import contextlib
import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from mlsys_kit.hardware.workers import Worker, run_together
from mlsys_kit.placement.graph import Graph, items, on_memory, region
from mlsys_kit.placement.mail import Mail, Port


@dataclass
class Part:
    """One device's share, as a function `(port, leaves) -> results`."""

    worker: Worker
    code: fx.Graph = field(default_factory=fx.Graph)
    leaves: list[int] = field(default_factory=list)  # positions in `graph.leaves`
    results: list[int] = field(default_factory=list)  # positions in `executor.results`
    program: Any = None


class Tape(NamedTuple):
    """What one device's backward pass needs from its forward pass."""

    port: Port
    leaves: list[Tensor]
    results: list[Any]


class Executor:
    def __init__(self, graph: Graph, worker_of: Mapping[str, Worker]) -> None:
        """`worker_of` has an entry for each op."""
        self.graph, self.boxes = graph, 0
        self.memories = [worker_of[graph.owner[leaf]].memory for leaf in graph.leaves]
        # Autograd forbids writing to a leaf, so a changed input is cloned, and returned for copying back.
        self.rewritten = [i for i, leaf in enumerate(graph.leaves) if leaf in graph.written - graph.state]
        values = [value for value in graph.outputs if isinstance(value, fx.Node)]
        self.results = values + [graph.leaves[index] for index in self.rewritten]
        self.parts = self._cut(worker_of)

    def _cut(self, worker_of: Mapping[str, Worker]) -> list[Part]:
        """A value is sent as soon as it is made, and received just before its first use on a device."""
        graph, parts = self.graph, {worker: Part(worker) for worker in worker_of.values()}
        ports = {worker: part.code.placeholder("port") for worker, part in parts.items()}
        given = {worker: part.code.placeholder("leaves") for worker, part in parts.items()}
        local: dict[Worker, dict[fx.Node, fx.Node]] = collections.defaultdict(dict)
        boxes: dict[tuple[fx.Node | str, Worker], int] = {}
        leaf_number = {leaf: index for index, leaf in enumerate(graph.leaves)}
        before = {earlier: later for later, earlier in graph.after.items()}

        def send(key: fx.Node | str, value: fx.Node | None, here: Worker, there: Worker) -> None:
            if there is not here and (key, there) not in boxes:
                boxes[key, there] = len(boxes)
                parts[here].code.call_method("send", (ports[here], boxes[key, there], value, there.memory))

        def receive(key: fx.Node | str, here: Worker, there: Worker) -> fx.Node:
            return parts[here].code.call_method("receive", (ports[here], boxes[key, here], there.memory))

        for name, node in graph.ops.items():
            here = worker_of[name]
            part, known = parts[here], local[here]
            for value in node.all_input_nodes:
                if value.op == "get_attr":
                    known[value] = part.code.node_copy(value)
                elif value not in known:
                    known[value] = receive(value, here, worker_of[graph.owner[value]])
            if name in graph.after and worker_of[graph.after[name]] is not here:
                receive(name, here, worker_of[graph.after[name]])
            if node.op == "placeholder":
                known[node] = part.code.call_function(operator.getitem, (given[here], len(part.leaves)))
                part.leaves.append(leaf_number[node])
                if leaf_number[node] in self.rewritten:
                    known[node] = part.code.call_method("clone", (known[node],))
            else:
                copy = known[node] = part.code.node_copy(node, known.__getitem__)
                copy.args, copy.kwargs = on_memory((copy.args, copy.kwargs), here.memory)
            for value in (node, *items(node)):
                if value is not node:
                    known[value] = part.code.node_copy(value, known.__getitem__)
                for reader in value.users:
                    if reader in graph.owner:
                        send(value, known[value], here, worker_of[graph.owner[reader]])
            if name in before:
                send(before[name], None, here, worker_of[before[name]])

        for index, value in enumerate(self.results):
            parts[worker_of[graph.owner[value]]].results.append(index)
        for worker, part in parts.items():
            part.code.output([local[worker][self.results[index]] for index in part.results])
            regions = {str(n.target): region(n, worker.memory) for n in local[worker] if n.op == "get_attr"}
            part.program = fx.GraphModule(regions, part.code)
        self.boxes = len(boxes)
        return list(parts.values())

    def forward(self, leaves: Sequence[Tensor], tracked: Sequence[bool]) -> tuple[list[Any], list[Tape]]:
        """The results, which still belong to the devices' autograd graphs, and the tapes.

        Each leaf must be in its device's memory. Those that are `tracked` will get gradients.
        """
        mail, training = Mail(self.boxes), any(tracked)
        casts = autocasts()

        def run(part: Part) -> Tape:
            with torch.set_grad_enabled(training), contextlib.ExitStack() as modes:
                for memory, dtype in casts:
                    modes.enter_context(torch.autocast(memory, dtype))
                own = [
                    leaves[i].detach().requires_grad_(tracked[i]) if training else leaves[i]
                    for i in part.leaves
                ]
                port = Port(mail)
                return Tape(port, own, part.program.forward(port, own))

        tapes = run_together({part.worker: functools.partial(run, part) for part in self.parts}, mail.cancel)
        results: list[Any] = [None] * len(self.results)
        for part, tape in zip(self.parts, tapes, strict=True):
            for index, result in zip(part.results, tape.results, strict=True):
                results[index] = result
        return results, tapes

    def backward(
        self, tapes: list[Tape], gradients: Sequence[Tensor | None], keep: bool
    ) -> list[Tensor | None]:
        """The leaves' gradients, from the results'."""
        found: list[Tensor | None] = [None] * len(self.memories)

        def run(part: Part, tape: Tape) -> None:
            roots = [(tape.port.token, torch.empty(0))]
            for index, result in zip(part.results, tape.results, strict=True):
                if (gradient := gradients[index]) is not None and result.requires_grad:
                    roots.append((result, gradient))
            wanted = {
                index: leaf
                for index, leaf in zip(part.leaves, tape.leaves, strict=True)
                if leaf.requires_grad
            }
            outputs, seeds = zip(*roots, strict=True)
            inputs = [tape.port.first_token, *wanted.values()]
            _, *answers = torch.autograd.grad(outputs, inputs, seeds, retain_graph=keep, allow_unused=True)
            for index, answer in zip(wanted, answers, strict=True):
                found[index] = answer

        tasks = {
            part.worker: functools.partial(run, part, tape)
            for part, tape in zip(self.parts, tapes, strict=True)
        }
        run_together(tasks, tapes[0].port.mail.cancel)
        answers, found = found, []  # a gradient that nothing else holds becomes `.grad` without a copy
        return answers


def autocasts() -> tuple[tuple[str, torch.dtype], ...]:
    """This thread's autocast settings, which a worker's thread does not inherit."""
    return tuple(
        (kind, torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)
    )
