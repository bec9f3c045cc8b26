"""Generated CPU code against float64."""

import csv
import ctypes
import dataclasses
import itertools
import math
import mmap
import sys

import pytest
import torch
from random_programs import Case

from mlsys_kit import schedule
from mlsys_kit.hardware import descriptions, llvm
from mlsys_kit.schedule.cpu.module import Module
from mlsys_kit.schedule.nest import Layout
from mlsys_kit.schedule.runner import Runner
from mlsys_kit.workloads import operators

PRODUCT = "C[m, n] = sum(A[m, k] * B[k, n])"


def run(text, *inputs, **options):
    return schedule.tune(schedule.define(text, **options), *inputs, top_k=1)(*inputs)


def close(got, expected, tolerance=1e-4):
    torch.testing.assert_close(
        got.double(), expected.double(), rtol=tolerance, atol=10 * tolerance, equal_nan=True
    )


@pytest.mark.parametrize("seed", range(120))
def test_random_expressions_shapes_and_schedules(seed):
    case = Case(seed, torch.float64 if seed % 3 == 0 else torch.float32)
    expected, tolerance = case.expected(), 1e-4 if seed % 3 else 1e-11
    close(case.op.reference(*case.inputs), expected, tolerance)
    # Narrower vectors and fewer registers than the host may have are how other machines get tested.
    vector_bytes, registers = [(64, 32), (32, 16), (16, 32)][seed // 3 % 3]
    device = dataclasses.replace(
        descriptions.description(), vector_bytes=vector_bytes, registers=registers, units=1 + seed % 5
    )
    for wild in (False, True):
        (got,) = Runner(case.program(device, wild), torch.device("cpu"))(case.inputs)
        close(got, expected, tolerance)


@pytest.mark.parametrize(
    "sizes", [(1000, 999, 1001), (97, 101, 103), (1, 1, 1), (1, 53, 1), (0, 3, 4), (3, 4, 0), (2, 3, 70001)]
)
def test_awkward_sizes(sizes):
    m, n, k = sizes
    a, b = torch.randn(m, k), torch.randn(k, n)
    close(run(PRODUCT, a, b), a.double() @ b.double(), 2e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="needs address space that is not backed by memory")
def test_offsets_past_two_to_the_31():
    stride = 2**30 + 8
    memory = mmap.mmap(-1, 4 * (2 * stride + 40), flags=mmap.MAP_PRIVATE)
    x = torch.frombuffer(memory, dtype=torch.float32).as_strided((3, 40), (stride, 1))
    x.copy_(torch.randn(3, 40))
    close(run("S[i] = sum(X[i, k])", x), x.sum(1))
    close(run("T[k, i] = X[i, k]", x), x.T)
    close(run("R[b, k] = X[I[b], k]", x, torch.tensor([2, 0], dtype=torch.int32)), x[[2, 0]])


def test_views_after_tuning_on_contiguous_inputs():
    x, b = torch.randn(24, 24), torch.randn(24, 24)
    kernel = schedule.tune(schedule.define(PRODUCT), x, b, top_k=2)
    negated = torch.randn(24, 24, dtype=torch.complex64).conj().imag
    for view in (x, x.T, x[:, :4], x[1:], x[:1].expand(24, 24), x[::2, ::3], negated):
        right = b[: view.shape[1]]
        close(kernel(view, right), view.double() @ right.double())


def test_max_of_negatives_over_ragged_tiles():
    x = -1 - torch.rand(37, 53)
    assert torch.equal(run("M[i] = max(X[i, k])", x), x.amax(1))
    assert torch.equal(run("M[k] = max(X[i, k])", x), x.amax(0))
    pooled = run("M[i, h] = max(pad(X[i, 2*h + r - 1], -inf))", x, ranges={"r": 3})
    assert torch.equal(pooled, torch.max_pool1d(x, 3, 2, 1))


def test_nan_and_infinity_as_in_torch():
    a, b = torch.randn(19, 37), torch.randn(37, 21)
    a[3, 0], a[4, 36], a[5, 17], a[6, 2], b[2, 2], b[9, 20] = (
        math.nan,
        math.nan,
        math.inf,
        math.inf,
        -math.inf,
        math.nan,
    )
    close(run(PRODUCT, a, b), (a[:, :, None] * b).sum(1))
    close(run("C[m, n] = min(A[m, k] + B[k, n])", a, b), (a[:, :, None] + b).amin(1))
    close(run("C[m] = max(A[m, k])", a), a.amax(1))
    tuned = schedule.tune(schedule.define("C[m, n] = max(A[m, k] + B[k, n])"), a, b, top_k=3)
    assert set(tuned.candidates["status"]) == {"ok"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "name", ["exp", "log", "tanh", "sigmoid", "sqrt", "rsqrt", "relu", "abs", "sin", "cos"]
)
def test_maths_is_within_a_few_units_in_the_last_place(name, dtype):
    limits = torch.finfo(dtype)
    edges = torch.tensor(
        [0, math.inf, math.nan, limits.max, limits.tiny, limits.tiny / 64, 88.7, 709.7, 1], dtype=dtype
    )
    x = torch.cat(
        [torch.logspace(-30, 3, 4000, dtype=dtype), torch.linspace(0, 20, 4000, dtype=dtype), edges]
    )
    x = torch.cat([x, -x])
    got, expected = run(f"Y[i] = {name}(X[i])", x), getattr(torch, name)(x.double()).to(dtype)
    torch.testing.assert_close(got, expected, rtol=4 * limits.eps, atol=limits.tiny, equal_nan=True)


def test_powers_comparisons_scalars_and_indices_as_values():
    x, scale = torch.rand(20, 20) + 0.5, torch.tensor(3.0)
    close(run("Y[i, j] = s * X[i, j]**3 + X[i, j]**-1.5 + 2**X[i, j]", scale, x), 3 * x**3 + x**-1.5 + 2**x)
    close(run("Y[i] = sum(where(k <= i, X[i, k], 0))", x), x.tril().sum(1))
    close(run("Y[i] = sum((X[i, k] > 1) * k)", x), ((x > 1) * torch.arange(20)).sum(1))


def test_a_variance_with_a_large_mean():
    x = 10_000 + torch.randn(3, 200_000)
    text = "M[n] = mean(X[n, k]); V[n] = mean((X[n, k] - M[n])**2)"
    torch.testing.assert_close(run(text, x).double(), x.double().var(1, correction=0), rtol=1e-3, atol=0)
    torch.testing.assert_close(
        run(text, x.T.contiguous().T).double(), x.double().var(1, correction=0), rtol=1e-3, atol=0
    )


def test_a_long_sum_does_not_stall():
    assert run("s = sum(X[i])", torch.tensor([0.1]).expand(40_000_000)).item() == pytest.approx(4e6, rel=1e-4)


def test_several_reductions_and_statements():
    x = torch.randn(9, 300)
    close(
        run("M[i] = max(X[i, k]); P[i, j] = exp(X[i, j] - M[i]) / sum(exp(X[i, k] - M[i]))", x), x.softmax(1)
    )
    close(
        run("R[i] = max(X[i, k]) - min(X[i, k]) + mean(X[i, k]**2) - mean(X[i, k])**2", x),
        x.amax(1) - x.amin(1) + x.var(1, correction=0),
    )


@pytest.mark.parametrize("position", [-1, 10])
def test_a_lookup_outside_its_table_is_refused(position):
    op, table = schedule.define("O[b, d] = sum(T[I[b, l], d])"), torch.randn(10, 4)
    kernel, bad = schedule.tune(op, table, torch.tensor([[0, 9]])), torch.tensor([[0, position]])
    for call in (kernel, op.reference, lambda *inputs: schedule.tune(op, *inputs, use_cache=False)):
        with pytest.raises(IndexError, match=f"I holds {position}"):
            call(table, bad)


def test_every_benchmark_of_tensor_comprehensions(reference):
    with (reference / "shapes" / "tc_benchmarks.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 42
    for name, sizes in {row["op"]: row["sizes"] for row in rows}.items():
        given = {key: int(size) for key, size in (pair.split("=") for pair in sizes.split())}
        small = {key: min(size, 3 if key in ("N", "G") else 18) for key, size in given.items()}
        operator = operators.TENSOR_COMPREHENSIONS[name](**small)
        inputs = operator.inputs()
        got = schedule.tune(operator.op, *inputs, top_k=1)(*inputs)
        for way in operator.torch_ways.values():
            torch.testing.assert_close(got, way(*inputs), rtol=1e-3, atol=1e-3)


def test_other_ir_can_call_the_functions_of_a_module():
    h, w = torch.randn(8, 20), torch.randn(20, 20)
    (statement,) = schedule.define("N[b, j] = tanh(sum(H[b, i] * W[i, j]))").statements
    layouts = {name: Layout.dense(t.shape, t.dtype) for name, t in {"H": h, "W": w, "N": h}.items()}
    module = Module()
    function, again = (module.add(statement, {"b": 8, "i": 20, "j": 20}, layouts) for _ in range(2))
    assert function is again and function.parameters == ("H", "W", "N")
    twice = f"""define void @twice(ptr %h, ptr %w, ptr %spare) {{
      call void @{function.name}(ptr %h, ptr %w, ptr %spare)
      call void @{function.name}(ptr %spare, ptr %w, ptr %h)
      ret void
    }}"""
    library = llvm.load_object(llvm.compile_object(module.source(twice)), ["twice"])
    expected, spare = ((h @ w).tanh() @ w).tanh(), torch.empty_like(h)
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(library["twice"])(*(t.data_ptr() for t in (h, w, spare)))
    close(h, expected)


@pytest.mark.parametrize("reduction", ["min", "max"])
@pytest.mark.parametrize("term", ["{a} + {b}", "abs({a} - {b})", "{a} * {b}"])
def test_a_screened_max_or_min_still_passes_nan_on(reduction, term):
    op = schedule.define(f"C[m, n] = {reduction}({term.format(a='A[m, k]', b='B[k, n]')})")
    a, b = torch.randn(43, 37), torch.randn(50, 37).T
    kernel = schedule.tune(op, a, b, top_k=1)
    assert ".screened" in kernel.source
    values = [1.0, 0.0, math.inf, -math.inf, math.nan]
    for k, first, second in itertools.product((0, 36), values, values):
        x, y = a.clone(), b.clone()
        x[-1, k], y[k, -1] = first, second
        terms = eval(term.format(a="x[:, :, None]", b="y"))
        close(kernel(x, y), getattr(terms, f"a{reduction}")(1))


def test_a_large_result_keeps_its_memory_while_any_view_of_it_lives():
    x = torch.ones(1031, 1031)
    kernel = schedule.tune(schedule.define("Y[i, j] = 2 * X[i, j]"), x, top_k=1)
    views = kernel(x)[5], kernel(x).numpy()[5], kernel(x).untyped_storage()
    address = kernel(-x).data_ptr()
    assert kernel(-x).data_ptr() == address
    assert [views[0][0], views[1][0], torch.empty(0).set_(views[2])[0]] == [2, 2, 2]
    with torch.inference_mode():
        kernel(x)
    kernel(x.requires_grad_()).mul_(3).sum().backward()
    assert x.grad.unique().tolist() == [6]


def test_a_kernel_without_scratch_memory_raises_and_works_afterwards(heap):
    op, a, b = schedule.define(PRODUCT), torch.randn(200, 300), torch.randn(200, 300).T
    packing = next(each for each in schedule.rank(op, a, b)["schedule"] if each.packed)
    kernel = schedule.build(op, a, b, schedules=[packing])
    with pytest.raises(MemoryError, match="scratch memory"):
        kernel(a, b)
    heap.is_full = False
    close(kernel(a, b), a.double() @ b.double())


def test_the_inverse_square_root_is_torchs():
    x = torch.tensor([4.0, 0.0, -0.0, -math.inf, math.inf, -1.0])
    torch.testing.assert_close(run("O[i] = X[i] ** -0.5", x), x**-0.5, equal_nan=True)


def test_text_in_place_of_an_operator_is_refused():
    with pytest.raises(TypeError, match="comes from define"):
        schedule.tune(PRODUCT, torch.ones(2, 2), torch.ones(2, 2))
