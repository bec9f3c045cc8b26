"""From an index expression to a fast kernel: parse -> enumerate -> rank -> generate -> measure.

    op = schedule.define("C[m, n] = min(A[m, k] + B[k, n])")
    kernel = schedule.tune(op, a, b)
    c = kernel(a, b)

A reconstruction of Zhang and Zhang, ISPA 2019.
"""

from mlsys_kit.schedule.expressions import ExpressionError
from mlsys_kit.schedule.kernel import Kernel
from mlsys_kit.schedule.lowering import Program, generate
from mlsys_kit.schedule.native import lower
from mlsys_kit.schedule.op import Op, define, einsum
from mlsys_kit.schedule.space import Schedule
from mlsys_kit.schedule.tables import rank, space_sizes
from mlsys_kit.schedule.tuning import build, tune

__all__ = [
    "ExpressionError",
    "Kernel",
    "Op",
    "Program",
    "Schedule",
    "build",
    "define",
    "einsum",
    "generate",
    "lower",
    "rank",
    "space_sizes",
    "tune",
]
