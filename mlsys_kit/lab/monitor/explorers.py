"""Lab 4's explorers."""

from mlsys_kit.experiments import monitor as experiments
from mlsys_kit.lab import QUICK
from mlsys_kit.lab.explorer import Explorer, Progress, choice, slider, toggle
from mlsys_kit.monitor import Profile
from mlsys_kit.views import monitor as views

CASES = {"A": "pageable copies", "B": "slow input", "C": "clean", "D": "missed overlap", "E": "tiny kernels"}


def _window(zoom: int = 1, position: int = 0) -> dict:
    zooms = [1, 2, 4, 8, 16, 64, 256, 1024]
    return {"zoom": slider("zoom", zooms, zoom), "position": slider("position (%)", range(101), position)}


def mysteries() -> Explorer:
    """Five runs of one loop, four of them with a fault. The advice stays hidden until asked for."""
    # Ahead of time, since a run is too slow for a control.
    runs = {name: experiments.gpu_run(name) for name in experiments.PROGRAMS}
    timelines = {name: views.Timeline(profile) for name, profile in runs.items()}

    def draw(case: str, zoom: int, position: int, advice: bool, fixed: bool) -> list:
        fault = CASES[case]
        name = f"{fault}, fixed" if fixed and fault != "clean" else fault
        return [timelines[name].window(zoom, position / 100), runs[name].banner(rows=6, advice=advice)]

    switches = {"advice": toggle("show the advice"), "fixed": toggle("apply the fix")}
    return Explorer(draw, {"case": choice("case", CASES), **switches, **_window(zoom=4, position=30)})


def imbalance() -> Explorer:
    """Molecular dynamics on two real ranks, with the border between their slabs moved."""

    def draw(skew: int, progress: Progress) -> list:
        progress(0.2)
        profile = experiments.dynamics(QUICK, skew / 100)
        return [
            views.balance(profile),
            views.timeline(profile, zoom=1 if QUICK else 6, position=0.5),
            profile.banner(),
        ]

    return Explorer(draw, {"skew": slider("rank 0's extra share (%)", range(0, 80, 10), 40)}, button="Run")


def timeline(profile: Profile) -> Explorer:
    """Zoom into any run that kept a timeline."""
    lanes = views.Timeline(profile)
    return Explorer(lambda zoom, position: lanes.window(zoom, position / 100), _window())
