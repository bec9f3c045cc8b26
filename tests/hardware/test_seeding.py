import torch

from mlsys_kit.hardware.seeding import seeded
from mlsys_kit.workloads import loops


def test_it_draws_what_manual_seed_would_and_then_the_users_numbers_go_on():
    torch.manual_seed(3)
    expected = torch.rand(4)
    torch.manual_seed(4)
    state = torch.get_rng_state()
    with seeded(3):
        assert torch.equal(torch.rand(4), expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_workload_does_not_reseed_the_gpus(monkeypatch):
    seeds = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    loops.workload("lstm", seed=5)
    torch.manual_seed(6)
    assert seeds == [6]
