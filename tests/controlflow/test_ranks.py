"""Partitions on real processes."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from mlsys_kit import controlflow as cf
from mlsys_kit.hardware.ranks import RankError, Ranks

HERE = Path(__file__).parent
CORPUS = ["known_answers", "ordinary_torch", "random_programs", "workloads"]


def test_corpus_and_failures_on_two_ranks(tmp_path):
    def corpus():
        files = [str(HERE / f"test_{name}.py") for name in CORPUS]
        passed = []

        class Count:
            def pytest_runtest_logreport(self, report):
                assert not report.failed, report.longreprtext
                passed.append(report.when == "call" and report.passed)

        options = ["-x", "-p", "no:cacheprovider", "-k", "ranks and not interrupted"]
        return int(pytest.main([*files, *options], plugins=[Count()])), sum(passed)

    def lookup(x, indices):
        def step(i):
            with cf.device("rank:1"):
                return x[i].sin()

        return cf.map_fn(step, indices)

    def failures():
        function, x, messages = cf.function(lookup), torch.zeros(3, 9000) + dist.get_rank(), []
        for indices, error in (([0, 7], IndexError), ([0] * (3 + dist.get_rank()), RuntimeError)):
            with pytest.raises(error) as caught:
                function(x, torch.tensor(indices))
            messages.append(str(caught.value))
        return *messages, function(x, torch.tensor([1, 2])).count_nonzero().item()

    def killed():
        def step(x):
            with cf.device("rank:1"):
                return (x + 1,)

        endless = cf.function(lambda x: cf.while_loop(lambda x: x > 0, step, (x,)))
        endless(torch.tensor(0.0))
        if dist.get_rank() == 1:
            signal.alarm(1)
        with pytest.raises(RuntimeError, match="Rank 1 has gone"):
            endless(torch.tensor(1.0))
        (tmp_path / "noticed").touch()

    with Ranks(2) as ranks:
        pids = ranks.run(os.getpid)
        (status, count), other = ranks.run(corpus, timeout_s=300)
        assert status == 0 and count > 50 and other == (status, count)
        first, second = ranks.run(failures)
        assert "Rank 1 raised IndexError" in first[0] and "out of range" in first[0]
        assert "another graph" in first[1] and "another graph" in second[1]
        assert first[2] == second[2] == 0  # rank 0's tensors are the inputs
        with pytest.raises(RankError, match="Rank 1 was killed by SIGALRM"):
            ranks.run(killed)
    assert (tmp_path / "noticed").exists()
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


SCRIPT = """
import torch
from mlsys_kit import controlflow as cf
from mlsys_kit.workloads.spread_loops import StackedLSTM

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model, xs = StackedLSTM(3, 8, ["rank:0", "cpu:1", "rank:1"]), torch.randn(6, 2, 8)
spread = cf.function(model, swap_memory=512)
gradients = [torch.autograd.grad(f(xs).sum(), list(model.parameters())) for f in (spread, model)]
torch.testing.assert_close(*gradients)
print(spread.explain().path, flush=True)
torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_script_under_torchrun(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", f"--rdzv-endpoint={tmp_path / 'store'}", "--rdzv-conf=store_type=file"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output(
        [sys.executable, *launch, script], env=environment, text=True, timeout=120
    )
    assert output.count("the token executor on cpu:0, cpu:1, rank:1") == 2
