"""Every variant computes what the original does, to the bit. Plain Python says what that is."""

import random

import pytest
import torch

from mlsys_kit import binopt
from mlsys_kit.binopt import grid, variants
from mlsys_kit.binopt.targets import Gpu
from mlsys_kit.binopt.variants import Builder, rewrite
from mlsys_kit.workloads.convolutions import KERNELS, Layer, launch_of

METHODS = ("patch", "recompile", "arguments")


def wrap(value, bits=32, signed=True):
    return (value + (signed << bits - 1)) % (1 << bits) - (signed << bits - 1)


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@pytest.fixture
def gpu_form(monkeypatch):
    """Rewrites as for a GPU, so that the CPU checks that PTX too."""
    monkeypatch.setattr(
        Builder, "rewrite", lambda self, values, method: rewrite(self.analysis, values, method)
    )


@pytest.mark.parametrize("name", KERNELS)
def test_built_in_kernels_match_torch_and_their_variants_match_them(name, device):
    kernel = binopt.Kernel.built_in(name, adaptive=False)
    for number, size in enumerate((9, 14, 5)):
        launch = launch_of(name, Layer(2, size, 3, 3, 1, number + 1, (3, 1, 2), 2), 2, device)
        expected = launch.on(kernel).clone()
        torch.testing.assert_close(
            expected, launch.torch_op(), atol=1e-2 if device == "cuda" else 1e-5, rtol=1e-5
        )
        for method in METHODS if number == 0 else ["patch"]:
            variant = kernel.specialize(launch.values(kernel), method, device)
            launch.tensors[-1].fill_(torch.nan)
            assert torch.equal(launch.on(variant).view(torch.int32), expected.view(torch.int32))
            assert list(variant.report()["launches"]) == [0, 1]


@pytest.mark.parametrize("name", KERNELS)
def test_built_in_kernels_keep_their_bits_in_the_form_that_a_gpu_gets(name, gpu_form):
    kernel = binopt.Kernel.built_in(name, adaptive=False)
    launch = launch_of(name, Layer(2, 13, 3, 3, 1, 2, (3, 1, 2), 2), 2)
    expected = launch.on(kernel).clone()
    launch.tensors[-1].fill_(torch.nan)
    assert torch.equal(launch.on(kernel.specialize(launch.values(kernel), "recompile", "cpu")), expected)


@pytest.mark.parametrize("spelling", ["int", "unsigned", "long long", "unsigned long long"])
def test_division_and_remainder_by_any_divisor(spelling, device, nvrtc, gpu_form):
    bits, signed = 64 if "long" in spelling else 32, "unsigned" not in spelling
    source = f"""typedef {spelling} T;
    __global__ void divide(const T* x, T* q, T* r, T d) {{
      int i = threadIdx.x; q[i] = x[i] / d; r[i] = x[i] % d; }}"""
    rng, kernel = random.Random(0), binopt.Kernel(source, "divide", adaptive=False)
    edges = [sign * (1 << power) + step for power in range(bits) for step in (-1, 0, 1) for sign in (1, -1)]
    numbers = [
        wrap(n, bits, signed) for n in edges + [rng.getrandbits(rng.randint(1, bits)) for _ in range(200)]
    ]
    x = torch.tensor([wrap(n, bits) for n in numbers], dtype=getattr(torch, f"int{bits}"), device=device)
    q, r = torch.empty_like(x), torch.empty_like(x)
    recompiled = {wrap(d, bits, signed) for d in (1, -1, 7, -8, 1 << bits - 1)}
    for d in (set(numbers[::3]) | set(numbers[-60:]) | recompiled) - {0}:
        launchers = [kernel, kernel.specialize({"d": d}, "patch", device)]
        launchers += [kernel.specialize({"d": d}, "recompile", device)] if d in recompiled else []
        expected = (
            [wrap(quotient(n, d), bits) for n in numbers],
            [wrap(n - quotient(n, d) * d, bits) for n in numbers],
        )
        for launcher in launchers:
            launcher[1, len(x)](x, q.zero_(), r.zero_(), d)
            assert (q.tolist(), r.tolist()) == expected, d
    assert "div." not in launchers[1].ptx and "rem." not in launchers[1].ptx


@pytest.mark.parametrize("spelling", ["int", "unsigned"])
def test_a_zero_divisor_harms_nothing_and_all_variants_agree(spelling, nvrtc):
    source = f"__global__ void f({spelling}* x, {spelling} d) {{ x[0] /= d; x[1] %= d; }}"
    kernel = binopt.Kernel(source, "f", adaptive=False)
    for launcher in (kernel, *(kernel.specialize({"d": 0}, method, "cpu") for method in METHODS)):
        launcher[1, 1](x := torch.tensor([-5, 9], dtype=torch.int32), 0)
        assert x.tolist() == [0, 9]


OPERATIONS = {
    "add": ("(unsigned)a + b", lambda a, b: wrap(a + b)),
    "sub": ("(unsigned)a - b", lambda a, b: wrap(a - b)),
    "mul": ("(unsigned)a * b", lambda a, b: wrap(a * b)),
    "quo": ("b == 0 || b == -1 ? a : a / b", lambda a, b: a if b in (0, -1) else quotient(a, b)),
    "rest": ("b == 0 || b == -1 ? 0 : a % b", lambda a, b: 0 if b in (0, -1) else a - quotient(a, b) * b),
    "uquo": ("(unsigned)a / (b | 1u)", lambda a, b: wrap(a % 2**32 // ((b | 1) % 2**32))),
    "wide": (
        "(long long)a * b / ((b & 255) + 1ll) >> 7",
        lambda a, b: wrap(quotient(a * b, (b & 255) + 1) >> 7),
    ),
    "left": ("(unsigned)a << (b & 31)", lambda a, b: wrap(a << (b & 31))),
    "right": ("a >> (b & 31)", lambda a, b: a >> (b & 31)),
    "least": ("min(a, b)", min),
    "flip": ("a ^ b", lambda a, b: a ^ b),
    "narrow": ("(short)a + (unsigned char)b", lambda a, b: wrap(a, 16) + b % 256),
}


def random_program(rng):
    """The same statements as C and as Python."""
    c, python = [], []

    def expression(names, depth=2):
        if depth == 0 or rng.random() < 0.2:
            return rng.choice([*names, str(rng.randint(-9, 9))])
        return (
            f"{rng.choice(list(OPERATIONS))}({expression(names, depth - 1)}, {expression(names, depth - 1)})"
        )

    def statements(names, depth, in_loop):
        indent = " " * depth
        for kind in rng.choices(
            ["set", "if", "for", "leave"], [3, 2 * (depth < 3), 3 * (depth < 2), in_loop], k=3
        ):
            if kind == "set":
                target = rng.choice("uvw")
                text = f"{target} = add({target}, {expression(rng.choice([names, 'abc', 'abcw']))})"
                c.append(text + ";")
                python.append(indent + text)
            elif kind == "for":
                counter, bound = f"j{depth}", rng.choice(["k", "m", "k + m", "(i & 3)", "(a & 3)"])
                c.append(f"for (int {counter} = 0; {counter} < {bound}; ++{counter}) {{")
                python.append(f"{indent}for {counter} in range({bound}):")
                statements([*names, counter], depth + 1, True)
                c.append("}")
            else:
                test = f"{expression(rng.choice([names, 'abkm']), 1)} < {rng.choice(names)}"
                jump = rng.choice(["break", "continue"]) if kind == "leave" else ""
                c.append(f"if ({test}) {{ {jump};")
                python.append(f"{indent}if {test}: {jump}")
                if not jump:
                    statements(names, depth + 1, in_loop)
                c.append("}")

    statements(list("abckmiuvw"), 0, False)
    helpers = "".join(
        f"__device__ int {name}(int a, int b) {{ return {op[0]}; }}\n" for name, op in OPERATIONS.items()
    )
    head = """__global__ void f(int* out, int a, int b, int c, int k, int m) {
      int i = threadIdx.x, u = out[i], v = i, w = a;"""
    return "\n".join([helpers, head, *c, "out[i] = u; out[i + 8] = v; out[i + 16] = w; }"]), "\n".join(python)


@pytest.mark.parametrize("seed", range(24))
def test_random_kernels_and_values(seed, device, nvrtc, request):
    if seed % 2:
        request.getfixturevalue("gpu_form")
    rng = random.Random(seed)
    source, python = random_program(rng)
    kernel, code = binopt.Kernel(source, "f", adaptive=False), compile(python, "oracle", "exec")
    loops = {"k": rng.randint(0, 5), "m": rng.randint(-1, 3)}
    for trial in range(6):
        values = {
            n: rng.choice([rng.randint(17, 99), wrap(rng.getrandbits(32)), -1, -(2**31)]) for n in "abc"
        } | loops
        start, expected = [wrap(rng.getrandbits(32)) for _ in range(24)], []
        for i in range(8):
            scope = (
                {name: op[1] for name, op in OPERATIONS.items()}
                | values
                | {"i": i, "u": start[i], "v": i, "w": values["a"]}
            )
            exec(code, scope)
            expected.append([scope[name] for name in "uvw"])
        some = {name: value for name, value in values.items() if rng.random() < 0.7}
        builds = [(values, "patch")] + (
            [(values | {"gridDim.x": 1, "blockDim.x": 8}, "recompile"), (some, rng.choice(METHODS))]
            if trial == 0
            else []
        )
        for launcher in [kernel, *(kernel.specialize(chosen, method, device) for chosen, method in builds)]:
            out = torch.tensor(start, dtype=torch.int32, device=device)
            launcher[1, 8](out, *values.values())
            assert out.view(3, 8).T.tolist() == expected, source


FLOATS = """
__global__ void f(float* x, double* y, float a, double b, int n, bool flag, signed char small) {
  int i = threadIdx.x;
  float scale = 1.0f / sqrtf(a * a + n) - (float)b;
  if (a > 0.5f && flag) x[i] = x[i] * scale + expf(a) * small; else x[i] = copysignf(x[i] * a - 2.0f, a);
  for (int j = 0; j < n; ++j) y[i] += y[i] * (b / (j + 1)) + a;
}"""


def test_float_values_are_hoisted_to_the_last_bit(device, nvrtc):
    kernel, rng = binopt.Kernel(FLOATS, "f", adaptive=False), random.Random(1)
    start = torch.randn(64, generator=torch.Generator().manual_seed(0)).to(device)
    for trial, a in enumerate([0.7, -0.0, 0.0, 1e-42, 1e30, *(rng.uniform(0, 3) for _ in range(20))]):
        values = {
            "a": a,
            "b": rng.gauss(0, 1),
            "n": 3,
            "flag": trial % 4 != 3,
            "small": rng.randint(-128, 127),
        }
        results = []
        for launcher in [
            kernel,
            *(kernel.specialize(values, m, device) for m in METHODS[: 3 if trial < 2 else 1]),
        ]:
            launcher[1, 64](x := start.clone(), y := start.double(), *values.values())
            results.append((x.view(torch.int32).tolist(), y.view(torch.int64).tolist()))
        assert all(result == results[0] for result in results)
    assert "sqrt" in kernel.ptx and "sqrt" not in kernel.specialize(values, "patch", device).ptx


def test_contraction_is_fixed_before_specialising(nvrtc):
    kernel = binopt.Kernel("__global__ void f(float* x, float a) { x[0] = x[1] * a; x[2] -= a; }", "f")
    assert "mul.rn.f32" in kernel.ptx and "sub.rn.f32" in kernel.ptx and "mul.f32" not in kernel.ptx


def test_other_values_run_the_original(device):
    kernel = binopt.Kernel.built_in("im2col", adaptive=False)
    variant = kernel.specialize({"height": 9, "blockDim.x": 256}, device=device)
    for size in (9, 10, 10):
        launch = launch_of("im2col", Layer(2, size, 3, 3, 1, 1, (2, 0, 2), 1), 1, device)
        assert torch.equal(launch.on(variant), launch.torch_op())
    assert dict(variant.report()[["method", "launches"]].values) == {"original": 2, "patch": 1}


def test_a_new_shape_runs_no_compiler_and_a_new_process_finds_the_template(monkeypatch, tmp_path):
    monkeypatch.setenv("MLSYS_KIT_CACHE", str(tmp_path))
    kernel = binopt.Kernel.built_in("depthwise")
    launches = [launch_of("depthwise", Layer(c, 7 + c, 1, 3, c % 2, 1, (2, 0, 2), 1), 1) for c in range(1, 6)]
    kernel.specialize(launches[0].values(kernel), device="cpu")
    monkeypatch.setattr("mlsys_kit.hardware.llvm.compile_object", lambda *_, **__: pytest.fail("compiled"))
    for each in (kernel, binopt.Kernel.built_in("depthwise")):
        for launch in launches:
            torch.testing.assert_close(
                launch.on(each.specialize(launch.values(each), device="cpu")), launch.torch_op()
            )


def test_the_one_address_that_would_abort_the_loader_is_refused(nvrtc):
    kernel = binopt.Kernel("__global__ void f(long long* x, long long a) { x[0] = a; }", "f")
    for a in (0, -1):
        kernel.specialize({"a": a}, device="cpu")[1, 1](x := torch.ones(1, dtype=torch.int64), a)
        assert x.item() == a
    for a in (grid._SCRAMBLE, ~grid._SCRAMBLE):
        with pytest.raises(binopt.KernelError, match="Recompile instead"):
            kernel.specialize({"a": a}, device="cpu")


def test_templates_in_memory_are_bounded(monkeypatch):
    monkeypatch.setattr(variants, "MAX_TEMPLATES", 2)
    kernel = binopt.Kernel.built_in("max_pool")
    notes = [
        kernel.specialize({name: 30}, device="cpu").report()["note"][1]
        for name in ("n", "width", "n", "height", "width")
    ]
    assert [bool(note) for note in notes] == [True, True, False, True, True]


def test_opportunities_name_their_lines(nvrtc):
    source = """__global__ void f(float* x, int width, int taps, int mode) {
      int row = threadIdx.x / width;
      int area = width * width;
      for (int j = 0; j < taps; ++j)
        x[row * area + j] += 1.0f;
      if (mode == 2) x[0] = __sinf(x[1]);
    }"""
    kernel = binopt.Kernel(source, "f")
    found = kernel.opportunities({"width": 40, "taps": 3, "mode": 1})
    rows = set(map(tuple, found[["line", "kind", "follows_from"]].values))
    assert {
        (2, "division", "width"),
        (3, "hoisted value", "width"),
        (4, "loop bound", "taps"),
        (6, "dead branch", "mode"),
    } <= rows
    assert set(kernel.opportunities({"mode": 1})["line"]) == {6}
    assert "sin" not in kernel.specialize({"mode": 1}, "recompile", "cpu").ptx


def test_a_long_loop_stays_a_loop(nvrtc):
    source = "__global__ void f(unsigned* x, int n) { for (int j = 0; j < n; ++j) x[0] = x[0] * 3 + j; }"
    variant = binopt.Kernel(source, "f").specialize({"n": 100_000}, "recompile", "cpu")
    variant[1, 1](x := torch.zeros(1, dtype=torch.int32), 100_000)
    expected = 0
    for j in range(100_000):
        expected = wrap(expected * 3 + j)
    assert x.item() == expected and len(variant.ptx) < 5000


def test_a_kernel_with_state_of_its_own_is_never_forked(device, nvrtc):
    source = "__device__ int calls; __global__ void f(int* x, int step) { x[0] = calls += step; }"
    kernel, x = binopt.Kernel(source, "f"), torch.zeros(1, dtype=torch.int32, device=device)
    for _ in range(40):
        kernel[1, 1](x, 2)
        kernel.wait()
    assert x.item() == 80
    assert "may write the variable calls" in kernel.report()["note"][1]


COOPERATIVE = r"""
#include <cstdio>
__constant__ float weights[2] = {1.0f, 2.0f};
extern __shared__ float spare[];
__global__ void __launch_bounds__(64) f(float* x, int width, int rounds) {
  __shared__ float tile[64];
  float value = x[threadIdx.x / width] * weights[rounds & 1];
  for (int j = 0; j < rounds; ++j) {
    tile[threadIdx.x] = value; __syncthreads();
    value += tile[(threadIdx.x + j) % width] + __shfl_xor_sync(~0u, value, j) + pow((double)value, 0.3);
    __syncthreads();
  }
  if (width < 0) printf("%f", spare[0]);
  x[threadIdx.x + 64] = value;
}"""


@pytest.mark.parametrize("method", METHODS)
def test_what_the_cpu_refuses_is_still_specialised_for_a_gpu(method, nvrtc, assembler):
    kernel = binopt.Kernel(COOPERATIVE, "f")
    module = rewrite(kernel.analysis, {"width": 50, "rounds": 2}, method).module
    assert str(module).count("bar.sync") == 4 and str(module).count("shfl") == 2
    assert Gpu(torch.device("cuda"), "sm_80").compile(kernel.program, module).startswith(b"\x7fELF")


@pytest.mark.gpu
def test_a_cooperative_kernel_keeps_its_bits_on_a_gpu():
    kernel, start = binopt.Kernel(COOPERATIVE, "f", adaptive=False), torch.rand(128, device="cuda")
    kernel[1, 64, 4](expected := start.clone(), 50, 2)
    for method in METHODS:
        kernel.specialize({"width": 50, "rounds": 2}, method)[1, 64, 4](x := start.clone(), 50, 2)
        assert torch.equal(x, expected)
