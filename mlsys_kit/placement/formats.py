"""Reading problems and placements: our own JSON, dnn-partitioning's JSON, and PipeDream's profiles."""

import gzip
import json
import math
import os
import re
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from mlsys_kit.hardware.origin import as_recorded, simulated
from mlsys_kit.placement.clusters import Cluster, Device, Link, gpus
from mlsys_kit.placement.list_scheduling import by_urgency
from mlsys_kit.placement.problem import FORMAT_VERSION, Edge, Objective, Op, Placement, Problem
from mlsys_kit.placement.tables import MAX_DEVICES

MAX_FILE_BYTES = 256 * 2**20
_OURS: dict[str, type] = {f"mlsys_kit.placement.{kind.__name__}": kind for kind in (Problem, Placement)}
_DAMAGED = (ValueError, msgspec.ValidationError, RecursionError, EOFError, gzip.BadGzipFile, zlib.error)
_PROFILE_NODE = re.compile(
    r"(\S+) -- (\w*).* -- forward_compute_time=(\S+), backward_compute_time=(\S+), "
    r"activation_size=\[?([^],]+)\]?, parameter_size=(\S+)(?: -- stage_id=\d+)?"
)
_PROFILE_EDGE = re.compile(r"(\S+) -- (\S+)")


def load(
    path: str | os.PathLike[str],
    *,
    objective: Objective | None = None,
    cluster: Cluster | None = None,
    expert: str | os.PathLike[str] | None = None,
) -> Any:
    """The `Problem` or `Placement` in a file, gzipped or not.

    `objective` and `cluster` replace the problem's own; a PipeDream profile names none, and gets `gpus(4)`.
    `expert` is a file with a placement of the same ops, ours or dnn-partitioning's.
    """
    found = _read(path)
    if not isinstance(found, Problem):
        if isinstance(found, _Split):
            raise ValueError(f"{path} holds only a split. Use load(workload, expert=this file).")
        return found
    if expert is not None:
        split = _read(expert)
        if isinstance(split, Problem):
            raise ValueError(f"{expert} holds a problem, not an expert's placement.")
        found = replace(found, expert=split.devices if isinstance(split, Placement) else split.of(found))
    if objective is not None:
        found = replace(found, objective=objective)
    return found if cluster is None else found.on(cluster)


def _read(path: str | os.PathLike[str]) -> "Problem | Placement | _Split":
    try:
        with open(path, "rb") as file:
            zipped = file.peek(2).startswith(b"\x1f\x8b")
            content = (gzip.GzipFile(fileobj=file) if zipped else file).read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"It is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
        text = content.decode(json.detect_encoding(content))
        if not text.strip():
            raise ValueError("It is empty, so there are no ops to place.")
        if not text.lstrip().startswith(("{", "[")):
            return _pipedream(text, Path(path).name)
        match data := json.loads(text):
            case {"format": str(name), "version": _} if name in _OURS:
                return _ours(data)
            case {"nodes": _}:
                return msgspec.convert(data, _Workload, strict=False).problem(Path(path).name)
            case {"fpgas": _}:
                return msgspec.convert(data, _Split, strict=False)
        raise ValueError("It is JSON, but not in our format or in dnn-partitioning's.")
    except _DAMAGED as error:
        raise ValueError(f"Cannot read {path}: {error}") from None


def _ours(data: dict[str, Any]) -> Problem | Placement:
    if data["version"] != FORMAT_VERSION:
        raise ValueError(f"It has format version {data['version']!r}; this release reads {FORMAT_VERSION}.")
    if data.get("cost_ms", 0) is None:  # a placement made by hand has no cost, and JSON has no NaN
        data["cost_ms"] = math.nan
    found: Problem | Placement = msgspec.convert({**data, "stopwatch": None}, _OURS[data["format"]])
    if isinstance(found, Problem):
        return replace(found, origin=as_recorded(found.origin, data.get("saved", "undated")))
    return found


class _Node(msgspec.Struct, rename="camel"):
    id: int
    fpga_latency: float
    cpu_latency: float
    size: float
    supported_on_fpga: bool = True
    color_class: int | None = None


class _Edge(msgspec.Struct, rename="camel"):
    source_id: int
    dest_id: int
    cost: float


class _Workload(msgspec.Struct):
    nodes: list[_Node]
    edges: list[_Edge]
    accelerators: int = msgspec.field(name="maxFPGAs")
    cpus: int = msgspec.field(name="maxCPUs")
    memory_bytes: float = msgspec.field(name="maxSizePerFPGA")

    def problem(self, name: str) -> Problem:
        if max(self.accelerators, self.cpus) > MAX_DEVICES:
            raise ValueError(f"A cluster has at most {MAX_DEVICES} devices.")
        ops = tuple(
            Op(
                str(node.id),
                {"gpu": node.fpga_latency if node.supported_on_fpga else None, "cpu": node.cpu_latency},
                resident_bytes=node.size,
                colocate="" if node.color_class is None else str(node.color_class),
            )
            for node in self.nodes
        )
        # The file gives transfers in milliseconds. Its op graphs assume this rate, so sizes come out right.
        bytes_per_ms = 2**31 / 1000
        edges = tuple(Edge(str(e.source_id), str(e.dest_id), e.cost * bytes_per_ms) for e in self.edges)
        devices = (
            *(Device(f"gpu:{index}", "gpu", self.memory_bytes) for index in range(self.accelerators)),
            *(Device(f"cpu:{index}", "cpu") for index in range(self.cpus)),
        )
        cluster = Cluster(devices, Link(bytes_per_ms / 1e6))
        return Problem(ops, edges, cluster, "pipeline", simulated(f"costs from {name}"))


@dataclass
class _Share:
    nodes: list[int]


@dataclass
class _Split:
    fpgas: list[_Share]
    cpus: list[_Share]

    def of(self, problem: Problem) -> dict[str, str]:
        """A node that the split leaves out, as an inference split does backward nodes, follows its colour."""
        devices = {
            str(node): f"{kind}:{index}"
            for kind, shares in (("gpu", self.fpgas), ("cpu", self.cpus))
            for index, share in enumerate(shares)
            for node in share.nodes
        }
        colours = {op.colocate: devices[op.name] for op in problem.ops if op.colocate and op.name in devices}
        return {op.name: colours[op.colocate] for op in problem.ops if op.colocate in colours} | devices


def _pipedream(text: str, name: str) -> Problem:
    ops, pairs = [], []
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if node := _PROFILE_NODE.fullmatch(line):
            label, kind, forward_ms, backward_ms, sizes, weights = node.groups()
            size = sum(map(float, sizes.split(";")))
            is_input = kind.startswith("Input")  # its time is that of loading data
            times = (0.0, 0.0) if is_input else (float(forward_ms), float(backward_ms))
            ops.append(Op(label, *times, 2 * float(weights), size, saved_bytes=size, kind=kind))
        elif edge := _PROFILE_EDGE.fullmatch(line):
            pairs.append(edge.groups())
        elif line:
            raise ValueError(
                f"It is not JSON, and line {number} is not from a PipeDream profile: {line[:80]!r}"
            )
    sizes = {op.name: op.output_bytes for op in ops}
    inputs = {op.name for op in ops if op.kind.startswith("Input")}
    edges = tuple(Edge(a, b, sizes.get(a, 0), gradient=a not in inputs) for a, b in pairs)
    problem = Problem(tuple(ops), edges, gpus(4), origin=simulated(f"costs from {name}"))
    # A profile lists its layers in no useful order.
    return replace(
        problem, ops=tuple(ops[index] for index in problem.tables.listed[by_urgency(problem.tables)])
    )
