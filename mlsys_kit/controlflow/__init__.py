"""Loops and conditionals inside a dataflow graph, after Yu et al., EuroSys 2018.

Read in this order: `operators` (what each means), `graph`, `trace`, `gradients`, `stacks`. Then `dataflow`,
`tokens`, `partition`, `rendezvous` and `swap` for the paper's executor, or `generate`, `cpu` and
`device_loop` for the compiled ones.
"""

from mlsys_kit.controlflow.decorator import Function, function
from mlsys_kit.controlflow.devices import device
from mlsys_kit.controlflow.errors import TraceError
from mlsys_kit.controlflow.operators import cond, foldl, foldr, map_fn, scan, while_loop
from mlsys_kit.controlflow.tensor_array import TensorArray
from mlsys_kit.hardware.ranks import run_ranks

__all__ = [
    "Function",
    "TensorArray",
    "TraceError",
    "cond",
    "device",
    "foldl",
    "foldr",
    "function",
    "map_fn",
    "run_ranks",
    "scan",
    "while_loop",
]
