"""Allocate what a kernel writes."""

import ctypes
import functools
import mmap
from collections.abc import Callable

import torch

from mlsys_kit.schedule.nest import Layout

HUGE_PAGE_BYTES = 2**21


def allocator(layout: Layout, device: torch.device | str) -> Callable[[], torch.Tensor]:
    """A large tensor asks Linux for huge pages, as NumPy's arrays do.

    Fresh memory faults once for every 4 KiB written, which can take several times as long as the kernel.
    """
    sizes = layout.shape or [()]  # torch reads them sooner one by one than as a tuple
    empty = functools.partial(torch.empty, *sizes, dtype=layout.dtype, device=device)
    advice = getattr(mmap, "MADV_HUGEPAGE", None)
    if advice is None or str(device) != "cpu" or layout.size_bytes < 2 * HUGE_PAGE_BYTES:
        return empty
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

    def advised() -> torch.Tensor:
        tensor = empty()
        before = -tensor.data_ptr() % HUGE_PAGE_BYTES
        madvise(
            tensor.data_ptr() + before, (tensor.nbytes - before) // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES, advice
        )
        return tensor

    return advised


def allocate(layout: Layout, device: torch.device | str) -> torch.Tensor:
    return allocator(layout, device)()
