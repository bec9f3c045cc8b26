"""The thin layer over CUPTI's activity API: switch records on and off, and get the buffers that it fills.

CUPTI asks for buffers from inside CUDA calls, while it holds locks. A callback in Python would wait there for
the interpreter's lock, whose holder may be waiting for CUPTI's. So the callbacks are a few instructions
that pass addresses through two pipes: one of empty buffers and one of full ones. When no buffer is empty,
CUPTI drops records and counts them, and memory stays fixed.
"""

import contextlib
import ctypes
import functools
import os
import struct
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

BUFFERS, BUFFER_BYTES = 128, 1 << 19
LONGEST_READ_BYTES = 128  # of one record
SMALLEST_RECORD_BYTES = 8

_CALLBACKS = """
declare i64 @read(i32, ptr, i64)
declare i64 @write(i32, ptr, i64)
declare i32 @clock_gettime(i32, ptr)

define void @request(ptr %buffer, ptr %size, ptr %most_records) {{
  store ptr null, ptr %buffer
  %got = call i64 @read(i32 {empty}, ptr %buffer, i64 8)
  %have = icmp eq i64 %got, 8
  %bytes = select i1 %have, i64 {buffer_bytes}, i64 0
  store i64 %bytes, ptr %size
  store i64 0, ptr %most_records
  ret void
}}

define void @complete(ptr %context, i32 %stream, ptr %buffer, i64 %size, i64 %valid) {{
  %message = alloca [2 x i64]
  %second = getelementptr i64, ptr %message, i64 1
  store ptr %buffer, ptr %message
  store i64 %valid, ptr %second
  call i64 @write(i32 {full}, ptr %message, i64 16)
  ret void
}}

; CLOCK_REALTIME, CUPTI's default. After torch.profiler has run, CUPTI counts processor cycles instead.
define i64 @clock() {{
  %time = alloca [2 x i64]
  %second = getelementptr i64, ptr %time, i64 1
  call i32 @clock_gettime(i32 0, ptr %time)
  %s = load i64, ptr %time
  %ns = load i64, ptr %second
  %whole = mul i64 %s, 1000000000
  %sum = add i64 %whole, %ns
  ret i64 %sum
}}

; Lists a buffer's records. CUPTI's own iterator does the stepping, so that no record's size is assumed.
define i64 @walk(ptr %next_record, ptr %buffer, i64 %valid, ptr %out) {{
start:
  %cursor = alloca ptr
  store ptr null, ptr %cursor
  br label %step
step:
  %count = phi i64 [0, %start], [%more, %keep]
  %status = call i32 %next_record(ptr %buffer, i64 %valid, ptr %cursor)
  %found = icmp eq i32 %status, 0
  br i1 %found, label %keep, label %done
keep:
  %record = load ptr, ptr %cursor
  %slot = getelementptr ptr, ptr %out, i64 %count
  store ptr %record, ptr %slot
  %more = add i64 %count, 1
  br label %step
done:
  ret i64 %count
}}
"""


class Unavailable(RuntimeError):
    """There is a GPU, but it cannot be watched. The message says why."""


@functools.cache
def has_driver() -> bool:
    """Loading the driver does not start CUDA."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def find_library() -> Any:
    """The CUPTI that comes with torch's CUDA wheels, or the toolkit's."""
    if sys.platform != "linux":
        raise Unavailable("CUPTI is read on Linux only")
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib("cupti").abs_path)
    except (ImportError, OSError, RuntimeError, ValueError):
        raise Unavailable("CUPTI was not found; it comes with torch's CUDA build") from None


@functools.cache
def shared() -> "Cupti":
    """CUPTI never forgets a callback, so ours and their buffers last as long as the process."""
    return Cupti(find_library())


class Cupti:
    def __init__(self, library: Any) -> None:
        from mlsys_kit.hardware import llvm

        self.library = library
        self._call("cuptiGetVersion", ctypes.byref(version := ctypes.c_uint32()))
        self.version = version.value
        self._pool = np.empty(BUFFERS * BUFFER_BYTES + LONGEST_READ_BYTES, np.uint8)
        (empty, self._empty), (self._full, full) = (os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC) for _ in range(2))
        os.write(self._empty, (self._pool.ctypes.data + BUFFER_BYTES * np.arange(BUFFERS)).tobytes())
        code = llvm.compile_object(_CALLBACKS.format(empty=empty, full=full, buffer_bytes=BUFFER_BYTES))
        self._code = llvm.load_object(code, ["request", "complete", "clock", "walk"])
        self._walk = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4)(self._code["walk"])

    def start(self) -> None:
        request, complete, clock = (
            ctypes.c_void_p(self._code[name]) for name in ("request", "complete", "clock")
        )
        self._call("cuptiActivityRegisterCallbacks", request, complete)
        self._call("cuptiActivityRegisterTimestampCallback", clock)
        for _stale in self.records():
            pass

    def enable(self, kind: int) -> None:
        self._call("cuptiActivityEnable", kind)

    def disable(self, kind: int) -> None:
        self.library.cuptiActivityDisable(kind)

    def flush(self, unfinished_too: bool) -> None:
        self.library.cuptiActivityFlushAll(int(unfinished_too))

    def dropped(self) -> int:
        """Since the last time of asking."""
        count = ctypes.c_size_t()
        self.library.cuptiActivityGetNumDroppedRecords(None, 0, ctypes.byref(count))
        return count.value

    def call_name(self, domain: int, number: int) -> str:
        name = ctypes.c_char_p()
        self.library.cuptiGetCallbackName(domain, number, ctypes.byref(name))
        return name.value.decode() if name.value else f"CUDA call {number}"

    def records(self) -> Iterator[np.ndarray]:
        """For each full buffer, the first bytes of each record: uint8 [records, LONGEST_READ_BYTES]."""
        messages = b""
        with contextlib.suppress(BlockingIOError):
            messages = os.read(self._full, 16 * 4096)
        next_record = ctypes.cast(self.library.cuptiActivityGetNextRecord, ctypes.c_void_p)
        starts = np.lib.stride_tricks.sliding_window_view(self._pool, LONGEST_READ_BYTES)
        for address, valid_bytes in struct.iter_unpack("qq", messages):
            if address:
                found = np.empty(valid_bytes // SMALLEST_RECORD_BYTES + 1, np.int64)
                count = self._walk(next_record, address, valid_bytes, found.ctypes.data)
                records = starts[found[:count] - self._pool.ctypes.data]
                os.write(self._empty, struct.pack("q", address))
                yield records

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self.library, function)(*arguments):
            text = ctypes.c_char_p()
            self.library.cuptiGetResultString(status, ctypes.byref(text))
            raise Unavailable(f"{function} gave {text.value.decode() if text.value else status}")
