"""`capture`: from a model and example inputs to a placement problem."""

import collections
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from mlsys_kit.hardware import origin
from mlsys_kit.hardware.devices import describe
from mlsys_kit.hardware.workers import Worker, devices_here, workers
from mlsys_kit.placement import costs, private
from mlsys_kit.placement.calibration import calibrated
from mlsys_kit.placement.clusters import Cluster
from mlsys_kit.placement.costs import META, Call, Facts
from mlsys_kit.placement.graph import Graph, items, kind, storages, trace, writes
from mlsys_kit.placement.machine import Stopwatch, is_one_gpu, measured_cluster
from mlsys_kit.placement.placed import Placed
from mlsys_kit.placement.private import tensors
from mlsys_kit.placement.problem import Edge, Objective, Op, Problem

Costs = dict[str, tuple[float, float]]  # forward and backward milliseconds on each kind of device
GATHERS = ("embedding", "index", "index_select", "gather")  # these read no more than they write


def capture(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    devices: Sequence[str] | Cluster | None = None,
    training: bool | None = None,
    objective: Objective = "step",
    memory_bytes: Mapping[str, float] | None = None,
    expert: Mapping[str, str] | None = None,
) -> Problem:
    """The problem of placing `model(*args, **kwargs)`. The model, the inputs and the seed are left unchanged.

    `devices` names devices of this machine, on which every op is timed, or is a described `Cluster`, for
    which costs are estimated; the model may then be on the meta device. `training` adds the backward pass,
    and defaults to the model's mode. `expert` gives a device for each module, as in `Problem.by_module`.
    """
    if not isinstance(model, nn.Module) or not isinstance(args, tuple | list):
        raise TypeError("capture takes an nn.Module and a tuple of its inputs, as in capture(model, (x,)).")
    if isinstance(devices, str):
        raise TypeError(f"devices is a list of names, such as [{devices!r}].")
    if not isinstance(memory_bytes, Mapping | None):
        raise TypeError("memory_bytes gives a cap for each device, as in {'gpu:0': 8e9}.")
    model = model.unplaced if isinstance(model, Placed) else model
    training = model.training if training is None else training
    call = tuple(args), dict(kwargs or {})
    with torch.inference_mode(False), torch.enable_grad():
        if isinstance(devices, Cluster):
            cluster, team = devices, {}
        else:
            names = devices_here() if devices is None else devices
            cluster, team = measured_cluster(names, training), workers(names)
        for name in (*(memory_bytes or {}), *(expert or {}).values()):
            cluster.index(name)
        capped = (
            replace(d, memory_bytes=(memory_bytes or {}).get(d.name, d.memory_bytes)) for d in cluster.devices
        )
        cluster = replace(cluster, devices=tuple(capped))
        graph = trace(model, *call)
        leaves = graph.leaf_reader(model)(private.tree_leaves(call))
        if team and any(leaf.is_meta for leaf in leaves):
            raise ValueError("A model on the meta device cannot be timed. Pass a cluster such as gpus(4).")
        with torch.random.fork_rng(
            {worker.memory for worker in team.values() if worker.memory.type == "cuda"}
        ):
            ops, edges = _Survey(graph, cluster, team, training).run(leaves)
    if team:
        hardware = " and ".join(dict.fromkeys(describe(worker.memory) for worker in team.values()))
        stopwatch = Stopwatch(graph, leaves, cluster.names, training)
        problem = calibrated(
            Problem(ops, edges, cluster, origin=f"measured: {hardware}", stopwatch=stopwatch)
        )
    else:
        problem = Problem(
            ops, edges, cluster, origin=origin.simulated("costs from FLOPs, bytes and launch time")
        )
    return replace(problem, objective=objective, expert=problem.by_module(expert) if expert else None)


class _Survey:
    """Walks the graph once, holding only live values, and studies each distinct op only the first time."""

    def __init__(self, graph: Graph, cluster: Cluster, team: Mapping[str, Worker], training: bool) -> None:
        self.graph, self.training = graph, training
        self.timed = {device.kind: team[device.name] for device in cluster.devices if team}
        self.described = {d.kind: d.roofline for d in cluster.devices if d.roofline and not team}
        if missing := [d.name for d in cluster.devices if d.kind not in self.timed | self.described]:
            raise ValueError(f"To cost ops on {missing[0]!r}, its description needs a roofline.")
        self.free: Costs = dict.fromkeys(self.timed | self.described, (0.0, 0.0))
        self.graphed = bool(team) and is_one_gpu(team)
        self.memory = self.timed.get("cpu", next(iter(self.timed.values()))).memory if team else META
        self.values: dict[fx.Node, Any] = {}
        self.tracked: set[fx.Node] = set()  # values that need a gradient
        self.studied: dict[str, tuple[Facts, Costs]] = {}
        self.sum_ms = functools.cache(self._sum_ms)

    def run(self, leaves: Sequence[Tensor]) -> tuple[tuple[Op, ...], tuple[Edge, ...]]:
        graph, given = self.graph, dict(zip(self.graph.leaves, leaves, strict=True))
        unread = {value: len(value.users) for value in graph.owner}
        output = {v: i for node in graph.ops.values() for i, v in enumerate((node, *items(node)))}
        maker: dict[int, tuple[str, int]] = {}  # for each storage, the op that allocates it, and its size
        saved: collections.Counter[str] = collections.Counter()
        kept: set[int] = set()
        has_gradient: set[fx.Node] = set()
        ops: list[Op] = []
        edges = [Edge(earlier, later, output=-1, gradient=False) for later, earlier in graph.after.items()]
        for name, node in graph.ops.items():
            inputs, cost = graph.inputs(node), self.free
            if node in given:
                self._take(node, given[node])
            else:
                facts, cost = self._run(node)
                saved[name] += facts.hidden_bytes
                around = [x for value in (*inputs, node) for x in tensors(value.meta.get("val"))]
                kept |= {private.storage_id(x) for x, keep in zip(around, facts.kept, strict=False) if keep}
                is_tracked = any(facts.tracked)
                for value in inputs:
                    size_bytes = _size_bytes(self.values[value])
                    returns = is_tracked and value in self.tracked
                    edges.append(Edge(graph.owner[value], name, size_bytes, output[value], returns))
                    if returns and value in has_gradient:  # each further reader's gradient is added to it
                        cost = {k: (f, b + self.sum_ms(k, size_bytes)) for k, (f, b) in cost.items()}
                    has_gradient |= {value} if returns else set()
            new_bytes = 0
            for fake, x in zip(tensors(node.meta.get("val")), tensors(self.values[node]), strict=False):
                if (storage := private.storage_id(fake)) not in maker:
                    maker[storage] = name, 0 if node in graph.state else x.nbytes
                    new_bytes += x.nbytes
            sizes = (new_bytes * (1 + (node in self.tracked)), 0) if node in graph.state else (0, new_bytes)
            forward_ms, backward_ms = (
                {k: pair[half] if pair[half] < math.inf else None for k, pair in cost.items()}
                for half in (0, 1)
            )
            ops.append(Op(name, forward_ms, backward_ms, *sizes, 0, kind(node), graph.colocate.get(name, "")))
            for value in (*inputs, *(item.all_input_nodes[0] for item in items(node))):
                unread[value] -= 1
            for value in (*inputs, node, *items(node)):
                if not unread[value]:
                    del self.values[value]
        for name, size_bytes in map(maker.__getitem__, kept & maker.keys()):
            saved[name] += size_bytes
        return tuple(replace(op, saved_bytes=saved[op.name]) for op in ops), tuple(edges)

    def _take(self, leaf: fx.Node, x: Tensor) -> None:
        self.values[leaf] = x.detach().to(self.memory, copy=leaf in self.graph.written)
        if self.training and x.requires_grad:
            self.tracked.add(leaf)

    def _run(self, node: fx.Node) -> tuple[Facts, Costs]:
        inputs = {value: self.values[value] for value in self.graph.inputs(node)}

        def outline(value: fx.Node) -> Any:
            shown = private.tree_map_only(
                Tensor, lambda x: (x.shape, x.stride(), x.dtype), inputs.get(value, value)
            )
            return shown, value in self.tracked

        key = str((node.target, fx.node.map_arg((node.args, node.kwargs), outline)))
        if key not in self.studied:
            self.studied[key] = self._time(node, inputs) if self.timed else self._estimate(node, inputs)
        self.values[node] = costs.bind(node, inputs, self.memory)() if self.timed else _on_meta(node)
        facts, cost = self.studied[key]
        flags = dict(zip(map(id, tensors(self.values[node])), facts.tracked, strict=False))
        for item in items(node):
            self.values[item] = self.values[item.args[0]][item.args[1]]  # type: ignore[index]
        self.tracked.update(v for v in (node, *items(node)) if flags.get(id(self.values[v])))
        if any(facts.tracked):  # writing to a view makes its base need a gradient too
            changed = {storage for value in writes(node) for storage in storages(value)}
            self.tracked.update(value for value in self.values if changed and storages(value) & changed)
        return facts, cost

    def _time(self, node: fx.Node, inputs: dict[fx.Node, Any]) -> tuple[Facts, Costs]:
        def time_on(worker: Worker) -> tuple[float, float]:
            try:
                return costs.timed_ms(Call(node, inputs, self.tracked, worker.memory), self.graphed)
            except (torch.OutOfMemoryError, NotImplementedError):  # too large, or no such kernel
                return math.inf, math.inf

        cost = {
            k: worker.submit(functools.partial(time_on, worker)).result() for k, worker in self.timed.items()
        }
        return Call(node, inputs, self.tracked, self.memory).facts(), cost

    def _estimate(self, node: fx.Node, inputs: dict[fx.Node, Any]) -> tuple[Facts, Costs]:
        result = _on_meta(node)
        try:
            facts = Call(node, inputs, self.tracked, META).facts()
            work = costs.flops(Call(node, inputs, self.tracked, META))
        except RuntimeError:  # it needs values, as `x[mask]` does: count only its bytes
            tracked = [x.is_floating_point() and not self.tracked.isdisjoint(inputs) for x in tensors(result)]
            facts, work = Facts(tracked, [], 0), (0, 0)
        is_view = not writes(node) and storages(node) <= {s for value in inputs for s in storages(value)}
        if is_view:
            return facts, self.free
        read_bytes = _size_bytes(result if kind(node) in GATHERS else list(inputs.values()))
        gradient_bytes = any(facts.tracked) * _size_bytes([x for v, x in inputs.items() if v in self.tracked])
        moved_bytes = read_bytes + _size_bytes(result)
        return facts, {
            k: costs.estimated_ms(card, work, moved_bytes, gradient_bytes)
            for k, card in self.described.items()
        }

    def _sum_ms(self, device_kind: str, size_bytes: int) -> float:
        if device_kind in self.described:
            return self.described[device_kind].time_ms(0, 3 * size_bytes)
        worker = self.timed[device_kind]
        return worker.submit(lambda: costs.timed_sum_ms(size_bytes, worker.memory, self.graphed)).result()


def _size_bytes(value: Any) -> int:
    return sum(x.nbytes for x in tensors(value))


def _on_meta(node: fx.Node) -> Any:
    """An op's result as export saw it. A size that depends on the data is taken at its upper bound."""

    def convert(x: Any) -> Any:
        if isinstance(x, Tensor):
            shape = [private.upper_bound(size) for size in x.shape]
            strides = x.stride() if all(isinstance(size, int) for size in (*x.shape, *x.stride())) else None
            return (
                torch.empty(shape, dtype=x.dtype, device=META)
                if strides is None
                else torch.empty_strided(shape, strides, dtype=x.dtype, device=META)
            )
        return private.upper_bound(x) if isinstance(x, torch.SymInt) else x

    return private.tree_map(convert, node.meta.get("val"))
