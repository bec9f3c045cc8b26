"""The one timing routine: warm up, repeat, and report the median with its spread."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch

Name = TypeVar("Name")
Call = Callable[[], object]

MAX_CALLS_PER_SAMPLE = 10_000
MAX_QUEUED_CALLS, HOLD_CYCLES_PER_CALL = 10, 200_000  # about 100 us, which is enough to launch a few kernels


@dataclass(frozen=True)
class Timing:
    """Seconds per call, once for each sample."""

    samples_s: tuple[float, ...]

    @property
    def median_s(self) -> float:
        return statistics.median(self.samples_s)

    @property
    def spread_s(self) -> float:
        """The interquartile range, which one interrupted sample does not move."""
        if len(self.samples_s) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.samples_s, method="inclusive")
        return high - low


def measure(
    call: Call,
    device: torch.device | str = "cpu",
    *,
    warmup: int = 1,
    repeats: int = 7,
    sample_s: float = 2e-3,
    queued: bool = False,
) -> Timing:
    """Time one call; see `compare`."""
    return compare({"": call}, device, warmup=warmup, repeats=repeats, sample_s=sample_s, queued=queued)[""]


def compare(
    calls: Mapping[Name, Call],
    device: torch.device | str = "cpu",
    *,
    warmup: int = 1,
    repeats: int = 7,
    sample_s: float = 2e-3,
    queued: bool = False,
) -> dict[Name, Timing]:
    """Time rivals in turns, so that a change in the machine's load falls on all of them alike.

    After `warmup` calls, each sample holds as many calls as fill `sample_s`, judged by the call before it.
    A short kernel takes less time than its launch. To time the kernel alone, `queued` holds a GPU back until
    the sample's launches are all in its queue.
    """
    if repeats < 1:
        raise ValueError(f"repeats must be at least 1, not {repeats}")
    device = torch.device(device)
    latest_s = dict.fromkeys(calls, float("inf"))
    for _ in range(warmup):
        latest_s = {name: _sample_s(call, 1, device, queued) for name, call in calls.items()}
    samples: dict[Name, list[float]] = {name: [] for name in calls}
    for _ in range(repeats):
        for name, call in calls.items():
            count = min(max(int(sample_s / max(latest_s[name], 1e-9)), 1), MAX_CALLS_PER_SAMPLE)
            latest_s[name] = _sample_s(call, count, device, queued)
            samples[name].append(latest_s[name])
    return {name: Timing(tuple(times)) for name, times in samples.items()}


def _sample_s(call: Call, count: int, device: torch.device, queued: bool) -> float:
    if device.type != "cuda":
        start_s = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - start_s) / count
    # The host's clock would see only the launches. Events see the work, and the gaps the host leaves in it.
    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        if queued:
            count = min(count, MAX_QUEUED_CALLS)
            torch.cuda._sleep(count * HOLD_CYCLES_PER_CALL)
        start.record()
        for _ in range(count):
            call()
        end.record()
        end.synchronize()
    return start.elapsed_time(end) / 1e3 / count
