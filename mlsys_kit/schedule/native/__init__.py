"""A whole program of ATen ops, loops, branches and stacks, as one native function.

ops -> assignments to views of buffers   (program, with the rules of pointwise, movement and reductions)
    -> copies become updates in place    (memory)
    -> assignments share loops           (fusion)
    -> LLVM IR                           (control, with points and statements)
    -> a Python function                 (runtime)
"""

from collections.abc import Callable, Sequence
from typing import Any

from mlsys_kit.schedule.native.runtime import Native
from mlsys_kit.schedule.native.writer import Type


def lower(write: Callable[..., Sequence[Any]], inputs: Sequence[Type], outputs: Sequence[Type]) -> Native:
    """The function that `write(program, *inputs)` describes, by calling the methods of a `Program`.

    Raises NotImplementedError, with the name of the op, if something in it does not lower.
    """
    return Native(write, inputs, outputs)
