import math
import re

import pandas as pd
import pytest

from mlsys_kit import binopt
from mlsys_kit.experiments import binopt as experiments
from mlsys_kit.hardware import cuda
from mlsys_kit.lab.binopt import explorers
from mlsys_kit.views import binopt as views


def test_source_stays_text():
    nothing = pd.DataFrame({"line": [1], "kind": ["division"]})
    assert "<script>" not in views.annotated("a / b; // <script>\n<script>", nothing).text


def test_the_ptx_shrinks_when_everything_is_determined():
    explorer = explorers.determined()
    original, recompiled = map(int, re.findall(r"(\d+) instructions,", explorer.picture.value))
    assert recompiled < original and " 0 div or rem" in explorer.picture.value


def test_the_holes_are_shown_without_nvidias_tools(monkeypatch):
    monkeypatch.setattr(cuda, "assembler_version", lambda: None)
    assert "multiplier(out_w)" in explorers.patched_bytes().picture.value


def test_the_swap_chart_has_room_for_an_original_that_ran_only_a_few_times():
    launches = [("original", 900.0)] * 3 + [("recompile", 100.0)] * 97
    table = pd.DataFrame(launches, columns=["method", "time_us"]).rename_axis("launch").reset_index()
    assert views.swap(table.assign(origin="simulated: by hand")).axes[0].get_ylim()[1] > 900


def test_break_even():
    times = pd.DataFrame(
        {"variant": ["patched", "recompiled"], "time_us": [30.0, 50.0], "speedup": [1.5, 0.9]}
    )
    ready = pd.DataFrame({"variant": ["patched", "recompiled"], "ready_ms": [0.1, 30.0], "origin": ""})
    assert list(experiments.break_even(times, ready)["launches"]) == [7, math.inf]


def test_the_experiment_notices_a_variant_that_is_wrong(monkeypatch):
    monkeypatch.setattr(binopt.SpecializedKernel, "_launch", lambda *_: None)
    with pytest.raises(AssertionError, match="patched variant of max_pool changed the result"):
        experiments.kernels("max_pool", ["lenet-conv2"], batch=1)
