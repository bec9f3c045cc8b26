"""Tracing needs no data, so ops that torch picks only for a GPU can be traced without one."""

import pytest
import torch

from mlsys_kit import controlflow as cf
from mlsys_kit.controlflow import ops, tracer
from mlsys_kit.controlflow.graph import Value, all_ops
from mlsys_kit.controlflow.ops import aten
from mlsys_kit.controlflow.plan import obstacle
from mlsys_kit.controlflow.simplify import simplify
from mlsys_kit.controlflow.stacks import halves
from mlsys_kit.controlflow.trace import trace
from tests.controlflow.support import gradients, leaf


def traced(function, *arguments):
    graph = trace(function, arguments, [""] * len(arguments), {}).graph
    return type(graph)(graph.inputs, simplify(graph.body))


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs torch's CUDA build")
def test_gru_cell(monkeypatch):
    cell, xs, of = torch.nn.GRUCell(4, 4), torch.randn(5, 3, 4), Value.of
    torch.testing.assert_close(tracer._gru_cell(xs[0], xs[1], *cell.parameters()), cell(xs[0], xs[1]))
    monkeypatch.setattr(Value, "of", lambda *given: of(*given).twin(device=torch.device("cuda", 0)))
    with torch.no_grad():
        graph = traced(lambda xs: cf.foldl(lambda h, x: cell(x, h), xs[0], xs), xs)
    assert "tanh" in [op.name for op in all_ops(graph.body)]


@pytest.mark.parametrize(
    "attend",
    [
        lambda q: aten._scaled_dot_product_flash_attention(q, q, q)[0],
        lambda q: aten._scaled_dot_product_efficient_attention(q, q, q, None, True)[0],
        lambda q: aten._scaled_dot_product_cudnn_attention(q, q, q, None, True)[0],
    ],
)
def test_fused_attention_saves_no_seed(attend):
    q = torch.empty(2, 2, 8, 16, dtype=torch.float16, device="meta", requires_grad=True)
    forward, backward = halves(traced(lambda q: cf.while_loop(lambda q: q.sum() > 0, attend, (q,)), q), 1)
    (push,) = (op for op in all_ops(forward.body) if op.target is ops.push)
    assert all(value.dtype.is_floating_point for value in push.inputs[1:])
    assert obstacle(forward, backward) is None


def test_an_op_that_waits_for_the_host_is_never_captured():
    assert "reads a result on the host" in obstacle(traced(torch.linalg.inv, torch.eye(2)))


def test_saved_values_keep_their_strides_in_fixed_buffers(on_buffers):
    seen = []

    @torch.library.custom_op("mlsys_kit_tests::note_strides", mutates_args=())
    def note_strides(cotangent: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
        seen.append(saved.stride())
        return cotangent.clone()

    note_strides.register_fake(lambda cotangent, _: torch.empty_like(cotangent))

    class Saving(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.t() + 1)
            return x * 1

        @staticmethod
        def backward(ctx, cotangent):
            return note_strides(cotangent, *ctx.saved_tensors)

    x = leaf([[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]] * 2)
    function = cf.function(lambda xs: cf.map_fn(Saving.apply, xs))
    gradients(function(x), [x])
    assert seen == [(1, 3)] * 2 and "CUDA graph" in function.explain()
