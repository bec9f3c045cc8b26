"""The graph that searches see. A unit is a set of ops that move together; a net is a tensor between units.

A device pays for a net if it has some of the net's units but not all. So a pipeline's loads can be updated
move by move, which the annealer and the dynamic programme both do.
"""

from typing import NamedTuple

import numba
import numpy as np

from mlsys_kit.placement.tables import Tables


class Units(NamedTuple):
    of_op: np.ndarray  # [op] its unit
    ops_at: np.ndarray  # ragged rows, as in Tables: a unit's ops
    ops: np.ndarray
    nets_at: np.ndarray  # a unit's nets
    nets: np.ndarray
    pins_at: np.ndarray  # a net's units, in order
    pins: np.ndarray
    work_ms: np.ndarray  # [unit, device]
    held_bytes: np.ndarray  # [unit] memory that is never freed
    net_ms: np.ndarray  # [net, device]
    net_weight_ms: np.ndarray  # [net] the most that cutting it costs a device


def smallest_units(t: Tables) -> Units:
    """Co-located ops are one unit, and a weight or an input joins its first reader.

    Units are numbered in the order in which their work starts.
    """
    ops = np.arange(len(t.listed))
    sets = DisjointSets(len(ops))
    idle = (np.diff(t.inputs_at) == 0) & ~(t.forward_ms + t.backward_ms).any(1) & (np.diff(t.outputs_at) > 0)
    for op in ops[t.colocated != ops].tolist():
        sets.join(op, t.colocated[op])
    for op in ops[idle & (np.bincount(t.colocated, minlength=len(ops)) == 1)].tolist():
        sets.join(op, t.readers[t.readers_at[t.outputs_at[op]]])
    root = sets.roots()
    start = np.full(len(ops), 2.0 * len(ops))
    np.minimum.at(start, root, ops + idle * len(ops))
    # Some files list backward ops, co-located with their forward ops, so the graph returns to earlier units.
    # A unit that starts on the way back belongs just before the unit that it comes from.
    returning = np.zeros(len(ops), bool)
    for op in ops[np.diff(t.inputs_at) > 0].tolist() if (t.colocated != ops).any() else ():
        sources = t.source[t.inputs[t.inputs_at[op] : t.inputs_at[op + 1]]]
        returning[op] = (returning[sources] | (start[root[sources]] > start[root[op]]) & ~idle[sources]).any()
        if returning[op] and start[root[op]] == op:
            start[root[op]] = start[root[sources[returning[sources]]]].min() - 1 / (op + 2)
    return merged(t, start[root])


def merged(t: Tables, label: np.ndarray) -> Units:
    """One unit for each label, in the labels' order. `label[op]` is any number."""
    of_op = np.unique(label, return_inverse=True)[1].astype(np.int32)
    count = int(of_op.max()) + 1
    # Each distinct (tensor, unit that makes or reads it), as one number. A tensor with several is a net.
    tensor = np.concatenate([np.arange(len(t.source)), _tensor_of_readers(t)])
    tensor, pins = np.divmod(np.unique(tensor * count + of_op[np.concatenate([t.source, t.readers])]), count)
    is_net = np.bincount(tensor, minlength=len(t.source)) > 1
    net, pins = (is_net.cumsum() - 1)[tensor[is_net[tensor]]], pins[is_net[tensor]]
    work_ms = np.zeros((count, len(t.link)))
    np.add.at(work_ms, of_op, t.forward_ms + t.backward_ms)
    held = t.resident_bytes + np.maximum(t.saved_bytes, t.output_bytes * t.pipeline)
    ms_per_byte, latency_ms, overhead_ms, _ = t.link.max((0, 1))
    return Units(
        of_op,
        *_ragged(of_op, np.arange(len(of_op)), count),
        *_ragged(pins, net, count),
        *_ragged(net, pins, int(is_net.sum())),
        work_ms,
        np.bincount(of_op, held),
        t.port_ms[is_net],
        (t.size_bytes * ms_per_byte + latency_ms + overhead_ms)[is_net],
    )


def _ragged(row: np.ndarray, items: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """As `tables.flatten` gives them, from each item's row."""
    at = np.append(0, np.bincount(row, minlength=rows).cumsum())
    return at.astype(np.uint32), items[np.argsort(row, kind="stable")].astype(np.uint32)


def _tensor_of_readers(t: Tables) -> np.ndarray:
    return np.repeat(np.arange(len(t.source)), np.diff(t.readers_at))


def unit_devices(units: Units, where: np.ndarray) -> np.ndarray:
    """Each unit's device, from each op's. Its last op decides, since its first may be only a weight."""
    return where[units.ops[units.ops_at[1:] - 1]]


def neighbours(t: Tables, units: Units) -> np.ndarray:
    """Rows of (earlier unit, later unit, tensor), one for each edge between two units."""
    tensor = _tensor_of_readers(t)
    a, b = units.of_op[t.source[tensor]], units.of_op[t.readers]
    return np.unique(np.column_stack([np.minimum(a, b), np.maximum(a, b), tensor])[a != b], axis=0)


@numba.njit(inline="always")
def net_change(inside: int, step: int, size: int) -> int:
    """+1 if a device starts to pay for a net when `step` (1 or -1) of its units join it; -1 if it stops."""
    return (0 < inside + step < size) - (0 < inside < size)


class DisjointSets:
    def __init__(self, count: int) -> None:
        self.parent = list(range(count))

    def root(self, item: int) -> int:
        while self.parent[item] != item:
            self.parent[item] = self.parent[self.parent[item]]
            item = self.parent[item]
        return item

    def join(self, first: int, second: int) -> None:
        first, second = sorted((self.root(int(first)), self.root(int(second))))
        self.parent[second] = first

    def roots(self) -> np.ndarray:
        return np.array([self.root(item) for item in range(len(self.parent))])
