"""Run a native function over a range of work items, on the threads of torch's own pool.

The function is `void work(int64 begin, int64 end, void *context)`, or in LLVM IR:

    define void @work(i64 %begin, i64 %end, ptr %context) { ... }

    library = llvm.load_object(llvm.compile_object(ir), ["work"])
    context = struct.pack("PPq", x.data_ptr(), y.data_ptr(), n)
    threads.parallel_for(library["work"], item_count, context)

The items are cut into at most `torch.get_num_threads()` contiguous ranges of equal length, and `work` is
called once for each, so memory that it takes from its stack is private to a thread. A pool of our own would
spin against torch's between a torch op and one of our kernels; torch lends its pool through its stable C
interface, which is the same on every platform.
"""

import ctypes
import functools
import sys
from pathlib import Path
from typing import Any

import torch


@functools.cache
def _torch_parallel_for() -> Any:
    name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
    function = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name)).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return function


def parallel_for(work: int, item_count: int, context: Any, grain: int = 1) -> None:
    """Call the function at address `work` on items 0 to `item_count`, and return when all are done.

    `context` is bytes (which `work` must only read), a ctypes object or an address. A thread is given at
    least `grain` items, so `grain >= item_count` runs on the calling thread alone. The GIL is released.
    """
    if _torch_parallel_for()(0, item_count, grain, work, context):
        raise RuntimeError("torch's thread pool could not run the work")


def symbols() -> dict[str, int]:
    """For `llvm.load_object`, so that generated code can start threads without coming back to Python:

    declare i32 @parallel_for(i64 %begin, i64 %end, i64 %grain, ptr %work, ptr %context)
    """
    return {"parallel_for": ctypes.cast(_torch_parallel_for(), ctypes.c_void_p).value or 0}
