"""The stereo program is right, and every step of the capstone keeps its answer."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from mlsys_kit.experiments import capstone
from mlsys_kit.hardware import cuda
from mlsys_kit.workloads import stereo
from mlsys_kit.workloads.stereo_clip import SHIFTS, Clip


@pytest.fixture(scope="module")
def first():
    return capstone.first_program(quick=True)


def test_it_finds_the_depths_that_the_scene_was_made_with():
    program = stereo.as_first_written(Clip(frames=1), "cpu")
    unsmoothed = program.with_stage(sweep=lambda costs: costs)
    right, rough = (((p() - program.clip.truth).abs() <= 1).float().mean() for p in (program, unsmoothed))
    assert right > 0.85 and right > rough + 0.1


@pytest.mark.parametrize("nvrtc", [True, False])
def test_the_kernel_counts_darker_pixels_from_its_source_and_from_its_shipped_ptx(nvrtc, monkeypatch):
    if not nvrtc:
        monkeypatch.setattr(cuda, "nvrtc_version", lambda: None)
    image = np.random.default_rng(0).integers(9, size=(17, 23)).astype(np.float32)
    around = np.pad(image, 2, "edge")
    expected = [[(around[y : y + 5, x : x + 5] < image[y, x]).sum() for x in range(23)] for y in range(17)]
    assert stereo.Rank(adaptive=False)(torch.from_numpy(image), 2).tolist() == expected


@pytest.mark.parametrize("sweep", [stereo.sweep, stereo.sweep_by_scan])
def test_a_sweep_is_the_textbooks_recurrence(sweep):
    costs = np.random.default_rng(0).integers(3000, size=(6, 2, SHIFTS)).astype(np.float32)
    apart = abs(np.arange(SHIFTS)[:, None] - np.arange(SHIFTS))
    penalty = np.select([apart == 0, apart == 1], [0, stereo.STEP_PENALTY], stereo.JUMP_PENALTY)
    expected = np.zeros_like(costs)
    for order in (range(6), reversed(range(6))):
        paths = np.zeros_like(costs[0])
        for i in order:
            paths = costs[i] + (paths[:, :, None] + penalty).min(1) - paths.min(1, keepdims=True)
            expected[i] += paths
    assert np.array_equal(sweep(torch.from_numpy(costs)), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_step_is_really_taken_and_keeps_the_answer_on_another_clip(device):
    start = program = capstone.first_program(quick=True, device=device)
    other = Clip(3, 48, 96, seed=1)
    expected = replace(start, frames=[other[i] for i in range(3)])()
    for step in capstone.STEPS.values():
        before, program = program, step(program)
        assert torch.equal(replace(program, frames=stereo.ReadAhead(other))(), expected)
    assert before.model.sweep.explain().path == ("native code" if device == "cpu" else "a CUDA graph")
    assert before.model.match.source
    assert "recompile" in set(before.model.rank.kernel.report()["method"])
    assert ".sweep.default(" in program.model.explain()


def test_a_step_that_changes_the_answer_gets_no_bar(first):
    with pytest.raises(AssertionError, match="'no sweep' changed the answer"):
        capstone.race({"first": first, "no sweep": first.with_stage(sweep=lambda costs: costs)})


@pytest.mark.parametrize("ahead", [False, True])
def test_every_stage_has_a_time_and_they_fit_in_the_run(first, ahead):
    profile = capstone.watch(capstone.read_ahead(first) if ahead else first)
    times_ms = capstone.stages(profile)["frame_ms"]
    assert (times_ms > 0).all() and times_ms.sum() * len(first.clip) <= 1e3 * profile.ranks["wall_s"].max()
