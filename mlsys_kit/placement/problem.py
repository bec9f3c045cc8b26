"""A placement problem and its answer, as plain data."""

import datetime
import functools
import gzip
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from mlsys_kit.hardware.files import write_atomically
from mlsys_kit.hardware.origin import simulated
from mlsys_kit.placement.clusters import Cluster
from mlsys_kit.placement.tables import Tables, tabulate

FORMAT_VERSION = 1

Objective = Literal["step", "pipeline"]
Cost = float | dict[str, float | None]
"""Milliseconds on any device, or on each kind of device. None means that the op cannot run there."""


@dataclass(frozen=True)
class Op:
    name: str
    forward_ms: Cost
    backward_ms: Cost = 0.0
    resident_bytes: float = 0  # held all the time: weights, their gradients, buffers
    output_bytes: float = 0  # held until the last reader has run; 0 for a view of the first input
    saved_bytes: float = 0  # held until the backward pass
    kind: str = ""  # such as "linear": a feature for the grouper
    colocate: str = ""  # ops with the same label share a device


@dataclass(frozen=True)
class Edge:
    """Edges with the same `source` and `output` carry one tensor, which goes to each device only once."""

    source: str
    target: str
    size_bytes: float = 0
    output: int = 0
    gradient: bool = True  # whether a tensor of the same size returns in the backward pass


@dataclass(frozen=True)
class Problem:
    """Ops to be put on the devices of a cluster.

    A device runs its ops in the order listed, producers first, and then their backward halves in reverse.
    The objective "step" is the time until all have ended. "pipeline" is the busiest device's load, which is
    the time per sample once a pipeline is full.
    """

    ops: tuple[Op, ...]
    edges: tuple[Edge, ...]
    cluster: Cluster
    objective: Objective = "step"
    origin: str = simulated("given costs")  # where the costs come from
    expert: dict[str, str] | None = None  # {op name: device name}, as a person would place it
    stopwatch: Any = field(default=None, compare=False)  # from `capture`: really runs a placement

    def __post_init__(self) -> None:
        self.tables  # noqa: B018  (making them checks everything)

    @functools.cached_property
    def tables(self) -> Tables:
        return tabulate(self)

    @functools.cached_property
    def running_order(self) -> tuple[str, ...]:
        """The ops' names, as `tables` numbers them."""
        return tuple(self.ops[index].name for index in self.tables.listed)

    @property
    def is_real(self) -> bool:
        """Whether placements can be run and timed here."""
        return self.stopwatch is not None and self.stopwatch.names == self.cluster.names

    @property
    def simulated_origin(self) -> str:
        """The label of a time that the simulator works out from these costs."""
        return self.origin if self.origin.startswith("simulated") else simulated(f"costs {self.origin}")

    def on(self, cluster: Cluster) -> "Problem":
        """What if these ops, with the same cost on each kind of device, had another cluster?"""
        expert = self.expert if set((self.expert or {}).values()) <= set(cluster.names) else None
        return replace(self, cluster=cluster, origin=self.simulated_origin, expert=expert, stopwatch=None)

    def by_module(self, devices: Mapping[str, str]) -> dict[str, str]:
        """A device for each op, from a device for each module. The longest path wins; "" is the root."""
        unused, found = set(devices) - {""}, {}
        for op in self.ops:
            parts = op.name.partition("#")[0].split(".")
            paths = [path for n in range(len(parts) + 1) if (path := ".".join(parts[:n])) in devices]
            if not paths:
                raise ValueError(f"No device is given for {op.name!r}. The path '' stands for all the rest.")
            unused -= set(paths)
            found[op.name] = devices[paths[-1]]
        if unused:
            raise ValueError(f"No op belongs to the module {min(unused)!r}.")
        leaders: dict[str, str] = {}
        for op in self.ops:
            if op.colocate:
                found[op.name] = leaders.setdefault(op.colocate, found[op.name])
        return found

    def save(self, path: str | os.PathLike[str]) -> None:
        _save(self, path)

    def __repr__(self) -> str:
        devices = ", ".join(self.cluster.names)
        return f"Problem({len(self.ops)} ops on {devices}; {self.objective}; {self.origin})"


@dataclass(frozen=True)
class Trial:
    """The best that one method found."""

    method: str
    cost_ms: float | None  # simulated; None if it does not fit
    measured_ms: float | None = None


@dataclass(frozen=True)
class Moment:
    """A point of the learning curve."""

    time_s: float
    evaluations: int
    median_ms: float | None  # of the latest batch
    best_ms: float | None


@dataclass(frozen=True)
class Placement:
    devices: dict[str, str]  # {op name: device name}
    cost_ms: float  # simulated
    method: str = "by hand"
    among: tuple[str, ...] = ()  # the cluster's devices, used or not: they decide a core group's size
    measured_ms: float | None = None
    trials: tuple[Trial, ...] = ()
    history: tuple[Moment, ...] = ()

    def save(self, path: str | os.PathLike[str]) -> None:
        _save(self, path)

    def __repr__(self) -> str:
        measured = "" if self.measured_ms is None else f", {self.measured_ms:.4g} ms measured"
        used = ", ".join(sorted(set(self.devices.values())))
        return f"Placement(by {self.method}: {self.cost_ms:.4g} ms simulated{measured}, on {used})"


def _save(value: Problem | Placement, path: str | os.PathLike[str]) -> None:
    content = {f.name: getattr(value, f.name) for f in fields(value) if f.compare}
    header = {"format": f"mlsys_kit.placement.{type(value).__name__}", "version": FORMAT_VERSION}
    header["saved"] = datetime.date.today().isoformat()
    text = msgspec.json.encode(header | content, enc_hook=float)  # the hook is for numpy's numbers
    write_atomically(Path(path), gzip.compress(text) if Path(path).suffix == ".gz" else text)
