"""Real ranks over gloo: exact counts and bytes, and the two applications."""

import time

import pytest
import torch
import torch.distributed as dist

from mlsys_kit import monitor
from mlsys_kit.hardware.ranks import Ranks
from mlsys_kit.workloads import dynamics
from mlsys_kit.workloads.data_parallel import Training


@pytest.fixture(scope="module", params=[2, 4])
def size(request):
    return request.param


@pytest.fixture(scope="module")
def ranks(size):
    with Ranks(size) as started:
        yield started


def table(profile, rank):
    calls = profile.calls[(profile.calls["rank"] == rank) & profile.calls.kind.isin(["comm", "send"])]
    sums = calls.groupby(["region", "name", "partner"])[["count", "size_bytes"]].sum()
    return dict(zip(sums.index, map(tuple, sums.values.tolist()), strict=True))


def test_counts_bytes_and_partners_are_exact(ranks, size):
    def talk():
        rank = dist.get_rank()
        right, left = (rank + 1) % size, (rank - 1) % size
        ends = dist.new_group([0, size - 1])
        total, received = torch.ones(100), torch.empty(10 * (left + 1), dtype=torch.float64)
        with monitor.Monitor() as run:
            with monitor.region("ring"):
                for _ in range(3):
                    message = torch.full((10 * (rank + 1),), rank, dtype=torch.float64)
                    for request in [dist.isend(message, right), dist.irecv(received, left)]:
                        request.wait()
            with monitor.region("all"):
                dist.all_reduce(total)
                dist.all_reduce(total, async_op=True).wait()
                dist.broadcast(torch.ones(7, dtype=torch.float16), 1)
                dist.all_gather([torch.empty(5) for _ in range(size)], torch.ones(5))
                dist.all_to_all_single(torch.empty(2 * size), torch.ones(2 * size))
                dist.barrier()
            with monitor.region("ends"):  # a partner is named by its rank in the world
                if rank == 0:
                    dist.send(torch.ones(1), size - 1, ends)
                if rank == size - 1:
                    dist.recv(torch.ones(1), 0, ends)
        assert (total[0], received[0]) == (size**2, left)
        return run.profile

    profile = monitor.merge(ranks.run(talk))
    matrix = [[0] * size for _ in range(size)]
    for rank in range(size):
        right, left = (rank + 1) % size, (rank - 1) % size
        ends = {0: {("ends", "send", size - 1): (1, 4)}, size - 1: {("ends", "recv", 0): (1, 4)}}
        assert table(profile, rank) == {
            ("ring", "isend", right): (3, 240 * (rank + 1)),
            ("ring", "irecv", left): (3, 240 * (left + 1)),
            ("ring", "wait", -1): (6, 0),
            ("all", "all_reduce", -1): (2, 800),
            ("all", "wait", -1): (1, 0),
            ("all", "broadcast", 1): (1, 14),
            ("all", "all_gather", -1): (1, 20),
            ("all", "all_to_all", -1): (1, 8 * size),
            ("all", "barrier", -1): (1, 0),
            **ends.get(rank, {}),
        }
        matrix[rank][right] = 240 * (rank + 1)
    matrix[0][size - 1] += 4
    assert profile.matrix.values.tolist() == matrix
    assert profile.notes == []


def test_messages_count_when_sent_through_a_group_or_received_from_anyone(ranks, size):
    def talk():
        with monitor.Monitor() as run:
            if dist.get_rank() == 0:
                dist.group.WORLD.send(tensors=[torch.ones(3)], dstRank=1, tag=0).wait()
            if dist.get_rank() == 1:
                assert dist.recv(torch.ones(3)) == 0
        return run.profile

    profile = monitor.merge(ranks.run(talk))
    assert table(profile, 0) == {("", "isend", 1): (1, 12), ("", "wait", -1): (1, 0)}
    assert table(profile, 1) == {("", "recv", -1): (1, 12)}


def test_a_planted_straggler_is_named_with_its_region(ranks, size):
    def uneven():
        dist.barrier()
        with monitor.Monitor() as run:
            for _ in range(2):
                with monitor.region("even"):
                    time.sleep(0.01)
                with monitor.region("uneven"):
                    time.sleep(0.2 * (dist.get_rank() == 1))
                dist.all_reduce(torch.ones(1))
        return run.profile

    advice = monitor.merge(ranks.run(uneven)).advice()
    assert advice[["fault", "rank", "region"]].values.tolist() == [["straggler", 1, "uneven"]]
    assert advice.site[0].endswith(f":{uneven.__code__.co_firstlineno + 6}")


def test_data_parallel_training_learns_what_one_process_learns_and_its_gradients_are_counted(ranks, size):
    def train(skew):
        training = Training(batch=256, skew=skew)
        losses = training.run(3)  # DistributedDataParallel arranges its buckets in these
        with monitor.Monitor() as run:
            losses = torch.cat([losses, training.run(40)])
        return run.profile, losses, [weight.detach() for weight in training.model.parameters()]

    _, losses, weights = train(0)
    assert losses[-1] < 0.7 * losses[0]
    results = ranks.run(train, 0.5)
    profile = monitor.merge(profile for profile, _, _ in results)
    for rank, (_, _, theirs) in enumerate(results):
        torch.testing.assert_close(theirs, weights, atol=1e-4, rtol=1e-3)
        assert table(profile, rank) == {
            ("backward", "all_reduce", -1): (40, 40 * sum(weight.nbytes for weight in weights)),
            ("backward", "wait for gradients", -1): (40, 0),
        }


def test_dynamics_conserves_energy_and_moves_atoms_as_one_process_does(ranks, size):
    def simulate(skew):
        liquid = dynamics.Liquid(planes=20, skew=skew)
        liquid.atoms[:, 3] += 8  # a drift, so that atoms change slabs, and cross the edge of the box
        energy = liquid.energy()
        with monitor.Monitor() as run:
            liquid.run(20)
        return run.profile, liquid.atoms, (energy, liquid.energy())

    profiles, parts, energies = zip(*ranks.run(simulate, 0.2), strict=True)
    _, expected, (before, after) = simulate(0)
    atoms = torch.cat(parts)
    torch.testing.assert_close(atoms[atoms[:, 0].argsort()], expected)
    assert energies == (pytest.approx((before, after)),) * size
    assert abs(after - before) / len(atoms) < 2e-3  # the temperature is 1
    assert monitor.merge(profiles).matrix.sum(axis=1).tolist() == [20 * 2 * dynamics.CAPACITY * 48] * size


def test_forces_are_the_gradient_of_the_energy_of_all_pairs():
    liquid = dynamics.Liquid(planes=8)
    liquid.run(10)
    positions = liquid.atoms[:, :3].clone().requires_grad_()
    one, other = torch.triu_indices(len(positions), len(positions), 1)
    apart, box = positions[one] - positions[other], 8 * dynamics.SPACING
    r, cut = (apart - box * (apart / box).round()).norm(dim=1), dynamics.CUTOFF
    slope = -48 * cut**-13 + 24 * cut**-7
    energy = (4 * (r**-12 - r**-6) - 4 * (cut**-12 - cut**-6) - slope * (r - cut))[r < cut].sum()
    torch.testing.assert_close(liquid.potential, energy.detach())
    torch.testing.assert_close(liquid.forces, -torch.autograd.grad(energy, positions)[0])
