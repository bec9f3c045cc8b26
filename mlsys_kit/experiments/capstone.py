"""One program, made faster by each technique in turn. A step takes a program and gives a changed one."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import pandas as pd
import torch

from mlsys_kit import controlflow as cf
from mlsys_kit import monitor, placement, schedule
from mlsys_kit.experiments.binopt import SETTLED_AFTER
from mlsys_kit.hardware import origin, timing
from mlsys_kit.workloads import stereo
from mlsys_kit.workloads.stereo import Program
from mlsys_kit.workloads.stereo_clip import Clip

START = "as first written"
STAGES = ("read", "rank", "match", "sweep", "choose")


def first_program(quick: bool = False, device: str = "cpu") -> Program:
    return stereo.as_first_written(Clip(2, 48, 96) if quick else Clip(), device)


def read_ahead(program: Program) -> Program:
    return replace(program, frames=stereo.ReadAhead(program.clip))


def loop_in_graph(program: Program) -> Program:
    return program.with_stage(sweep=cf.function(stereo.sweep_by_scan))


def generated_match(program: Program) -> Program:
    op = schedule.define(stereo.MATCH, ranges={"r": stereo.WINDOW, "s": stereo.WINDOW})
    return program.with_stage(match=schedule.tune(op, *stereo.padded(*program.example)))


def specialised_rank(program: Program) -> Program:
    rank = stereo.Rank(adaptive=True)
    for _ in range(SETTLED_AFTER):  # a long clip would get here by itself
        rank(program.example[0])
        rank.kernel.wait()
    return program.with_stage(rank=rank)


def spread(program: Program) -> Program:
    assert isinstance(program.model, stereo.Stereo), "it is placed already"
    model = program.model.sealed()
    problem = placement.capture(model, program.example, training=False)
    best = placement.search(problem, "anneal", evaluations=2000, progress=False)
    return replace(program, model=placement.apply(model, best))


STEPS: dict[str, Callable[[Program], Program]] = {
    "monitor: read ahead": read_ahead,
    "controlflow: loops in a graph": loop_in_graph,
    "schedule: generated match": generated_match,
    "binopt: specialised rank": specialised_rank,
    "placement: stages spread": spread,
}


def waterfall(quick: bool = False, device: str = "cpu") -> pd.DataFrame:
    """The stereo program after each of STEPS."""
    programs = {START: (program := first_program(quick, device))}
    for name, step in STEPS.items():
        programs[name] = program = step(program)
    return race(programs, repeats=1 if quick else 9)


def race(programs: Mapping[str, Program], repeats: int = 3) -> pd.DataFrame:
    """Check that all give the first one's answer at every pixel, and then time them in turns."""
    first, *others = programs
    expected = programs[first]()
    for name in others:
        if not torch.equal(programs[name](), expected):
            raise AssertionError(f"{name!r} changed the answer.")
    device, frame_ms = programs[first].device, 1e3 / len(expected)
    times = timing.compare(programs, device, warmup=0, repeats=repeats)
    rows = [
        (name, frame_ms * time.median_s, frame_ms * time.spread_s, times[first].median_s / time.median_s)
        for name, time in times.items()
    ]
    table = pd.DataFrame(rows, columns=["step", "frame_ms", "spread_ms", "speedup"])
    return table.assign(origin=origin.measured(device))


def watch(program: Program) -> monitor.Profile:
    program()  # a first run pays for things that happen once
    with monitor.Monitor(timeline=True, program="stereo") as run:
        program()
    return run.profile


def stages(profile: monitor.Profile) -> pd.DataFrame:
    """Where a frame's time goes. On a GPU a stage costs the host's time or its kernels', if that is more."""
    calls = profile.calls
    frames = calls[calls["name"] == "choose"]["count"].sum()
    host_s = calls[calls["kind"] == "region"].groupby("name")["total_s"].sum()
    kernels_s = calls[calls["kind"] == "kernel"].groupby("region")["total_s"].sum()
    host_s["read"] = host_s.get("read", 0) + calls[calls["kind"] == "input"]["total_s"].sum()
    frame_ms = [1e3 * max(host_s[stage], kernels_s.get(stage, 0)) / frames for stage in STAGES]
    return pd.DataFrame({"stage": STAGES, "frame_ms": frame_ms, "origin": profile.origin})
