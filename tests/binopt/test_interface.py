"""Sources as people write them, and arguments as people get them wrong."""

import copy
import pickle

import numpy as np
import pytest
import torch

from mlsys_kit import binopt
from mlsys_kit.binopt import source as sources
from mlsys_kit.hardware import cuda
from mlsys_kit.workloads.convolutions import KERNELS, LAYERS, launch_of

SCALE = """
#include <cuda_runtime.h>
// scale(not, these, names)
extern "C" __global__ void scale(const float* __restrict__ x, double y[], float a,  /* wide, */ double b,
                                 int n, unsigned long long big, bool on) {
  int i = threadIdx.x;
  if (i < n && on) y[i] = x[i] * a + b + (big >> 60);
}"""
HAND_WRITTEN = """.version 7.0
.target sm_75
.address_size 64
.visible .entry add(.param .u64 data, .param .u32 amount) {
  .reg .pred p; .reg .b32 a, b; .reg .b64 at;
  ld.param.u64 at, [data]; ld.param.u32 a, [amount];
  ld.global.u32 b, [at];
  setp.lt.s32 p, a, 0;
  @p neg.s32 a, a;
  @!p add.s32 a, a, 100;
  { .reg .b32 b; mov.u32 b, 5; add.s32 a, a, b; }
  add.s32 b, b, a;
  st.global.u32 [at], b;
}"""


@pytest.fixture(scope="module")
def scale(nvrtc):
    return binopt.Kernel(SCALE, "scale", adaptive=False)


def arguments(device="cpu", **changes):
    tensors = {"x": torch.ones(4, device=device), "y": torch.zeros(4, dtype=torch.float64, device=device)}
    return tensors | {"a": 0.1, "b": 0.1, "n": 4, "big": 0, "on": True} | changes


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, float(np.float32(0.1)) + 0.1),
        ({"a": 2, "b": 3}, 5),
        ({"a": np.float32(2), "b": np.float64(1), "n": np.int64(4), "big": 2**64 - 1}, 18),
        ({"on": 0, "x": None}, 0),
    ],
)
def test_scalars_are_packed_by_declared_type(scale, changes, expected, device):
    given = arguments(device, **changes)
    scale[1, 4](*given.values())
    assert given["y"].tolist() == [expected] * 4


@pytest.mark.parametrize(
    ("name", "wrong", "cause"),
    [
        ("x", torch.ones(4, dtype=torch.float64), "const float"),
        ("x", torch.ones(4, 2)[:, 0], "not contiguous"),
        ("x", torch.ones(4).to_sparse(), "not contiguous"),
        ("x", np.ones(4, dtype=np.float32), "needs a tensor"),
        ("x", 1234, "needs a tensor"),
        ("y", torch.zeros(4, dtype=torch.float64, device="meta"), "is on meta"),
        ("n", 4.0, "type int"),
        ("n", 2**31, "cannot hold 2147483648"),
        ("n", torch.ones(4), "cannot hold a tensor"),
        ("big", -1, "unsigned long long"),
        ("a", "1", "type float"),
        ("a", 1e60, "type float"),
        ("on", "no", "type bool"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(scale, name, wrong, cause):
    with pytest.raises((TypeError, ValueError), match=f"`{name}` of scale .*{cause}"):
        scale[1, 4](*arguments(**{name: wrong}).values())


def test_a_wrong_count_is_refused_by_name(scale):
    with pytest.raises(TypeError, match=r"takes 7 arguments, not 5\. Missing: big, on"):
        scale[1, 4](*list(arguments().values())[:5])
    with pytest.raises(TypeError, match="not 8"):
        scale[1, 4](*arguments().values(), 1)


@pytest.mark.parametrize(
    "sizes",
    [
        4,
        (1,),
        (1.5, 4),
        (-1, 4),
        (1, 0),
        (1, 1025),
        ((1, 1, 1, 1), 4),
        ((1, 70000), 4),
        ((), 4),
        (1, 4, -1),
        (1, 4, 0, 0),
    ],
)
def test_impossible_dimensions_are_refused(scale, sizes):
    with pytest.raises((TypeError, ValueError), match=r"block"):
        scale[sizes]


def test_an_empty_grid_does_nothing(scale):
    given = arguments()
    scale[0, 4](*given.values())
    assert not given["y"].any()


def test_specialize_checks_its_request(scale):
    with pytest.raises(ValueError, match=r"no scalar called 'x'\. It has: .*blockDim.x.* a, b, n"):
        scale.specialize({"x": 1})
    with pytest.raises(TypeError, match="`n` of scale"):
        scale.specialize({"n": 1.5})
    with pytest.raises(ValueError, match="patch, recompile"):
        scale.specialize({"n": 1}, method="jit")


@pytest.mark.parametrize(
    "saved",
    [
        lambda s: "\ufeff" + s,
        lambda s: s.replace("\n", "\r\n"),
        lambda s: s.replace("\n", "\r"),
        lambda s: s + " // é",
    ],
)
def test_sources_as_editors_save_them(saved, scale):
    assert binopt.Kernel(saved(SCALE), "scale").ptx == scale.ptx
    assert (
        binopt.Kernel(saved(HAND_WRITTEN), "add").ptx.split()
        == binopt.Kernel(HAND_WRITTEN, "add").ptx.split()
    )


@pytest.mark.parametrize("again", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_model_that_holds_kernels_can_be_copied_and_saved(again):
    model, image = binopt.Conv2d(1, 2, 3), torch.randn(1, 1, 5, 5)
    model.kernel = binopt.Kernel.built_in("im2col")
    model.variant = model.kernel.specialize({"kernel_h": 5}, device="cpu")
    launch = launch_of("im2col", LAYERS["lenet-conv1"], 1)
    launch.on(model.kernel), launch.on(model.variant)
    expected, twin = model(image), again(model)
    assert torch.equal(twin(image), expected)
    for kernel in (twin.kernel, twin.variant):
        launch.tensors[-1].zero_()
        assert torch.equal(launch.on(kernel), launch.torch_op())
    assert twin.variant.report()["launches"].tolist() == [0, 1]


def test_templates_namespaces_macros_and_flags(nvrtc):
    source = """namespace ops { template <class T, int N>
    __global__ void fill(T* out, T value) { out[0] = value * N + EXTRA; } }
    #define BOTH int* out, int value
    __global__ void other(BOTH) { out[0] = value; }"""
    kernel = binopt.Kernel(source, "ops::fill<double, 3>", flags=["-DEXTRA=1"])
    copy.deepcopy(kernel)[1, 1](out := torch.zeros(1, dtype=torch.float64), 0.5)
    assert out.item() == 2.5 and repr(kernel).endswith("(double * out, double value)")
    assert (
        repr(binopt.Kernel(source, "other", flags=["-DEXTRA=1"]))
        == "Kernel other(int * param_0, int param_1)"
    )


@pytest.mark.parametrize(
    ("source", "name", "cause"),
    [
        (SCALE, "scales", "no single kernel called scales. It has: scale"),
        ("", "f", "It has: none"),
        ("__global__ void f() {\n  missing = 1;\n}", "f", r"kernel.cu\(2\): error"),
        ("__device__ void f() {}", "f", "not a __global__ function"),
        (SCALE, "scale; int x", "not the name of a kernel"),
        (SCALE.encode("utf-16-le").decode(), "scale", "UTF-16"),
        (" " * 4_000_001, "f", "the limit is"),
        (HAND_WRITTEN, "sub", "It has: add"),
        (HAND_WRITTEN[:-30], "add", "cut short"),
    ],
    ids=range(9),
)
def test_a_bad_source_names_its_cause(source, name, cause, nvrtc):
    with pytest.raises(binopt.KernelError, match=cause):
        binopt.Kernel(source, name)


@pytest.mark.parametrize(("amount", "expected"), [(-7, 13), (7, 113), (2**32 - 7, 13)])
def test_hand_written_ptx(amount, expected, device):
    kernel = binopt.Kernel(HAND_WRITTEN, "add", adaptive=False)
    for launcher in (
        kernel,
        *(kernel.specialize({"amount": amount}, m, device) for m in ("patch", "recompile")),
    ):
        launcher[1, 1](x := torch.ones(1, dtype=torch.int32, device=device), amount)
        assert x.item() == expected


@pytest.mark.parametrize("arch", ["compute_80", "compute_100"])
def test_ptx_from_either_of_nvidias_compilers(arch, nvrtc):
    text = cuda.compile_source(sources.built_in("depthwise"), arch, output="ptx").decode()
    kernel, launch = (
        binopt.Kernel(text, "depthwise", adaptive=False),
        launch_of("depthwise", LAYERS["resnet-conv4"], 1),
    )
    expected = launch.on(kernel).clone()
    torch.testing.assert_close(expected, launch.torch_op())
    assert torch.equal(launch.on(kernel.specialize(launch.values(kernel), device="cpu")), expected)
    with pytest.raises(TypeError, match="`param_0` of depthwise needs a tensor"):
        kernel[1, 1](0, *launch.tensors[1:], *launch.scalars)


@pytest.mark.parametrize("name", KERNELS)
def test_built_in_kernels_need_no_nvrtc(name, monkeypatch):
    shipped = (sources.BUILT_IN / f"{name}.ptx").read_text(encoding="utf-8")
    if "release {}.{},".format(*cuda.nvrtc_version() or "  ") in shipped:
        assert shipped == sources.to_ptx(sources.built_in(name), name), "run source.refresh_built_ins()"
    monkeypatch.setattr(cuda, "nvrtc_version", lambda: None)
    monkeypatch.setattr(sources, "read", sources.read.__wrapped__)
    launch = launch_of(name, LAYERS["lenet-conv2"], 1)
    torch.testing.assert_close(launch.on(binopt.Kernel.built_in(name)), launch.torch_op(), atol=1e-3, rtol=0)
    with pytest.raises(binopt.KernelError, match="needs NVRTC"):
        binopt.Kernel(SCALE, "scale")
