"""`cf.device`, and how each traced op and each value comes to have a device.

Home is where the function's tensors already are. Its name in a graph is "".
"""

import bisect
import contextlib
import contextvars
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from mlsys_kit.controlflow import ops
from mlsys_kit.controlflow import torch_internals as internals
from mlsys_kit.controlflow.graph import Cond, Graph, Node, Op, Value, definitions, rewrite
from mlsys_kit.hardware.workers import address

current_device = contextvars.ContextVar("device", default="")


@contextlib.contextmanager
def device(name: str) -> Iterator[None]:
    """Run the ops inside, and their gradients, on "cpu:1", "gpu:0", "gpu:0/stream:1" or "rank:2".

    It changes where values are computed, never what they are, so in plain Python it does nothing.
    """
    token = current_device.set(canonical(name))
    try:
        yield
    finally:
        current_device.reset(token)


def canonical(name: str) -> str:
    if match := re.fullmatch(r"rank:(\d+)", str(name)):
        return f"rank:{int(match[1])}"
    try:
        memory, lane = address(str(name))
    except ValueError as error:
        raise ValueError(f"{error} A rank of torch.distributed is 'rank:1'.") from None
    return f"cpu:{lane}" if memory.type == "cpu" else f"gpu:{memory.index}" + f"/stream:{lane}" * (lane > 0)


def rank_of(name: str) -> int:
    """Every device that is not a rank belongs to rank 0."""
    return int(name.removeprefix("rank:")) if name.startswith("rank:") else 0


def memory_of(name: str) -> torch.device | None:
    """None for home and for ranks, whose tensors lie where the trace put them."""
    return None if not name or rank_of(name) else address(name).memory


class Site(NamedTuple):
    call: str
    device: str


class Sites:
    """Knows the call and the device of the op being traced. A backward op has those of its forward op."""

    def __init__(self, device_map: Mapping[str, str]) -> None:
        self.device_map, self.unused = device_map, set(device_map)
        self._inside: Site | None = None
        self._outer_number = internals.running_autograd_number()
        self._numbers: list[int] = []  # as each call ended, the number of autograd's next node
        self._ended: list[Site] = []

    @contextlib.contextmanager
    def calling(self, call: str) -> Iterator[None]:
        parts = call.split(".")
        paths = [path for n in range(len(parts)) if (path := ".".join(parts[: n + 1])) in self.device_map]
        self.unused -= set(paths)
        site = Site(call, self.device_map[paths[-1]] if paths else current_device.get())
        with self.at(site):
            yield
        self._numbers.append(internals.next_autograd_number())
        self._ended.append(site)

    @contextlib.contextmanager
    def at(self, site: Site | None) -> Iterator[None]:
        previous, self._inside = self._inside, site
        try:
            yield
        finally:
            self._inside = previous

    def current(self) -> Site:
        if self._inside:
            return self._inside
        number = internals.running_autograd_number()
        k = bisect.bisect_right(self._numbers, number)
        backward = number != self._outer_number and k < len(self._ended)
        return self._ended[k] if backward else Site("", current_device.get())


def home_name(graph: Graph) -> str:
    values = (*graph.inputs, *definitions(*graph.body.nodes))
    return next((canonical(str(value.device)) for value in values if value.device.type == "cuda"), "cpu:0")


def placed(graph: Graph, device_for: Callable[[Op], str]) -> Graph:
    """The graph with each op on another device. Home becomes "", however it was named."""
    home = (home_name(graph), "rank:0")

    def rule(node: Node) -> list[Node]:
        if not isinstance(node, Op):
            return [node]
        name = "" if (given := device_for(node)) in home else given
        return [node if name == node.device else replace(node, device=name)]

    return Graph(graph.inputs, rewrite(graph.body, rule))


def device_of(value: Value, made_by: Mapping[Value, Node]) -> str:
    """Where a value is made. A loop's variable lives where the body makes its next value."""
    seen = set()
    while value in made_by and value not in seen:
        seen.add(value)
        node = made_by[value]
        if isinstance(node, Op):
            return node.device
        if isinstance(node, Cond):
            true, false = (branch.results[node.outputs.index(value)] for branch in node.regions)
            value = false if getattr(made_by.get(true), "target", None) is ops.nothing else true
        else:
            value = node.body.results[(*node.variables, *node.outputs).index(value) % len(node.outputs)]
    return ""
