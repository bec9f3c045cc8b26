"""Every figure of the papers: `experiments.<technique>.<name>` drawn by `views.<technique>.<name>`."""

import importlib
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

    from mlsys_kit.views.figures import Chart


@dataclass(frozen=True)
class Figure:
    technique: str
    experiment: str
    about: str
    gpus: int = 1  # how many it takes for a GPU to appear in the result; 0 if none ever does

    @property
    def name(self) -> str:
        return f"{self.technique}.{self.experiment}"

    def run(self, quick: bool, device: str) -> "pd.DataFrame":
        """Experiments that take no device use a GPU whenever there is one."""
        experiment = self._function("experiments")
        takes_device = "device" in inspect.signature(experiment).parameters
        return experiment(quick, device=device) if takes_device else experiment(quick)

    def draw(self, table: "pd.DataFrame") -> "Chart":
        if self.name == "placement.comparison":
            from mlsys_kit.experiments.papers import published

            return self._function("views")(table, published("nmt_placement"))
        return self._function("views")(table)

    def _function(self, package: str) -> Any:
        return getattr(importlib.import_module(f"mlsys_kit.{package}.{self.technique}"), self.experiment)


FIGURES = (
    Figure("controlflow", "executors", "loops in the graph against loops in Python"),
    Figure("controlflow", "dynamic_overhead", "a dynamic loop against an unrolled one"),
    Figure("controlflow", "swapping", "time for each iteration of a long LSTM, with and without swapping"),
    Figure("controlflow", "swap_timeline", "swapping overlapped with computing"),
    Figure("controlflow", "parallel_iterations", "throughput against the iterations in flight"),
    Figure("controlflow", "layer_per_device", "an 8-layer LSTM on 1 to 8 devices", gpus=2),
    Figure("controlflow", "rank_scaling", "an empty loop across ranks, with and without a barrier", gpus=0),
    Figure("placement", "comparison", "learned placements against experts, on four models", gpus=0),
    Figure("placement", "learning", "the policy's learning curve, beside its rivals'", gpus=0),
    Figure("placement", "measured_reward", "placements really run, and learning from the clock"),
    Figure("schedule", "space_growth", "the schedules left after each constraint", gpus=0),
    Figure("schedule", "predictions", "the model's predictions against the clock"),
    Figure("schedule", "progress", "the best kernel so far, for each kind of search"),
    Figure("schedule", "claims", "search time and kernel speed against a genetic search"),
    Figure("schedule", "roofline", "generated kernels against torch, under the device's roofs"),
    Figure("monitor", "three_views", "host timing, then kernel timing, then host idle"),
    Figure("monitor", "predictions", "the advice's promised savings against what the fixes gave"),
    Figure("monitor", "accuracy", "the monitor's times against torch.profiler's"),
    Figure("monitor", "overhead", "run times with and without monitoring"),
    Figure("monitor", "application", "molecular dynamics by kernel and rank", gpus=2),
    Figure("binopt", "five_layers", "specialised kernels over five convolution layers"),
    Figure("capstone", "waterfall", "all five techniques, one after another, on one program"),
)


def choose(names: Sequence[str]) -> list[Figure]:
    """A name is a figure's or a technique's. No names mean every figure."""
    known = [*dict.fromkeys(figure.technique for figure in FIGURES), *(figure.name for figure in FIGURES)]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"No figure or technique is called {unknown[0]!r}. There are: {', '.join(known)}")
    return [figure for figure in FIGURES if not names or {figure.name, figure.technique} & set(names)]
