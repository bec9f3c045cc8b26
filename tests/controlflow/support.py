import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode


class _NoHostReads(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default, (
            "a captured block read a value on the host"
        )
        return func(*args, **kwargs or {})


class HostDriver:
    """The meaning of a CUDA graph's IF and WHILE nodes, on CPU tensors."""

    device = torch.device("cpu")

    def capture(self, work):
        runs = []

        def node():
            if runs:
                return work()
            runs.append(True)
            with _NoHostReads():
                return work()

        return node

    def when(self, register, first, last, nodes):
        return lambda: first <= register <= last and [node() for node in nodes]

    def repeat(self, register, first, last, nodes):
        def node():
            while first <= register <= last:
                for inner in nodes:
                    inner()

        return node

    def instantiate(self, nodes):
        return lambda: [node() for node in nodes]


def leaf(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


def gradients(result, inputs):
    """Of the sum of the result. An input that it does not depend on has gradient zero."""
    outputs = [x.sum() for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor) and x.requires_grad]
    if not outputs:
        return [torch.zeros_like(x) for x in inputs]
    return list(torch.autograd.grad(sum(outputs), inputs, allow_unused=True, materialize_grads=True))


def assert_same(compiled, plain, arguments, wrt=(), **tolerances):
    """Twice, since a first call and a later one take different routes."""
    expected = plain(*arguments)
    expected_gradients = gradients(expected, wrt) if wrt else []
    for _ in range(2):
        result = compiled(*arguments)
        torch.testing.assert_close(result, expected, **tolerances)
        torch.testing.assert_close(gradients(result, wrt) if wrt else [], expected_gradients, **tolerances)
