"""What a placement costs in time and memory. `where[op]` is the number of an op's device.

Each device runs its ops in a fixed order, as a CUDA stream does and as `apply` does. So there is no event
queue: one pass over the ops is the forward pass, and one pass back is the backward pass.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np

from mlsys_kit.placement.problem import Problem
from mlsys_kit.placement.tables import Tables

compiled = numba.njit(cache=True, nogil=True, error_model="numpy")
MS_PER_BYTE, LATENCY, OVERHEAD, CONTENDED = range(4)
FORWARD, BACKWARD = START, END = 0, 1


class DoesNotFit(ValueError):
    """A placement, or every placement found, needs more memory than a device has."""


class Trace(NamedTuple):
    """What `step_ms` fills in. The times of what does not happen are left unset."""

    op_ms: np.ndarray  # [FORWARD or BACKWARD, op, START or END]
    transfer_ms: np.ndarray  # [FORWARD or BACKWARD, tensor, reading device, START or END]
    first_reader: np.ndarray  # [tensor, device]; -1 if the tensor is not sent there


class Scores(NamedTuple):
    """Each has one entry for each placement of a batch."""

    cost_ms: np.ndarray
    shortfall_bytes: np.ndarray
    soft_ms: np.ndarray  # the cost or, in a pipeline, the `softened` loads


def blank_trace(t: Tables) -> Trace:
    ops, copies = len(t.listed), t.port_ms.shape
    return Trace(np.empty((2, ops, 2)), np.empty((2, *copies, 2)), np.empty(copies, np.int32))


@compiled
def step_ms(t: Tables, where: np.ndarray, trace: Trace) -> float:
    op_ms, transfer_ms, first_reader = trace
    link, devices = t.link, len(t.link)
    clock, link_free = np.zeros(devices), np.zeros((devices, devices))
    first_reader.fill(-1)

    def send(half: int, tensor: int, reading: int, a: int, b: int) -> None:
        clock[a] += link[a, b, OVERHEAD]
        start = max(clock[a], link_free[a, b] * link[a, b, CONTENDED])
        link_free[a, b] = start + t.size_bytes[tensor] * link[a, b, MS_PER_BYTE]
        transfer_ms[half, tensor, reading, START] = start
        transfer_ms[half, tensor, reading, END] = link_free[a, b] + link[a, b, LATENCY]

    def receive(half: int, tensor: int, reading: int, a: int, b: int) -> None:
        clock[b] = max(clock[b], transfer_ms[half, tensor, reading, END]) + link[a, b, OVERHEAD]

    def run(half: int, op: int, here: int, time_ms: float) -> None:
        op_ms[half, op, START] = clock[here]
        clock[here] += time_ms
        op_ms[half, op, END] = clock[here]

    for op in range(len(where)):
        here = where[op]
        for k in range(t.inputs_at[op], t.inputs_at[op + 1]):
            tensor = t.inputs[k]
            if first_reader[tensor, here] == op:
                receive(FORWARD, tensor, here, where[t.source[tensor]], here)
        run(FORWARD, op, here, t.forward_ms[op, here])
        for tensor in range(t.outputs_at[op], t.outputs_at[op + 1]):
            for k in range(t.readers_at[tensor], t.readers_at[tensor + 1]):
                there = where[t.readers[k]]
                if there != here and first_reader[tensor, there] < 0:
                    first_reader[tensor, there] = t.readers[k]
                    send(FORWARD, tensor, there, here, there)
    if t.training:
        clock.fill(largest(clock))  # the loss needs every output
        for op in range(len(where) - 1, -1, -1):
            here = where[op]
            for tensor in range(t.outputs_at[op], t.outputs_at[op + 1]):
                for there in range(devices):
                    if first_reader[tensor, there] >= 0 and t.gradient[tensor]:
                        receive(BACKWARD, tensor, there, there, here)
            run(BACKWARD, op, here, t.backward_ms[op, here])
            for k in range(t.inputs_at[op], t.inputs_at[op + 1]):
                tensor = t.inputs[k]
                if first_reader[tensor, here] == op and t.gradient[tensor]:  # summed over this device's uses
                    send(BACKWARD, tensor, here, here, where[t.source[tensor]])
    return largest(clock)


@compiled
def loads_ms(t: Tables, where: np.ndarray) -> np.ndarray:
    """Each device's ops, plus every tensor that enters or leaves it."""
    load, paid = np.zeros(len(t.link)), np.zeros(len(t.link))
    for op in range(len(where)):
        load[where[op]] += t.forward_ms[op, where[op]] + t.backward_ms[op, where[op]]
    for tensor in range(len(t.source)):
        here = where[t.source[tensor]]
        for k in range(t.readers_at[tensor], t.readers_at[tensor + 1]):
            there = where[t.readers[k]]
            if there != here:
                for device in (here, there):
                    if paid[device] <= tensor:
                        paid[device] = tensor + 1
                        load[device] += t.port_ms[tensor, device]
    return load


@compiled
def peaks_bytes(t: Tables, where: np.ndarray) -> np.ndarray:
    """The most memory that each device holds at once."""
    ops, devices = len(where), len(t.link)
    peak = np.zeros(devices)
    if t.pipeline:  # every op is at work on some sample, so nothing is ever free
        for op in range(ops):
            peak[where[op]] += t.resident_bytes[op] + max(t.output_bytes[op], t.saved_bytes[op])
        return peak
    change = np.zeros((ops + 1, devices))  # bytes taken or freed just before each op
    needed, copy_needed = np.empty(ops, np.int32), np.empty(devices, np.int32)  # until which op
    for op in range(ops - 1, -1, -1):
        here = where[op]
        needed[op] = op if t.outputs_at[op] < t.outputs_at[op + 1] else ops - 1  # a result stays
        for tensor in range(t.outputs_at[op], t.outputs_at[op + 1]):
            copy_needed.fill(-1)
            for k in range(t.readers_at[tensor], t.readers_at[tensor + 1]):
                reader = t.readers[k]
                is_view = t.output_bytes[reader] == 0 and t.inputs[t.inputs_at[reader]] == tensor
                last = needed[reader] if is_view else reader
                copy_needed[where[reader]] = max(copy_needed[where[reader]], last)
            needed[op] = max(needed[op], copy_needed[here])
            for there in range(devices):
                if there != here and copy_needed[there] >= 0:
                    # In training a copy stays for the backward pass, and a weight's copy gets a gradient.
                    size = t.size_bytes[tensor] * (1 + (t.gradient[tensor] and t.resident_bytes[op] > 0))
                    change[op, there] += size
                    change[ops if t.training else copy_needed[there] + 1, there] -= size
        change[0, here] += t.resident_bytes[op]
        change[op, here] += t.output_bytes[op] + t.saved_bytes[op]
        change[needed[op] + 1, here] -= t.output_bytes[op]
    for device in range(devices):
        held = 0.0
        for op in range(ops):
            held += change[op, device]
            peak[device] = max(peak[device], held)
    return peak


@compiled
def largest(values: np.ndarray) -> float:
    """`values.max()` takes numba far longer to compile."""
    top = 0.0
    for value in values:
        top = max(top, value)
    return top


@compiled
def excess_bytes(t: Tables, held_bytes: np.ndarray) -> float:
    excess = 0.0
    for device in range(len(held_bytes)):
        excess += max(held_bytes[device] - t.memory_bytes[device], 0.0)
    return excess


@compiled
def step_shortfall_bytes(t: Tables, where: np.ndarray, trace: Trace) -> float:
    """After `step_ms`. If all would fit even were nothing ever freed, memory need not be simulated."""
    held = np.zeros(len(t.link))
    for op in range(len(where)):
        held[where[op]] += t.resident_bytes[op] + t.output_bytes[op] + t.saved_bytes[op]
    for device in range(len(held)):
        copies = 0.0
        for tensor in range(len(t.source)):
            copies += t.size_bytes[tensor] * (trace.first_reader[tensor, device] >= 0)
        held[device] += 2 * copies
    return excess_bytes(t, peaks_bytes(t, where)) if excess_bytes(t, held) else 0.0


@compiled
def softened(load_ms: np.ndarray) -> float:
    """A norm near the largest load. A search can follow it, since it also notices the second busiest."""
    top_ms, total = largest(load_ms), 0.0
    for ms in load_ms:
        total += (ms / (top_ms + 1e-12)) ** 8
    return top_ms * total**0.125


@compiled
def _score_rows(t: Tables, batch: np.ndarray, trace: Trace) -> np.ndarray:
    scores = np.zeros((3, len(batch)))
    for row in range(len(batch)):
        where = batch[row]
        if t.pipeline:
            load_ms = loads_ms(t, where)
            scores[0, row], scores[2, row] = largest(load_ms), softened(load_ms)
            scores[1, row] = excess_bytes(t, peaks_bytes(t, where)) if t.tight else 0.0
        else:
            scores[0, row] = scores[2, row] = step_ms(t, where, trace)
            scores[1, row] = step_shortfall_bytes(t, where, trace) if t.tight else 0.0
    return scores


def score_batch(t: Tables, batch: np.ndarray) -> Scores:
    """Simulates the placements `batch[placement, op]`."""
    scores = _score_rows(t, np.ascontiguousarray(batch, np.uint8), blank_trace(t))
    return Scores(scores[0], scores[1], scores[2])  # quicker than unpacking an array


def encode(problem: Problem, devices: Mapping[str, str]) -> np.ndarray:
    """`where`, from {op name: device name}, with every mistake named."""
    t, names = problem.tables, problem.running_order
    index = {name: number for number, name in enumerate(problem.cluster.names)}
    try:
        where = np.frombuffer(bytearray(_looked_up(index, _looked_up(devices, names))), np.uint8)
    except KeyError:
        name = next(name for name in names if devices.get(name) not in index)
        if name in devices:
            problem.cluster.index(devices[name])
        raise ValueError(f"Op {name!r} has no device.") from None
    if len(devices) > len(names):
        raise ValueError(f"The problem has no op called {min(devices.keys() - set(names), key=str)!r}.")
    if not t.restricted:
        return where
    if (split := where != where[t.colocated]).any():
        op = split.argmax()
        raise ValueError(f"Ops {names[t.colocated[op]]!r} and {names[op]!r} must share a device.")
    if (stuck := np.isinf(t.forward_ms[np.arange(len(where)), where])).any():
        name = names[stuck.argmax()]
        raise ValueError(f"Op {name!r} cannot run on {devices[name]}.")
    return where


def _looked_up(table: Mapping[str, Any], keys: Sequence[str]) -> Sequence[Any]:
    """With no loop in Python, which would take as long as the simulation."""
    return operator.itemgetter(*keys)(table) if len(keys) > 1 else [table[keys[0]]]


def decode(problem: Problem, where: np.ndarray) -> dict[str, str]:
    names, numbers = problem.cluster.names, where[np.argsort(problem.tables.listed)].tolist()
    return {op.name: names[number] for op, number in zip(problem.ops, numbers, strict=True)}


def evaluate(problem: Problem, devices: Mapping[str, str]) -> float:
    """The simulated objective in milliseconds. Raises `DoesNotFit` if a device overflows."""
    where = encode(problem, devices)
    scores = score_batch(problem.tables, where[None])
    if scores.shortfall_bytes[0]:
        raise DoesNotFit(f"The placement does not fit: {shortfalls(problem, where)}.")
    return float(scores.cost_ms[0])


def peak_memory(problem: Problem, devices: Mapping[str, str]) -> dict[str, float]:
    """The most bytes that each device holds, whether or not they fit."""
    peaks = peaks_bytes(problem.tables, encode(problem, devices))
    return dict(zip(problem.cluster.names, peaks.tolist(), strict=True))


def shortfalls(problem: Problem, where: np.ndarray) -> str:
    t = problem.tables
    return "; ".join(
        f"{name} needs {peak:,.0f} bytes and is {peak - memory:,.0f} short"
        for name, peak, memory in zip(
            problem.cluster.names, peaks_bytes(t, where), t.memory_bytes, strict=True
        )
        if peak > memory
    )
