"""What NVRTC emits for ordinary kernels means on the CPU what it means in torch, numpy or Python."""

import math
import random
import struct
from fractions import Fraction

import numpy as np
import pytest
import torch

from mlsys_kit import binopt

pytestmark = pytest.mark.usefixtures("nvrtc")


def table(inputs, expressions, c_type, device, flags=()):
    """Each expression of `a` and `b`, on each row of `inputs`."""
    body = "".join(f"out[i * {len(expressions)} + {j}] = {text};\n" for j, text in enumerate(expressions))
    source = f"""typedef {c_type} T; __global__ void f(const T* in, T* out) {{
      int i = blockIdx.x; T a = in[2 * i], b = in[2 * i + 1]; {body} }}"""
    out = inputs.new_zeros(len(inputs), len(expressions), device=device)
    binopt.Kernel(source, "f", adaptive=False, flags=flags)[len(inputs), 1](inputs.to(device), out)
    return dict(zip(expressions, out.cpu().T, strict=True))


UNARY = """exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh
erf erfc sqrt rsqrt floor ceil trunc"""
MATHS = {f"{name}(a)": lambda a, b, name=name: getattr(torch, name)(a) for name in UNARY.split()} | {
    "rint(a)": lambda a, b: a.round(),
    "round(a)": lambda a, b: (a.abs() + 0.5).floor().copysign(a),
    "fabs(a)": lambda a, b: a.abs(),
    "pow(a, b)": torch.pow,
    "fmod(a, b)": torch.fmod,
    "atan2(a, b)": torch.atan2,
    "hypot(a, b)": torch.hypot,
    "fmin(a, b)": torch.fmin,
    "fmax(a, b)": torch.fmax,
    "copysign(a, b)": torch.copysign,
    "a / b": torch.div,
    "(isnan(a) + 2 * isinf(b))": lambda a, b: a.isnan() + 2.0 * b.isinf(),
}


@pytest.mark.parametrize(
    ("c_type", "dtype", "tolerance"), [("float", torch.float32, 1e-6), ("double", torch.float64, 2e-15)]
)
def test_the_usual_maths(c_type, dtype, tolerance, device):
    inputs = torch.randn(300, 2, dtype=dtype, generator=torch.Generator().manual_seed(0))
    inputs[100:200] *= 20
    edges = torch.tensor([0.0, -0.0, 1.0, -2.5, 0.5, 1e10, -3e20, math.inf, -math.inf, math.nan], dtype=dtype)
    inputs = torch.cat([inputs, torch.cartesian_prod(edges, edges)])
    for text, got in table(inputs, list(MATHS), c_type, device).items():
        expected = MATHS[text](*inputs.double().T).to(dtype)
        tiny = torch.finfo(dtype).tiny
        torch.testing.assert_close(
            got, expected, rtol=tolerance, atol=tiny, equal_nan=True, msg=lambda m, t=text: t + m
        )


def test_fast_maths(device):
    inputs = torch.rand(50, 2, generator=torch.Generator().manual_seed(0)) + 0.1
    chosen = ["exp(a)", "log(a)", "sin(a)", "cos(a)", "tanh(a)", "sqrt(a)", "a / b", "pow(a, b)"]
    for text, got in table(inputs, chosen, "float", device, ["--use_fast_math"]).items():
        torch.testing.assert_close(got, MATHS[text](*inputs.T), rtol=1e-3, atol=1e-5)


def test_directed_rounding_is_exact(device):
    inputs = torch.randn(200, 2, generator=torch.Generator().manual_seed(0))
    inputs[:60, 1] *= 1e-30
    exact = {
        "__fadd_{}(a, b)": lambda a, b: a + b,
        "__fmul_{}(a, b)": lambda a, b: a * b,
        "__fmaf_{}(a, a, b)": lambda a, b: a * a + b,
    }
    results = table(
        inputs, [text.format(mode) for text in exact for mode in ("rd", "ru", "rz")], "float", device
    )
    for text, operation in exact.items():
        down, up, inward = (results[text.format(mode)].numpy() for mode in ("rd", "ru", "rz"))
        for row, low, high, cut in zip(inputs.tolist(), down, up, inward, strict=True):
            value = operation(*map(Fraction, row))
            assert Fraction(float(low)) <= value <= Fraction(float(high))
            assert high == (low if Fraction(float(low)) == value else np.nextafter(low, np.float32(np.inf)))
            assert cut == (low if value > 0 else high)


def test_integer_intrinsics(device):
    def signed(value, bits=32):
        return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)

    def permute(a, b):
        return sum(((b << 32 | a) >> 8 * (b >> 4 * n & 7) & 255) << 8 * n for n in range(4))

    expected = {
        "__popc(a)": lambda a, b: a.bit_count(),
        "__clz(a)": lambda a, b: 32 - a.bit_length(),
        "__ffs(a)": lambda a, b: (a & -a).bit_length(),
        "__brev(a)": lambda a, b: int(f"{a:032b}"[::-1], 2),
        "__umulhi(a, b)": lambda a, b: a * b >> 32,
        "__mulhi(a, b)": lambda a, b: signed(a) * signed(b) >> 32,
        "__mul24(a, b)": lambda a, b: signed(a, 24) * signed(b, 24),
        "__usad(a, b, 1)": lambda a, b: abs(a - b) + 1,
        "__byte_perm(a, b, b)": permute,
        "__funnelshift_l(a, b, b)": lambda a, b: (b << 32 | a) << b % 32 >> 32,
        "__funnelshift_rc(a, b, b)": lambda a, b: (b << 32 | a) >> min(b, 32),
        "(a >> 5 & 127)": lambda a, b: a >> 5 & 127,
        "(int)(a << 7) >> 20": lambda a, b: signed(a << 7) >> 20,
        "(signed char)a + (short)b": lambda a, b: signed(a, 8) + signed(b, 16),
        "abs((int)a >> 1)": lambda a, b: abs(signed(a) >> 1),
        "(int)((int)a * 4.0f)": lambda a, b: min(max(int(np.float32(signed(a)) * 4), -(2**31)), 2**31 - 1),
        "__popcll(a * 0x100000001ull)": lambda a, b: 2 * a.bit_count(),
    }
    rng = random.Random(0)
    rows = [[rng.getrandbits(rng.choice([0, 4, 20, 32, 32])) for _ in "ab"] for _ in range(200)]
    inputs = torch.tensor([[signed(value) for value in row] for row in rows], dtype=torch.int32)
    for text, got in table(inputs, list(expected), "unsigned", device).items():
        assert got.tolist() == [signed(expected[text](*row)) for row in rows], text


def test_three_dimensional_grids_visit_every_thread_once(device):
    source = """__global__ void f(int* out) {
      int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
      int i = ((block * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
      out[i] += i + gridDim.z; }"""
    kernel = binopt.Kernel(source, "f", adaptive=False)
    sizes = {
        "gridDim.x": 3,
        "gridDim.y": 2,
        "gridDim.z": 5,
        "blockDim.x": 4,
        "blockDim.y": 3,
        "blockDim.z": 2,
    }
    for launcher in (
        kernel,
        kernel.specialize(sizes, "patch", device),
        kernel.specialize(sizes, "recompile", device),
    ):
        launcher[(3, 2, 5), (4, 3, 2)](out := torch.zeros(720, dtype=torch.int32, device=device))
        assert out.tolist() == list(range(5, 725))


def test_atomics_across_threads(device):
    source = """__global__ void f(const int* x, int* bins, float* sum, double* wide, int* other,
        unsigned* ring) {
      int v = x[blockIdx.x * blockDim.x + threadIdx.x];
      atomicAdd(&bins[v & 7], 1); atomicAdd(sum, 1.0f); atomicAdd(wide, (double)v);
      atomicMax(other, v); atomicMin(other + 1, v); atomicXor(other + 2, v); atomicInc(ring, 6u);
      int seen = other[3], before;
      do { before = seen; seen = atomicCAS(other + 3, before, before + 2); } while (seen != before);
      __threadfence(); }"""
    x = torch.randint(-1000, 1000, (64 * 128,), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    shapes = [(8, torch.int32), (1, torch.float32), (1, torch.float64), (4, torch.int32), (1, torch.int32)]
    outputs = [torch.zeros(size, dtype=dtype, device=device) for size, dtype in shapes]
    binopt.Kernel(source, "f")[64, 128](x.to(device), *outputs)
    other = [x.max(), x.min(), np.bitwise_xor.reduce(x.numpy()), 2 * len(x)]
    assert [o.tolist() for o in outputs] == [
        (x & 7).bincount().tolist(),
        [len(x)],
        [x.sum()],
        other,
        [len(x) % 7],
    ]


def test_local_arrays_tables_calls_vectors_halves_and_structs(device):
    source = """#include <cuda_fp16.h>
    #include <stdint.h>
    struct Shift { float by; int16_t times; };
    __constant__ int primes[4] = {2, 3, 5, 7};
    __device__ const float halves[3] = {0.5f, 0.25f, 0.125f};
    __device__ __noinline__ int fib(int n) { return n < 2 ? n + threadIdx.y : fib(n - 1) + fib(n - 2); }
    __global__ void f(float4* x, __half* h, char pick, Shift shift, int n) {
      float kept[16];
      for (int j = 0; j < n; ++j) kept[j] = x[j].y;
      for (int j = 1; j < n; ++j)
        for (int k = j; k > 0 && kept[k] < kept[k - 1]; --k) {
          float t = kept[k]; kept[k] = kept[k - 1]; kept[k - 1] = t; }
      for (int j = 0; j < n; ++j) {
        x[j] = make_float4(kept[j], primes[j & 3] * halves[j % 3], fib(j), shift.by * shift.times);
        switch (j + pick) {
          case 1: h[j] = __float2half(__half2float(h[j]) * 2); break;
          case 2: h[j] = __hadd(h[j], h[0]); break;
          case 3: h[j] = 7.0f; break; case 4: h[j] = h[1]; break; case 5: h[j] = 9.0f; }
      } }"""
    kernel = binopt.Kernel(source, "f", adaptive=False)
    for launcher in (kernel, kernel.specialize({"n": 6, "pick": 1}, "patch", device)):
        x, h = torch.randn(6, 4, device=device), torch.arange(1, 7, device=device).half()
        columns = [
            sorted(x[:, 1].tolist()),
            [1, 0.75, 0.625, 3.5, 0.5, 0.375],
            [0, 1, 1, 2, 3, 5],
            [-4.5] * 6,
        ]
        launcher[1, 1](x, h, 1, struct.pack("fh2x", 1.5, -3), 6)
        assert x.T.tolist() == columns and h.tolist() == [2, 4, 7, 4, 9, 6]


@pytest.mark.parametrize(
    ("line", "instruction"),
    [
        ("__syncthreads();", "bar.sync"),
        ("x[0] = __shfl_down_sync(~0u, x[1], 1);", "shfl.sync"),
        ("__shared__ float s[8]; s[threadIdx.x] = x[0]; x[1] = s[3];", "mov"),
        ('printf("%f", x[0]);', "call"),
    ],
)
def test_what_the_cpu_cannot_run_is_refused_by_instruction_and_line(line, instruction):
    kernel = binopt.Kernel(f"__global__ void f(float* x) {{\n  x[2] = 1;\n  {line}\n}}", "f")
    with pytest.raises(binopt.KernelError, match=f"cannot run `{instruction}.*line 3 of f") as error:
        kernel[1, 8](x := torch.zeros(8))
    assert line in str(error.value) and not x.any()


def test_a_local_array_too_large_for_the_stack_is_refused():
    source = "__global__ void f(int* x) { int big[100000]; big[x[0]] = 1; x[1] = big[x[2]]; }"
    with pytest.raises(binopt.KernelError, match="bytes of local arrays"):
        binopt.Kernel(source, "f")[1, 1](torch.zeros(3, dtype=torch.int32))
