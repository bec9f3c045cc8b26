"""Cubins are built and patched with no card, and a stand-in for the driver sees what would be launched."""

import ctypes
import re
import struct
from types import SimpleNamespace

import pytest
import torch

from mlsys_kit import binopt
from mlsys_kit.binopt import cubin, targets
from mlsys_kit.binopt.signature import dimensions
from mlsys_kit.binopt.variants import Builder, Variant, rewrite
from mlsys_kit.hardware import cuda
from mlsys_kit.workloads.convolutions import KERNELS, LAYERS, launch_of

pytestmark = pytest.mark.usefixtures("assembler")
CARD = torch.device("cuda:0")


def prepared(name="im2col"):
    kernel, launch = binopt.Kernel.built_in(name), launch_of(name, LAYERS["resnet-conv4"], 1)
    return kernel, launch, launch.values(kernel)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
def test_patched_cubins_disassemble_to_the_intended_values(arch):
    kernel, _, values = prepared()
    template = rewrite(kernel.analysis, values, "patch")
    code, holes = (
        targets.Gpu(CARD, arch).compile(kernel.program, template.module),
        template.recipe.fill(values),
    )
    if (listing := cuda.disassemble(code)) is None:
        pytest.skip("needs nvdisasm")
    patched = cuda.disassemble(cubin.Cubin.of(code).patched(holes))
    before, after = (re.findall(r"/\*[0-9a-f]{4}\*/\s+(.*?) ?;", text) for text in (listing, patched))
    seen = {}
    for old, new in zip(before, after, strict=True):
        if hole := re.search(r"32@lo\((\w+)\)", old):
            seen[hole[1]] = int(new[hole.start() :].split(",")[0], 16) % 2**32
            assert new[: hole.start()] == old[: hole.start()] and seen[hole[1]] == holes[hole[1]]
        else:
            assert old == new
    assert seen.keys() == holes.keys() and "binopt_hole" not in "".join(after)
    assert {14, 256 * 14 * 14, 2**35 // 14 + 1} <= set(seen.values())  # the width, n, and 1/14
    assert not any("MUFU.RCP" in line for line in after)  # the general division is gone


@pytest.mark.parametrize("name", KERNELS)
def test_every_form_of_every_built_in_kernel_assembles(name):
    kernel, _, values = prepared(name)
    target = targets.Gpu(CARD, "sm_90")
    modules = [
        kernel.program.module,
        *(rewrite(kernel.analysis, values, m).module for m in ("patch", "recompile", "arguments")),
    ]
    sites = [len(cubin.Cubin.of(target.compile(kernel.program, module)).sites) for module in modules]
    assert [count > 0 for count in sites] == [False, True, False, False]


def test_the_assembler_assumes_nothing_of_a_hole(nvrtc):
    source = """__global__ void f(int* x, int a, int b, int c) {
      if (a) x[0] = 1; else x[1] = b;
      if ((x[2] | c) & 1) x[3] = a * c; else x[4] = b - c; }"""
    kernel = binopt.Kernel(source, "f")
    module = rewrite(kernel.analysis, {"a": 1, "b": 2, "c": 3}, "patch").module
    sites = cubin.Cubin.of(targets.Gpu(CARD, "sm_90").compile(kernel.program, module)).sites
    assert len(module.holes) == 5 and {hole for hole, _ in sites} == set(module.holes)


@pytest.fixture
def driver(monkeypatch):
    """Records loads and launches. Its witness reports the word that a faithful driver would find."""
    log = SimpleNamespace(images=[], launches=[], witnessed=targets._WITNESSED)

    class Function:
        def __init__(self, image, name, device):
            log.images.append(image)

        def launch_packed(self, sizes, arguments):
            log.launches.append((sizes, arguments))

    monkeypatch.setattr(cuda, "Function", Function)
    monkeypatch.setattr(targets.Gpu, "_witness", lambda self, function: log.witnessed)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return log


def test_a_launch_hands_the_driver_the_patched_image_and_c_layout(driver):
    kernel, launch, values = prepared()
    Builder(kernel.program, targets.Gpu(CARD, "sm_80")).build(variant := Variant("patch", values), "patch")
    sizes = dimensions((launch.blocks, 256))
    variant.run(sizes, kernel.signature.pack(sizes, (*launch.tensors, *launch.scalars))[1])
    assert variant.method == "patch" and struct.pack("<I", 2**35 // 14 + 1) in driver.images[-1]
    pointers = [tensor.data_ptr() for tensor in launch.tensors]
    assert driver.launches == [((196, 1, 1, 256, 1, 1, 0), struct.pack("PP13i", *pointers, *launch.scalars))]


@pytest.mark.parametrize("cause", ["relocation of type 56", "did not run the patched code"])
def test_what_cannot_be_patched_is_recompiled(cause, driver, monkeypatch):
    if "relocation" in cause:
        monkeypatch.setattr(cubin, "LOW_WORD_AT_BIT_32", 1234)
    else:
        driver.witnessed = 0
    kernel, _, values = prepared()
    target = targets.Gpu(CARD, "sm_80")
    Builder(kernel.program, target).build(variant := Variant("patch", values), "patch")
    assert variant.method == "recompile" and cause in variant.note
    assert driver.images[-1] == target.compile(
        kernel.program, rewrite(kernel.analysis, values, "recompile").module
    )


def test_the_driver_call_uses_torchs_current_stream(monkeypatch):
    seen = []

    def launch_kernel(*call):
        tag, buffer, size_tag, size, end = (ctypes.c_size_t * 5).from_address(call[-1])
        seen.extend(
            [
                *call[:-1],
                (tag, size_tag, end),
                ctypes.string_at(buffer, ctypes.c_size_t.from_address(size).value),
            ]
        )
        return (0,)

    function = object.__new__(cuda.Function)
    function.handle, function.device, function._module = "kernel", CARD, None
    function._driver = SimpleNamespace(
        cuLaunchKernel=launch_kernel, CUresult=SimpleNamespace(CUDA_ERROR_INVALID_CONTEXT=201)
    )
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 77, raising=False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    function.launch_packed((1, 2, 3, 4, 5, 6, 7), b"a\0b\0")
    assert seen == ["kernel", 1, 2, 3, 4, 5, 6, 7, 77, 0, (1, 2, 0), b"a\0b\0"]


@pytest.mark.gpu
def test_a_card_runs_the_patch_on_the_current_stream_and_in_a_graph():
    kernel, launch = binopt.Kernel.built_in("im2col"), launch_of("im2col", LAYERS["resnet-conv4"], 4, "cuda")
    assert list(kernel.specialize(launch.values(kernel)).report()["method"]) == ["original", "patch"]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(60):
            torch.cuda._sleep(100_000)
            launch.tensors[0].normal_()
            assert torch.equal(launch.on(kernel), launch.torch_op())
            kernel.wait()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = launch.on(kernel)
    launch.tensors[0].normal_()
    graph.replay()
    assert torch.equal(output, launch.torch_op())
