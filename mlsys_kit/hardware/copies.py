"""Tensors on their way between workers. The sender never waits, and the receiver never reads too early."""

import functools
from typing import Any, NamedTuple

import torch


class Parcel(NamedTuple):
    value: Any
    memory: torch.device
    ready: torch.cuda.Event | None = None

    def open(self) -> Any:
        """The value, safe to use on this thread's current stream. The receiver calls this."""
        if self.ready is None:
            return self.value.to(self.memory) if isinstance(self.value, torch.Tensor) else self.value
        if self.memory.type == "cpu":
            self.ready.synchronize()
        else:
            stream = torch.cuda.current_stream(self.memory)
            stream.wait_event(self.ready)
            self.value.record_stream(stream)  # or the allocator could reuse it while this stream reads
        return self.value


def ship(value: Any, memory: torch.device) -> Parcel:
    """Start moving a value that this thread's current stream computes. The sender calls this.

    Core groups share their memory, as do the streams of one GPU, so between those nothing is copied.
    """
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return Parcel(value, memory)
    computed = torch.cuda.current_stream(value.device).record_event()
    if value.device == memory:
        return Parcel(value, memory, computed)
    outgoing = copy_stream(value.device, memory)
    outgoing.wait_event(computed)
    value.record_stream(outgoing)
    # Torch copies on the source's current stream, and holds up the target's until the copy is done.
    incoming = copy_stream(memory, value.device) if memory.type == "cuda" else None
    with torch.cuda.stream(incoming), torch.cuda.stream(outgoing):
        return Parcel(value.to(memory, non_blocking=True), memory, outgoing.record_event())


@functools.cache
def copy_stream(gpu: torch.device, other: torch.device) -> torch.cuda.Stream:
    """The stream of `gpu` that serves its link with `other`, so that copies overlap its kernels."""
    return torch.cuda.Stream(gpu)
