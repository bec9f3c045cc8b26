"""Triton kernels: interpreted and compiled anywhere, and run where there is a card."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from random_programs import Case

from mlsys_kit import schedule
from mlsys_kit.hardware.descriptions import GPUS
from mlsys_kit.schedule import lowering, ranking, runner
from mlsys_kit.schedule.bench import Bench
from mlsys_kit.schedule.gpu import launch, usage

pytest.importorskip("triton")

PRODUCT = schedule.einsum("mk,kn->mn")
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def private_triton_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


def squares(side, dtype=torch.float32):
    return [torch.empty(side, side, dtype=dtype, device="meta")] * 2


def test_kernels_match_float64_in_the_interpreter():
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("interpret.py"), "0", "40"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("seed", range(20))
def test_random_kernels_compile(seed):
    for function in Case(seed, DTYPES[seed % 4], max_points=1500).program("A100").functions:
        assert function.compile(["sm_80", "sm_90", "sm_100"][seed % 3]).asm["cubin"]


@pytest.mark.parametrize(
    ("card", "dtype"), [("A100", torch.float16), ("H100", torch.bfloat16), ("RTX 3090", torch.float32)]
)
def test_tensor_cores_for_halves_and_never_tf32(card, dtype):
    program = schedule.generate(PRODUCT, *squares(2048, dtype), device=card)
    compiled, (step,) = program.functions[0].compile(GPUS[card].arch), program.steps
    assert ("mma" in compiled.asm["ptx"]) == (dtype != torch.float32)
    assert "tf32" not in compiled.asm["ptx"]
    assert compiled.metadata.shared <= usage.shared_bytes(step.nest, step.schedule) <= GPUS[card].l1_bytes


def test_candidates_compiled_ahead_are_not_compiled_again(tmp_path):
    named = {name: torch.randn(64, 64) for name in PRODUCT.inputs}
    posed = lowering.problem(PRODUCT, *named.values(), device="A100")
    (nest,) = posed.nests
    bench = Bench(nest, posed.device, named | {nest.output.tensor: torch.empty(64, 64)})
    bench.compile_ahead(chosen := ranking.ranked(nest, posed.device)[:3])
    cubins = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.cubin")}
    assert len(cubins) == 3 and all(bench.step(each).built for each in chosen)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.cubin")} == cubins


@pytest.mark.parametrize("card", GPUS)
def test_every_schedule_fits_shared_memory(card):
    for chosen in schedule.rank(PRODUCT, *squares(4096, torch.float64), device=card)["schedule"]:
        staged = (chosen.tiles["rows"] + chosen.tiles["columns"]) * chosen.tiles["depth"] * 8 * chosen.stages
        assert staged <= GPUS[card].l1_bytes


def test_a_kernel_that_outgrows_the_estimate_is_refused_and_the_next_is_taken(monkeypatch):
    posed = lowering.problem(PRODUCT, *squares(256, torch.float16), device="A100")
    real, seen = launch.Function.build, []

    def build(function, device):
        seen.append(function)
        return real(function, dataclasses.replace(device, l1_bytes=0) if len(seen) == 1 else device)

    monkeypatch.setattr(launch.Function, "build", build)
    assert runner.first_pick(posed.nests[0], posed.device).functions == [seen[1]]


def test_offsets_past_two_to_the_31_use_64_bits():
    op = schedule.define("S[i] = max(X[i, k]) + tanh(X[i, 0]) ** 1.5")
    small, large = (
        schedule.generate(op, squares(side)[0], device="A100").functions[0] for side in (500, 50_000)
    )
    assert "int64" not in small.source
    ttir = large.compile("sm_80").asm["ttir"]
    assert all("i64" in line for line in ttir.splitlines() if "tt.addptr" in line)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40))
def test_random_kernels_on_a_card(seed):
    case = Case(seed, DTYPES[seed % 4])
    inputs = [tensor.cuda() for tensor in case.inputs]
    tolerance = (
        max(100 * torch.finfo(case.dtype).eps, 1e-11) if seed % 4 < 2 else 4 * torch.finfo(case.dtype).eps
    )
    got = schedule.tune(case.op, *inputs, top_k=2)(*inputs).cpu().double()
    torch.testing.assert_close(got, case.expected(), rtol=tolerance, atol=10 * tolerance)


@pytest.mark.gpu
def test_precision_misaligned_views_and_gradients_on_a_card():
    a, b = (torch.randn(shape, device="cuda", requires_grad=True) for shape in [(1001, 1001), (1001, 999)])
    kernel = schedule.tune(PRODUCT, a[:-1], b)
    for view in (a[:-1], a[1:]):
        torch.testing.assert_close(kernel(view, b).double(), view.double() @ b.double(), rtol=1e-5, atol=1e-3)
    got, expected = (torch.autograd.grad(product.sum(), (a, b)) for product in (kernel(a, b), a @ b))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-3)
