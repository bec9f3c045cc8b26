"""Placement problems for labs and benchmarks: one to work by hand, and real models on any devices."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from mlsys_kit import placement
from mlsys_kit.hardware.seeding import seeded
from mlsys_kit.placement import Cluster, Device, Edge, Link, Op, Problem
from mlsys_kit.workloads.translation import NMT, Transformer
from mlsys_kit.workloads.vision import Classifier, Inception, ResNet

Model = NMT | Transformer | Classifier


class Workload(NamedTuple):
    make: Callable[[], Model]
    sizes: tuple[int, int]  # the batch, and a sentence's length or an image's side


WORKLOADS = {
    "Inception": Workload(Inception, (32, 299)),
    "ResNet": Workload(ResNet, (32, 224)),
    "transformer": Workload(Transformer, (64, 40)),
    "NMT-2": Workload(lambda: NMT(2), (64, 40)),
    "NMT-4": Workload(lambda: NMT(4), (64, 40)),
    "short NMT-2": Workload(lambda: NMT(2), (512, 6)),  # few enough ops to draw
    "short ResNet": Workload(lambda: ResNet((1, 1)), (32, 224)),
    "laptop NMT": Workload(lambda: NMT(2, 256, 2000), (32, 10)),
    "laptop transformer": Workload(lambda: Transformer(2, 256, 2000), (16, 20)),
    "laptop Inception": Workload(Inception, (1, 299)),
    "laptop ResNet": Workload(ResNet, (1, 224)),
    "tiny NMT": Workload(lambda: NMT(2, 128, 500), (16, 3)),
}


def diamond() -> Problem:
    """Two branches between a fork and a join. A tensor takes 1 ms to cross between the two devices."""
    ops = Op("load", 1), Op("left", 4), Op("right", 3), Op("join", 1)
    pairs = ("load", "left"), ("load", "right"), ("left", "join"), ("right", "join")
    edges = tuple(Edge(source, target, 1e6) for source, target in pairs)
    return Problem(ops, edges, Cluster((Device("gpu:0"), Device("gpu:1")), Link(gb_per_s=1)))


@functools.cache
def described(name: str, gpus: int = 4) -> Problem:
    """A training step on simulated V100s. The model is on the meta device, and so takes no memory."""
    with torch.device("meta"):
        model, args = build(name)
    cluster = placement.gpus(gpus)
    return placement.capture(model, args, devices=cluster, expert=model.expert(cluster.names))


def build(name: str) -> tuple[Model, Sequence[torch.Tensor]]:
    """A workload's model and example inputs, the same every time."""
    if name not in WORKLOADS:
        raise ValueError(f"No workload is called {name!r}. There are: {', '.join(WORKLOADS)}.")
    with seeded(0):
        model = WORKLOADS[name].make()
        return model, model.example(*WORKLOADS[name].sizes)
