"""Loops in eager torch, torch.compile, JAX and our executors: `python -m benchmarks.controlflow small large`.

A training step is a call and the gradients for one cotangent of its first result.
On a GPU, pass `--device cuda`.
"""

import argparse
import statistics
import time
from unittest import mock

import pandas as pd
import torch

from benchmarks import controlflow_while_loop
from mlsys_kit import controlflow as cf
from mlsys_kit.controlflow import executors
from mlsys_kit.hardware import devices, timing
from mlsys_kit.workloads import loops

NAMES = ("tanh", "rnn", "sinkhorn", *loops.WORKLOADS)
SIZES = {  # the width and the length of each loop
    "small": {name: (64, 100) if name in ("tanh", "rnn", "sinkhorn") else (32, 50) for name in NAMES},
    "odd": dict.fromkeys(NAMES, (19, 300)),
    "medium": dict.fromkeys(NAMES, (128, 50)),
    "large": dict.fromkeys(NAMES, (512, 10)) | {"rnn": (2048, 10), "sinkhorn": (2048, 10)},
}
PEERS = ("eager", "compile", "jax")
OURS = ("ours", "generated", "tokens")


def tanh_loop(h, w, trips):
    return cf.while_loop(lambda i, h: i < trips, lambda i, h: (i + 1, torch.tanh(h @ w)), (0, h))[1]


def rnn(xs, w):
    def step(h, x):
        h = torch.tanh(w @ h + x)
        return h, h

    return cf.scan(step, torch.zeros_like(xs[0]), xs)[1]


def sinkhorn(kernel, most):
    """Scales a positive matrix until its rows and columns sum to 1, and returns the scales of the rows."""

    def step(i, u, _):
        new = 1 / (kernel @ (1 / (u @ kernel)))
        return i + 1, new, (new / u - 1).abs().max().detach()

    start = 0, torch.ones_like(kernel[0]), kernel.new_ones(())
    return cf.while_loop(lambda i, u, change: (i < most) & (change > 1e-4), step, start)[1]


def workload(name, width, length, device):
    if name in loops.WORKLOADS:
        return loops.workload(name, width, length, device)
    torch.manual_seed(0)
    w = torch.linalg.qr(torch.randn(width, width)).Q.contiguous()
    if name == "sinkhorn":
        points = torch.rand(2, width)
        kernel = (0.001 + torch.exp(-100 * (points[0, :, None] - points[1]) ** 2)).to(device).requires_grad_()
        return loops.Workload(sinkhorn, (kernel, length), [kernel])
    w = w.to(device).requires_grad_()
    if name == "rnn":
        return loops.Workload(rnn, (torch.randn(length, width).to(device), w), [w])
    return loops.Workload(tanh_loop, (torch.randn(width, width).to(device), w, torch.tensor(length)), [w])


def step_of(function, work, seed):
    """A call that gives the first result and, unless `seed` is None, the gradients for that cotangent."""

    def first():
        result = function(*work.arguments)
        return result[0] if isinstance(result, tuple) else result

    def forward():
        with torch.no_grad():
            return [first()]

    def train():
        return [result := first(), *torch.autograd.grad(result, work.parameters, seed, allow_unused=True)]

    return forward if seed is None else train


def contender(who, name, work, seed, device):
    if who == "jax":
        from benchmarks import controlflow_jax

        return controlflow_jax.step_of(name, work, seed, device)
    if who == "compile":
        return step_of(controlflow_while_loop.compiled(name, work), work, seed)
    if who == "eager":
        return step_of(work.function, work, seed)
    function = cf.function(work.function, executor="dataflow" if who == "tokens" else "auto")
    step = step_of(function, work, seed)
    if who == "generated":  # the choice is made at the first call
        with (
            mock.patch.object(executors, "NativeCode", executors.GeneratedCode),
            mock.patch.object(executors, "obstacle", lambda *_: "asked"),
        ):
            step()
    step.explain = function.explain
    return step


def disagreement(got, expected):
    """The largest difference, as a share of the largest element."""
    pairs = [(a, b) for a, b in zip(got, expected, strict=True) if b is not None]
    pairs = [(torch.from_dlpack(a.detach() if torch.is_tensor(a) else a), b.detach()) for a, b in pairs]
    return max(float((a - b).abs().max() / b.abs().max().clamp(min=1e-20)) for a, b in pairs)


def measure(size, name, training, options):
    work = workload(name, *SIZES[size][name], options.device)
    seed = torch.rand_like(step_of(work.function, work, None)()[0]) if training else None
    expected = step_of(work.function, work, seed)()
    steps, rows = {}, {}
    for who in options.who:
        row = rows[who] = {
            "size": size,
            "loop": name,
            "pass": "training" if training else "forward",
            "who": who,
        }
        start_s = time.perf_counter()
        try:
            own_seed = seed.clone() if training else None
            step = contender(who, name, work, own_seed, options.device)
            got = step()
        except Exception as error:
            if who in OURS:
                raise
            row["note"] = f"fails: {type(error).__name__}: {str(error).splitlines()[0][:80]}"
            continue
        row |= {"first_call_s": time.perf_counter() - start_s, "error": disagreement(got, expected)}
        if not row["error"] < 0.02:  # rounding may change an adaptive loop's trips
            assert who not in OURS, row
            row["note"] = f"wrong by {row['error']:.0%}"
        if training and not torch.equal(own_seed, seed):
            assert who not in OURS, row
            row["note"] = "overwrites the cotangent"
        if who == "ours":
            row["path"] = step.explain().path
        steps[who] = step
    measured = timing.compare(steps, options.device, warmup=2, repeats=options.repeats, sample_s=0.01)
    return [
        row | ({"time_us": measured[who].median_s * 1e6} if who in measured else {})
        for who, row in rows.items()
    ]


class Nothing(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.detach())
    backward = staticmethod(lambda _, gradient: gradient)


def autograds_own_us(device):
    """The least that any training step can take, if it joins torch's autograd from Python."""
    x = torch.ones(8, device=device, requires_grad=True)
    step = step_of(Nothing.apply, loops.Workload(Nothing.apply, (x,), [x]), torch.ones_like(x))
    return timing.measure(step, device, repeats=15).median_s * 1e6


def show(table):
    for (size, which), part in table.groupby(["size", "pass"], sort=False):
        times = part.pivot_table("time_us", "loop", "who", sort=False)
        shown = times.round().astype("Int64")
        if "ours" in times:
            ours = part[part["who"] == "ours"].set_index("loop")
            peers = [who for who in PEERS if who in times]
            ratios = times[peers].assign(best=times[peers].min(axis=1)).div(times["ours"], axis=0)
            ratios.loc["geometric mean"] = ratios.agg(
                lambda column: statistics.geometric_mean(column.dropna())
            )
            shown = pd.concat([shown, ratios.round(2).add_suffix("/ours"), ours["path"]], axis=1)
        print(f"\n== {size}, {which}: microseconds for a call\n{shown.to_string(na_rep='')}")
    first = table.pivot_table("first_call_s", ["size", "loop"], ["pass", "who"], sort=False)
    print(f"\n== seconds for the first call\n{first.round(2).to_string()}")
    print(
        f"\n== largest difference from eager\n{table.groupby('who', sort=False)['error'].max().to_string()}"
    )
    if "note" in table:
        print(table.dropna(subset="note")[["size", "loop", "pass", "who", "note"]].to_string(index=False))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="+", choices=SIZES)
    parser.add_argument("--loops", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--who", nargs="+", choices=PEERS + OURS, default=PEERS + OURS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--csv", help="a file for every measurement")
    options = parser.parse_args()
    print(devices.describe(options.device), f"({torch.get_num_threads()} threads), torch {torch.__version__}")
    rows = [
        row
        for size in options.sizes
        for name in options.loops
        for training in (False, True)
        for row in measure(size, name, training, options)
    ]
    if options.csv:
        pd.DataFrame(rows).to_csv(options.csv, index=False)
    show(pd.DataFrame(rows))
    print(f"\nA training step through an empty autograd.Function: {autograds_own_us(options.device):.0f} us")
