"""The space, the model's scores and the trials as DataFrames."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch

from mlsys_kit.hardware.descriptions import Device
from mlsys_kit.schedule import lowering, ranking
from mlsys_kit.schedule.bench import Trial
from mlsys_kit.schedule.nest import Nest
from mlsys_kit.schedule.op import Op
from mlsys_kit.schedule.space import Schedule

if TYPE_CHECKING:
    import pandas as pd


def rank(op: Op, *tensors: torch.Tensor, device: Device | str | None = None) -> pd.DataFrame:
    """Every schedule of each nest in the order that `tune` would try them, with the model's three terms."""
    posed = lowering.problem(op, *tensors, device=device)
    return _table(
        [_row(nest, s, posed.device) for nest in posed.nests for s in ranking.ranked(nest, posed.device)]
    )


def space_sizes(op: Op, *tensors: torch.Tensor, device: Device | str | None = None) -> pd.DataFrame:
    """How many schedules there are before and after each constraint."""
    posed, rows = lowering.problem(op, *tensors, device=device), []
    for nest in posed.nests:
        (_, before), *constraints = ranking.space(nest, posed.device).sizes.items()
        for constraint, after in constraints:
            rows.append(
                {"output": nest.output.tensor, "constraint": constraint, "before": before, "after": after}
            )
            before = after
    return _table(rows)


def candidates(program: lowering.Program, trials: Sequence[Sequence[Trial]]) -> pd.DataFrame:
    rows = []
    for step, tried in zip(program.steps, trials, strict=True):
        for trial in tried or [Trial(step.schedule, math.nan, math.nan, "not timed")]:
            measured = {
                "measured_s": trial.measured_s,
                "status": trial.status,
                "chosen": trial.schedule == step.schedule,
            }
            rows.append(_row(step.nest, trial.schedule, step.device) | measured)
    return _table(rows)


def _row(nest: Nest, schedule: Schedule, device: Device) -> dict[str, Any]:
    return {
        "output": nest.output.tensor,
        "schedule": schedule,
        **asdict(ranking.score(nest, schedule, device)),
    }


def _table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    import pandas as pd  # a third of a second, which only those who look at a table need pay

    return pd.DataFrame(rows)
