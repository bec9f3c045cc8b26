"""Ranges never exclude a value that occurs, and what is built on them changes no result."""

import random

import pytest
import torch

from mlsys_kit import binopt
from mlsys_kit.binopt import flow, grid, ranges
from mlsys_kit.binopt.variants import rewrite
from mlsys_kit.workloads.convolutions import LAYERS, launch_of


def wrap(value):
    return (value + 2**31) % 2**32 - 2**31


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0


MEANINGS = {
    "add.s32": lambda a, b: a + b,
    "sub.s32": lambda a, b: a - b,
    "mul.lo.s32": lambda a, b: a * b,
    "mad.lo.s32": lambda a, b, c: a * b + c,
    "neg.s32": lambda a: -a,
    "not.b32": lambda a: ~a,
    "and.b32": lambda a, b: a & b,
    "or.b32": lambda a, b: a | b,
    "shl.b32": lambda a, b: a << min(b % 2**32, 32),
    "shr.s32": lambda a, b: a >> b % 2**32,
    "shr.u32": lambda a, b: a % 2**32 >> b % 2**32,
    "min.s32": min,
    "max.s32": max,
    "min.u32": lambda a, b: min(a % 2**32, b % 2**32),
    "div.s32": quotient,
    "div.u32": lambda a, b: quotient(a % 2**32, b % 2**32),
    "rem.s32": lambda a, b: a - quotient(a, b) * b,
    "setp.lt.s32": lambda a, b: a < b,
    "setp.ge.u32": lambda a, b: a % 2**32 >= b % 2**32,
    "setp.ne.s32": lambda a, b: a != b,
}


@pytest.mark.parametrize("seed", range(4))
def test_every_threads_value_lies_in_its_range(seed):
    rng, bounded = random.Random(seed), 0
    for _ in range(150):
        ends = [(0, rng.choice([1, 7, 40])), (rng.choice([-9, 0]), rng.choice([5, 2**16, 2**31 - 1]))]
        known = [ranges.between(*pair) for pair in ends]
        values = [[rng.choice([*pair, rng.randint(*pair)]) for _ in range(24)] for pair in ends]
        for constant in (rng.randint(1, 5), rng.randint(-4, 9), rng.choice([-(2**31), 2**31 - 1, 31, 2**15])):
            known.append(constant % 2**32)
            values.append([constant] * 24)
        for opcode in rng.choices(list(MEANINGS), k=25):
            count = {"mad": 3, "neg": 1, "not": 1}.get(opcode[:3], 2)
            chosen = [rng.choice([rng.randrange(len(known)), len(known) - 1, 2]) for _ in range(count)]
            results = [wrap(value) for value in map(MEANINGS[opcode], *(values[i] for i in chosen))]
            if span := ranges.result(opcode, [known[i] for i in chosen]):
                assert span.least <= min(results) and max(results) <= span.most, opcode
                bounded += 1
            known.append(span)
            values.append(results)
    assert bounded > 1500


def recompiled(name, layer, for_llvm):
    kernel = binopt.Kernel.built_in(name)
    values = launch_of(name, LAYERS[layer], 1).values(kernel)
    return rewrite(kernel.analysis, values, "recompile", for_llvm).module


@pytest.mark.parametrize("for_llvm", [False, True])
def test_a_clipped_window_and_a_grid_stride_loop_are_unrolled(for_llvm):
    module = recompiled("max_pool", "resnet-conv4", for_llvm)
    assert not flow.loops(flow.ordered(module.kernel.blocks))
    assert grid.run_length(module.kernel) == (7 if for_llvm else 0)


def test_without_padding_no_bounds_check_is_left():
    names = [i.name for i in recompiled("im2col", "lenet-conv2", False).kernel.instructions()]
    assert names.count("st") == 25 and "setp" not in names


BODIES = {
    "in place": "int a = x[2 * i]; y[2 * i + 1] = a * d; int b = x[2 * i + 1]; y[2 * i] = b + 1;",
    "in place, stores in order": "y[2 * i] = i * d; x[2 * i] += 5; y[2 * i + 1] = i + d;",
    "a local array": "int t[4] = {i, 2 * i, 3 * i, i * d}; t[x[i] & 3] = 7; y[i] = t[x[i] >> 2 & 3];",
    "rows and planes": "y[i] = x[i] + i % d + 100 * (i / d % 3) + 10000 * (i / (3 * d));",
    "two widths": "y[i] = i % d + 100 * (i / (d + 2)) + 10000 * (i % (2 * d));",
    "negative dividends": "y[i] = (i - 50) / d + 1000 * ((7 - i) % d) + (unsigned)(i - 50) / d;",
    "overflow": "int big = i * 20000000u * d; y[i] = big / d + (big < 0) + (big + 5u > 7u);",
    "wide": "long long j = (long long)blockIdx.x * blockDim.x + threadIdx.x; y[j] = j / d * 999 + j % d;",
    "a clipped window": "for (int j = max(i % d - 2, 0); j < min(i % d + 2, d); ++j) y[i] += j * j;",
    "a ragged end": "if (i < 17 * d - 3) y[i] += i / d + i % d;",
    "a grid-stride loop": "for (int j = i; j < 30 * d; j += blockDim.x * gridDim.x) y[j] += j / d + j % d;",
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_threads_in_vectors_and_runs_give_what_one_thread_at_a_time_does(body, device, nvrtc):
    source = f"""__global__ void f(int* x, int* y, int d) {{
      int i = blockIdx.x * blockDim.x + threadIdx.x; {body} }}"""
    kernel = binopt.Kernel(source, "f", adaptive=False)
    for blocks, threads, d in [(3, 70, 12), (1, 200, 1), (2, 96, 33)]:
        start = torch.arange(1024, dtype=torch.int32, device=device)
        kernel[blocks * threads, 1](expected := start.clone(), expected, d)
        values = {"d": d, "gridDim.x": blocks, "blockDim.x": threads}
        for launcher in (kernel, kernel.specialize(values, "recompile", device)):
            launcher[blocks, threads](x := start.clone(), x, d)
            assert torch.equal(x, expected)


@pytest.mark.parametrize(("height", "width"), [(9, 50), (8, 33), (3, 40), (4, 16)])
def test_only_the_last_blocks_keep_their_bounds_checks(height, width, nvrtc):
    source = """__global__ void f(int* out, int height, int width) {
      int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
      if (x < width && y < height) out[y * 64 + x] += 1; }"""
    kernel, blocks = binopt.Kernel(source, "f"), (-(-width // 16), -(-height // 4))
    values = dict(zip(kernel.signature.names, (*blocks, 1, 16, 4, 1, height, width), strict=True))
    out, expected = torch.zeros(2, 16, 64, dtype=torch.int32)
    expected[:height, :width] = 1
    kernel.specialize(values, "recompile", "cpu")[blocks, (16, 4)](out, height, width)
    assert torch.equal(out, expected)
    interior = rewrite(kernel.analysis, values, "recompile", for_llvm=True).module.interior
    assert (interior is None) == (width == 16)
