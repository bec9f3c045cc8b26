"""A problem, checked and laid out in arrays for the compiled simulator. Ops are numbered in running order."""

import graphlib
import heapq
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from mlsys_kit.placement.problem import Op, Problem

MAX_DEVICES = 256  # a device's number is one byte


class Tables(NamedTuple):
    listed: np.ndarray  # [op] its index in `problem.ops`
    forward_ms: np.ndarray  # [op, device]; infinite where it cannot run
    backward_ms: np.ndarray
    resident_bytes: np.ndarray  # [op]
    output_bytes: np.ndarray
    saved_bytes: np.ndarray
    colocated: np.ndarray  # [op] the first op that must share its device
    outputs_at: np.ndarray  # op i makes the tensors outputs_at[i] up to outputs_at[i + 1]
    inputs_at: np.ndarray  # op i reads the tensors inputs[inputs_at[i] : inputs_at[i + 1]]
    inputs: np.ndarray
    readers_at: np.ndarray  # likewise the ops that read a tensor, in order
    readers: np.ndarray
    source: np.ndarray  # [tensor]
    size_bytes: np.ndarray
    gradient: np.ndarray
    link: np.ndarray  # [source device, target device, (ms per byte, latency, overhead, contended)]
    port_ms: np.ndarray  # [tensor, device] what it adds to a pipeline stage's load if it comes or goes
    memory_bytes: np.ndarray  # [device]
    training: bool
    pipeline: bool
    tight: bool  # whether any placement could overfill a device
    restricted: bool  # whether any op must share a device, or cannot run on one


def tabulate(problem: "Problem") -> Tables:
    if problem.objective not in ("step", "pipeline"):
        raise ValueError(f"The objective is 'step' or 'pipeline', not {problem.objective!r}.")
    cluster, listed = problem.cluster, _running_order(problem)
    if len(cluster.devices) > MAX_DEVICES:
        raise ValueError(f"A cluster has at most {MAX_DEVICES} devices, not {len(cluster.devices)}.")
    ops = [problem.ops[index] for index in listed]
    number = {op.name: index for index, op in enumerate(ops)}
    kinds = [device.kind for device in cluster.devices]
    forward_ms, backward_ms = (_costs(ops, half, kinds) for half in ("forward_ms", "backward_ms"))
    forward_ms[np.isinf(backward_ms)] = math.inf
    if (stuck := np.isinf(forward_ms).all(1)).any():
        raise ValueError(f"Op {ops[stuck.argmax()].name!r} can run on none of the devices.")
    training = bool(backward_ms.any())

    keys = sorted({(number[edge.source], edge.output) for edge in problem.edges})
    tensor = {key: index for index, key in enumerate(keys)}
    size_bytes, gradient = np.zeros(len(keys)), np.zeros(len(keys), bool)
    inputs: list[dict[int, None]] = [{} for _ in ops]  # sets that keep their order
    readers: list[set[int]] = [set() for _ in keys]
    for edge in problem.edges:
        index = tensor[number[edge.source], edge.output]
        size_bytes[index] = max(size_bytes[index], _amount(edge.size_bytes, "size_bytes", edge))
        gradient[index] |= training and edge.gradient
        inputs[number[edge.target]][index] = None
        readers[index].add(number[edge.target])
    source = np.array([op for op, _ in keys], np.uint32)

    link = np.zeros((len(kinds), len(kinds), 4))
    for (a, first), (b, second) in itertools.permutations(enumerate(cluster.names), 2):
        wire = cluster.between(first, second)
        link[a, b] = 1e-6 / (wire.gb_per_s or math.inf), wire.latency_ms, wire.overhead_ms, wire.contended
    # A pipeline stage pays for transfers at its slowest link's rate. A CPU does not: GPUs make the copies.
    slowest = link.max(1) * np.array([kind != "cpu" for kind in kinds])[:, None]
    port_ms = (size_bytes[:, None] * slowest[:, 0] + slowest[:, 1] + slowest[:, 2]) * (1 + gradient[:, None])

    leaders: dict[str, int] = {}
    colocated = [leaders.setdefault(op.colocate, i) if op.colocate else i for i, op in enumerate(ops)]
    resident, output, saved = (
        np.array([_amount(getattr(op, size), size, op.name) for op in ops])
        for size in ("resident_bytes", "output_bytes", "saved_bytes")
    )
    memory = [
        math.inf if device.memory_bytes is None else _amount(device.memory_bytes, "memory_bytes", device.name)
        for device in cluster.devices
    ]
    pipeline = problem.objective == "pipeline"
    most_bytes = (resident + output + saved).sum() + (0 if pipeline else 2 * size_bytes.sum())
    inputs_at, flat_inputs = flatten(inputs)
    readers_at, flat_readers = flatten([sorted(row) for row in readers])
    return Tables(
        listed=np.array(listed, np.int32),
        forward_ms=forward_ms,
        backward_ms=backward_ms,
        resident_bytes=resident,
        output_bytes=output,
        saved_bytes=saved,
        colocated=np.array(colocated, np.int32),
        outputs_at=np.searchsorted(source, np.arange(len(ops) + 1)).astype(np.uint32),
        inputs_at=inputs_at,
        inputs=flat_inputs,
        readers_at=readers_at,
        readers=flat_readers,
        source=source,
        size_bytes=size_bytes,
        gradient=gradient,
        link=link,
        port_ms=port_ms,
        memory_bytes=np.array(memory),
        training=training,
        pipeline=pipeline,
        tight=bool(most_bytes > min(memory)),
        restricted=bool(leaders or np.isinf(forward_ms).any()),
    )


def flatten(rows: Sequence[Iterable[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Ragged rows as (at, items): row i is `items[at[i] : at[i + 1]]`.

    Both are unsigned, which spares compiled code a test for a negative index at every use.
    """
    lists = [list(row) for row in rows]
    at = np.cumsum([0, *map(len, lists)]).astype(np.uint32)
    return at, np.fromiter(itertools.chain.from_iterable(lists), np.uint32)


def _running_order(problem: "Problem") -> list[int]:
    """The listed order, except that an op waits for its producers."""
    number: dict[str, int] = {}
    for index, op in enumerate(problem.ops):
        if number.setdefault(op.name, index) != index:
            raise ValueError(f"Two ops are called {op.name!r}.")
    if not number:
        raise ValueError("There are no ops to place.")
    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter(dict.fromkeys(number.values(), ()))
    for edge in problem.edges:
        for name in (edge.source, edge.target):
            if name not in number:
                raise ValueError(f"The edge {edge.source!r} -> {edge.target!r} names an unknown op {name!r}.")
        sorter.add(number[edge.target], number[edge.source])
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join(problem.ops[index].name for index in error.args[1])
        raise ValueError(f"The graph has a cycle: {cycle}.") from None
    order: list[int] = []
    ready: list[int] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return order


def _costs(ops: Sequence["Op"], half: str, kinds: list[str]) -> np.ndarray:
    def cost_ms(op: "Op", kind: str) -> float:
        cost = getattr(op, half)
        if not isinstance(cost, dict):
            return _amount(cost, half, op.name)
        if kind not in cost:
            raise ValueError(f"Op {op.name!r} is missing its cost ({half}) on devices of kind {kind!r}.")
        return math.inf if cost[kind] is None else _amount(cost[kind], half, op.name)

    columns = {kind: [cost_ms(op, kind) for op in ops] for kind in dict.fromkeys(kinds)}
    return np.column_stack([columns[kind] for kind in kinds])


def _amount(value: float, what: str, owner: object) -> float:
    if not isinstance(value, int | float | np.number) or not 0 <= value < math.inf:
        raise ValueError(f"{what} of {owner!r} must be a finite number, 0 or more, not {value!r}.")
    return float(value)
