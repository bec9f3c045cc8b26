import tempfile
import threading
import weakref

import pytest
import torch

from mlsys_kit import controlflow as cf
from mlsys_kit.controlflow import swap
from tests.controlflow.support import assert_same, gradients

ENTRY_BYTES = 1000 * 4


def program(x, table, trips):
    return cf.while_loop(lambda i, x: i < trips, lambda i, x: (i + 1, torch.sin(x) + table[i]), (0, x))[1]


@pytest.fixture
def files(monkeypatch):
    opened, real = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **named: opened.append(real(**named)) or opened[-1])
    return opened


@pytest.fixture
def arguments():
    return torch.randn(1000, requires_grad=True), torch.randn(200), torch.tensor(200)


@pytest.mark.parametrize("executor", ["compiled", "dataflow", "buffers"])
def test_gradients_are_equal_and_only_the_excess_leaves(executor, arguments, request):
    if executor == "buffers":
        request.getfixturevalue("on_buffers")
    x, kind = arguments[0], executor.replace("buffers", "compiled")
    function = cf.function(program, executor=kind, swap_memory=40 * ENTRY_BYTES)
    assert_same(function, program, arguments, [x], rtol=0, atol=0)
    moved = function.explain()
    assert (
        160 * ENTRY_BYTES <= moved.bytes_swapped < 190 * ENTRY_BYTES and f"{moved.bytes_swapped:,}" in moved
    )
    assert sum(t.size_bytes for t in moved.transfers if t.direction == "in") == moved.bytes_swapped

    result = function(*arguments)
    first = torch.autograd.grad(result.sum(), x, retain_graph=True)
    assert torch.equal(gradients(result, [x])[0], first[0])
    function(*arguments[:2], torch.tensor(5))
    assert function.explain().bytes_swapped == 0


def test_live_tensors_stay_within_the_budget():
    alive, most = weakref.WeakValueDictionary(), 0

    def watch(tensor):
        nonlocal most
        alive[id(tensor)] = tensor.untyped_storage()
        most = max(most, len(set(map(id, alive.values()))))
        return tensor

    tape, stack = swap.Swap(80 * ENTRY_BYTES).new_tape(), None
    for k in range(1000):
        stack = tape.push(stack, k, watch(torch.full((1000,), float(k))))
    del tape
    for k in reversed(range(1000)):
        stack, number, tensor = swap.pop(stack)
        assert number == k == watch(tensor)[-1]
    assert 40 < most <= 80


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.complex64, torch.int16])
def test_odd_tensors_come_back_as_they_were(dtype):
    x = torch.randn(3, 4, 5).mul(3).to(dtype)
    tensors = [x, x.mT, x[1:, ::2], x[0, 0, 0], x[:0], x[:1].expand(2, 4, 5), x.conj(), x[:, :1, :1]]
    tape = swap.Swap(0).new_tape()
    _, *back = swap.pop(tape.push(None, *tensors))
    assert all(map(torch.equal, back, tensors)) and back[1].stride() == x.mT.stride()
    assert not any(a is b for a, b in zip(back, tensors, strict=True))


@pytest.mark.parametrize("executor", ["compiled", "dataflow"])
def test_file_goes_after_backward_and_after_an_error(executor, arguments, files):
    function = cf.function(program, executor=executor, swap_memory=10 * ENTRY_BYTES)
    loss = function(*arguments).sum()
    assert [file.closed for file in files] == [False]
    loss.backward()
    with pytest.raises(IndexError) as kept:
        function(*arguments[:2], torch.tensor(201))
    for thread in threading.enumerate():
        if thread.name.startswith("swap"):  # it may be finishing a page
            thread.join(5)
    assert [file.closed for file in files] == [True, True] and kept.traceback


def test_full_disk_is_an_error_and_never_a_wrong_gradient(arguments, monkeypatch):
    def no_room(**_):
        raise OSError("No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", no_room)
    with pytest.raises(OSError, match="No space"):
        cf.function(program, swap_memory=ENTRY_BYTES)(*arguments).sum().backward()


@pytest.mark.parametrize("budget", [-1, 1.5, "1GB"])
def test_bad_budget(budget):
    with pytest.raises(ValueError, match="swap_memory"):
        cf.function(swap_memory=budget)
