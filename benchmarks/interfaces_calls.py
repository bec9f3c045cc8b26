"""The public functions of the five packages, on inputs that no other benchmark or lab uses."""

import functools
import itertools
import json
import random
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import msgspec
import torch
from torch import nn

from benchmarks.interfaces_cases import add
from mlsys_kit import binopt, monitor, placement, schedule
from mlsys_kit import controlflow as cf


def on(inputs, uses):
    """Makers that time `use(inputs(size))`."""
    return {name: lambda size, use=use: partial(use, inputs(size)) for name, use in uses.items()}


# controlflow

WEIGHT = (torch.randn(24, 24) / 5).requires_grad_()


def cell(h, x):
    return torch.tanh(h @ WEIGHT + x)


def counted(xs):
    return cf.while_loop(lambda i, _: i < len(xs), lambda i, h: (i + 1, cell(h, xs[i])), (0, xs[0]))[1]


def collected(xs):
    def body(i, array):
        return i + 1, array.write(i, cell(xs[i], 1))

    return cf.while_loop(lambda i, _: i < len(xs), body, (0, cf.TensorArray(len(xs))))[1].stack()


def branching(h, x):
    return cf.cond(x.sum() > 0, cell, lambda h, x: h - x / 9, (h, x))


def on_two_devices(h, x):
    with cf.device("cpu:1"):
        x = cell(x, x)
    return cell(h, x)


LOOPS = {
    "while_loop": counted,
    "cond": lambda xs: cf.foldl(branching, xs[0], xs),
    "scan": lambda xs: cf.scan(lambda h, x: (cell(h, x), h), xs[0], xs)[1],
    "map_fn": lambda xs: cf.map_fn(lambda x: cell(x, x), xs),
    "foldl": lambda xs: cf.foldl(cell, xs[0], xs),
    "foldr": lambda xs: cf.foldr(cell, xs[0], xs),
}


def beside_eager(loop, training, trips, **options):
    xs = torch.randn(trips, 5, 24, requires_grad=training)

    def call(function):
        with torch.set_grad_enabled(training):
            result = function(xs)
            return torch.autograd.grad(result.sum(), (WEIGHT, xs)) if training else result

    return partial(call, cf.function(loop, **options)), partial(call, loop)


def long_body(ops):
    def body(h, x):
        return functools.reduce(cell, [x] * (ops // 3), h)

    return lambda xs: cf.foldl(body, xs[0], xs)


ROWS, TRIPS = torch.randn(3, 5, 24), {"unit": "trips", "peer": "eager", "warm": True}
for suffix, training, faster in (("", False, 6), (", training", True, 4)):
    makers = {name + suffix: partial(beside_eager, loop, training) for name, loop in LOOPS.items()}
    add("controlflow", makers, 37, 370, faster=faster, **TRIPS)
    # In plain Python each write copies the array, so the peer would take minutes at the others' sizes.
    makers = {f"TensorArray{suffix}": partial(beside_eager, collected, training)}
    add("controlflow", makers, 7, 70, faster=faster, **TRIPS)
for name, loop, options, faster in (
    ("function(executor='dataflow')", LOOPS["scan"], {"executor": "dataflow"}, 0.5),
    ("function(swap_memory=...)", LOOPS["scan"], {"swap_memory": 100_000}, 0.9),
    ("device", lambda xs: cf.foldl(on_two_devices, xs[0], xs), {}, float("nan")),
):
    add("controlflow", {name: partial(beside_eager, loop, True, **options)}, 37, 370, faster=faster, **TRIPS)
first_call = {"function, first call": lambda body: cf.function(body)(ROWS).sum().backward()}
add("controlflow", on(long_body, first_call), 6, 30, unit="ops", target_s=2)
graphs = {
    "Function.graph": lambda body: repr(cf.function(body).graph(ROWS).backward),
    "Function.graph, drawn": lambda body: cf.function(body).graph(ROWS)._repr_png_(),
    "graph.loop_body": lambda body: cf.function(body).graph(ROWS).loop_body(),
}
add("controlflow", on(long_body, graphs), 6, 30, unit="ops")
firings = {"graph.firings": lambda graph: graph.firings()}
add(
    "controlflow",
    on(lambda n: cf.function(counted).graph(torch.ones(n, 5, 24)), firings),
    7,
    70,
    unit="trips",
)
add("controlflow", {"run_ranks": lambda _: partial(cf.run_ranks, 2, int)})

# placement


@functools.cache
def problem(ops, objective="step"):
    """Each op reads one or two of the nine before it."""
    rng = random.Random(ops)
    costs = [(f"m{n % 7}.op{n}", rng.uniform(0.1, 2), rng.uniform(0.1, 4), 1e5, 1e5) for n in range(ops)]
    pairs = {(rng.randrange(max(n - 9, 0), n), n) for n in range(1, ops) for _ in range(2)}
    edges = tuple(placement.Edge(costs[a][0], costs[b][0], 1e6) for a, b in sorted(pairs))
    return placement.Problem(tuple(placement.Op(*op) for op in costs), edges, placement.gpus(3), objective)


def placed_at_random(ops):
    given, rng = problem(ops), random.Random(0)
    return given, {op.name: rng.choice(given.cluster.names) for op in given.ops}


def stack(layers):
    return nn.Sequential(*(each for _ in range(layers) for each in (nn.Linear(96, 96), nn.GELU())))


def halves(layers):
    model, x = stack(layers), torch.randn(48, 96)
    given = placement.capture(model, (x,), devices=placement.gpus(2))
    return (
        model,
        x,
        given.by_module({str(n): f"cpu:{n // layers}" for n in range(2 * layers)} | {"": "cpu:0"}),
    )


def placed_step(layers):
    model, x, devices = halves(layers)
    placed = placement.apply(model, devices)
    return lambda: placed(x).sum().backward(), lambda: model(x).sum().backward()


OPS = {"unit": "ops"}
files = {
    "Problem": lambda given: placement.Problem(given.ops, given.edges, given.cluster),
    "Problem.on": lambda given: given.on(placement.gpus(5)),
    "Problem.by_module": lambda given: given.by_module({"": "gpu:0", "m3": "gpu:1"}),
    "Problem.save and load": lambda given: (given.save("p.json.gz"), placement.load("p.json.gz")),
    "lower_bounds": placement.lower_bounds,
}
add("placement", on(problem, files), 170, 1700, **OPS)
for function in (placement.evaluate, placement.simulate, placement.loads, placement.peak_memory):
    uses = {function.__name__: lambda given, function=function: function(*given)}
    add("placement", on(placed_at_random, uses), 170, 1700, **OPS)
for method in sorted(set(placement.METHODS) - {"expert"}):
    uses = {f"search({method!r})": partial(placement.search, method=method, evaluations=200, progress=False)}
    add("placement", on(problem, uses), *((17, 170) if "rl" in method else (170, 1700)), target_s=60, **OPS)
for objective in ("step", "pipeline"):
    uses = {f"search(seconds=1), {objective}": partial(placement.search, seconds=1, progress=False)}
    add("placement", on(partial(problem, objective=objective), uses), 170, 1700, target_s=1.2, **OPS)
captures = {
    "capture": lambda model: placement.capture(model, (torch.randn(48, 96),), devices=["cpu:0", "cpu:1"]),
    "capture, described": lambda model: placement.capture(
        model, (torch.ones(48, 96),), devices=placement.gpus(2)
    ),
}
add("placement", on(stack, captures), 3, 23, unit="layers")
applied = {"apply, first call": lambda given: placement.apply(given[0], given[2])(given[1])}
add("placement", on(halves, applied), 3, 23, unit="layers")
add("placement", {"Placed, a step": placed_step}, 3, 23, unit="layers", peer="unplaced", warm=True)

# schedule

MIN_PLUS, PRODUCT = schedule.define("C[m, n] = min(A[m, k] + B[k, n])"), schedule.einsum("mk,kn->mn")


def operands(rows):
    return torch.randn(rows, 93), torch.randn(93, 141)


def tuned(op, peer, rows):
    inputs = operands(rows)
    return partial(schedule.tune(op, *inputs), *inputs), partial(peer, *inputs)


def as_torch_op(rows):
    a, b = (each.requires_grad_() for each in operands(rows))
    ours = schedule.tune(PRODUCT, a.detach(), b.detach(), top_k=1).as_torch_op()
    return tuple(lambda way=way: torch.autograd.grad(way(a, b).sum(), (a, b)) for way in (ours, torch.mm))


def statements(count):
    return "; ".join(f"T{n + 1}[i] = tanh(T{n}[i]) + {n}" for n in range(count))


def broadcast(a, b):
    return (a[:, :, None] + b).amin(1)


def lowered(ops):
    vector = SimpleNamespace(shape=(99,), dtype=torch.float32, strides=None, kind="tensor")

    def write(program, *values):
        for _ in range(ops):
            values = program.apply(torch.ops.aten.tanh.default, values, {}, [vector])
        return values

    return schedule.lower(write, [vector], [vector])


BY_ROWS = {"unit": "rows", "warm": True, "peer": "torch"}
add("schedule", on(statements, {"define": schedule.define}), 3, 30, unit="statements")
add("schedule", on(int, {"lower": lowered}), 3, 30, unit="ops")
add("schedule", {"einsum": lambda _: partial(schedule.einsum, "abkc,kdb->cad")})
searches = {
    "tune": lambda inputs: schedule.tune(MIN_PLUS, *inputs, use_cache=False),
    "tune(top_k=1)": lambda inputs: schedule.tune(MIN_PLUS, *inputs, top_k=1, use_cache=False),
    "rank": lambda inputs: schedule.rank(MIN_PLUS, *inputs),
    "rank, for a card": lambda inputs: schedule.rank(MIN_PLUS, *inputs, device="T4"),
    "space_sizes": lambda inputs: schedule.space_sizes(MIN_PLUS, *inputs),
    "generate": lambda inputs: schedule.generate(MIN_PLUS, *inputs).source,
}
add("schedule", on(operands, searches), 29, 590, unit="rows", target_s=1)
cached = {"tune, cached": lambda inputs: schedule.tune(MIN_PLUS, *inputs)}
add("schedule", on(operands, cached), 29, 590, unit="rows", warm=True)
built = {"build": lambda given: schedule.build(MIN_PLUS, *given[0], schedules=given[1])}
first_pick = lambda rows: (operands(rows), [schedule.rank(MIN_PLUS, *operands(rows))["schedule"][0]])  # noqa: E731
add("schedule", on(first_pick, built), 29, 590, unit="rows")
chain = {"tune, several statements": lambda op: schedule.tune(op, torch.ones(999), top_k=1, use_cache=False)}
add("schedule", on(lambda count: schedule.define(statements(count)), chain), 1, 5, unit="statements")
add("schedule", {"Kernel, min-plus": partial(tuned, MIN_PLUS, broadcast)}, 29, 590, faster=10, **BY_ROWS)
add("schedule", {"Kernel, product": partial(tuned, PRODUCT, torch.mm)}, 29, 590, faster=0.8, **BY_ROWS)
add("schedule", {"Kernel.as_torch_op, training": as_torch_op}, 29, 590, **BY_ROWS)
add(
    "schedule",
    on(operands, {"Op.reference": lambda inputs: MIN_PLUS.reference(*inputs)}),
    29,
    590,
    unit="rows",
)

# binopt

_new = itertools.count()


def source(lines):
    """A different text each time, so that no cache has it."""
    sums = "".join(f"sum += b[(i / area + {n}) % channels];\n" for n in range(lines))
    return f"""__global__ void k(float* x, const float* b, int n, int channels, int area) {{
      int i = blockIdx.x * blockDim.x + threadIdx.x; float sum = {next(_new)};
      {sums} if (i < n) x[i] = sum; }}"""


def launch(kernel, x, bias):
    kernel[(len(x) + 127) // 128, 128](x, bias, len(x), len(bias), 53)


def settled(count):
    text, tensors = source(1), (torch.zeros(count), torch.ones(19))
    ours, original = (
        partial(launch, binopt.Kernel(text, "k", adaptive=on), *tensors) for on in (True, False)
    )
    for _ in range(100):
        ours()
        ours.args[0].wait()
    return ours, original


def specialized(method, lines):
    kernel = binopt.Kernel(source(lines), "k")
    return lambda: kernel.specialize({"area": 50 + next(_new), "channels": 19}, method=method, device="cpu")


def convolution(batch):
    ours, images = binopt.Conv2d(5, 11, 3, padding=1), torch.randn(batch, 5, 23, 23)
    theirs = partial(torch.conv2d, weight=ours.weight, bias=ours.bias, padding=1)
    return tuple(lambda way=way: way(images).sum().backward() for way in (ours, theirs))


LINES = {"unit": "lines"}
cold = {"Kernel, first launch": lambda n: launch(binopt.Kernel(source(n), "k"), torch.ones(9), torch.ones(3))}
add("binopt", on(int, cold), 3, 30, **LINES)
add(
    "binopt",
    {f"specialize({m!r})": partial(specialized, m) for m in ("patch", "recompile")},
    3,
    30,
    warm=True,
    **LINES,
)
looks = {"opportunities": lambda kernel: kernel.opportunities({"area": 53}), "report": binopt.Kernel.report}
add("binopt", on(lambda lines: binopt.Kernel(source(lines), "k"), looks), 3, 30, **LINES)
add("binopt", {"Kernel.built_in": lambda _: partial(binopt.Kernel.built_in, "col2im")})
add("binopt", {"Kernel, settled": settled}, 30_000, 300_000, unit="threads", peer="original", faster=1.5)
add("binopt", {"Conv2d, training": convolution}, 1, 13, unit="images", peer="torch", warm=True)

# monitor


def regions(region, count, names=7):
    for n in range(count):
        with region(f"part {n % names}"):
            pass


@functools.cache
def watched(events, names=7):
    with monitor.Monitor(timeline=events, rows=max(names, 8192)) as run:
        regions(monitor.region, events, names)
    return run.profile.logs


def to_summary(count):
    def ours():
        with monitor.Monitor() as run:
            regions(monitor.region, count)
        return run.profile.banner()

    def theirs():
        with torch.profiler.profile(acc_events=True) as run:
            regions(torch.profiler.record_function, count)
        return run.key_averages().table()

    return ours, theirs


def job(ranks):
    """Each rank sends to the next."""
    (log,), changed = watched(70), msgspec.structs.replace
    sends = [changed(log.table[0], kind="send", partner=(n + 1) % ranks, size_bytes=8) for n in range(ranks)]
    return [changed(log, rank=n, world_size=ranks, table=[*log.table, sends[n]]) for n in range(ranks)]


@functools.cache
def trace(kernels):
    """A profiler's trace: each op launches a kernel, and every tenth is on a thread of its own."""
    records = []
    for n in range(kernels):
        shared = {"ph": "X", "tid": n * (n % 10 == 0), "args": {"correlation": n + 1, "stream": 7}}
        for cat, name, at_us, dur in (
            ("user_annotation", f"layer {n % 50}", 1, 25),
            ("cpu_op", "aten::mul", 2, 20),
            ("cuda_runtime", "cudaLaunchKernel", 5, 6),
            ("kernel", f"kernel_{n % 90}", 14, 11),
        ):
            records.append({"cat": cat, "name": name, "ts": 30 * n + at_us, "dur": dur, **shared})
    path = Path(f"trace-{kernels}.json")
    path.write_text(json.dumps({"traceEvents": records}))
    return path


def afresh(uses):
    """A Profile keeps the tables that it has made."""
    return {name: lambda logs, use=use: use(monitor.Profile(logs)) for name, use in uses.items()}


add("monitor", {"Monitor and region": to_summary}, 130, 1300, unit="regions", peer="torch.profiler", faster=2)
loading = {"load, a trace": lambda path: (partial(monitor.load, path), lambda: json.loads(path.read_bytes()))}
add(
    "monitor",
    {name: lambda n, use=use: use(trace(n)) for name, use in loading.items()},
    700,
    7000,
    unit="kernels",
    peer="json.loads",
)
reports = {
    "banner": monitor.Profile.banner,
    "advice": monitor.Profile.advice,
    "html": monitor.Profile.html,
    "save and load": lambda run: (run.save("run.json"), monitor.load("run.json")),
    "save, CSV": lambda run: run.save("run.csv"),
    "compare": lambda run: monitor.compare(run, run),
}
add("monitor", on(lambda rows: watched(rows, rows), afresh(reports)), 80, 5000, unit="rows")
by_rank = {
    "merge": lambda run: monitor.merge(monitor.Profile([log]) for log in run.logs).banner(),
    "html, many ranks": monitor.Profile.html,
    "matrix": lambda run: run.matrix,
    "timeline, many ranks": lambda run: run.timeline,
}
add("monitor", on(job, afresh(by_rank)), 6, 600, unit="ranks", target_s=5)
timelines = {"timeline": lambda run: run.timeline, "save_timeline": lambda run: run.save_timeline("t.json")}
add("monitor", on(watched, afresh(timelines)), 900, 90_000, unit="events")
