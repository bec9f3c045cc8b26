import itertools
import json
import math
import random
from dataclasses import replace

import pytest
import torch

from mlsys_kit import placement
from mlsys_kit.placement import Cluster, Device, DoesNotFit, Edge, Link, Op, Problem, gpus


def search(problem, method="auto", evaluations=300, **options):
    return placement.search(problem, method, evaluations=evaluations, **{"progress": False, **options})


def every_placement(problem):
    names = [op.name for op in problem.ops]
    for choice in itertools.product(problem.cluster.names, repeat=len(names)):
        yield dict(zip(names, choice, strict=True))


def cost_ms(problem, devices):
    try:
        return placement.evaluate(problem, devices)
    except DoesNotFit:
        return math.inf


@pytest.mark.parametrize("objective", ["step", "pipeline"])
@pytest.mark.parametrize("method", ["auto", *placement.METHODS])
def test_every_method_obeys_the_constraints_and_repeats(random_problem, method, objective):
    problem = random_problem(1, ops=30, objective=objective)
    ops = list(problem.ops)
    ops[3], ops[20] = (replace(ops[i], colocate="tied") for i in (3, 20))
    ops[7] = replace(ops[7], forward_ms={"fast": None, "slow": 1})
    problem = replace(problem, ops=tuple(ops), expert={op.name: "d2" for op in ops})
    assert [device.kind for device in problem.cluster.devices] == ["fast", "fast", "slow"]
    seed = torch.get_rng_state()
    best = search(problem, method)
    assert best.cost_ms == placement.evaluate(problem, best.devices)
    assert best.devices == search(problem, method).devices
    assert best.cost_ms == min(trial.cost_ms for trial in best.trials if trial.cost_ms)
    assert torch.equal(seed, torch.get_rng_state())


@pytest.mark.parametrize("objective", ["step", "pipeline"])
def test_auto_finds_the_optimum_of_small_problems(random_problem, objective):
    for seed in range(4):
        memory_bytes = 250 if objective == "pipeline" else None
        problem = random_problem(seed, ops=7, objective=objective, memory_bytes=memory_bytes)
        optimum_ms = min(cost_ms(problem, devices) for devices in every_placement(problem))
        assert search(problem, evaluations=30_000).cost_ms == pytest.approx(optimum_ms)


def test_contiguous_is_the_best_split_into_stages(random_problem):
    def is_stages(problem, devices):
        pairs = {(devices[edge.source], devices[edge.target]) for edge in problem.edges}
        orders = itertools.permutations(problem.cluster.names)
        return any(all(order.index(a) <= order.index(b) for a, b in pairs) for order in orders)

    for seed in range(5):
        problem = random_problem(seed, ops=7, objective="pipeline", memory_bytes=250)
        best_ms = min(cost_ms(problem, d) for d in every_placement(problem) if is_stages(problem, d))
        assert search(problem, "contiguous").cost_ms == pytest.approx(best_ms)


def test_contiguous_matches_the_published_solver(workloads):
    for name, expected in json.loads((workloads / "expected.json").read_text()).items():
        found_ms = search(placement.load(workloads / f"{name}.json.gz"), "contiguous").cost_ms
        assert found_ms == pytest.approx(expected["best_contiguous"], rel=0.005), name


def test_learning_beats_its_warm_start_and_random_search(workloads):
    problem = placement.load(workloads / "op_bert_l-3_inference.json.gz")
    learned, *others = (search(problem, m, 8000).cost_ms for m in ("rl", "rl-untrained", "random"))
    assert learned < min(others)


def test_the_plain_policy_gradient_learns():
    problem = Problem(tuple(Op(str(i), {"gpu": 1, "cpu": 9}) for i in range(12)), (), gpus(1))
    problem = problem.on(Cluster((Device("gpu:0"), Device("cpu:0", "cpu"))))
    history = search(problem, "rl-plain", 1000).history
    assert history[-1].median_ms < history[0].median_ms / 2


def chain(sizes, memory_bytes):
    ops = tuple(Op(f"layer{i}", {"gpu": 1, "cpu": 20}, resident_bytes=n) for i, n in enumerate(sizes))
    edges = tuple(Edge(a.name, b.name, 1) for a, b in itertools.pairwise(ops))
    devices = Device("gpu:0", "gpu", memory_bytes[0]), Device("cpu:0", "cpu", memory_bytes[1])
    return Problem(ops, edges, Cluster(devices, Link(1.0)))


@pytest.mark.parametrize("method", ["auto", "fill", "heft", "etf"])
def test_one_layer_too_big_does_not_keep_the_others_off_a_device(method):
    best = search(chain([10, 500, 10, 10], (100, None)), method)
    assert list(best.devices.values()) == ["gpu:0", "cpu:0", "gpu:0", "gpu:0"]


def test_what_cannot_fit_is_refused_with_the_shortfall():
    with pytest.raises(DoesNotFit, match=r"'layer1'.* 300 short"):
        search(chain([10, 500], (100, 200)))
    with pytest.raises(DoesNotFit, match="together are 60 short"):
        search(chain([90] * 4, (100, 200)))
    with pytest.raises(DoesNotFit, match=r"no placement that fits.* short"):
        search(chain([70] * 4, (100, 200)))


@pytest.mark.parametrize("method", ["auto", "rl"])
def test_an_interrupt_returns_the_best_so_far(random_problem, method):
    seen = []

    def interrupt(_fraction, best):
        seen.append(best)
        raise KeyboardInterrupt

    best = placement.search(random_problem(0), method, seconds=1000, progress=interrupt)
    assert best.devices == seen[0].devices


class FakeStopwatch:
    """A machine on which every placement that uses several devices is secretly slow."""

    def __init__(self, problem):
        self.names = problem.cluster.names

    def times_ms(self, placements, repeats=5):
        return [10.0 * len(set(p.devices.values())) - (len(p.among) == 1) for p in placements]


def test_on_real_devices_the_clock_decides(random_problem):
    simulated = random_problem(0)
    real = replace(simulated, stopwatch=FakeStopwatch(simulated))
    assert search(simulated).method != "single"
    best = search(real)
    assert (best.method, best.measured_ms) == ("single", 10)
    learned = search(real, "rl", 12, reward="measured")
    assert learned.measured_ms == 10 * len(set(learned.devices.values()))


def test_core_groups_must_beat_all_cores_as_one_device():
    cores = Problem((Op("a", 1), Op("b", 1)), (), Cluster((Device("cpu:0", "cpu"), Device("cpu:1", "cpu"))))
    best = search(replace(cores, stopwatch=FakeStopwatch(cores)))
    assert (best.method, best.among, best.measured_ms) == ("all cores", ("cpu:0",), 9)


def test_a_recipe_is_a_method_in_any_gradient_mode(random_problem):
    problem, ppo = random_problem(0, ops=30), placement.Recipe(samples=32, epochs=3)
    with torch.inference_mode():
        best = search(problem, ppo, 600)
    assert best.devices == search(problem, ppo, 600).devices
    assert best.history[0].evaluations == 32 and best.cost_ms < best.history[0].best_ms


def test_odd_shapes_of_problem():
    rng = random.Random(0)
    for count, devices, edges in itertools.product((1, 2, 40), (1, 3), (False, True)):
        ops = tuple(Op(str(i), rng.choice([0, 1])) for i in range(count))
        links = tuple(Edge("0", op.name, 10) for op in ops[1:] if edges)
        for method in ("auto", "anneal", "rl", "metis"):
            best = search(Problem(ops, links, gpus(devices)), method, 40)
            assert len(best.devices) == count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "magic"}, "Unknown method 'magic'"),
        ({"seconds": 0}, "budget"),
        ({"method": "expert"}, "no expert"),
        ({"method": "rl", "reward": "measured"}, "captured on this machine"),
    ],
)
def test_bad_options(random_problem, options, message):
    with pytest.raises(ValueError, match=message):
        placement.search(random_problem(0), **options)
