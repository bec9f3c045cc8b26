"""Allocate what a kernel writes.

Fresh memory faults once for every page written, which can take several times as long as the kernel. So on
the CPU a large tensor asks Linux for huge pages, and its memory is used again once nothing refers to it.
"""

import collections
import contextlib
import ctypes
import functools
import mmap
import weakref
from collections.abc import Callable

import torch

from mlsys_kit.schedule.nest import Layout

HUGE_PAGE_BYTES = 2**21
MAX_SPARES, MAX_SPARE_BYTES = 4, 2**27

_spares: collections.deque[torch.Tensor] = collections.deque(maxlen=MAX_SPARES)


def allocator(layout: Layout, device: torch.device | str) -> Callable[[], torch.Tensor]:
    if str(device) == "cpu" and layout.size_bytes >= 2 * HUGE_PAGE_BYTES:
        return functools.partial(_lent if layout.size_bytes <= MAX_SPARE_BYTES else _in_huge_pages, layout)
    sizes = layout.shape or [()]  # torch reads them sooner one by one than as a tuple
    return functools.partial(torch.empty, *sizes, dtype=layout.dtype, device=device)


def allocate(layout: Layout, device: torch.device | str) -> torch.Tensor:
    return allocator(layout, device)()


def _lent(layout: Layout) -> torch.Tensor:
    """The result's storage holds the only reference to the array, which thus outlives every view."""
    owner = _spare(layout)
    array = owner.numpy()
    weakref.finalize(array, _spares.append, owner)
    return torch.from_numpy(array)


def _spare(layout: Layout) -> torch.Tensor:
    with contextlib.suppress(IndexError):  # another thread took the last one
        for _ in range(len(_spares)):
            spare = _spares.popleft()
            if spare.shape == layout.shape and spare.dtype == layout.dtype:
                return spare
            _spares.append(spare)
    return _in_huge_pages(layout)


def _in_huge_pages(layout: Layout) -> torch.Tensor:
    tensor = torch.empty(layout.shape, dtype=layout.dtype, device="cpu")
    if advice := getattr(mmap, "MADV_HUGEPAGE", None):
        before = -tensor.data_ptr() % HUGE_PAGE_BYTES
        length = (tensor.nbytes - before) // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(tensor.data_ptr() + before), ctypes.c_size_t(length), advice
        )
    return tensor
