import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

from mlsys_kit.hardware.ranks import RankError, Ranks, run_ranks


def assert_gone(pids):
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_results_come_in_rank_order_and_a_raise_is_named_as_the_cause():
    def total(scale):
        print("printing does no harm")
        value = torch.tensor([scale * (dist.get_rank() + 1.0)])
        dist.all_reduce(value)
        return dist.get_rank(), value.item()

    def fail():
        if dist.get_rank() == 1:
            raise KeyError("planted")
        dist.barrier()

    with Ranks(2) as ranks:
        assert ranks.run(total, 10) == [(0, 30), (1, 30)]
        pids = ranks.run(os.getpid)
        with pytest.raises(RankError, match=r"(?s)Rank 1 raised.*KeyError: 'planted'"):
            ranks.run(fail)
        assert_gone(pids)
        with pytest.raises(RuntimeError, match="have ended"):
            ranks.run(os.getpid)


def test_a_killed_rank_is_named_and_not_the_rank_that_lost_its_partner():
    def die():
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()

    with pytest.raises(RankError, match="Rank 1 was killed by SIGKILL"):
        run_ranks(2, die)


def test_a_timeout_ends_the_ranks():
    with pytest.raises(TimeoutError, match=r"Ranks \[0\]"):
        run_ranks(1, time.sleep, 60, timeout_s=0.1)
