import threading

import pytest
import torch

from mlsys_kit.hardware import workers as module
from mlsys_kit.hardware.copies import ship
from mlsys_kit.hardware.workers import Worker, address, release_cores, run_together, workers


def test_names():
    assert address("cpu") == address("cpu:0") != address("cpu:1")
    assert address("gpu:1/stream:2") == address("cuda:1/stream:2") == (torch.device("cuda:1"), 2)
    for name in ("tpu:0", "cpu:-1", "cpu:0/stream:1", 0):
        with pytest.raises(ValueError, match=f"Unknown device {name!r}"):
            address(name)
    with pytest.raises(ValueError, match="no 'gpu:99'"):
        workers(["gpu:99"])


def test_groups_share_the_cores_and_leave_other_threads_alone(monkeypatch):
    monkeypatch.setattr(module, "core_count", lambda: 7)
    before, later = torch.get_num_threads(), []
    pair = workers(["cpu:0", "cpu:1"])
    assert [worker.submit(torch.get_num_threads).result() for worker in pair.values()] == [3, 3]
    assert workers(["cpu:1", "cpu:0"]) == pair
    thread = threading.Thread(target=lambda: later.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert later == [before] == [torch.get_num_threads()]


def test_tasks_run_at_once_in_the_callers_mode():
    meeting = threading.Barrier(2, timeout=30)

    def task():
        meeting.wait()
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    tasks = dict.fromkeys(workers(["cpu:0", "cpu:1"]).values(), task)
    with torch.inference_mode():
        assert run_together(tasks) == [(False, True)] * 2
    with torch.no_grad():
        assert run_together(tasks) == [(False, False)] * 2
    assert run_together(tasks) == [(True, False)] * 2


def test_a_failure_releases_the_others_and_is_the_error_raised():
    never = threading.Barrier(2, timeout=30)
    first, second = workers(["cpu:0", "cpu:1"]).values()
    with pytest.raises(ZeroDivisionError):
        run_together({first: never.wait, second: lambda: 1 / 0}, cancel=never.abort)


def test_core_groups_copy_nothing():
    x = torch.ones(3)
    assert ship(x, torch.device("cpu")).open() is x


@pytest.mark.gpu
def test_a_large_copy_from_a_busy_gpu_is_complete_before_the_cpu_reads_it():
    gpu, cpu = workers(["gpu:0", "cpu:0"]).values()

    def produce():
        x = torch.zeros(1 << 26, device=gpu.memory)
        for _ in range(200):
            x += 1
        return ship(x, cpu.memory)

    parcel = gpu.submit(produce).result()
    assert cpu.submit(lambda: bool((parcel.open() == 200).all())).result()


def test_no_second_team_of_threads_is_left_to_slow_the_caller(monkeypatch):
    alone = Worker(torch.device("cpu"), torch.get_num_threads())
    assert run_together({alone: threading.current_thread}) == [threading.current_thread()]
    monkeypatch.setattr("mlsys_kit.hardware.workers.core_count", lambda: 4)
    group, _ = workers(["cpu:0", "cpu:1"]).values()
    thread = group.submit(threading.current_thread).result()
    release_cores()
    thread.join(30)
    assert not thread.is_alive() and group.submit(torch.get_num_threads).result() == 2
    release_cores()
