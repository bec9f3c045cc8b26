"""The swap, on a target whose clock and compiler the test controls, and then on the real one."""

import os
import subprocess
import sys
import threading
from collections import Counter

import pytest
import torch

from mlsys_kit import binopt
from mlsys_kit.binopt import dispatch
from mlsys_kit.binopt.targets import Cpu
from mlsys_kit.binopt.variants import Builder
from mlsys_kit.binopt.worker import WORKER

ADD = """.version 7.0
.target sm_75
.address_size 64
.visible .entry add(.param .u64 x, .param .u32 a, .param .u32 b) {
  .reg .b32 %r<4>; .reg .b64 %rd1;
  ld.param.u64 %rd1, [x]; ld.param.u32 %r1, [a]; ld.param.u32 %r2, [b];
  ld.global.u32 %r3, [%rd1]; add.s32 %r3, %r3, %r1; add.s32 %r3, %r3, %r2; st.global.u32 [%rd1], %r3;
}"""


@pytest.fixture
def costs(monkeypatch):
    """Real code runs, but takes the time that this dict gives for its method."""
    seconds = {"original": 4.0, "patch": 2.0, "recompile": 1.0}
    build = Builder.build

    def labelled(self, variant, method):
        build(self, variant, method)
        variant.run.method = method

    def timed(self, run, sizes, packed):
        run(sizes, packed)
        return lambda: seconds[getattr(run, "method", "original")]

    monkeypatch.setattr(Builder, "build", labelled)
    monkeypatch.setattr(Cpu, "timed", timed)
    yield seconds
    WORKER.wait()


def drive(launches, kernel=None, wait=True, device="cpu"):
    """Launch, and check that each launch added its own values exactly once."""
    kernel, x, total = (
        kernel or binopt.Kernel(ADD, "add"),
        torch.zeros(1, dtype=torch.int32, device=device),
        0,
    )
    for a, b in launches:
        kernel[1, 1](x, a, b)
        total += a + b
        assert x.item() == total
        if wait:
            kernel.wait()
    return kernel


def states(kernel):
    return list(map(tuple, kernel.report()[["method", "state"]].values[1:]))


def test_a_hot_kernel_is_patched_and_then_recompiled(costs):
    kernel = drive([(5, 6)] * 2)
    assert states(kernel) == []
    assert states(drive([(5, 6)] * 20, kernel)) == [("patch", "active")]
    assert states(drive([(5, 6)] * 78, kernel)) == [("patch", "replaced"), ("recompile", "active")]
    report = kernel.report()
    assert list(report["speedup"]) == [1, 2, 4] and report["launches"].sum() == 100
    assert report["values"][2].items() >= {"a": 5, "b": 6, "blockDim.x": 1}.items()
    assert set(kernel.opportunities().columns) >= {"line", "kind"}


def test_a_slower_variant_is_dropped(costs):
    costs.update(patch=5.0, recompile=3.99)
    kernel = drive([(5, 6)] * 100)
    assert states(kernel) == [("patch", "dropped"), ("recompile", "dropped")]
    assert list(kernel.report()["launches"]) == [86, 7, 7]


def test_a_value_that_changes_after_1000_launches_is_right_at_once(costs):
    kernel = drive([(5, 6)] * 1000 + [(5, 7), (5, 6), (-1, 6)])
    assert kernel.report()["launches"][2] > 900


def test_layers_that_share_a_kernel_each_get_a_variant(costs):
    kernel = drive([(a, a + 1) for a in range(5)] * 20)
    assert states(kernel) == [("patch", "active")] * 5
    assert list(kernel.report()["note"][1:]) == ["made the template", "", "", "", ""]


def test_a_value_that_never_settles_is_left_out(costs):
    report = drive([(step, 6) for step in range(100)]).report()
    (values,) = report.query("state == 'active' and method != 'original'")["values"]
    assert values["b"] == 6 and "a" not in values


def test_a_value_that_settles_late_is_found(costs):
    report = drive([(step, 6) for step in range(100)] + [(-5, 6)] * 70).report()
    assert report.query("state == 'active'")["values"].iloc[-1]["a"] == -5


def test_200_shapes_need_bounded_builds_and_no_launch_waits_for_one(costs, monkeypatch):
    built, release, build = Counter(), threading.Event(), Builder.build

    def slow(self, variant, method):
        built[threading.current_thread().name] += 1
        release.wait()
        build(self, variant, method)

    monkeypatch.setattr(Builder, "build", slow)
    try:
        kernel = drive([(a, 6) for a in range(200)] * 25, wait=False)
        assert built.keys() <= {"binopt"} and {state for _, state in states(kernel)} == {"building"}
    finally:
        release.set()
    kernel.wait()
    assert (
        built.total() <= dispatch.MAX_SITES + 1 and len(kernel.dispatcher("cpu").sites) <= dispatch.MAX_SITES
    )


def test_idle_variants_make_way(costs, monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_SITES", dispatch.KEPT_FOR_PARTIAL_GUARDS + 1)
    monkeypatch.setattr(dispatch, "IDLE_AFTER", 16)
    kernel = drive([(1, 2)] * 20 + [(3, 4)] * 40 + [(1, 2)])
    assert states(kernel) == [("patch", "evicted"), ("patch", "active")]


def test_a_failed_build_leaves_the_original_running(monkeypatch):
    kernel = drive([(5, 6)])
    monkeypatch.setattr(Cpu, "loader", lambda *_: 1 / 0)
    assert states(drive([(5, 6)] * 40, kernel)) == [("patch", "failed"), ("recompile", "failed")]
    assert kernel.report()["note"][1] == "division by zero"


def test_times_that_arrive_late_as_on_a_gpu_are_waited_for(costs):
    costs.update(patch=None)
    kernel = drive([(5, 6)] * 25)
    assert states(kernel) == [("patch", "on trial")]
    costs.update(patch=1.0)
    kernel.wait()
    assert states(kernel) == [("patch", "active")]


def test_the_baseline_never_adapts():
    assert states(drive([(5, 6)] * 50, binopt.Kernel(ADD, "add", adaptive=False))) == []


def test_threads_share_a_kernel_while_it_adapts(device):
    kernel, finished = binopt.Kernel(ADD, "add"), []
    launches = [(1, 2), (3, 4)] * 150
    threads = [
        threading.Thread(target=lambda: finished.append(drive(launches, kernel, False, device)))
        for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(finished) == 3
    drive(launches[:80], kernel, device=device)
    assert {state for _, state in states(kernel)} <= {"active", "replaced", "dropped"}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows a thread's priority")
def test_the_worker_has_low_priority_and_the_program_keeps_its_own():
    before, seen, done = os.nice(0), [], threading.Event()
    WORKER.submit(lambda: (seen.append(os.nice(0)), done.set()))
    assert done.wait(60) and seen[0] >= 10 and os.nice(0) == before


def test_a_program_can_end_in_mid_build():
    program = f"""import torch; from mlsys_kit import binopt
kernel, x = binopt.Kernel({ADD!r}, "add"), torch.zeros(1, dtype=torch.int32)
for a in list(range(50)) * 40: kernel[1, 1](x, a, 1)"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
