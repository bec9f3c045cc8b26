"""Rough times, good to a factor of two or three: enough to choose between native code and torch."""

import torch

from mlsys_kit.schedule.native import ir
from mlsys_kit.schedule.native.ir import Block, Instruction, View

TORCH_CALL_S = 2e-6
TORCH_USES_THREADS_FROM_S = 40e-6  # of work in one op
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
    nodes = set(ir.walk(instruction.value))
    functions = [node.function for node in nodes if isinstance(node, ir.Apply)]
    views = [node for node in (*nodes, instruction.target) if isinstance(node, View)]
    if isinstance(instruction, ir.Reduce) and functions == ["mul"] and all(0 in v.strides for v in views):
        point_s = _MULTIPLY_ADD_S
    else:
        scattered = isinstance(instruction, ir.Assign) and sum(view.strides[-1:] > (1,) for view in views)
        point_s = _STEP_S * (len(views) + 10 * scattered + sum(_STEPS.get(name, 1) for name in functions))
    point_s = point_s * max(instruction.target.dtype.itemsize // 4, 1) + _library_s(instruction)
    return instruction.target.size * point_s + 1e-9


def _library_s(instruction: ir.Assign | ir.Reduce) -> float:
    nodes = set(ir.walk(instruction.value))
    return sum(_LANE_BY_LANE_S.get(node.function, 0) for node in nodes if isinstance(node, ir.Apply))


def lost_s(block: Block) -> float:
    """What torch would save on this work, with its threads and its vector maths, before any fusion."""
    share = 1 - 1 / max(torch.get_num_threads(), 1.25)  # and its large kernels are tuned by hand
    total = 0.0
    for each in block:
        if isinstance(each, ir.Loop | ir.Branch):
            total += sum(map(lost_s, each.blocks)) * (TRIPS if isinstance(each, ir.Loop) else 1)
        elif isinstance(each, ir.Assign | ir.Reduce):
            total += max(time_s(each) - TORCH_USES_THREADS_FROM_S, 0) * share
            total += each.target.size * _library_s(each) / 2
    return total
