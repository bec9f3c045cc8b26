"""Gradients, and kernels inside models and under torch.compile."""

import copy
import pickle

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from mlsys_kit import schedule

PRODUCT = "C[m, n] = sum(A[m, k] * B[k, n])"


def tuned(text, *shapes, **options):
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    return schedule.tune(schedule.define(text, **options), *inputs, top_k=1), inputs


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        (PRODUCT, [(3, 4), (4, 5)]),
        ("G[i, j] = sum(A[i, k] * A[j, k])", [(3, 4)]),
        ("Y[m, n] = s[n] * sum(A[m, k] * B[k, n]) - 2 * bias[n]", [(2,), (3, 4), (4, 2), (2,)]),
        ("O[f, h] = sum(pad(I[c, 2*h + r - 1]) * W[f, c, r])", [(2, 7), (3, 2, 3)]),
        ("D[m, n] = mean((A[m, k] - B[n, k])**2) / 3", [(3, 4), (2, 4)]),
        ("t = sum(A[i, i] * alpha + v[i] * u[j])", [(3, 3), (), (3,), (2,)]),
        ("H[m] = sum(A[m, k] * x[k]); Y[k] = sum(H[m] * A[m, k]); Z[m] = -H[m] * H[m]", [(3, 4), (4,)]),
    ],
)
def test_gradients_match_finite_differences(text, shapes):
    assert torch.autograd.gradcheck(*tuned(text, *shapes))


def test_the_gradient_of_a_lookup_adds_repeated_rows():
    table, rows = torch.randn(4, 3, requires_grad=True), torch.tensor([[0, 0], [2, 0]])
    schedule.tune(schedule.define("O[b, d] = sum(T[I[b, l], d])"), table, rows, top_k=1)(
        table, rows
    ).sum().backward()
    assert table.grad[:, 0].tolist() == [3, 0, 1, 0]


@pytest.mark.parametrize(
    "text", ["C[m, n] = min(A[m, k] + B[k, n])", "C[m, n] = relu(sum(A[m, k] * B[k, n]))"]
)
def test_anything_else_says_that_it_has_no_gradient(text):
    kernel, inputs = tuned(text, (3, 4), (4, 5))
    for call in (kernel, kernel.as_torch_op()):
        with pytest.raises(NotImplementedError, match="Only sums of products"):
            call(*inputs).sum().backward()


def test_second_and_forward_derivatives_are_refused():
    kernel, (a, b) = tuned(PRODUCT, (3, 4), (4, 5))
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(kernel(a, b).sum(), a, create_graph=True)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        kernel(forward_ad.make_dual(a.detach(), a.detach()), b.detach())


def test_the_operator_compiles_in_one_graph_with_its_gradient():
    kernel, (_, weight) = tuned(PRODUCT, (3, 4), (4, 5))
    product = kernel.as_torch_op()
    compiled = torch.compile(
        lambda x: product(x.sin(), weight).relu().sum(), backend="aot_eager", fullgraph=True
    )
    for rows in (3, 6, 7):  # the second makes the shape symbolic
        x = torch.randn(rows, 4, dtype=torch.float64, requires_grad=True)
        got, expected = compiled(x), (x.sin() @ weight).relu().sum()
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(*(torch.autograd.grad(loss, (x, weight)) for loss in (got, expected)))


def test_tracers_see_the_operator_and_a_tensor_without_memory_is_refused():
    kernel, inputs = tuned(PRODUCT, (3, 4), (4, 5))
    product, (a, b) = kernel.as_torch_op(), (tensor.detach() for tensor in inputs)

    class Model(torch.nn.Module):
        def forward(self, a, b):
            return product(a, b)

    for traced in (make_fx(Model())(a, b), torch.export.export(Model(), (a, b)).module()):
        torch.testing.assert_close(traced(2 * a, b), 2 * a @ b)
    fakes = list(map(FakeTensorMode().from_tensor, (a, b)))
    assert product(*fakes).shape == (3, 5)
    with pytest.raises(TypeError, match="A is a FakeTensor"):
        kernel(*fakes)


def test_a_model_that_holds_a_kernel_can_be_copied_and_saved():
    kernel, (a, b) = tuned(PRODUCT, (3, 4), (4, 5))
    model = torch.nn.Module()
    model.kernel, model.product = kernel, kernel.as_torch_op()
    kernel(a, b), kernel.candidates
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert (twin.kernel.source, repr(twin.kernel)) == (kernel.source, repr(kernel))
        torch.testing.assert_close(twin.kernel(a.detach(), b.detach()), a @ b)
        torch.testing.assert_close(make_fx(twin.product)(a, b)(2 * a, b), 2 * a @ b)


def test_a_saved_kernel_runs_on_other_hardware():
    kernel, inputs = tuned(PRODUCT, (3, 4), (4, 5))
    (a, b), saved, threads = (x.detach() for x in inputs), pickle.dumps(kernel), torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        torch.testing.assert_close(pickle.loads(saved)(a, b), a @ b)
    finally:
        torch.set_num_threads(threads)
