import random

import pytest

from mlsys_kit.placement import Cluster, Device, Edge, Link, Op, Problem


@pytest.fixture(scope="session")
def random_problem():
    def make(seed, ops=12, devices=3, training=True, objective="step", memory_bytes=None):
        rng = random.Random(seed)
        kinds = [rng.choice(["fast", "slow"]) for _ in range(devices)]

        def cost():
            return {"fast": rng.uniform(0.5, 3), "slow": rng.uniform(1, 6)}

        nodes = tuple(
            Op(f"op{i}", cost(), cost() if training else 0, rng.randrange(50), rng.randrange(1, 50))
            for i in range(ops)
        )
        tensors = {(i, k): (rng.uniform(0, 3e6), rng.random() < 0.8) for i in range(ops) for k in (0, 1)}
        edges = []
        for target in range(1, ops):
            for source in rng.sample(range(target), min(target, rng.randint(1, 2))):
                size_bytes, gradient = tensors[source, (output := rng.randrange(2))]
                edges.append(Edge(f"op{source}", f"op{target}", size_bytes, output, gradient))
        link = Link(1.0, rng.choice([0, 0.3]), rng.choice([0, 0.1]), contended=rng.random() < 0.7)
        cluster = Cluster(tuple(Device(f"d{i}", kind, memory_bytes) for i, kind in enumerate(kinds)), link)
        return Problem(nodes, tuple(edges), cluster, objective)

    return make


@pytest.fixture(scope="session")
def workloads(reference):
    return reference / "placement" / "dnn-partitioning"
