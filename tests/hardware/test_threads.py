import ctypes
import struct

import pytest
import torch

from mlsys_kit.hardware import llvm, threads

# Each call writes its end at its beginning, so the result shows how the items were shared out.
IR = """
define void @work(i64 %begin, i64 %end, ptr %context) {
  %ends = load ptr, ptr %context
  %slot = getelementptr i64, ptr %ends, i64 %begin
  store i64 %end, ptr %slot
  ret void
}
declare i32 @parallel_for(i64, i64, i64, ptr, ptr)
define void @native(ptr %context) {
  call i32 @parallel_for(i64 0, i64 6, i64 1, ptr @work, ptr %context)
  ret void
}
"""


@pytest.fixture
def library():
    before = torch.get_num_threads()
    yield llvm.load_object(llvm.compile_object(IR), ["work", "native"], threads.symbols())
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("thread_count", "item_count", "grain", "expected"),
    [
        (1, 6, 1, [6, 0, 0, 0, 0, 0]),
        (3, 6, 1, [2, 0, 4, 0, 6, 0]),
        (3, 6, 6, [6, 0, 0, 0, 0, 0]),
        (3, 0, 1, [0, 0, 0, 0, 0, 0]),
    ],
)
def test_items_are_shared_among_torchs_threads(library, thread_count, item_count, grain, expected):
    torch.set_num_threads(thread_count)
    ends = torch.zeros(6, dtype=torch.int64)
    threads.parallel_for(library["work"], item_count, struct.pack("P", ends.data_ptr()), grain)
    assert ends.tolist() == expected


def test_generated_code_can_start_threads(library):
    torch.set_num_threads(2)
    ends = torch.zeros(6, dtype=torch.int64)
    ctypes.CFUNCTYPE(None, ctypes.c_char_p)(library["native"])(struct.pack("P", ends.data_ptr()))
    assert ends.tolist() == [3, 0, 0, 6, 0, 0]
