"""Fit the CPU model's constants: `python -m benchmarks.schedule_fit TIMINGS.json`.

Schedules of the shapes below are timed on one thread and saved; a run that is cut short carries on where it
stopped. The constants that fit them best are printed, to be copied into `schedule/cpu/usage.py`.
"""

import functools
import math
import random
import sys
import time
from pathlib import Path

import msgspec
import numpy as np
import torch

from mlsys_kit.experiments.schedule import bench_of, pick_quality
from mlsys_kit.hardware.files import write_atomically
from mlsys_kit.schedule import Schedule, define, lowering, ranking
from mlsys_kit.schedule.cpu import usage
from mlsys_kit.workloads import operators
from mlsys_kit.workloads.operators import TENSOR_COMPREHENSIONS, Operator, contraction

SAMPLED = 50  # of each shape's schedules: this many of the model's first picks, and as many at random

FITTED = {
    "product": operators.matmul(384, 384, 384),
    "large product": operators.matmul(500, 700, 600),
    "flat product": operators.matmul(900, 800, 40),
    "deep product": operators.matmul(96, 120, 3000),
    "wide product": operators.matmul(24, 1500, 1024),
    "small product": operators.matmul(64, 200, 48),
    "transposed product": operators.tmm(160, 512, 640),
    "tall transposed product": operators.tmm(3000, 20, 100),
    "batched product": operators.batch_matmul(400, 20, 64, 30),
    "larger batched product": operators.batch_matmul(40, 64, 48, 80),
    "batched transposed product": contraction("bnm,bkm->bnk", b=200, n=30, m=64, k=30),
    "Kronecker step": operators.kronecker_step3(200, 48, 16, 16, 16),
    "another Kronecker step": operators.kronecker_step2(60, 40, 40, 16, 16),
    "tensordot": operators.tensordot(40, 6, 12, 4, 20, 20),
    "thin grouped convolution": operators.group_conv(4, 24, 4, 4, 44, 44, 3, 3),
    "grouped convolution": operators.group_conv(6, 16, 8, 8, 24, 24, 3, 3),
    "small grouped convolution": operators.group_conv(8, 16, 16, 16, 12, 12, 3, 3),
    "odd grouped convolution": operators.group_conv(6, 10, 10, 20, 21, 21, 3, 3),
    "convolution": operators.conv(3, 32, 32, 26, 26, 3, 3),
    "wide convolution": operators.conv(4, 6, 20, 40, 40, 5, 5),
    "adb,cd->cba": contraction("adb,cd->cba", a=160, b=96, c=20, d=120),
    "acd,db->cba": contraction("acd,db->cba", a=120, b=24, c=100, d=100),
    "aebd,ce->dcba": contraction("aebd,ce->dcba", a=32, b=30, c=20, d=40, e=48),
    "dabe,ec->dcba": contraction("dabe,ec->dcba", a=40, b=30, c=24, d=30, e=40),
    "dac,bcd->ba": contraction("dac,bcd->ba", a=96, b=84, c=80, d=96),
    "cda,db->cba": contraction("cda,db->cba", a=96, b=100, c=60, d=90),
    "aged,cbfg->fedcba": contraction("aged,cbfg->fedcba", a=12, b=10, c=10, d=12, e=10, f=8, g=24),
    "bgfd,caeg->fedcba": contraction("bgfd,caeg->fedcba", a=16, b=10, c=6, d=12, e=8, f=10, g=20),
    "fbea,ecfd->dcba": contraction("fbea,ecfd->dcba", a=24, b=12, c=14, d=24, e=20, f=22),
    "min-plus": operators.min_plus(240, 330, 200),
    "distance": operators.distance(300, 260, 150),
    "max-norm distance": operators.distance(400, 200, 64, math.inf),
    "row sums": TENSOR_COMPREHENSIONS["sum"](600, 20000),
    "large row moments": Operator(define("T[j, n] = sum(X[n, k] * (X[n, k] - s[j]))"), [(700, 20000), (2,)]),
    "large Kronecker step": operators.kronecker_step3(500, 56, 16, 16, 16),
    "large batched product": operators.batch_matmul(3000, 22, 60, 28),
    "large grouped convolution": operators.group_conv(30, 24, 6, 6, 36, 36, 3, 3),
    "large adb,cd->cba": contraction("adb,cd->cba", a=224, b=160, c=20, d=280),
    "large aced,eb->dcba": contraction("aced,eb->dcba", a=40, b=20, c=70, d=56, e=60),
    "large cged,bafg->fedcba": contraction("cged,bafg->fedcba", a=16, b=16, c=14, d=12, e=14, f=14, g=20),
}

Timings = dict[str, list[tuple[Schedule, float]]]


def collect(path):
    saved = msgspec.json.decode(path.read_bytes(), type=Timings) if path.exists() else {}
    for name in [name for name in FITTED if name not in saved]:
        bench = bench_of(FITTED[name])
        ranked = ranking.ranked(bench.nest, bench.device)
        rest = ranked[SAMPLED:]
        sample = ranked[:SAMPLED] + random.Random(0).sample(rest, min(SAMPLED, len(rest)))
        runs = [bench.runner(chosen) for chosen in sample]
        passes = [[_least_s(run) for run in runs] for _ in range(3)]
        saved[name] = list(zip(sample, np.min(passes, 0).tolist(), strict=True))
        write_atomically(path, msgspec.json.encode(saved))
    return saved


def _least_s(run):
    """By the thread's own clock, which stands still while other programs have the core."""
    times_s = []
    while len(times_s) < 2 or sum(times_s) < 2e-3:
        start_s = time.thread_time()
        run()
        times_s.append(time.thread_time() - start_s)
    return min(times_s)


@functools.cache
def _problem(name):
    operator = FITTED[name]
    return lowering.problem(
        operator.op, *(torch.empty(s, device="meta") for s in operator.shapes), device="cpu"
    )


def predict(name, timed):
    posed = _problem(name)
    return np.array([ranking.score(posed.nests[0], chosen, posed.device).predicted_s for chosen, _ in timed])


def loss(saved):
    """The error in log time, above all among a shape's fast schedules, and the time lost by likely picks."""
    for function in vars(usage).values():
        getattr(function, "cache_clear", int)()  # the constants may have changed
    total = 0.0
    for name, timed in saved.items():
        predicted_s, measured_s = predict(name, timed), np.array([time_s for _, time_s in timed])
        weights = np.maximum(measured_s.min() / measured_s, predicted_s.min() / predicted_s) ** 4
        errors = np.log(predicted_s / measured_s)
        bias = np.average(errors, weights=weights)
        total += np.average(np.abs(errors - bias), weights=weights) + 0.1 * abs(bias)
        chances = (predicted_s.min() / predicted_s) ** 60
        total += np.average(np.log(measured_s / measured_s.min()), weights=chances)
    return total / len(saved)


def fit(saved):
    """One constant at a time, in ever smaller steps. A step must gain enough not to be chasing noise."""
    names = [name for name, value in vars(usage).items() if name.isupper() and isinstance(value, float)]
    best = loss(saved)
    for factor in (2.0, 1.4, 1.15):
        for name in names:
            for step in (factor, 1 / factor):
                old = getattr(usage, name)
                setattr(usage, name, old * step)
                if (new := loss(saved)) < best - 3e-4:
                    best = new
                    break
                setattr(usage, name, old)
    loss(saved)  # clears what the last step left in the caches
    return {name: getattr(usage, name) for name in names}


def quality(saved):
    rows = []
    for name, timed in saved.items():
        order = ranking.picking_order([chosen for chosen, _ in timed], predict(name, timed).tolist())
        rows.append(pick_quality(timed[number][1] for number in order))
    return {key: round(float(np.mean([row[key] for row in rows])), 3) for key in rows[0]}


if __name__ == "__main__":
    torch.set_num_threads(1)
    timings = collect(Path(sys.argv[1]))
    print("before:", quality(timings), flush=True)
    print(*(f"{name} = {value:.3g}" for name, value in fit(timings).items()), sep="\n")
    print("after:", quality(timings))
