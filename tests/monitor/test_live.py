"""A Monitor in this process."""

import gc
import os
import subprocess
import sys
import threading
import time
import tracemalloc

import pytest
import torch
from torch.utils.data import DataLoader, dataloader

from mlsys_kit import monitor
from mlsys_kit.monitor import Monitor, region


def counts(profile, kind):
    return profile.calls[profile.calls.kind == kind].groupby(["region", "name"])["count"].sum().to_dict()


def here():
    return f"test_live.py:{sys._getframe(1).f_lineno}"


def test_regions_nest_and_their_times_lie_between_clocks_read_inside_and_outside():
    @region("inner")
    def inner():
        start_s = time.perf_counter()
        time.sleep(0.002)
        return time.perf_counter() - start_s

    with Monitor() as run:
        start_s = time.perf_counter()
        with region("outer"):
            inside_s = inner() + inner()
        outside_s = time.perf_counter() - start_s
        inner()
    assert counts(run.profile, "region") == {("", "outer"): 1, ("outer", "inner"): 2, ("", "inner"): 1}
    times_s = run.profile.calls.set_index(["region", "name"]).total_s
    assert inside_s <= times_s["outer", "inner"] <= times_s["", "outer"] <= outside_s
    assert outside_s <= run.profile.ranks.wall_s[0]


def test_regions_may_close_in_any_order_and_may_straddle_the_start_or_the_stop():
    def steps():
        with region("generator"):
            yield

    early = region("early")
    early.__enter__()
    with Monitor() as run:
        generator = steps()
        next(generator)
        with region("loop"):
            early.__exit__(None, None, None)
            generator.close()
            time.sleep(0.002)
        region("never closed").__enter__()
    assert counts(run.profile, "region") == {
        ("", "generator"): 1,
        ("generator", "loop"): 1,
        ("", "never closed"): 1,
    }
    assert run.profile.calls.set_index("name").total_s["loop"] >= 0.002


def test_threads_count_separately_and_lose_nothing():
    def work():
        together.wait()
        for _ in range(20_000):
            with region("work"):
                pass

    together, threads = threading.Barrier(3), [threading.Thread(target=work) for _ in range(3)]
    with Monitor() as run, region("main"):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    rows = run.profile.calls.query("name == 'work'")
    assert sorted(rows[["thread", "region", "count"]].values.tolist()) == sorted(
        [thread.native_id, "", 20_000] for thread in threads
    )


def test_endless_names_overflow_visibly_and_leave_room_for_other_names():
    with Monitor(rows=50) as run:
        for step in range(5000):
            with region(f"step {step}"):
                pass
        assert len(run._recorder.names) < 120
    assert len(run.profile.calls) == 51
    assert run.profile.calls["count"].sum() == 5000
    assert "4,950 events found the table full" in run.profile.banner()
    assert "(overflow)" in run.profile.banner(rows=1).splitlines()[-4]


def test_memory_is_flat_and_the_timeline_keeps_the_last_events():
    def held_after(count):
        for _ in range(count):
            with region("step"):
                pass
        run._recorder.drain()
        return tracemalloc.get_traced_memory()[0]

    with Monitor(timeline=100) as run:
        tracemalloc.start()
        first_bytes, later_bytes = held_after(10_000), held_after(40_000)
        tracemalloc.stop()
        with region("last"):
            pass
    assert later_bytes - first_bytes < 20_000
    assert run.profile.timeline.name.tolist() == ["step"] * 99 + ["last"]


def test_a_stop_takes_everything_off_and_many_cycles_do_not_grow():
    def state():
        gc.collect()
        hooks = dataloader._BaseDataLoaderIter.__next__, torch.distributed.Work.wait, list(sys.meta_path)
        kernels = torch._C._dispatch_dump("c10d::allreduce_")
        return hooks, kernels, threading.active_count(), torch._C._len_torch_dispatch_stack()

    def cycles(count):
        for _ in range(count):
            with Monitor(ops=True), region("step"):
                pass
        return state(), len(gc.get_objects())

    before, (_, objects) = state(), cycles(5)
    after, objects_later = cycles(1000)
    assert after == before
    assert objects_later - objects < 100


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        with region("read"):
            time.sleep(0.003)
        return index


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.parametrize("workers", [0, 2])
def test_waiting_for_a_dataloader_counts_once_also_with_forked_workers(tmp_path, workers):
    context = "fork" if workers else None
    with Monitor(log=tmp_path) as run:
        batches, line = list(DataLoader(Slow(), num_workers=workers, multiprocessing_context=context)), here()
    assert batches == list(range(6))
    assert counts(run.profile, "input") == {("", "DataLoader, first batch"): 1, ("", "DataLoader"): 5}
    assert counts(run.profile, "region") == ({} if workers else {("", "read"): 6})
    assert set(run.profile.calls.query("kind == 'input'").site) == {line}
    assert monitor.load(tmp_path).calls.equals(run.profile.calls)


def test_a_thread_that_reads_ahead_is_no_slow_input():
    with Monitor() as run:
        reader = threading.Thread(target=lambda: list(DataLoader(Slow())))
        reader.start()
        time.sleep(0.03)
        reader.join()
    assert counts(run.profile, "input") == {("", "DataLoader, on another thread"): 6}
    assert run.profile.advice().empty


def test_a_loader_inside_a_loader_promises_no_more_than_the_wait():
    class Wrapper(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(DataLoader(Slow()))

    with Monitor() as run:
        for _ in DataLoader(Wrapper()):
            time.sleep(0.004)
    assert 0.005 < run.profile.ranks.slow_input_s[0] < run.profile.ranks.input_wait_s[0]


def test_a_name_that_is_not_utf8_does_not_lose_the_log(tmp_path):
    with Monitor(log=tmp_path, program="caf\udce9.py"), region("caf\udce9"):
        pass
    assert monitor.load(tmp_path).calls.name.tolist() == [r"caf\udce9"]


def test_a_timeline_of_no_whole_number_is_refused_before_the_run():
    with pytest.raises(ValueError, match="whole number"):
        Monitor(timeline=1e5)


def test_ops_are_counted_with_their_line_and_give_the_same_values():
    weight = torch.randn(4, 4, requires_grad=True)
    (expected,) = torch.autograd.grad((weight @ weight).sum(), weight)
    with Monitor(ops=True) as run:
        with region("forward"):
            loss, line = (weight @ weight).sum(), here()
        with region("backward"):
            loss.backward()
    assert torch.equal(weight.grad, expected)
    ops = counts(run.profile, "op")
    assert (ops["forward", "aten::mm"], ops["backward", "aten::mm"]) == (1, 2)
    assert set(run.profile.calls.query("region == 'forward'").site) == {line}


def test_a_loaders_own_ops_are_left_untimed():
    loader = DataLoader(torch.ones(6, 2), batch_size=2)
    with Monitor(ops=True) as run:
        for batch in loader:
            batch.sum()
    ops = counts(run.profile, "op")
    assert ops["", "aten::sum"] == 3
    assert ("", "aten::stack") not in ops


@pytest.mark.parametrize("ops", [False, True])
def test_a_region_does_not_break_a_compiled_graph(ops):
    graphs = []

    @torch.compile(fullgraph=True, backend=lambda graph, _inputs: graphs.append(graph) or graph.forward)
    def step(x):
        with region("inside"):
            return x.sin() + 1

    torch.compiler.reset()
    with Monitor(ops=ops) as run:
        for _ in range(3):
            with region("outside"):
                result = step(torch.zeros(2))
    assert (result.tolist(), len(graphs)) == ([1, 1], 1)
    assert counts(run.profile, "region") == {("", "outside"): 3}


def test_inside_torch_profiler_the_report_says_that_the_gpu_was_not_watched():
    with (
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]),
        pytest.warns(RuntimeWarning, match="torch.profiler was running"),
        Monitor() as run,
    ):
        pass
    assert "The GPU was not monitored" in run.profile.banner()
    assert run.profile.ranks.gpu_utilisation.isna().all()


def test_a_raise_passes_through_and_the_log_is_still_written(tmp_path):
    with pytest.raises(KeyError), Monitor(log=tmp_path / "logs") as run, region("step"):
        assert counts(run.profile, "region") == {("", "step"): 1}  # so far
        raise KeyError
    profile = monitor.load(tmp_path / "logs")
    assert profile.notes == ["Rank 0. Did not finish: raised KeyError."]
    assert counts(profile, "region") == {("", "step"): 1}


def test_misuse_gets_a_clear_error():
    with pytest.raises(RuntimeError, match="has not run"):
        _ = Monitor().profile
    with pytest.raises(ValueError, match="rows must be"):
        Monitor(rows=0)
    with pytest.raises(TypeError, match="needs a name"):
        region(len)
    with pytest.raises(TypeError, match="returns before it runs"):
        region("steps")(lambda: (yield))
    with Monitor() as run, pytest.raises(RuntimeError, match="already running"):
        Monitor().start()
    assert run.profile.notes == []


def test_the_import_is_light_and_the_cell_magic_works(tmp_path):
    pytest.importorskip("IPython")
    program = r"""
import sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
shell.run_cell("from mlsys_kit import monitor")
assert not {"torch", "pandas", "numba", "llvmlite", "jinja2", "mpi4py"} & set(sys.modules)
shell.run_cell("%%monitor mine --timeline\nwith monitor.region('in a cell'):\n    answer = 42")
assert (shell.user_ns["answer"], shell.user_ns["mine"].timeline.site.tolist()) == (42, ["cell:1"])
assert not shell.run_cell("%%monitor\n1 / 0").success
"""
    environment = {**os.environ, "IPYTHONDIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, env=environment)
    assert "region in a cell" in printed
