"""Each op that `schedule.lower` takes, and its gradient, against torch's own kernel."""

import itertools
import math
import types

import pytest
import torch
from torch.nn import functional
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from mlsys_kit import schedule
from mlsys_kit.schedule.native.program import RULES

aten = torch.ops.aten
SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -2.5,
    3.5,
    1e-20,
    -1e-6,
    7.0,
    -30.0,
    100.0,
    1e30,
    math.inf,
    -math.inf,
    math.nan,
]


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        call = pytree.tree_map_only(
            torch.Tensor, torch.clone, (args, kwargs or {}, result)
        )  # some change later
        if op.namespace == "aten" and "empty" not in op.__name__:
            self.seen.append((aten.reshape.default if op is aten.view.default else op, *call))
        return result


def type_of(tensor):
    return types.SimpleNamespace(
        shape=tuple(tensor.shape), dtype=tensor.dtype, strides=tensor.stride(), kind="tensor"
    )


def lowered(calls):
    """One native function that makes all these calls, with its inputs and torch's results."""
    inputs = [x.detach() for x in pytree.tree_leaves([call[1:3] for call in calls]) if torch.is_tensor(x)]
    expected = [x.detach() for x in pytree.tree_leaves([call[3] for call in calls]) if x is not None]

    def write(program, *views):
        remaining, found = iter(views), []
        for op, *arguments, result in calls:
            args, kwargs = pytree.tree_map_only(torch.Tensor, lambda _: next(remaining), arguments)
            outputs = [type_of(torch.empty(()) if x is None else x) for x in pytree.tree_leaves(result)]
            found += filter(None, program.apply(op, args, kwargs, outputs))
        return found

    return schedule.lower(write, list(map(type_of, inputs)), list(map(type_of, expected))), inputs, expected


def check(function, *inputs, tolerance=2e-5):
    """Every op of the function and of its gradient lowers, and gives what torch gave."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    with Calls() as forward:
        results = [y for y in pytree.tree_leaves(function(*inputs)) if y.requires_grad]
    seeds = [torch.rand_like(y) + 0.5 for y in results]
    with Calls() as backward:
        if results:
            torch.autograd.grad(results, [x for x in inputs if x.requires_grad], seeds, allow_unused=True)
    calls = [call for call in forward.seen + backward.seen if call[0].__name__.split(".")[0] in RULES]
    others = {call[0].__name__.split(".")[0] for call in forward.seen} - set(RULES)
    assert calls and others <= {"scalar_tensor", "_unsafe_view", "lift_fresh"}  # which tracing rewrites
    native, given, expected = lowered(calls)
    names = [str(op) for op, *_, result in calls for x in pytree.tree_leaves(result) if x is not None]
    for name, got, wanted in zip(names, native(*given), expected, strict=True):
        scale = tolerance * (1e-8 if got.dtype == torch.float64 else 1) * got.is_floating_point()
        torch.testing.assert_close(
            got, wanted, rtol=scale, atol=scale, equal_nan=True, msg=f"{name}: {{}}".format
        )


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


UNARY = [
    lambda x: (functional.gelu(x.clamp(-1e4, 1e4)), x.log2(), x.log10(), torch.zeros_like(x)),
    lambda x: (
        -x,
        x.abs(),
        x.sign(),
        x.sgn(),
        x.reciprocal(),
        x.isnan(),
        x.isinf(),
        x.logical_not(),
        x.bool(),
    ),
    lambda x: (
        x.floor(),
        x.ceil(),
        x.trunc(),
        x.round(),
        x.relu(),
        x.clamp(-1, 2),
        x.clamp_min(0),
        x.clamp_max(1),
    ),
    lambda x: (x.exp(), x.log(), x.tanh(), x.sigmoid(), x.sqrt(), x.rsqrt(), x.log1p(), x.expm1()),
    lambda x: (x.sin(), x.cos(), *(x**p for p in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7, -1.5, 5)), 2**x),
    lambda x: [
        f(x) for f in (functional.hardtanh, functional.leaky_relu, functional.softplus, functional.elu)
    ],
    lambda x: (
        functional.silu(x),
        functional.gelu(x.clamp(-1e4, 1e4), approximate="tanh"),
        1 - x,
        x.detach() // 0.1,
    ),
]


@pytest.mark.parametrize("function", UNARY)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_unary_ops_on_special_values(function, dtype):
    check(function, torch.tensor(SPECIAL + (3 * torch.randn(21)).tolist(), dtype=dtype))


BINARY = [
    lambda a, b: (a + b, a - b, a * b, a / b, torch.add(a, b, alpha=2), a.maximum(b), torch.min(a, b)),
    lambda a, b: (
        a < b,
        a <= b,
        a > b,
        a >= b,
        a == b,
        a != b,
        a.logical_and(b),
        a.logical_or(b),
        a.logical_xor(b),
    ),
    lambda a, b: (torch.where(a > 0, a, b), a.masked_fill(b > 0, -math.inf), a.clamp(min=b), a.copysign(b)),
]


@pytest.mark.parametrize("function", BINARY)
def test_binary_ops_on_every_pair_of_special_values(function):
    check(function, torch.tensor(SPECIAL)[:, None], torch.tensor(SPECIAL))


def divisions(a, b):
    return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a.div(b, rounding_mode="floor"), a / b


def test_division_of_floats():
    values = torch.tensor([x for x in SPECIAL if x not in (1e30, 1e-20)], dtype=torch.float64)
    check(lambda a, b: divisions(a.detach(), b.detach()), values[:, None], values)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integers(dtype):
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    a, b = (
        torch.tensor([0, 1, -1, 7, -7, 6, least + 1, most], dtype=dtype),
        torch.tensor([1, -1, 2, -3, most], dtype=dtype),
    )
    check(
        lambda a, b: (*divisions(a, b), *divisions(a, -3), a + b, a * b, a & b, a | b, a ^ b, ~a),
        a[:, None],
        b,
    )
    check(
        lambda a: (
            a.abs(),
            -a,
            a.sign(),
            a**2,
            a.relu(),
            a.clamp(0, 5),
            a.sum(),
            a.max(),
            a.argmin(),
            a.any(),
        ),
        a,
    )


def test_the_least_integer_divided_by_minus_one_does_not_trap():
    a, b = torch.tensor([-(2**63)] * 2), torch.tensor([-1, -1])
    native, _, _ = lowered([(op, (b, b), {}, b) for op in (aten.floor_divide.default, aten.remainder.Tensor)])
    assert [x.tolist() for x in native(a, b, a, b)] == [a.tolist(), [0, 0]]


def test_promotion():
    dtypes = torch.bool, torch.int32, torch.int64, torch.float32, torch.float64
    tensors = [(torch.arange(1, 6) * 1.3 - 3).to(dtype) for dtype in dtypes]

    def mixed(*xs):
        pairs = [
            *itertools.product(xs, repeat=2),
            *itertools.product(xs, [x[4] for x in xs] + [2, 0.5, True]),
        ]
        return [(a.detach() * b, a > b) for a, b in pairs], [x.to(dtype) for x in xs for dtype in dtypes]

    check(lambda *xs: mixed(*(x.detach() for x in xs)), *tensors)
    check(
        lambda a, b: (a + b, a & b, a ^ b, ~a, a < b, a.sum(), a.all(), b.max(), a.float().mean()),
        torch.rand(19) > 0.5,
        torch.rand(19) > 0.5,
    )


REDUCTIONS = [
    lambda x, d: (x.sum(d), x.mean(d, keepdim=True), x.amax(d), x.amin(d), x.max(d), x.min(d, keepdim=True)),
    lambda x, d: (
        x.argmax(d),
        x.argmin(d),
        x.any(d),
        x.all(d),
        x.cumsum(d),
        x.var(d),
        x.std(d, correction=0),
    ),
    lambda x, d: (
        x.softmax(d),
        x.log_softmax(d),
        x.logsumexp(d),
        *(torch.linalg.vector_norm(x, p, d) for p in (1, 2, math.inf)),
    ),
]


@pytest.mark.parametrize("function", REDUCTIONS)
@pytest.mark.parametrize("dim", [0, -1])
def test_reductions_with_ties_nan_and_infinity(function, dim):
    x = torch.randn(11, 19).round(decimals=1)
    x[1, 3] = x[1, 9] = x[4, 3] = math.nan
    x[2, 5], x[6], x[7, 7] = math.inf, -math.inf, 0
    check(lambda x: function(x, dim), x)


def test_whole_reductions_and_a_variance_with_a_large_mean():
    check(
        lambda x: (x.sum(), x.mean((0, 2)), x.max(), x.min(), x.argmax(), x.norm(), x.all()),
        torch.randn(3, 5, 7).transpose(0, 2),
    )
    check(lambda x: (x.sum(), x.detach().max(0), x.softmax(0), x.argmax()), torch.tensor(2.0))
    check(lambda x: x.detach().var(), 1e4 + torch.randn(300), tolerance=1e-3)


@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 1, 1), (3, 1, 5), (1, 17, 9), (13, 7, 1), (8, 32, 24), (19, 23, 29)]
)
def test_products(m, k, n):
    def products(a, b, c):
        stacked = torch.baddbmm(c, a.expand(2, m, k), b.expand(2, k, n), beta=0.5, alpha=2)
        return (
            a @ b,
            torch.addmm(c[0], a, b),
            stacked,
            a @ b[:, 0],
            a[0] @ a[0],
            torch.addmv(c[:, 0], a, a[0]),
        )

    check(products, torch.randn(m, k), torch.randn(n, k).T, torch.randn(m, n))


def test_a_product_with_beta_zero_ignores_nan():
    check(lambda c, a: torch.addmm(c, a, a, beta=0), torch.full((3, 3), math.nan), torch.randn(3, 3))


LAYERS = [
    lambda x: (functional.layer_norm(x, [6], x[0, 0], x[0, 1]), functional.layer_norm(x, [5, 6])),
    lambda x: [functional.mse_loss(x, x.flip(0), reduction=how) for how in ("mean", "sum", "none")],
    lambda x: (x.addcmul(x[0], x[1], value=2), x.addcdiv(x[0], x[1]), x.lerp(x[0], 0.3), x.lerp(x[0], x[1])),
    lambda x: (
        x.permute(2, 0, 1).reshape(6, 20),
        x[1, ::2, None, 1:].squeeze(),
        x.diagonal(1, 1, 2),
        x.unbind(1),
    ),
    lambda x: (
        x.split(4, 2),
        x.split([1, 3]),
        torch.cat([x, x[:, :2]], 1),
        torch.stack([x, -x], -1),
        x[0].t(),
    ),
    lambda x: (x.flip(0, 2), x.roll((1, -2), (0, 2)), x[0].repeat(2, 1, 3), x.tril(1), x.triu(-1), x.clone()),
    lambda x: (
        functional.pad(x, (1, 2, -1, 3), value=7),
        x.select_scatter(x[1], 0, 2),
        x.slice_scatter(x[:2], 0, 1, 3),
    ),
    lambda x: (
        torch.arange(5),
        torch.arange(2, 9, 3),
        torch.arange(0, 1, 0.3),
        torch.eye(3, 4),
        torch.full((3,), 2.5),
        x.double(),
    ),
]


@pytest.mark.parametrize("function", LAYERS)
def test_layers_and_movement(function):
    check(function, torch.randn(4, 5, 6), tolerance=1e-4)


INDEXING = [
    lambda x, i: [x.index_put((mask,), torch.full((), 2.0)) for mask in (x > 0, x[..., 0] > 0)],
    lambda x, i: [functional.cross_entropy(x[0, :3], i[0], reduction=r) for r in ("mean", "sum", "none")],
    lambda x, i: functional.nll_loss(x[0, :3], i[0], x[1, 0].detach().abs(), ignore_index=3),
    lambda x, i: (x.index_copy(0, i[0], x[1:]), i.cumsum(1)),
    lambda x, i: (x[i], x[:, -i - 1], x[i, i], x[i[0], :, i[1]], x[:, i[:, :1], i[1]], x[i.int()]),
    lambda x, i: (x.index_put((i[0],), x[0]), x.index_put((i, i), x[0, 0], accumulate=True)),
    lambda x, i: (x.index_select(1, i[1]), x.index_add(2, i[1], x[..., :3], alpha=2)),
    lambda x, i: (functional.embedding(i, x[0]), functional.embedding(i, x[1], padding_idx=2)),
    lambda x, i: (x[0].gather(1, i), x[0].gather(0, i), x[0].scatter_add(1, i, x[1, :2, :3])),
    lambda x, i: (x[0].scatter(1, i[:1], x[1, :1, :3]), x[0].scatter(0, i, 5.0)),
]


@pytest.mark.parametrize("function", INDEXING)
def test_indexing(function):
    check(function, torch.randn(4, 5, 19), torch.tensor([[3, 0, 1], [2, 2, 0]]))


@pytest.mark.parametrize("bad", [4, -5, 2**40, -(2**63)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i],
        lambda x, i: x.index_put((i,), x[0]),
        lambda x, i: x.index_select(0, i),
        lambda x, i: functional.embedding(i, x),
        lambda x, i: x.gather(1, i[None]),
        lambda x, i: x.scatter(1, i[None], 1.0),
    ],
)
def test_an_index_out_of_range_raises_what_torch_raises(function, bad):
    x, index = torch.ones(4, 4), torch.tensor([0, 1, 2])
    with Calls() as calls:
        function(x, index)
    native, given, _ = lowered(calls.seen[-1:])
    index[1] = bad
    next(each for each in given if each.dtype == torch.int64).view(-1)[1] = bad
    with pytest.raises((IndexError, RuntimeError)) as torchs:
        function(x, index)
    with pytest.raises(torchs.type, match=f"index {bad} is out of range"):
        native(*given)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: x.sort(), "sort"),
        (lambda x: x.half(), "float16"),
        (lambda x: x[:0], "empty"),
        (lambda x: x.round(decimals=1), "this form of round"),
        (lambda x: x * 1e300, "1e\\+300"),
    ],
)
def test_what_does_not_lower_is_named(function, named):
    x = torch.ones(3)
    with Calls() as calls:
        function(x)
    with pytest.raises(NotImplementedError, match=named):
        lowered(calls.seen)


def test_arguments_are_checked_and_other_layouts_are_copied():
    x = torch.randn(3, 4)
    native, _, _ = lowered([(aten.neg.default, (x,), {}, x)])
    negated = torch.complex(x, -x).conj().imag
    for same in (x.T.contiguous().T, negated, torch.cat([x, x], 1)[:, 4:]):
        assert torch.equal(native(same)[0], -x)
    for wrong in (x[:2], x.double(), x.to("meta")):
        with pytest.raises(ValueError, match=r"float32 \[3, 4\] on the CPU was given"):
            native(wrong)
