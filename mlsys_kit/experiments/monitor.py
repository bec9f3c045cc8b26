"""The experiments of Fuerlinger, Wright and Skinner, rebuilt from the abstract and from IPM's source."""

import contextlib
import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import torch.distributed as dist

from mlsys_kit import monitor
from mlsys_kit.hardware import origin
from mlsys_kit.hardware.devices import default_device
from mlsys_kit.hardware.files import shipped
from mlsys_kit.hardware.ranks import run_ranks
from mlsys_kit.workloads.dynamics import Liquid
from mlsys_kit.workloads.faults import FAULTS, Gpu, Loop, RealGpu, SimulatedGpu, round_trip

PROGRAMS: dict[str, Callable[[Gpu], None]] = {
    "round trip": round_trip,
    "clean": Loop(),
    **{fault: Loop(fault) for fault in FAULTS},
    **{f"{fault}, fixed": Loop(fault, fixed=True) for fault in FAULTS},
}


@functools.cache
def gpu_run(name: str) -> monitor.Profile:
    """One of PROGRAMS: measured if there is a GPU, else recorded if there is a recording, else simulated."""
    if torch.cuda.is_available():
        return RealGpu().profile(PROGRAMS[name])
    recording = _recording(shipped("data"), name)
    return monitor.load(recording) if recording.exists() else SimulatedGpu().profile(PROGRAMS[name])


def record(data: Path) -> None:
    """Run PROGRAMS on this machine's GPU, and keep their logs in the folder `data`."""
    gpu = RealGpu()
    (data / "monitor").mkdir(exist_ok=True)
    for name, program in PROGRAMS.items():
        gpu.profile(program).save(_recording(data, name))


def _recording(data: Path, name: str) -> Path:
    return data / "monitor" / f"{name.replace(',', '').replace(' ', '_')}.json.gz"


def three_views(quick: bool = False) -> pd.DataFrame:
    """One small program, as host timing shows it, then with kernel timing, and then with host idle."""
    profile = gpu_run("round trip")
    by_kind = profile.calls.groupby("kind").total_s.sum() * 1e3
    copying_ms = profile.calls.total_s[profile.calls.name.str.contains("cudaMemcpy")].sum() * 1e3
    launching_ms = profile.calls.total_s[profile.calls.name.str.contains("Launch")].sum() * 1e3
    host = {"copy calls": copying_ms, "launch calls": launching_ms}
    kernels = {**host, "kernels": by_kind["kernel"]}
    idle = {**kernels, "copy calls": copying_ms - by_kind["idle"], "host idle": by_kind["idle"]}
    views = {"host timing": host, "and kernel timing": kernels, "and host idle": idle}
    rows = [(view, name, time_ms) for view, times in views.items() for name, time_ms in times.items()]
    return pd.DataFrame(rows, columns=["view", "name", "time_ms"]).assign(origin=profile.origin)


def predictions(quick: bool = False) -> pd.DataFrame:
    """For each planted fault, the saving that the advice predicts and the saving that the fix gives."""
    rows = []
    for fault in FAULTS:
        before, after = gpu_run(fault), gpu_run(f"{fault}, fixed")
        predicted_s = before.advice().set_index("fault").saving_s.get(fault, 0.0)
        saved_s = before.ranks.wall_s.max() - after.ranks.wall_s.max()
        rows += [
            (fault, "predicted", predicted_s * 1e3, before.origin),
            (fault, "after the fix", saved_s * 1e3, after.origin),
        ]
    return pd.DataFrame(rows, columns=["fault", "series", "saving_ms", "origin"])


def accuracy(quick: bool = False) -> pd.DataFrame:
    """Summed time by the monitor and by torch.profiler: of kernels on a GPU, and of ops on a CPU."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or torch.profiler prints a line at each start and stop
    device = default_device()
    on_gpu = device == "cuda"
    x = torch.randn((3072, 3072) if on_gpu else (1024, 1024), device=device)
    programs: dict[str, Callable[[], object]] = {
        "product": lambda: x @ x,
        "sort": x.sort,
        "softmax": lambda: x.softmax(0),
        "erfinv": x.tanh().erfinv,
    }

    def ours_ms(program: Callable[[], object]) -> float:
        with monitor.Monitor(ops=not on_gpu) as run:
            program()
        kinds = ("kernel", "copy", "memset") if on_gpu else ("op",)
        return sum(row.total_ns for row in run.profile.logs[0].table if row.kind in kinds) / 1e6

    def theirs_ms(program: Callable[[], object]) -> float:
        activity = torch.profiler.ProfilerActivity.CUDA if on_gpu else torch.profiler.ProfilerActivity.CPU
        with torch.profiler.profile(activities=[activity], acc_events=True) as peer:
            program()
        total = peer.key_averages().total_average()
        return (total.self_device_time_total if on_gpu else total.self_cpu_time_total) / 1e3

    rows = []
    for name, program in programs.items():
        program()
        for _ in range(2 if quick else 25):  # in turns, so that a change in the machine's load falls on both
            rows += [(name, "monitor", ours_ms(program)), (name, "torch.profiler", theirs_ms(program))]
    table = pd.DataFrame(rows, columns=["program", "tool", "time_ms"])
    medians = table.groupby(["program", "tool"], sort=False).median().reset_index()
    return medians.assign(origin=origin.measured(device))


def run_times(make: Callable[[], Any], steps: int, repeats: int) -> pd.DataFrame:
    """Times of `make().run(steps)` with and without a Monitor, in turns. Every rank calls this."""
    application, rows = make(), []

    def timed_ms() -> float:
        application.run(steps)  # starting or stopping a Monitor unsettles the heap for a step or two
        _line_up()
        start_s = time.perf_counter()
        application.run(steps)
        _line_up()
        return (time.perf_counter() - start_s) * 1e3

    for repeat in range(repeats):
        for monitored in (repeat % 2 == 0, repeat % 2 == 1):
            with monitor.Monitor() if monitored else contextlib.nullcontext():
                rows.append((repeat, "monitored" if monitored else "plain", timed_ms()))
    return pd.DataFrame(rows, columns=["repeat", "series", "time_ms"])


def overhead(quick: bool = False) -> pd.DataFrame:
    """Many runs of molecular dynamics, with and without monitoring."""
    device = default_device()
    times = run_times(lambda: Liquid(device=device), steps=1, repeats=4 if quick else 100)
    return times.assign(origin=origin.measured(device))


def watched(make: Callable[[], Any], steps: int, timeline: bool = False) -> monitor.Profile:
    """This rank's profile of `make().run(steps)`, after a warm-up."""
    application = make()
    application.run(2)
    _line_up()
    with monitor.Monitor(timeline=timeline, program=type(application).__name__) as run:
        application.run(steps)
    return run.profile


def dynamics(quick: bool = False, skew: float = 0.0, ranks: int = 2) -> monitor.Profile:
    """Molecular dynamics on real ranks: on GPUs if there is one for each, else on the CPU."""
    device, backend = ("cuda", "nccl") if torch.cuda.device_count() >= ranks else ("cpu", "gloo")
    make, steps = functools.partial(Liquid, 32 * ranks, skew, device), 4 if quick else 30
    return monitor.merge(run_ranks(ranks, watched, make, steps, True, backend=backend))


def application(quick: bool = False) -> pd.DataFrame:
    """Molecular dynamics on two ranks, by kernel and rank."""
    return by_kernel_and_rank(dynamics(quick))


def by_kernel_and_rank(profile: monitor.Profile, longest: int = 6) -> pd.DataFrame:
    """Each rank's time in its longest kernels. A run on the CPU has regions in their place."""
    calls = profile.calls
    chosen = calls[calls.kind.isin(["kernel", "nccl"] if profile.ranks.gpu_busy_s.any() else ["region"])]
    chosen = chosen[chosen.name.isin(chosen.groupby("name").total_s.sum().nlargest(longest).index)]
    times = (chosen.groupby(["name", "rank"]).total_s.sum() * 1e3).reset_index(name="time_ms")
    return times.assign(
        name=times.name.str[:40], rank="rank " + times["rank"].astype(str), origin=profile.origin
    )


def _line_up() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    if dist.is_initialized():
        dist.barrier()
