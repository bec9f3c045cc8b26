"""Planted faults, and lab 4's experiments and exercises."""

import dataclasses

import pytest

from mlsys_kit.experiments import monitor as experiments
from mlsys_kit.workloads.faults import FAULTS, Loop, RealGpu, SimulatedGpu

REGIONS = {"missed overlap": "log", "pageable copies": "prepare", "tiny kernels": "log", "slow input": ""}
each_gpu = pytest.mark.parametrize("gpu", [SimulatedGpu, pytest.param(RealGpu, marks=pytest.mark.gpu)])


@each_gpu
@pytest.mark.parametrize("severity", [1, 1.5, 3])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_comes_first_and_its_fix_saves_what_was_predicted(gpu, fault, severity):
    loop = Loop(fault, severity=severity)
    before, after = gpu().profile(loop), gpu().profile(dataclasses.replace(loop, fixed=True))
    first = before.advice().iloc[0]
    assert (first.fault, first.region) == (fault, REGIONS[fault])
    assert first.saving_s == pytest.approx(before.ranks.wall_s[0] - after.ranks.wall_s[0], rel=0.2)
    assert fault not in after.advice().fault.tolist()


@each_gpu
@pytest.mark.parametrize("prepare_ms", [0, 2, 30])
def test_a_clean_run_gets_no_advice_whether_the_gpu_or_the_host_sets_the_pace(gpu, prepare_ms):
    assert gpu().profile(Loop(prepare_ms=prepare_ms)).advice().empty


def test_host_idle_takes_the_kernels_time_out_of_the_copy():
    times_ms = experiments.three_views().set_index(["view", "name"]).time_ms
    kernels_ms = times_ms["and kernel timing", "kernels"]
    assert times_ms["host timing", "copy calls"] > 0.9 * kernels_ms
    assert times_ms["and host idle", "host idle"] == pytest.approx(kernels_ms, rel=0.1)
    assert times_ms["and host idle", "copy calls"] < 0.3 * kernels_ms
