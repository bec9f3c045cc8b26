"""Rough times, good to a factor of two or three: enough to choose between native code and torch."""

import torch

from mlsys_kit.schedule.native import ir
from mlsys_kit.schedule.native.ir import Block, Instruction, View

TORCH_CALL_S = 2e-6
THREADS_PAY_FROM_S = 5e-6  # for each thread; less pays only while the pool is spinning on idle cores
LARGE_FROM_S = 40e-6  # of work in one op, past which torch uses threads and kernels tuned by hand
TORCHS_EDGE = 0.1  # the share of the time that those are assumed to save
THIN_ROWS = 16  # a product with no more along one side is bound by memory
TRIPS = 30  # assumed of every loop

_MULTIPLY_ADD_S = 0.025e-9
_STEP_S = 0.04e-9  # a load, a store or a cheap operation, for one lane of a vector
_STEPS = {"div": 4, "sqrt": 5, "rsqrt": 9, "exp": 10, "sigmoid": 14, "tanh": 16, "log": 18}
_LANE_BY_LANE_S = {"sin": 8e-9, "cos": 8e-9, "pow": 10e-9, "fmod": 10e-9}  # calls to the C library


def time_s(instruction: Instruction) -> float:
    """On one core. What a loop or a branch holds is not counted."""
    if isinstance(instruction, ir.Fused):
        return sum(map(time_s, instruction.parts))
    if not isinstance(instruction, ir.Assign | ir.Reduce):
        return 0.0
    functions, views = _parts(instruction)
    if _is_product(instruction, functions) and all(0 in view.strides for view in views):
        point_s = _MULTIPLY_ADD_S
    else:
        scattered = isinstance(instruction, ir.Assign) and sum(view.strides[-1:] > (1,) for view in views)
        point_s = _STEP_S * (len(views) + 10 * scattered + sum(_STEPS.get(name, 1) for name in functions))
    point_s = point_s * max(instruction.target.dtype.itemsize // 4, 1) + _library_s(functions)
    return instruction.target.size * point_s + 1e-9


def _parts(instruction: ir.Assign | ir.Reduce) -> tuple[list[str], list[View]]:
    """The functions that it applies, and the views that it reads and writes."""
    nodes = {*ir.walk(instruction.value), instruction.target}
    return [n.function for n in nodes if isinstance(n, ir.Apply)], [n for n in nodes if isinstance(n, View)]


def _is_product(instruction: ir.Assign | ir.Reduce, functions: list[str]) -> bool:
    return isinstance(instruction, ir.Reduce) and functions == ["mul"]


def _library_s(functions: list[str]) -> float:
    return sum(_LANE_BY_LANE_S.get(function, 0) for function in functions)


def _streams(instruction: ir.Assign | ir.Reduce) -> bool:
    """Whether it is one plain pass over memory, which no tuning by hand makes faster."""
    (functions, views), target = _parts(instruction), instruction.target
    if isinstance(instruction, ir.Assign):
        return target.is_whole and all(view.strides[-1:] <= (1,) for view in views)
    reuses = any(0 in view.strides for view in views if view is not target)
    thin = sum(side > THIN_ROWS for side in target.shape) < 3
    return _is_product(instruction, functions) and reuses and thin


def uses_threads(instruction: ir.Fused | ir.Assign | ir.Reduce) -> bool:
    first = instruction.parts[0] if isinstance(instruction, ir.Fused) else instruction
    splits = first.is_parallel if isinstance(first, ir.Assign) else any(first.target.strides)
    return splits and 1 < torch.get_num_threads() < time_s(instruction) / THREADS_PAY_FROM_S


def lost_s(block: Block) -> float:
    """What torch would save on this work. No credit is taken for fusion."""
    total, threads = 0.0, torch.get_num_threads()
    for each in block:
        if isinstance(each, ir.Loop | ir.Branch):
            total += sum(map(lost_s, each.blocks)) * (TRIPS if isinstance(each, ir.Loop) else 0.5)
        elif isinstance(each, ir.Assign | ir.Reduce):
            large_s = max(time_s(each) - LARGE_FROM_S, 0)
            torchs_s = large_s / threads * (1 if _streams(each) else 1 - TORCHS_EDGE)
            total += large_s / (threads if uses_threads(each) else 1) - torchs_s
            total += each.target.size * _library_s(_parts(each)[0]) / 2  # torch has these in vectors
    return total
