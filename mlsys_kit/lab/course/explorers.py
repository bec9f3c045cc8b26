"""The capstone's explorers."""

import functools

import pandas as pd

from mlsys_kit.experiments import capstone as experiments
from mlsys_kit.hardware import origin
from mlsys_kit.hardware.workers import release_cores
from mlsys_kit.lab import QUICK
from mlsys_kit.lab.explorer import Explorer, Progress, slider, toggle
from mlsys_kit.views import capstone as views
from mlsys_kit.workloads import stereo
from mlsys_kit.workloads.stereo import Program
from mlsys_kit.workloads.stereo_clip import SHIFTS


def smoothing(program: Program) -> Explorer:
    """The first frame's depths, for other penalties than the program's."""
    truth = program.clip.truth[0]

    def draw(step: int, jump: int) -> object:
        changed = program.with_stage(sweep=functools.partial(stereo.sweep, step=step, jump=jump))
        shifts = changed.model(*program.example).cpu()
        close = ((shifts - truth).abs() <= 1).float().mean()
        maps = {"True shifts": truth, f"Found: {close:.0%} within 1 pixel": shifts}
        return views.depths(program.example[0], maps, SHIFTS - 1)

    step = slider("step penalty", [0, 50, stereo.STEP_PENALTY, 800, 3000], stereo.STEP_PENALTY)
    jump = slider("jump penalty", [0, 300, stereo.JUMP_PENALTY, 6000, 30000], stereo.JUMP_PENALTY)
    return Explorer(draw, {"step": step, "jump": jump})


def what_if(stages: pd.DataFrame) -> Explorer:
    """Amdahl's law on a table of `experiments.capstone.stages`."""

    def draw(**gains: int) -> object:
        after = stages.assign(
            frame_ms=stages["frame_ms"] / stages["stage"].map(gains), origin=origin.simulated("your gains")
        )
        return views.before_and_after(stages, after)

    gains = [1, 2, 4, 10, 100]
    return Explorer(
        draw, {s: slider(f"{s}: times faster", gains, 100 if s == "match" else 1) for s in stages["stage"]}
    )


def any_steps(first: Program) -> Explorer:
    """Some of the steps without the others."""
    names = {name.partition(":")[0]: name for name in experiments.STEPS}

    def draw(progress: Progress, **wanted: bool) -> object:
        programs, program = {experiments.START: first}, first
        for done, technique in enumerate(filter(wanted.get, names), 1):
            programs[names[technique]] = program = experiments.STEPS[names[technique]](program)
            progress(0.5 * done / sum(wanted.values()))
        release_cores()  # an earlier placed run leaves idle threads
        return views.waterfall(experiments.race(programs, repeats=1 if QUICK else 5))

    return Explorer(draw, {name: toggle(name, name == "placement") for name in names}, button="Run")
