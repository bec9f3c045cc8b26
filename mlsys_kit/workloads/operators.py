"""Tensor operators, each as an index expression and in the ways that one would write it in torch.

The operators of `TENSOR_COMPREHENSIONS`, and the names of their sizes, are those of the benchmarks of
facebookresearch/TensorComprehensions.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional

from mlsys_kit import schedule

Way = Callable[..., Any]


@dataclass(frozen=True)
class Operator:
    op: schedule.Op
    shapes: Sequence[Sequence[int]]  # of the inputs, in order
    torch_ways: Mapping[str, Way] = field(default_factory=dict)

    def inputs(self, device: str = "cpu", seed: int = 0) -> list[torch.Tensor]:
        generator = torch.Generator().manual_seed(seed)
        shapes = dict(zip(self.op.inputs, self.shapes, strict=True))
        named = {}
        for table, positions, _ in self.op.lookups:
            rows = torch.randint(shapes[table.tensor][0], shapes[positions.tensor], generator=generator)
            # A table may be gigabytes. Rows that are never written take no memory.
            named[table.tensor], named[positions.tensor] = torch.empty(shapes[table.tensor]), rows.int()
            named[table.tensor][rows.unique()] = torch.randn(
                len(rows.unique()), shapes[table.tensor][1], generator=generator
            )
        made = (
            named[name] if name in named else torch.randn(shape, generator=generator)
            for name, shape in shapes.items()
        )
        return [tensor.to(device) for tensor in made]


def contraction(equation: str, **sizes: int) -> Operator:
    """Torch's einsum may leave its result permuted. Ours is contiguous, so the rival's is made so too."""
    shapes = [[sizes[letter] for letter in operand] for operand in equation.partition("->")[0].split(",")]
    return Operator(
        schedule.einsum(equation), shapes, {"einsum": lambda *xs: torch.einsum(equation, *xs).contiguous()}
    )


def _with(operator: Operator, **ways: Way) -> Operator:
    return Operator(operator.op, operator.shapes, {**operator.torch_ways, **ways})


def _onednn_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """On some CPUs this is much faster than the BLAS behind `@`. A GPU has no such second library."""
    if x.is_cuda or not torch.backends.mkldnn.is_available():
        return functional.linear(x, weight)
    return functional.linear(x.to_mkldnn(), weight).to_dense()


def matmul(M: int, N: int, K: int) -> Operator:
    return _with(contraction("mk,kn->mn", m=M, n=N, k=K), oneDNN=lambda a, b: _onednn_linear(a, b.T))


def tmm(M: int, N: int, K: int) -> Operator:
    return _with(contraction("mk,nk->mn", m=M, n=N, k=K), linear=functional.linear, oneDNN=_onednn_linear)


def batch_matmul(B: int, N: int, M: int, K: int) -> Operator:
    return _with(contraction("bnm,bmk->bnk", b=B, n=N, m=M, k=K), bmm=torch.bmm)


def tensordot(N: int, C1: int, C2: int, C3: int, H: int, W: int) -> Operator:
    operator = contraction("nabhw,nbchw->nachw", n=N, a=C1, b=C2, c=C3, h=H, w=W)
    return _with(operator, broadcast=lambda a, b: (a[:, :, :, None] * b[:, None]).sum(2))


def kronecker_step1(M: int, N0: int, N1: int, N2: int, D2: int) -> Operator:
    return _with(contraction("mabc,dc->mabd", m=M, a=N0, b=N1, c=N2, d=D2), linear=functional.linear)


def kronecker_step2(M: int, N0: int, N1: int, D1: int, D2: int) -> Operator:
    operator = contraction("mabc,db->madc", m=M, a=N0, b=N1, c=D2, d=D1)
    return _with(operator, matmul=lambda x, w: (w @ x).contiguous())


def kronecker_step3(M: int, N0: int, D0: int, D1: int, D2: int) -> Operator:
    operator = contraction("mabc,da->mdbc", m=M, a=N0, b=D1, c=D2, d=D0)
    return _with(operator, matmul=lambda x, w: (w @ x.flatten(2)).unflatten(2, (D1, D2)).contiguous())


def group_conv(N: int, G: int, C: int, F: int, H: int, W: int, KH: int, KW: int) -> Operator:
    def convolve(
        x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor, layout: torch.memory_format
    ) -> torch.Tensor:
        x = x.flatten(1, 2).contiguous(memory_format=layout)
        return torch.conv2d(x, w.flatten(0, 1), bias.flatten(), groups=G).contiguous().unflatten(1, (G, F))

    return Operator(
        schedule.define("O[n, g, f, h, w] = sum(I[n, g, c, h + r, w + s] * W[g, f, c, r, s]) + bias[g, f]"),
        [(N, G, C, H, W), (G, F, C, KH, KW), (G, F)],
        {
            "conv2d": lambda *xs: convolve(*xs, layout=torch.contiguous_format),  # type: ignore[misc]
            "channels last": lambda *xs: convolve(*xs, layout=torch.channels_last),  # type: ignore[misc]
        },
    )


def conv(N: int, C: int, F: int, H: int, W: int, KH: int, KW: int) -> Operator:
    op = schedule.define("O[n, f, h, w] = sum(I[n, c, h + r, w + s] * W[f, c, r, s]) + bias[f]")
    return Operator(op, [(N, C, H, W), (F, C, KH, KW), (F,)], {"conv2d": torch.conv2d})


def _bag(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return functional.embedding_bag(rows, table, mode="sum")


def lut1(B: int, D: int, L1: int, E1: int) -> Operator:
    return Operator(
        schedule.define("O[b, d] = sum(T[I[b, l], d])"), [(E1, D), (B, L1)], {"embedding_bag": _bag}
    )


def lut2(B: int, D: int, L1: int, E1: int, L2: int, E2: int) -> Operator:
    op = schedule.define("O1[b, d] = sum(T1[I1[b, l], d]); O2[b, d] = sum(T2[I2[b, l], d])")
    ways = {"embedding_bag": lambda t1, i1, t2, i2: (_bag(t1, i1), _bag(t2, i2))}
    return Operator(op, [(E1, D), (B, L1), (E2, D), (B, L2)], ways)


def mlp1(B: int, M: int, N: int) -> Operator:
    op = schedule.define("Y[b, n] = relu(sum(X[b, m] * W[m, n]) + bias[n])")
    ways = {
        "addmm": lambda x, w, bias: torch.addmm(bias, x, w).relu_(),
        "oneDNN": lambda x, w, bias: _onednn_linear(x, w.T).add_(bias).relu_(),
    }
    return Operator(op, [(B, M), (M, N), (N,)], ways)


def mlp3(B: int, N: int, O: int, P: int, Q: int) -> Operator:  # noqa: E741
    def layers(x: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
            x = functional.linear(x, weight, bias).relu_()
        return x

    op = schedule.define("""
        Y2[b, o] = relu(sum(X[b, n] * W2[o, n]) + b2[o])
        Y3[b, p] = relu(sum(Y2[b, o] * W3[p, o]) + b3[p])
        Y4[b, q] = relu(sum(Y3[b, p] * W4[q, p]) + b4[q])
    """)
    return Operator(op, [(B, N), (O, N), (O,), (P, O), (P,), (Q, P), (Q,)], {"linear": layers})


def group_norm(N: int, C: int, G: int, H: int, W: int) -> Operator:
    def normalise(x: torch.Tensor, gamma: torch.Tensor, beta: torch.Tensor) -> torch.Tensor:
        return functional.group_norm(x.flatten(1, 2), G, gamma.flatten(), beta.flatten()).view(x.shape)

    op = schedule.define("""
        centre[n, g] = mean(X[n, g, d, h, w])
        scale[n, g] = rsqrt(mean((X[n, g, d, h, w] - centre[n, g]) ** 2) + 1e-5)
        O[n, g, d, h, w] = (X[n, g, d, h, w] - centre[n, g]) * (scale[n, g] * gamma[g, d]) + beta[g, d]
    """)
    return Operator(op, [(N, G, C // G, H, W), (G, C // G), (G, C // G)], {"group_norm": normalise})


def _squares(x: torch.Tensor) -> torch.Tensor:
    """A norm is torch's one way to sum squares without storing them."""
    return torch.linalg.vector_norm(x, dim=1).square_()


def _row_statistic(text: str, way: Way, outputs: Sequence[str] | None = None) -> Callable[..., Operator]:
    def operator(N: int, K: int) -> Operator:
        op = schedule.define(text, outputs=outputs)
        return Operator(op, [(N, K), (N,)][: len(op.inputs)], {"reductions": way})

    return operator


def _moments(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    centre = x.mean(1)
    return centre, _squares(x) / x.shape[1] - centre**2


def wavenet(
    B: int, RESIDUAL_C: int, DILATION_C: int, SKIP_C: int, RECEPTIVE_FIELD: int, DILATION_FACTOR: int
) -> Operator:
    def block(x: torch.Tensor, *parameters: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        wf, bf, wg, bg, wr, br, ws, bs = parameters
        past = functional.pad(x, (DILATION_FACTOR, 0))
        f, g = (torch.conv1d(past, w, b, dilation=DILATION_FACTOR) for w, b in ((wf, bf), (wg, bg)))
        z = f.tanh_().mul_(g.sigmoid_())
        return torch.conv1d(z, wr[..., None], br).add_(x), torch.conv1d(z, ws[..., None], bs)

    past = f"pad(X[b, r, t + {DILATION_FACTOR}*j - {DILATION_FACTOR}])"
    text = f"""
        Z[b, c, t] = tanh(sum({past} * Wf[c, r, j]) + bf[c]) * sigmoid(sum({past} * Wg[c, r, j]) + bg[c])
        Res[b, r, t] = sum(Z[b, c, t] * Wr[r, c]) + br[r] + X[b, r, t]
        Skip[b, s, t] = sum(Z[b, c, t] * Ws[s, c]) + bs[s]
    """
    r, c, s = RESIDUAL_C, DILATION_C, SKIP_C
    shapes = [(B, r, RECEPTIVE_FIELD), (c, r, 2), (c,), (c, r, 2), (c,), (r, c), (r,), (s, c), (s,)]
    return Operator(schedule.define(text, ranges={"t": RECEPTIVE_FIELD}), shapes, {"conv1d": block})


def min_plus(M: int, N: int, K: int) -> Operator:
    """One step of all-pairs shortest paths."""

    def by_rows(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.cat([(rows[:, :, None] + b).amin(1) for rows in a.split(max(2**19 // b.numel(), 1))])

    def by_steps(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        best, step = a[:, :1] + b[0], a.new_empty(M, N)
        for column, row in zip(a.T[1:, :, None], b[1:], strict=True):
            torch.minimum(best, torch.add(column, row, out=step), out=best)
        return best

    op = schedule.define("C[m, n] = min(A[m, k] + B[k, n])")
    return Operator(op, [(M, K), (K, N)], {"a few rows at a time": by_rows, "a loop over k": by_steps})


def distance(M: int, N: int, K: int, p: float = 1) -> Operator:
    """Between all pairs of rows, in the 1-norm or the infinity norm."""
    reduction, function = ("sum", torch.sum) if p == 1 else ("max", torch.amax)

    def by_rows(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.cat(
            [function((rows[:, None] - b).abs_(), 2) for rows in a.split(max(2**19 // b.numel(), 1))]
        )

    op = schedule.define(f"D[m, n] = {reduction}(abs(A[m, k] - B[n, k]))")
    return Operator(
        op, [(M, K), (N, K)], {"cdist": lambda a, b: torch.cdist(a, b, p), "a few rows at a time": by_rows}
    )


_SUM, _SQUARES = "S[n] = sum(X[n, k])", "Q[n] = sum(X[n, k] ** 2)"
_MEAN, _VARIANCE = "M[n] = mean(X[n, k])", "V[n] = mean(X[n, k] ** 2) - M[n] ** 2"

TENSOR_COMPREHENSIONS: dict[str, Callable[..., Operator]] = {
    **{make.__name__: make for make in (batch_matmul, group_conv, tmm, conv, tensordot, group_norm, wavenet)},
    **{
        make.__name__: make
        for make in (kronecker_step1, kronecker_step2, kronecker_step3, lut1, lut2, mlp1, mlp3)
    },
    "c3": lambda B, WX, WY: tmm(B, WY, WX),
    "sum": _row_statistic(_SUM, lambda x: x.sum(1)),
    "mean": _row_statistic(_MEAN, lambda x: x.mean(1)),
    "sum_squares": _row_statistic(_SQUARES, _squares),
    "var": _row_statistic(_VARIANCE, lambda x, centre: _squares(x) / x.shape[1] - centre**2),
    "sum_and_squares": _row_statistic(f"{_SUM}; {_SQUARES}", lambda x: (x.sum(1), _squares(x))),
    "moments": _row_statistic(f"{_MEAN}; {_VARIANCE}", _moments, outputs=["M", "V"]),
}
