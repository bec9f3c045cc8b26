"""The whole CUDA collector, on records that a C compiler lays out from CUPTI's own header.

CUPTI_HEADERS may list the include folders of other releases, to check those as well.
"""

import ctypes
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from mlsys_kit import monitor
from mlsys_kit.monitor import cupti, gpu

WHEELS = getattr(importlib.util.find_spec("nvidia"), "submodule_search_locations", [])
INCLUDES = [path for wheel in WHEELS for path in Path(wheel).glob("*/include")]
INSTALLED = [folder for folder in INCLUDES if (folder / "cupti_activity.h").exists()]
OTHERS = [Path(folder) for folder in os.environ.get("CUPTI_HEADERS", "").split(os.pathsep) if folder]
STRUCTS = {"KERNEL": "Kernel", "MEMCPY": "Memcpy", "MEMSET": "Memset", "PEER_COPY": "MemcpyPtoP"}


class Card:
    """The stand-in library. Times are nanoseconds from the last `mark`."""

    def __init__(self, path):
        self.library = ctypes.CDLL(path)
        self.library.now.restype = ctypes.c_uint64
        self.cupti = cupti.Cupti(self.library)

    def __getitem__(self, variable):
        return ctypes.c_int.in_dll(self.library, variable)

    def mark(self):
        time.sleep(0.001)
        self.zero_ns = self.library.now()
        time.sleep(0.002)  # so the calls fall inside the region that is open now

    def at(self, time_ns):
        return ctypes.c_uint64(self.zero_ns + time_ns)

    def call(self, name, start, end, link, in_driver=False):
        self.library.call(in_driver, self[name], self.at(start), self.at(end), link)

    def kernel(self, name, start, end, link, stream=7, device=0):
        self.library.kernel(name, device, stream, self.at(start), self.at(end), link)

    def move(self, how, size_bytes, start, end, link, stream=7):
        getattr(self.library, how)(ctypes.c_uint64(size_bytes), stream, self.at(start), self.at(end), link)

    def enabled(self):
        return sum((ctypes.c_int * 256).in_dll(self.library, "enabled"))


@pytest.fixture(scope="module", params=INSTALLED + OTHERS, ids=lambda folder: "/".join(folder.parts[-2:]))
def compiled(request, tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs a C compiler on Linux")
    folder, header = tmp_path_factory.mktemp("cupti"), (request.param / "cupti_activity.h").read_text()
    (folder / "builtin_types.h").touch()  # it needs nvcc's headers, and no record uses it
    newest = {
        macro: max(re.findall(rf"^}} CUpti_Activity{name}(\d+);", header, re.MULTILINE), key=int)
        for macro, name in STRUCTS.items()
    }
    options = [f"-D{macro}=CUpti_Activity{STRUCTS[macro]}{number}" for macro, number in newest.items()]
    options += [f"-I{include}" for include in (folder, request.param, *INCLUDES)]
    source = Path(__file__).with_name("fake_cupti.c")
    subprocess.run(["cc", "-shared", "-fPIC", *options, source, "-o", folder / "fake.so"], check=True)
    card = Card(folder / "fake.so")
    if request.param in INSTALLED:  # the real library steps through a buffer even without a driver
        card.library.cuptiActivityGetNextRecord = cupti.find_library().cuptiActivityGetNextRecord
    return card


@pytest.fixture
def card(compiled, monkeypatch):
    monkeypatch.setattr(cupti, "has_driver", lambda: True)
    monkeypatch.setattr(cupti, "shared", lambda: compiled.cupti)
    return compiled


def rows(profile, *columns):
    calls = profile.calls[profile.calls.kind != "region"]
    return sorted(calls.assign(total_ns=(calls.total_s * 1e9).round())[list(columns)].values.tolist())


def test_every_kind_of_record_is_decoded_and_booked_to_the_region_that_launched_it(card):
    with monitor.Monitor() as run:
        with monitor.region("launch"):
            card.mark()
            card.call("LAUNCH", 0, 5_000, link=1)
            card.call("LAUNCH", 1_000, 4_000, link=1, in_driver=True)  # the same launch, seen again
            card.call("LAUNCH", 6_000, 9_000, link=2, in_driver=True)  # Triton calls the driver itself
            card.call("COPY", 10_000, 90_000, link=3)
            card.call("SYNC", 100_000, 130_000, link=4)
        with monitor.region("later"):  # the device's records arrive when their work is done
            card.kernel(b"_Z6squarePfi", 5_000, 70_000, link=1)
            card.kernel(b"ncclDevKernel_SendRecv", 60_000, 80_000, link=2, stream=20, device=1)
            card.move("download", 5 << 30, 70_000, 85_000, link=3)
            card.move("fill", 512, 120_000, 121_000, link=98)
            card.move("peer_copy", 64, 122_000, 124_000, link=2, stream=9)
    assert rows(run.profile, "kind", "name", "region", "device", "stream", "size_bytes", "total_ns") == [
        ["api", "cuLaunchKernel", "launch", -1, -1, 0, 3_000],
        ["api", "cudaLaunchKernel", "launch", -1, -1, 0, 5_000],
        ["api", "cudaMemcpyAsync", "launch", -1, -1, 0, 80_000],
        ["copy", "Memcpy DtoH (Device -> Pageable)", "launch", 0, 7, 5 << 30, 15_000],
        ["copy", "Memcpy PtoP (Device -> Device)", "launch", 0, 9, 64, 2_000],
        ["idle", "host idle", "launch", -1, -1, 0, 60_000],
        ["kernel", "square(float*, int)", "launch", 0, 7, 0, 65_000],
        ["memset", "Memset (Device)", "", 0, 7, 512, 1_000],
        ["nccl", "ncclDevKernel_SendRecv", "launch", 1, 20, 0, 20_000],
        ["sync", "cudaStreamSynchronize", "launch", -1, -1, 0, 30_000],
    ]
    totals = run.profile.logs[0].totals
    assert (totals.gpu_busy_ns, totals.comm_overlap_ns, totals.host_idle_ns) == (83_000, 10_000, 60_000)
    assert card.enabled() == 0


def test_a_graph_launch_owns_its_kernels_and_autograds_thread_takes_the_main_region(card):
    with monitor.Monitor() as run, monitor.region("backward"):
        card.mark()
        worker = threading.Thread(target=card.call, args=("GRAPH_LAUNCH", 0, 1_000, 5))
        worker.start()
        worker.join()
        for node in range(300):
            card.kernel(b"node", 2_000 + 100 * node, 2_050 + 100 * node, link=5)
    assert rows(run.profile, "name", "region", "count") == [
        ["cudaGraphLaunch", "backward", 1],
        ["node", "backward", 300],
    ]


def test_with_ops_a_kernel_has_the_line_that_launched_it(card):
    @torch.library.custom_op(f"test_monitor::launch{card['version'].value}", mutates_args=())
    def launch(x: torch.Tensor) -> torch.Tensor:
        card.mark()
        card.call("LAUNCH", 0, 1_000, link=1)
        card.kernel(b"mine", 2_000, 3_000, link=1)
        return x.clone()

    with monitor.Monitor(ops=True) as run:
        _, line = launch(torch.ones(1)), sys._getframe().f_lineno
    assert run.profile.calls.query("kind == 'kernel'").site.tolist() == [f"test_cupti.py:{line}"]


def test_more_records_than_the_window_and_all_buffers_hold_are_summed_exactly(card, monkeypatch):
    monkeypatch.setattr(gpu, "POLL_S", 1e3)
    with monitor.Monitor() as run, monitor.region("loop"):
        for burst in range(6):
            card.mark()
            card.library.burst(50_000, card.at(0), 1 + burst * 50_000)
            run._gpu.poll()
    assert rows(run.profile, "name", "region", "count", "total_ns") == [
        ["burst", "loop", 300_000, 1_200_000],
        ["cudaLaunchKernel", "loop", 300_000, 900_000],
    ]
    assert run.profile.logs[0].totals.gpu_busy_ns == 1_200_000
    assert run.profile.notes == []


def test_dropped_and_untimed_records_are_counted_and_shown(card, monkeypatch):
    monkeypatch.setattr(gpu, "POLL_S", 1e3)
    with monitor.Monitor() as run:
        card.mark()
        card.library.kernel(b"unfinished", 0, 7, ctypes.c_uint64(0), ctypes.c_uint64(0), 1)
        card.library.burst(300_000, card.at(0), 2)
    totals = run.profile.logs[0].totals
    assert totals.dropped > 0
    assert totals.dropped + run.profile.calls["count"].sum() == 600_000
    assert f"{totals.dropped:,} records were dropped" in run.profile.banner()
    assert "1 records had no timestamps" in run.profile.banner()


@pytest.mark.parametrize("version", [0, 22, 29, 120900, 130600, 140000])
def test_an_unknown_version_is_never_read(card, monkeypatch, version):
    monkeypatch.setattr(card.cupti, "version", version)
    with pytest.warns(RuntimeWarning, match=f"version {version} are not known"), monitor.Monitor() as run:
        assert card.enabled() == 0
    assert "The GPU was not monitored" in run.profile.banner()


def test_a_refusal_is_reported_and_leaves_nothing_enabled(card):
    card["refuse_kind"].value = gpu.RUNTIME
    with pytest.warns(RuntimeWarning, match="MULTIPLE_SUBSCRIBERS"), monitor.Monitor():
        card["refuse_kind"].value = -1
        assert card.enabled() == 0


def test_torch_profiler_inside_a_monitor_gets_cupti_and_the_report_says_so(card):
    with (
        pytest.warns(RuntimeWarning, match="part of the run only"),
        monitor.Monitor() as run,
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]),
    ):
        assert card.enabled() == 0
    assert "part of the run only" in run.profile.banner()


def test_the_real_library_has_a_known_version_and_every_function_that_we_call():
    try:
        library = cupti.find_library()
    except cupti.Unavailable:
        pytest.skip("needs CUPTI")
    library.cuptiGetVersion(ctypes.byref(version := ctypes.c_uint32()))
    assert any(version.value in known for known in gpu.KNOWN_VERSIONS)
    called = set(re.findall(r"cupti[A-Z]\w+", Path(cupti.__file__).read_text()))
    assert len(called) > 8
    assert [name for name in called if not hasattr(library, name)] == []


@pytest.mark.gpu
def test_kernel_time_is_within_two_percent_of_torch_profilers():
    x = torch.randn(4096, 4096, device="cuda")

    def work():
        for _ in range(30):
            (x @ x).relu_()
        torch.cuda.synchronize()

    work()
    with monitor.Monitor() as run:
        work()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as peer:
        work()
    with monitor.Monitor() as again:  # torch.profiler changes CUPTI's clock
        work()
    expected_s = peer.key_averages().total_average().self_device_time_total / 1e6
    for profile in (run.profile, again.profile):
        assert profile.calls.query("stream >= 0").total_s.sum() == pytest.approx(expected_s, rel=0.02)


@pytest.mark.gpu
def test_the_kernels_of_a_real_cuda_graph_count():
    x, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(10):
            x.add_(1)
    with monitor.Monitor() as run, monitor.region("replay"):
        graph.replay()
    assert run.profile.calls.query("kind == 'kernel' and region == 'replay'")["count"].sum() == 10
