"""Runs random programs in Triton's interpreter, which has to be switched on before Triton is imported."""

import os
import sys
import types

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import triton.language as tl
from random_programs import Case
from triton.language import extra
from triton.runtime.interpreter import TensorHandle

from mlsys_kit import schedule
from mlsys_kit.schedule.memory import allocate


def _elementwise(function):
    def apply(*xs):
        return tl.tensor(TensorHandle(function(*(x.handle.data for x in xs)), xs[0].handle.dtype), xs[0].type)

    return apply


# The interpreter has no libdevice. The compiler's is checked by compiling.
extra.libdevice = types.SimpleNamespace(tanh=_elementwise(np.tanh), pow=_elementwise(np.power))


def interpret(program, inputs):
    tensors = dict(zip(program.problem.op.inputs, inputs, strict=True))
    tensors |= {name: allocate(layout, "cpu").fill_(torch.nan) for name, layout in program.buffers.items()}
    for function in program.functions:
        function.load()[(function.block_count,)](*(tensors[name] for name in function.parameters))
    return tensors[program.problem.op.outputs[0]]


def check(text, *inputs, tolerance=1e-4, **options):
    op = schedule.define(text, **options)
    program = schedule.generate(op, *inputs, device="A100")
    expected = op.reference(*(x.double() for x in inputs))
    got = interpret(program, inputs).double()
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance, equal_nan=True, msg=text)
    return program.source


if __name__ == "__main__":
    np.seterr(all="ignore")
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        case = Case(seed, torch.float64 if seed % 3 == 0 else torch.float32, max_points=1500)
        tolerance = 1e-4 if seed % 3 else 1e-11
        got = interpret(case.program("A100"), case.inputs).double()
        message = f"seed {seed}: {case.op}"
        torch.testing.assert_close(got, case.expected(), rtol=tolerance, atol=10 * tolerance, msg=message)

    torch.manual_seed(0)
    a, b, image, weight = (
        torch.randn(150, 35),
        torch.randn(35, 41),
        torch.randn(2, 5, 9, 9),
        torch.randn(17, 5, 3, 3),
    )
    product = "C[m, n] = sum(A[m, k] * B[k, n])"
    assert "tl.dot" in check(product, a, b)
    assert "tl.dot" in check(product, a.double(), b.double(), tolerance=1e-12)
    assert "tl.dot" in check(product, a.half(), b.half(), tolerance=2e-2)
    assert "tl.dot" in check("C[n, m] = relu(sum(exp(A[m, k]) * B[k, n]) + A[m, 0] ** 2.5)", a, b)
    assert "tl.dot" in check(
        "O[n, f, h, w] = sum(pad(I[n, c, h + r - 1, w + s - 1]) * W[f, c, r, s])", image, weight
    )
    check("M[m] = max(A[m, k])", -1 - a.abs())
    check("T[k, m] = A[m, k] - mean(A[m, j])", a)
    a[3, 7], a[5, 34], b[2, 2] = torch.nan, torch.inf, -torch.inf
    for text in (product, "C[m, n] = min(A[m, k] + B[k, n])", "C[m] = max(relu(A[m, k]) + B[k, 0])"):
        check(text, a, b)
