"""The structured graph that tracing makes and every pass rewrites.

A value is assigned once and never changes. A region may read any value of the regions around it.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor, a Python number that stands for a 0-d tensor, or a stack of saved values."""

    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.int64
    device: torch.device = field(default=torch.device("cpu"))
    strides: tuple[int, ...] | None = None  # None when contiguous
    kind: Literal["tensor", "number", "stack"] = "tensor"
    name: str = ""

    @staticmethod
    def of(tensor: torch.Tensor, name: str = "") -> "Value":
        strides = None if tensor.is_contiguous() else tensor.stride()
        return Value(tuple(tensor.shape), tensor.dtype, tensor.device, strides, name=name)

    @property
    def layout(self) -> tuple[Any, ...]:
        return self.shape, self.dtype, self.device, self.strides, self.kind

    @property
    def size_bytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def twin(self, **changes: Any) -> "Value":
        """Another value of the same type."""
        return replace(self, **{"name": "", **changes})


@dataclass(frozen=True, eq=False)
class Op:
    """`outputs = target(*args, **kwargs)`. The target is an ATen op or a function of `ops.py`."""

    target: Any
    args: tuple[Any, ...]
    outputs: tuple[Value, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    unpack: bool = False  # the target returns a sequence
    line: str = ""  # where the user wrote it
    call: str = ""  # the user's call that it, or its forward op, is part of, such as "while.linear2"
    device: str = ""  # from `cf.device`; "" is home, where the function's tensors are

    @property
    def inputs(self) -> list[Value]:
        return _values_in([*self.args, *self.kwargs.values()])

    @property
    def name(self) -> str:
        return self.target.__name__.partition(".")[0]


@dataclass(frozen=True)
class Region:
    nodes: tuple["Node", ...]
    results: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class Cond:
    """`outputs` are the results of `regions[0]` if `predicate`, else those of `regions[1]`."""

    name: str
    predicate: Value
    regions: tuple[Region, Region]
    outputs: tuple[Value, ...]
    reverses: str | None = None  # the name of the forward node, if this one is its gradient

    @property
    def inputs(self) -> list[Value]:
        return [self.predicate]


@dataclass(frozen=True, eq=False)
class Loop:
    """`variables = initial`, then `while test: variables = body`, then `outputs = variables`."""

    name: str
    variables: tuple[Value, ...]
    initial: tuple[Value, ...]
    regions: tuple[Region, Region]  # the test and the body
    outputs: tuple[Value, ...]
    reverses: str | None = None

    @property
    def inputs(self) -> list[Value]:
        return list(self.initial)

    @property
    def test(self) -> Region:
        return self.regions[0]

    @property
    def body(self) -> Region:
        return self.regions[1]

    def with_body(self, nodes: Sequence["Node"], results: Sequence[Value]) -> "Loop":
        return replace(self, regions=(self.test, Region(tuple(nodes), tuple(results))))

    def carrying(self, variable: Value, initial: Value, result: Value, output: Value) -> "Loop":
        """The same loop with one more variable."""
        return replace(
            self.with_body(self.body.nodes, (*self.body.results, result)),
            variables=(*self.variables, variable),
            initial=(*self.initial, initial),
            outputs=(*self.outputs, output),
        )


Node = Op | Cond | Loop


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Value, ...]
    body: Region


def walk(*nodes: Node) -> Iterator[Node]:
    """These nodes and all inside them, in program order."""
    for node in nodes:
        yield node
        if not isinstance(node, Op):
            for region in node.regions:
                yield from walk(*region.nodes)


def all_ops(region: Region) -> list[Op]:
    return [node for node in walk(*region.nodes) if isinstance(node, Op)]


def definitions(*nodes: Node) -> dict[Value, Node]:
    """Every value that these nodes define, at any depth, with the node that defines it."""
    return {
        value: node
        for node in walk(*nodes)
        for value in (*node.outputs, *(node.variables if isinstance(node, Loop) else ()))
    }


def reads(*nodes: Node) -> list[Value]:
    """Every read of a value by these nodes, at any depth."""
    found: list[Value] = []
    for node in walk(*nodes):
        found += node.inputs
        if not isinstance(node, Op):
            found += [result for region in node.regions for result in region.results]
    return found


def use_counts(region: Region) -> Counter[Value]:
    return Counter([*reads(*region.nodes), *region.results])


def free_values(region: Region) -> list[Value]:
    """What a region reads from outside itself."""
    own = definitions(*region.nodes)
    return [value for value in use_counts(region) if value not in own]


def rewrite(region: Region, rule: Callable[[Node], Sequence[Node]]) -> Region:
    """Replace each node by the nodes that `rule` gives for it, innermost first."""
    nodes: list[Node] = []
    for node in region.nodes:
        if not isinstance(node, Op):
            node = replace(node, regions=(rewrite(node.regions[0], rule), rewrite(node.regions[1], rule)))
        nodes += rule(node)
    return Region(tuple(nodes), region.results)


def substitute(region: Region, mapping: Mapping[Value, Value]) -> Region:
    """Read `mapping[value]` wherever `value` is read."""

    def swap(value: Value) -> Value:
        return mapping.get(value, value)

    def with_results(inner: Region) -> Region:
        return Region(inner.nodes, tuple(map(swap, inner.results)))

    def rule(node: Node) -> list[Node]:
        if isinstance(node, Op):
            return [replace(node, args=map_values(swap, node.args), kwargs=map_values(swap, node.kwargs))]
        regions = with_results(node.regions[0]), with_results(node.regions[1])
        if isinstance(node, Cond):
            return [replace(node, predicate=swap(node.predicate), regions=regions)]
        return [replace(node, initial=tuple(map(swap, node.initial)), regions=regions)]

    return with_results(rewrite(region, rule))


def map_values(function: Callable[[Value], Any], argument: Any) -> Any:
    """An op's argument with `function` applied to each value in it."""
    if isinstance(argument, Value):
        return function(argument)
    if isinstance(argument, dict):
        return {key: map_values(function, item) for key, item in argument.items()}
    if type(argument) in (list, tuple):
        return type(argument)(map_values(function, item) for item in argument)
    return argument


def _values_in(arguments: list[Any]) -> list[Value]:
    found: list[Value] = []
    map_values(found.append, arguments)
    return found
