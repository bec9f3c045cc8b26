"""Learn where each op of a model should run, and run it there: capture, simulate, search, apply."""

from mlsys_kit.placement.capturing import capture
from mlsys_kit.placement.clusters import Cluster, Device, Link, Roofline, gpus
from mlsys_kit.placement.formats import load
from mlsys_kit.placement.learning import Recipe
from mlsys_kit.placement.placed import Placed, apply
from mlsys_kit.placement.portfolio import METHODS, search
from mlsys_kit.placement.problem import Edge, Op, Placement, Problem
from mlsys_kit.placement.simulator import DoesNotFit, evaluate, peak_memory
from mlsys_kit.placement.timeline import loads, lower_bounds, simulate

__all__ = [
    "METHODS",
    "Cluster",
    "Device",
    "DoesNotFit",
    "Edge",
    "Link",
    "Op",
    "Placed",
    "Placement",
    "Problem",
    "Recipe",
    "Roofline",
    "apply",
    "capture",
    "evaluate",
    "gpus",
    "load",
    "loads",
    "lower_bounds",
    "peak_memory",
    "search",
    "simulate",
]
