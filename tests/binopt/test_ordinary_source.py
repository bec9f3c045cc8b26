"""Source that nvcc accepts as it stands, and the usual first mistakes."""

import pytest
import torch

from mlsys_kit import binopt
from mlsys_kit.binopt.ptx import KernelError
from mlsys_kit.hardware import cuda

pytestmark = pytest.mark.skipif(cuda.nvrtc_version() is None, reason="needs NVRTC")


def mapping(expression, before=""):
    body = f"float v = x[threadIdx.x]; x[threadIdx.x] = {expression};"
    return binopt.Kernel(f"{before}\n__global__ void k(float* x) {{ {body} }}", "k")


@pytest.mark.parametrize(
    ("before", "expression", "expected"),
    [
        ("", "0.5f * v * (1 + erff(v * M_SQRT1_2))", torch.nn.functional.gelu),
        ("", "v > 0 ? v : -INFINITY", lambda x: x.where(x > 0, -torch.inf)),
        ("#define M_PI 3.0f\ntypedef long int64_t;", "v * M_PI", lambda x: x * 3),
        ("#include <algorithm>\n#include <cmath>", "std::exp(std::max(v, 0.f))", lambda x: x.relu().exp()),
        ("#include <limits>", "std::numeric_limits<float>::epsilon() * v * 8388608", lambda x: x),
    ],
)
def test_standard_names(before, expression, expected):
    x = torch.linspace(-2, 2, 8)
    mapping(expression, before)[1, 8](y := x.clone())
    torch.testing.assert_close(y, expected(x))


def test_first_mistakes_say_what_to_do():
    for before in ("int main() { return 0; }", "#include <iostream>"):
        with pytest.raises(KernelError, match="Only device code"):
            mapping("v", before)
    with pytest.raises(KernelError, match="not a file name"):
        binopt.Kernel("kernels/scale.cu", "k")
    with pytest.raises(TypeError, match="a tuple of up to three"):
        mapping("v")[[1, 1], 8]
    with pytest.raises(TypeError, match="needs its sizes"):
        mapping("v")(torch.ones(8))
