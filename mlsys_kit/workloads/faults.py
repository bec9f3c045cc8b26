"""One training loop in which a fault can be planted, and fixed. It runs on a GPU, or on a model of one."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import DataLoader

from mlsys_kit import monitor
from mlsys_kit.hardware import origin, timing
from mlsys_kit.monitor.events import EVENT, FIRST_BATCH, NONE, Kind, Names
from mlsys_kit.monitor.log import RankLog
from mlsys_kit.monitor.sweep import Sweep

FAULTS = ("missed overlap", "pageable copies", "tiny kernels", "slow input")


@dataclass(frozen=True)
class Loop:
    """`fault` is one of FAULTS or "clean", and `severity` scales it."""

    fault: str = "clean"
    fixed: bool = False
    severity: float = 1.0
    steps: int = 12
    compute_ms: float = 9.0
    prepare_ms: float = 2.0

    def __call__(self, gpu: Gpu) -> None:
        if self.fault not in ("clean", *FAULTS):
            raise ValueError(f"There is no fault {self.fault!r}. There are: {', '.join(FAULTS)}")
        read_ms = 16 * self.severity if self.fault == "slow input" else 0
        for _ in gpu.batches(self.steps, read_ms, in_workers=self.fixed):
            with gpu.region("prepare"):
                gpu.host_work(self.prepare_ms)
                if self.fault == "pageable copies":
                    gpu.upload(int(self.severity * (40 << 20)), prefetched=self.fixed)
            with gpu.region("train"):
                for name in ("forward", "backward", "update"):
                    gpu.compute(name, self.compute_ms / 3)
            with gpu.region("log"):
                if self.fault == "tiny kernels":
                    gpu.increment(1 if self.fixed else int(1000 * self.severity))
                if self.fault == "missed overlap":
                    if not self.fixed:
                        gpu.download(4)
                    gpu.host_work(4 * self.severity)
        gpu.synchronize()


def round_trip(gpu: Gpu) -> None:
    """The smallest example: copy an array up, run one long kernel on it, and copy it back."""
    gpu.upload(8 << 20, prefetched=False)
    gpu.compute("square", 40.0)
    gpu.download(8 << 20)


class SimulatedGpu:
    """A host clock, and for each stream the time when it is next free. The constants are round guesses."""

    LAUNCH_NS, BETWEEN_KERNELS_NS, TINY_NS = 6_000, 1_000, 2_000
    PAGEABLE_BYTES_PER_NS, PINNED_BYTES_PER_NS = 10, 25
    MAIN, SIDE = 7, 13

    def __init__(self) -> None:
        self.now_ns, self.free_ns = 1, {self.MAIN: 0, self.SIDE: 0}
        self.names, self.path = Names(1000), 0
        self.events: list[tuple[int, ...]] = []

    def profile(self, program: Callable[[Gpu], None]) -> monitor.Profile:
        program(self)
        sweep = Sweep(self.names, rows=1000, timeline=len(self.events) * 2)
        sweep.add(np.array(self.events, EVENT))
        label = origin.simulated("one host thread and two streams")
        return monitor.Profile([RankLog.of(sweep, self.now_ns - 1, origin=label)])

    @contextlib.contextmanager
    def region(self, name: str) -> Iterator[None]:
        start_ns, outer = self.now_ns, self.path
        self.path = own = self.names.path(outer, name)
        yield
        self.path = outer
        self._emit(Kind.REGION, name, start_ns, self.now_ns, link=own)

    def batches(self, count: int, read_ms: float, in_workers: bool) -> Iterator[None]:
        for step in range(count):
            wait_ns = 50_000 + int(read_ms * 1e6) * (step == 0 or not in_workers)
            self._call(Kind.INPUT, "DataLoader" if step else FIRST_BATCH, self.now_ns + wait_ns)
            yield

    def host_work(self, time_ms: float) -> None:
        self.now_ns += int(time_ms * 1e6)

    def compute(self, name: str, time_ms: float) -> None:
        self._queue(Kind.KERNEL, name, int(time_ms * 1e6), self.MAIN)
        self._call(Kind.API, "cudaLaunchKernel", self.now_ns + self.LAUNCH_NS)

    def increment(self, times: int) -> None:
        for _ in range(times):
            self.compute("add_one", self.TINY_NS / 1e6)

    def upload(self, size_bytes: int, prefetched: bool) -> None:
        if not prefetched:
            self._blocking_copy("Memcpy HtoD (Pageable -> Device)", size_bytes)
            return
        name, time_ns = "Memcpy HtoD (Pinned -> Device)", size_bytes // self.PINNED_BYTES_PER_NS
        end_ns = self._queue(Kind.COPY, name, time_ns, self.SIDE, size_bytes)
        self._call(Kind.API, "cudaMemcpyAsync", self.now_ns + self.LAUNCH_NS)
        self.free_ns[self.MAIN] = max(self.free_ns[self.MAIN], end_ns)

    def download(self, size_bytes: int) -> None:
        self._blocking_copy("Memcpy DtoH (Device -> Pageable)", size_bytes)

    def synchronize(self) -> None:
        self._call(Kind.SYNC, "cudaDeviceSynchronize", max(self.now_ns, *self.free_ns.values()))

    def _blocking_copy(self, name: str, size_bytes: int) -> None:
        time_ns = self.TINY_NS + size_bytes // self.PAGEABLE_BYTES_PER_NS
        self._call(Kind.API, "cudaMemcpy", self._queue(Kind.COPY, name, time_ns, self.MAIN, size_bytes))

    def _queue(self, kind: Kind, name: str, time_ns: int, stream: int, size_bytes: int = 0) -> int:
        """Work starts once it is launched and its stream is free. The next event is its launch."""
        start_ns = max(self.now_ns + self.LAUNCH_NS, self.free_ns[stream] + self.BETWEEN_KERNELS_NS)
        self.free_ns[stream] = start_ns + time_ns
        self._emit(kind, name, start_ns, start_ns + time_ns, len(self.events) + 1, stream, size_bytes)
        return self.free_ns[stream]

    def _call(self, kind: Kind, name: str, end_ns: int) -> None:
        self._emit(kind, name, self.now_ns, end_ns, link=len(self.events))
        self.now_ns = end_ns

    def _emit(
        self,
        kind: Kind,
        name: str,
        start_ns: int,
        end_ns: int,
        link: int,
        stream: int = NONE,
        size_bytes: int = 0,
    ) -> None:
        place = 0, (NONE if stream == NONE else 0), stream, NONE  # thread, device, stream, partner
        self.events.append((kind, self.names[name], self.path, 0, *place, size_bytes, link, start_ns, end_ns))


class RealGpu:
    """The same steps in torch. Compute is matrix products, as many as fill the time asked for."""

    region = staticmethod(monitor.region)

    def __init__(self) -> None:
        self.matrix, self.counter = torch.randn(2048, 2048, device="cuda"), torch.zeros(1, device="cuda")
        self.product_ms = timing.measure(lambda: self.matrix @ self.matrix, "cuda").median_s * 1e3
        self.pageable = torch.ones(128 << 20, dtype=torch.uint8)
        self.pinned, self.resident = self.pageable.pin_memory(), self.pageable.cuda()
        self.side = torch.cuda.Stream()

    def profile(self, program: Callable[[Gpu], None]) -> monitor.Profile:
        program(self)  # the first launch of a kernel loads it
        with monitor.Monitor(timeline=True) as run:
            program(self)
        return run.profile

    def batches(self, count: int, read_ms: float, in_workers: bool) -> Iterator[None]:
        # A spawned worker must unpickle its reader, so that is no closure: each item is the time to sleep.
        reads_s, workers = [read_ms / 1e3] * count, 4 if in_workers and read_ms else 0
        return iter(DataLoader(reads_s, None, collate_fn=time.sleep, num_workers=workers))  # type: ignore[arg-type]

    def host_work(self, time_ms: float) -> None:
        time.sleep(time_ms / 1e3)

    def compute(self, _name: str, time_ms: float) -> None:
        for _ in range(max(round(time_ms / self.product_ms), 1)):
            torch.mm(self.matrix, self.matrix)

    def increment(self, times: int) -> None:
        for _ in range(times):
            self.counter.add_(1)

    def upload(self, size_bytes: int, prefetched: bool) -> None:
        with torch.cuda.stream(self.side if prefetched else None):
            source = self.pinned if prefetched else self.pageable
            self.resident[:size_bytes].copy_(source[:size_bytes], non_blocking=prefetched)
        torch.cuda.current_stream().wait_stream(self.side)

    def download(self, size_bytes: int) -> None:
        self.resident[:size_bytes].cpu()

    def synchronize(self) -> None:
        torch.cuda.synchronize()


Gpu = SimulatedGpu | RealGpu
