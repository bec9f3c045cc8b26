"""`mlsys-kit monitor` on unmodified scripts: alone, under mpiexec and under torchrun. All on loopback."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from mlsys_kit import monitor

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's name for loopback, and signals")

MONITOR = ["-m", "mlsys_kit", "monitor"]
ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).resolve().parents[2]),
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "FI_TCP_IFACE"), "lo"),
    "FI_PROVIDER": "tcp",
    "UCX_TLS": "self,sm",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # that store would listen on every interface
}


@pytest.fixture
def launch(tmp_path):
    def run(source, *arguments, launcher=(sys.executable,), options=()):
        (tmp_path / "train.py").write_text(source)
        done = subprocess.run(
            [*launcher, *MONITOR, *options, "train.py", *arguments],
            cwd=tmp_path,
            env={**os.environ, **ENVIRONMENT},
            capture_output=True,
            text=True,
            timeout=100,
        )
        assert (tmp_path / "monitor-logs").exists(), done.stderr
        return done, monitor.load(tmp_path / "monitor-logs")

    return run


@pytest.fixture
def mpiexec():
    """MPICH's launcher for one machine, which unlike its usual one opens no port."""
    program = shutil.which("mpiexec.gforker", path=Path(sys.executable).parent)
    if not program:
        pytest.skip("needs the mpi extra")
    return lambda size: (program, "-n", str(size), sys.executable)


def test_a_script_gets_its_arguments_its_neighbours_and_its_output_and_keeps_its_status(launch, tmp_path):
    (tmp_path / "neighbour.py").write_text("STATUS = 3")
    source = (
        "import sys, neighbour\nprint(__name__, sys.argv, 'torch' in sys.modules)\nsys.exit(neighbour.STATUS)"
    )
    done, profile = launch(source, "--ops", "--help", "a b")
    assert done.returncode == 3
    assert done.stdout == "__main__ ['train.py', '--ops', '--help', 'a b'] False\n"
    assert "monitor: train.py" in done.stderr
    assert profile.notes == ["Rank 0. Did not finish: raised SystemExit."]


def test_a_traceback_is_pythons_own_and_the_last_runs_log_is_kept(launch, tmp_path):
    launch("from mlsys_kit import monitor\nwith monitor.region('first run'): pass")
    done, profile = launch("def fail():\n    1 / 0\nfail()")
    plain = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == plain.returncode
    assert done.stderr.startswith(plain.stderr)
    assert profile.logs[0].ending == "raised ZeroDivisionError"
    assert monitor.load(tmp_path / "monitor-logs" / "previous").calls.name.tolist() == ["first run"]


def test_sigterm_writes_the_log_even_while_the_script_is_stuck_in_c(launch):
    source = """
import ctypes, os, signal, threading
from mlsys_kit import monitor
threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGTERM)).start()
libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
with monitor.region("stuck"):
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)
"""
    done, profile = launch(source)
    assert done.returncode == 128 + signal.SIGTERM
    assert (profile.logs[0].ending, profile.calls.name.tolist()) == ("stopped by SIGTERM", ["stuck"])


MPI_SCRIPT = """
import numpy as np
from mpi4py import MPI
world = MPI.COMM_WORLD
rank, size = world.rank, world.size
right, left = (rank + 1) % size, (rank - 1) % size
for _ in range(3):
    received = np.empty(10 * (left + 1))
    sent = np.full(10 * (rank + 1), 1.0 * rank)
    MPI.Request.Waitall([world.Isend(sent, right), world.Irecv(received, left)])
total = np.ones(100, np.float32)
world.Allreduce(MPI.IN_PLACE, total)
world.Iallreduce(MPI.IN_PLACE, total).Wait()
world.Bcast([np.ones(50, np.int16), 7, MPI.SHORT], root=1)
assert (total[0], received[0], world.bcast("hello" if rank == 0 else None)) == (size**2, left, "hello")
backwards = world.Split(0, -rank)
if rank == 0:
    backwards.Send(np.ones(3), dest=0)
if rank == size - 1:
    backwards.Recv(np.empty(1000))
world.Barrier()
"""


@pytest.mark.parametrize("size", [2, 4])
def test_under_mpiexec_counts_bytes_and_partners_are_exact(launch, mpiexec, size):
    done, profile = launch(MPI_SCRIPT, launcher=mpiexec(size))
    assert (done.returncode, profile.notes) == (0, []), done.stderr
    assert done.stderr.count(f"{size} ranks; ") == 1
    for rank, calls in profile.calls.groupby("rank"):
        right, left = (rank + 1) % size, (rank - 1) % size
        ends = {0: [["MPI_Send", size - 1, 1, 24]], size - 1: [["MPI_Recv", 0, 1, 24]]}
        expected = [
            ["MPI_Isend", right, 3, 240 * (rank + 1)],
            ["MPI_Irecv", left, 3, 240 * (left + 1)],
            ["MPI_Waitall", -1, 3, 0],
            ["MPI_Allreduce", -1, 1, 400],
            ["MPI_Iallreduce", -1, 1, 400],
            ["MPI_Wait", -1, 1, 0],
            ["MPI_Bcast", 1, 1, 14],
            ["MPI_bcast", 0, 1, len(pickle.dumps("hello", pickle.HIGHEST_PROTOCOL))],
            ["MPI_Barrier", -1, 1, 0],
            *ends.get(rank, []),
        ]
        assert sorted(calls[["name", "partner", "count", "size_bytes"]].values.tolist()) == sorted(expected)
        assert calls.site[calls.name == "MPI_Allreduce"].tolist() == ["train.py:12"]
    assert profile.matrix.values.sum() == 240 * sum(range(size + 1)) + 24


def test_when_an_mpi_rank_raises_nothing_hangs_and_the_others_leave_their_logs(launch, mpiexec):
    source = """
from mpi4py.MPI import COMM_WORLD as world
world.Barrier()
1 / (world.rank - 1)
world.Barrier()
"""
    done, profile = launch(source, launcher=mpiexec(2))
    assert done.returncode != 0
    assert "Rank 1. Did not finish: raised ZeroDivisionError." in profile.notes
    assert profile.calls.query("rank == 0").name.tolist() == ["MPI_Barrier"]


def test_under_torchrun_a_killed_rank_is_named_and_the_other_keeps_its_figures(launch, tmp_path):
    source = """
import os, signal, sys, time
import torch, torch.distributed as dist
dist.init_process_group("gloo", sys.argv[1], rank=int(os.environ["RANK"]), world_size=2)
for _ in range(5):
    dist.all_reduce(torch.ones(10))
if dist.get_rank() == 1:
    os.kill(os.getpid(), signal.SIGKILL)
time.sleep(60)
"""
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path / 'agent'}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    done, profile = launch(source, (tmp_path / "store").as_uri(), launcher=[*torchrun, *meeting])
    assert done.returncode != 0
    assert profile.notes == [
        "Rank 0. Did not finish: stopped by SIGTERM.",
        "Rank 1. Did not finish: killed, or still running. Figures are from its last checkpoint.",
    ]
    assert profile.calls.query("rank == 0")[["name", "count", "size_bytes"]].values.tolist() == [
        ["all_reduce", 5, 200]
    ]
    assert profile.advice().empty  # the dead rank waited least, but is no straggler


def test_ranks_that_the_script_spawns_are_monitored_too(launch, tmp_path):
    source = """
import torch
def train(rank, batches):
    list(torch.utils.data.DataLoader(range(batches + rank)))
if __name__ == "__main__":
    torch.multiprocessing.spawn(train, (3,), nprocs=2)
"""
    done, _ = launch(source)
    assert (done.returncode, done.stderr.count("2 ranks; ")) == (0, 1), done.stderr
    spawned = monitor.load(tmp_path / "monitor-logs" / "spawn-1")
    assert spawned.calls.groupby("rank")["count"].sum().tolist() == [3, 4]


def test_help_loads_nothing_heavy():
    program = "import sys, mlsys_kit.cli; print({'torch', 'numpy', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
