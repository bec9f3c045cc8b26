import copy

import pytest
import torch
from torch import nn

from mlsys_kit import binopt
from mlsys_kit.workloads.convolutions import lenet


@pytest.fixture(autouse=True)
def exact_float32():
    with torch.backends.cudnn.flags(enabled=False), torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("im2col", {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}),
        ("direct", {"kernel_size": (2, 3), "stride": (1, 3), "padding": (2, 0), "dilation": (3, 1)}),
        ("auto", {"kernel_size": 3, "groups": 4, "stride": 2, "padding": 1}),
        ("auto", {"kernel_size": 3, "groups": 2, "bias": False}),
        ("auto", {"kernel_size": 3, "padding": "same", "dilation": 2}),
        ("auto", {"kernel_size": 3, "padding": 1, "padding_mode": "reflect"}),
    ],
)
@pytest.mark.parametrize("shape", [(3, 4, 9, 8), (4, 7, 7), (0, 4, 7, 7)])
def test_values_and_two_orders_of_gradients_match_torch(algorithm, options, shape, device):
    theirs = nn.Conv2d(4, 4, **options, device=device)
    ours = binopt.Conv2d(4, 4, **options, algorithm=algorithm, adaptive=False, device=device)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(shape, device=device).mT.requires_grad_()
    results = []
    for layer in (ours, theirs):
        y = layer(x)
        first = torch.autograd.grad(y.sin().sum(), (x, *layer.parameters()), create_graph=True)
        results.append(
            [
                y,
                *first,
                *torch.autograd.grad(first[0].square().sum(), (x, layer.weight), materialize_grads=True),
            ]
        )
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_lenet_trains_as_torchs_does_while_its_kernels_adapt(device):
    theirs, ours = lenet().to(device), copy.deepcopy(lenet(binopt.Conv2d)).to(device)
    ours.load_state_dict(theirs.state_dict())
    images, labels = torch.randn(4, 1, 28, 28, device=device), torch.arange(4, device=device)
    for network in (theirs, ours):
        optimizer = torch.optim.SGD(network.parameters(), lr=0.01)
        for _ in range(8):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images), labels).backward()
            optimizer.step()
            ours[0].kernels["im2col"].wait()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=1e-4)
    assert all(
        kernel.report().query("method == 'patch'")["launches"].sum() for kernel in ours[0].kernels.values()
    )


def test_bad_input_is_refused():
    layer = binopt.Conv2d(2, 2, 5)
    with pytest.raises(ValueError, match=r"Expected \[batch, 2"):
        layer(torch.ones(1, 3, 9, 9))
    with pytest.raises(TypeError, match="float32 only"):
        layer(torch.ones(1, 2, 9, 9, dtype=torch.float64))
    with pytest.raises(ValueError, match="larger than the padded"):
        layer(torch.ones(1, 2, 4, 4))
    with pytest.raises(ValueError, match="Use im2col"):
        binopt.Conv2d(4, 4, 3, groups=2, algorithm="direct")
