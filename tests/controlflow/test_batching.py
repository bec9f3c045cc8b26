"""A weight's gradient, added a batch of trips at a time."""

import pytest
import torch

from mlsys_kit import controlflow as cf
from mlsys_kit.controlflow import batching, native
from tests.controlflow.support import assert_same

STEPS = {
    "matrix times vector": lambda h, w: torch.stack([w @ h[0], w @ h[1]]),
    "vector times matrix": lambda h, w: (h[0] @ w).expand(2, -1) + h,
    "rows times matrix": lambda h, w: h @ w,
    "used three ways": lambda h, w: (h @ w).tanh() @ w + (w * w).mean(0),
    "in an inner loop": lambda h, w: cf.foldl(lambda h, row: (h @ w).tanh() + row, h, h),
}


@pytest.mark.parametrize("in_python", [False, True])
@pytest.mark.parametrize("step", STEPS)
def test_any_number_of_trips_gives_autograds_gradient(step, in_python, monkeypatch):
    def program(h, w, trips):
        return cf.while_loop(lambda i, _: i < trips, lambda i, h: (i + 1, STEPS[step](h, w).tanh()), (0, h))[
            1
        ]

    if in_python:
        monkeypatch.setattr(native, "MAX_OPS", 1)
    torch.manual_seed(0)
    side, function = 2 * batching.MIN_SIDE, cf.function(program)
    h = torch.randn(2, side, dtype=torch.float64, requires_grad=True)
    w = (torch.randn(side, side, dtype=torch.float64) / side**0.5).requires_grad_()
    for trips in (1, 7, 8, 9, 17):
        assert_same(function, program, (h, w, torch.tensor(trips)), [h, w], rtol=1e-9, atol=1e-9)
    assert not in_python or "grad.batch" in function.explain()
