"""The monitor beside its peers: `python -m benchmarks.monitor PART [--device cuda]`."""

import argparse
import contextlib
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
import torch
import torch.distributed as dist

from mlsys_kit import monitor
from mlsys_kit.experiments import monitor as experiments
from mlsys_kit.hardware import timing
from mlsys_kit.hardware.devices import core_count
from mlsys_kit.hardware.ranks import Ranks
from mlsys_kit.workloads.data_parallel import Training
from mlsys_kit.workloads.dynamics import Liquid
from mlsys_kit.workloads.faults import Loop, SimulatedGpu

TRACES = Path(__file__).resolve().parents[2] / "shared" / "reference" / "traces"
LARGE_BYTES = 300_000  # gzipped

# Imports, and then the work: GPU busy and idle time, overlap of compute and communication, time by kernel.
READERS = {
    "ours": (
        "import pandas, mlsys_kit.monitor.advice; from mlsys_kit import monitor",
        "run = monitor.load(folder); run.ranks, run.summary, run.advice()",
    ),
    "hta": (
        "from hta.trace_analysis import TraceAnalysis",
        "run = TraceAnalysis(trace_dir=folder); run.get_temporal_breakdown(False);"
        "run.get_comm_comp_overlap(False); run.get_gpu_kernel_breakdown(False)",
    ),
}
# A child's ru_maxrss starts at its parent's size, so the peak is read from /proc.
PEAK_MB = "int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) / 1024"
READ = f"""
import sys, time
{{}}
folder, start_s = sys.argv[1], time.perf_counter()
{{}}
print(time.perf_counter() - start_s, {PEAK_MB})
"""
FILL = f"""
import time, pandas
from mlsys_kit import monitor
with monitor.Monitor() as run:
    for million in range(1, 11):
        for _ in range(500_000):
            with monitor.region("step"), monitor.region("inner"):
                pass
        start_s = time.perf_counter()
        run.profile.banner(), run.profile.html()
        print(million, time.perf_counter() - start_s, {PEAK_MB})
"""


def show(rows, *columns):
    print(pd.DataFrame(rows, columns=columns).round(3).to_string(index=False))


def in_a_new_process(program, *arguments):
    printed = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    if printed.returncode:
        print(*arguments, printed.stderr.splitlines()[-1])
        return ["nan nan"]
    return printed.stdout.splitlines()


def traces(options):
    """Needs HolisticTraceAnalysis. Peak memory leaves out its workers. Where it fails, it gets NaN."""
    rows = []
    sizes = {folder: sum(file.stat().st_size for file in folder.glob("*.gz")) for folder in TRACES.glob("*")}
    for folder in options.folders or sorted(folder for folder in sizes if sizes[folder] > LARGE_BYTES):
        samples = [
            [in_a_new_process(READ.format(*reader), folder)[-1].split() for reader in READERS.values()]
            for _ in range(3)
        ]
        (ours_s, ours_mb), (hta_s, hta_mb) = np.median(np.array(samples, float), axis=0)
        records = monitor.load(folder).ranks.records.sum()
        rows.append((folder.name, records, ours_s, hta_s, hta_s / ours_s, ours_mb, hta_mb))
    show(rows, "trace", "records", "ours_s", "hta_s", "ratio", "ours_mb", "hta_mb")


def regions(_options):
    """Each sample is long enough to include the sweep's share."""

    def loop(region):
        for _ in range(50_000):
            with region("step"):
                pass

    def inside(context, region):
        with context:
            loop(region)

    calls = {
        "monitor running": lambda: inside(monitor.Monitor(), monitor.region),
        "monitor running, with a timeline": lambda: inside(monitor.Monitor(timeline=True), monitor.region),
        "monitor stopped": lambda: loop(monitor.region),
        "record_function, profiler stopped": lambda: loop(torch.profiler.record_function),
    }
    show([(name, each.median_s * 20) for name, each in timing.compare(calls).items()], "a region", "time_us")
    print(f"start and stop: {timing.measure(lambda: monitor.Monitor().start().stop()).median_s * 1e3:.2f} ms")


def overhead(options):
    """The median over pairs of neighbouring runs, with a bootstrap's 95% interval."""
    rows, rng = [], np.random.default_rng(0)
    applications = {
        "dynamics": functools.partial(Liquid, 64 * options.scale, device=options.device),
        "training": functools.partial(Training, 4096 * options.scale, device=options.device),
    }
    for count in (1, 2):
        with Ranks(count, "nccl" if options.device == "cuda" else "gloo") as ranks:
            for name, make in applications.items():
                times = ranks.run(experiments.run_times, make, 1, options.pairs)[0]
                times = times.pivot(index="repeat", columns="series", values="time_ms")
                added = (times.monitored / times.plain - 1).to_numpy() * 100
                interval = np.quantile(np.median(rng.choice(added, (2000, len(added))), 1), [0.025, 0.975])
                rows.append((name, count, times.plain.median(), np.median(added), *interval))
    show(rows, "application", "ranks", "step_ms", "overhead_%", "low", "high")


def messages(_options):
    """What the monitor adds to a call and its wait, in the calling thread's processor time, on two ranks."""

    def added_us():
        out, into, other = torch.ones(4), torch.ones(4), 1 - dist.get_rank()

        def swap():
            for request in [dist.irecv(into, other), dist.isend(out, other)]:
                request.wait()

        def time_us(call, context):
            with context:
                start_s = time.thread_time()
                for _ in range(300):
                    call()
                return (time.thread_time() - start_s) / 300 * 1e6

        def added(call):
            return time_us(call, monitor.Monitor()) - time_us(call, contextlib.nullcontext())

        calls = {"isend or irecv": (swap, 2), "all_reduce": (lambda: dist.all_reduce(into.zero_()), 1)}
        return [(name, np.median([added(call) for _ in range(5)]) / n) for name, (call, n) in calls.items()]

    with Ranks(2) as ranks:
        show(ranks.run(added_us)[0], "call", "added_us")


def launches(options):
    """From the start to a printed summary. On a CPU both tools time each op; on a GPU, each kernel."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    on_gpu, x = options.device == "cuda", torch.ones(16, 16, device=options.device)
    activity = torch.profiler.ProfilerActivity.CUDA if on_gpu else torch.profiler.ProfilerActivity.CPU
    cell = torch.nn.GRUCell(16, 16).to(options.device)

    def elementwise(steps):
        for _ in range(steps):
            (x * 2 + 1).relu().sum()

    def recurrent(steps):
        for _ in range(steps // 10):
            cell(x, cell(x)).sum().backward()

    def ours(work):
        with monitor.Monitor(ops=not on_gpu) as run:
            work()
        return run.profile.banner()

    def theirs(work):
        with torch.profiler.profile(activities=[activity], acc_events=True) as run:
            work()
        return run.key_averages().table()

    rows = []
    for program in (elementwise, recurrent):
        for steps in (100, 2000):
            work = functools.partial(program, steps)
            calls = {tool: functools.partial(tool, work) for tool in (ours, theirs)}
            times = timing.compare({"plain": work, **calls}, options.device, repeats=3)
            plain_ms, *others_ms = (each.median_s * 1e3 for each in times.values())
            ours_ms, theirs_ms = (time_ms - plain_ms for time_ms in others_ms)
            rows.append((program.__name__, steps, plain_ms, ours_ms, theirs_ms, ours_ms / theirs_ms))
    show(rows, "program", "steps", "plain_ms", "ours_added_ms", "profiler_added_ms", "ratio")


def memory(_options):
    show([map(float, line.split()) for line in in_a_new_process(FILL)], "millions", "report_s", "peak_mb")


def faults(options):
    """Faults planted in the two applications, and really fixed. Medians over the runs."""
    liquid, training = (functools.partial(each, device=options.device) for each in (Liquid, Training))
    cases = [  # the fault, the ranks, the application, its options with the fault and with the fix
        ("straggler", 2, liquid, {"skew": 0.3}, {}),
        ("straggler", 2, liquid, {"skew": 0.6}, {}),
        ("straggler", 2, training, {"skew": 0.3}, {}),
        ("straggler", 2, training, {"skew": 0.6}, {}),
        ("slow input", 1, training, {"read_s": 0.02}, {"read_s": 0.02, "workers": 2}),
        ("slow input", 1, training, {"read_s": 0.005}, {"read_s": 0.005, "workers": 1}),
    ]
    rows = []
    with contextlib.ExitStack() as stack:
        backend = "nccl" if options.device == "cuda" else "gloo"
        groups = {count: stack.enter_context(Ranks(count, backend)) for count in (1, 2)}
        groups[1].run(torch.set_num_threads, max(core_count() - 1, 1))  # workers help only with a spare core
        for fault, count, application, *settings in cases:
            if options.fault not in (None, fault):
                continue
            makers, run = [functools.partial(application, **each) for each in settings], groups[count].run
            runs = [
                [monitor.merge(run(experiments.watched, make, options.steps)) for make in makers]
                for _ in range(options.runs)
            ]
            found = [before.advice().set_index("fault").saving_s.get(fault, 0.0) for before, _ in runs]
            saved_s = statistics.median(a.ranks.wall_s.max() - b.ranks.wall_s.max() for a, b in runs)
            savings = statistics.median(found), saved_s, (statistics.median(found) / saved_s - 1) * 100
            alarms = sum(not after.advice().empty for _, after in runs)
            rows.append((application.func.__name__, settings[0], np.count_nonzero(found), *savings, alarms))
    show(rows, "application", "fault", "found", "predicted_s", "saved_s", "error_%", "false_alarms")


def gpu_faults(_options):
    """Measured on a GPU, else recorded or simulated. Then a public pair of traces: no workers, and four."""
    print(experiments.predictions().round(1).to_string(index=False))
    print("advice on the clean run:", experiments.gpu_run("clean").advice().fault.tolist())
    if TRACES.is_dir():
        before, after = (monitor.load(TRACES / f"kineto2021_resnet50_workers{n}") for n in (0, 4))
        saved_s = before.ranks.wall_s[0] - after.ranks.wall_s[0]
        print(before.advice()[["fault", "saving_s"]], f"\nthe workers saved {saved_s:.3f} s")


def accuracy(_options):
    table = experiments.accuracy().pivot(index="program", columns="tool", values="time_ms")
    print(table.assign(difference=(table["monitor"] / table["torch.profiler"] - 1) * 100).round(2))


def merge(_options):
    """1,024 copies of one rank's log, with a small table and with a large one."""
    (log,) = SimulatedGpu().profile(Loop("tiny kernels")).logs
    rows = []
    for size in (30, 1000):
        table = [
            msgspec.structs.replace(log.table[n % len(log.table)], name=f"kernel_{n}" * 8)
            for n in range(size)
        ]
        with tempfile.TemporaryDirectory() as folder:
            for rank in range(1024):
                own = msgspec.structs.replace(log, rank=rank, world_size=1024, table=table, timeline=b"")
                monitor.Profile([own]).save(Path(folder, f"rank-{rank}.json"))
            start_s = time.perf_counter()
            profile = monitor.load(folder)
            profile.banner()
            merged_s = time.perf_counter() - start_s
            profile.html()
            rows.append((size, merged_s, time.perf_counter() - start_s))
    show(rows, "rows_per_rank", "to_banner_s", "and_html_s")


if __name__ == "__main__":
    everything = traces, regions, overhead, messages, launches, memory, faults, gpu_faults, accuracy, merge
    parts = {part.__name__: part for part in everything}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--folders", nargs="+", type=Path, help="of traces, in place of the reference ones")
    parser.add_argument("--pairs", type=int, default=200, help="of runs, for the overhead")
    parser.add_argument("--scale", type=int, default=1, help="of the applications, for the overhead")
    parser.add_argument("--fault", choices=["straggler", "slow input"], help="plant only this one")
    parser.add_argument("--steps", type=int, default=50, help="in each run of a planted fault")
    parser.add_argument("--runs", type=int, default=3, help="of each planted fault")
    options = parser.parse_args()
    for name in options.parts:
        print(f"\n{name}")
        parts[name](options)
