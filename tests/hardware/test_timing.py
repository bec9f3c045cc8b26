"""On a clock that only the timed calls move, so nothing here depends on the machine's speed."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from mlsys_kit.hardware import timing


@pytest.fixture
def clock(monkeypatch):
    def call(name, *seconds):
        """Takes each of `seconds` in turn, and then the last for ever."""
        times = itertools.chain(seconds, itertools.repeat(seconds[-1]))
        return lambda: (clock.calls.append(name), setattr(clock, "now_s", clock.now_s + next(times)))

    clock = SimpleNamespace(now_s=0.0, calls=[], call=call, perf_counter=lambda: clock.now_s)
    monkeypatch.setattr(timing, "time", clock)
    return clock


def test_neither_the_warm_up_nor_one_interrupted_sample_counts(clock):
    found = timing.measure(clock.call("a", 500, 1, 2, 99, 4, 3), repeats=5)
    assert (found.samples_s, found.median_s, found.spread_s) == ((1, 2, 99, 4, 3), 3, 2)


def test_rivals_take_turns_and_quick_calls_fill_a_sample(clock):
    found = timing.compare({"a": clock.call("a", 4), "b": clock.call("b", 1)}, repeats=2, sample_s=3)
    assert "".join(clock.calls) == "ab" + "abbb" * 2
    assert (found["a"].median_s, found["b"].median_s) == (4, 1)


def test_a_call_too_quick_for_the_clock_still_ends(clock):
    assert timing.measure(clock.call("a", 0), repeats=1).median_s == 0
    assert len(clock.calls) == 1 + timing.MAX_CALLS_PER_SAMPLE


def test_one_sample_with_no_warm_up_is_one_call(clock):
    found = timing.measure(clock.call("a", 1), warmup=0, repeats=1, sample_s=10)
    assert (clock.calls, found.median_s, found.spread_s) == (["a"], 1, 0)
    with pytest.raises(ValueError, match="at least 1"):
        timing.measure(print, repeats=0)


@pytest.mark.gpu
def test_a_gpu_sample_waits_for_the_work():
    x = torch.ones(4096, 4096, device="cuda")
    assert timing.measure(lambda: x @ x, "cuda", repeats=2).median_s > 0
    assert torch.cuda.current_stream().query()
