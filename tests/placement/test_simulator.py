import collections
import functools
import json
import random

import pytest

from mlsys_kit import placement
from mlsys_kit.placement import Cluster, Device, DoesNotFit, Edge, Link, Op, Problem


def anywhere(problem, seed):
    rng = random.Random(seed)
    return {op.name: rng.choice(problem.cluster.names) for op in problem.ops}


def longest_path(problem, devices):
    """The step as a graph of tasks, each after those it needs and after the last on its device or link."""
    link, kinds = problem.cluster.link, {d.name: d.kind for d in problem.cluster.devices}
    order = [op.name for op in problem.ops]
    tasks, last, arrival, first = [], {}, {}, {}
    for edge in sorted(problem.edges, key=lambda e: order.index(e.target)):
        if devices[edge.source] != devices[edge.target]:
            first.setdefault((edge.source, edge.output, devices[edge.target]), edge)

    def task(lane, time_ms, *needs):
        tasks.append((time_ms, [*needs, *([last[lane]] if lane in last else [])]))
        last[lane] = len(tasks) - 1
        return last[lane]

    def send(key, a, b):
        lane = (a, b) if link.contended else object()
        wire = task(lane, first[key].size_bytes / 1e6, task(a, link.overhead_ms))
        arrival[key] = task(object(), link.latency_ms, wire)

    def inputs(op):
        keys = [(e.source, e.output, devices[op.name]) for e in problem.edges if e.target == op.name]
        return [key for key in keys if key in first and first[key].target == op.name]

    for op in problem.ops:
        here = devices[op.name]
        for key in inputs(op):
            task(here, link.overhead_ms, arrival[key])
        task(here, op.forward_ms[kinds[here]])
        for key in sorted((key for key in first if key[0] == op.name), key=lambda key: key[1]):
            send(key, here, key[2])
    if problem.ops[0].backward_ms:
        last.update(dict.fromkeys(kinds, task("loss", 0, *(last[d] for d in kinds if d in last))))
        for op in reversed(problem.ops):
            here = devices[op.name]
            for key in sorted(key for key in first if key[0] == op.name and first[key].gradient):
                task(here, link.overhead_ms, arrival[key])
            task(here, op.backward_ms[kinds[here]])
            for key in inputs(op):
                if first[key].gradient:
                    send(key, here, devices[key[0]])

    @functools.cache
    def end(index):
        return tasks[index][0] + max(map(end, tasks[index][1]), default=0)

    return max(map(end, range(len(tasks))))


@pytest.mark.parametrize("training", [False, True])
def test_step_time_is_the_longest_path_through_its_tasks(random_problem, training):
    for seed in range(60):
        problem = random_problem(seed, training=training)
        devices = anywhere(problem, seed)
        step_ms = placement.evaluate(problem, devices)
        assert step_ms == pytest.approx(longest_path(problem, devices))
        assert step_ms >= max(placement.lower_bounds(problem)) - 1e-9


def test_timeline_has_no_overlaps_and_its_critical_path_no_gaps(random_problem):
    for seed in range(20):
        problem = random_problem(seed)
        problem = problem.on(Cluster(problem.cluster.devices, Link(1.0)))
        devices = anywhere(problem, seed)
        table = placement.simulate(problem, devices)
        for _, lane in table.groupby(["device", "target"]):
            assert (lane.start_ms.to_numpy()[1:] >= lane.end_ms.to_numpy()[:-1] - 1e-9).all()
        path = table[table.critical]
        assert (path.end_ms - path.start_ms).sum() == pytest.approx(placement.evaluate(problem, devices))


def pair(link=Link(1.0), memory_bytes=None):  # noqa: B008
    return Cluster((Device("a", memory_bytes=memory_bytes), Device("b", memory_bytes=memory_bytes)), link)


def test_transfers_queue_for_a_link_and_a_tensor_travels_once():
    ops = Op("make", 1), Op("use", 1), Op("again", 1)
    edges = Edge("make", "use", 5e6, 0), Edge("make", "use", 5e6, 1), Edge("make", "again", 5e6, 0)
    devices = {"make": "a", "use": "b", "again": "b"}
    assert placement.evaluate(Problem(ops, edges, pair()), devices) == 13
    assert placement.evaluate(Problem(ops, edges, pair(Link(1.0, contended=False))), devices) == 8


def test_memory_holds_weights_live_outputs_saved_values_and_copies():
    def chain(backward_ms, saved_bytes):
        ops = tuple(Op(name, 1, backward_ms, 1000, 100, saved_bytes) for name in "wxyz")
        return Problem(ops, tuple(Edge(a, b, 100) for a, b in ("wx", "xy", "yz")), pair(memory_bytes=4210))

    together, split = dict.fromkeys("wxyz", "a"), dict(zip("wxyz", "aaab", strict=True))
    assert placement.peak_memory(chain(0, 0), together) == {"a": 4200, "b": 0}
    assert placement.peak_memory(chain(0, 0), split) == {"a": 3200, "b": 1200}
    assert placement.peak_memory(chain(1, 7), together)["a"] == 4228
    with pytest.raises(DoesNotFit, match="a needs 4,228 bytes and is 18 short"):
        placement.evaluate(chain(1, 7), together)


@pytest.mark.parametrize("training", [False, True])
def test_a_placement_is_refused_exactly_when_its_peak_does_not_fit(random_problem, training):
    for seed in range(10):
        ample = random_problem(seed, training=training)
        devices = placement.search(ample, "random", evaluations=1, seed=seed).devices
        peak = max(placement.peak_memory(ample, devices).values())
        fitting, short = (random_problem(seed, training=training, memory_bytes=peak + n) for n in (0, -1))
        assert placement.evaluate(fitting, devices) == placement.evaluate(ample, devices)
        with pytest.raises(DoesNotFit, match="is 1 short"):
            placement.evaluate(short, devices)


def test_a_view_keeps_its_base_alive():
    ops = Op("base", 1, 0, 0, 100), Op("view", 0), Op("other", 1, 0, 0, 50), Op("use", 1, 0, 0, 1)
    edges = Edge("base", "view", 100), Edge("view", "use", 100), Edge("other", "use", 50)
    devices = {op.name: "a" for op in ops}
    assert placement.peak_memory(Problem(ops, edges, pair()), devices)["a"] == 151


def test_heft_gives_its_published_schedule(reference):
    example = json.loads((reference / "placement" / "heft_example.json").read_text())
    ops = tuple(Op(str(i), dict(zip("012", row, strict=True))) for i, row in enumerate(example["compute"]))
    edges = tuple(Edge(str(a), str(b), ms * 1e6, output=b) for a, b, ms in example["edges"])
    problem = Problem(ops, edges, Cluster(tuple(Device(d, d) for d in "012"), Link(1.0, contended=False)))
    best = placement.search(problem, "heft")
    assert best.cost_ms == example["heft"]["makespan"] == 80
    assert [int(device) for device in best.devices.values()] == example["heft"]["processor"]
    table = placement.simulate(problem, best.devices).query("activity == 'forward'")
    assert table.end_ms.tolist() == example["heft"]["finish"]
    assert placement.search(problem, "single").cost_ms == example["best_single_processor"]


def test_published_expert_scores(workloads):
    scored = collections.Counter()
    for name, expected in json.loads((workloads / "expected.json").read_text()).items():
        if expected["expert"]:
            split = workloads / "experts" / f"{name.removeprefix('layer_')}_expert.json"
            split = split if split.exists() else split.with_name(split.name.replace("training", "inference"))
            problem = placement.load(workloads / f"{name}.json.gz", expert=split)
            cost_ms = placement.evaluate(problem, problem.expert)
            assert cost_ms == pytest.approx(expected["expert"], rel=1e-12)
            assert max(placement.loads(problem, problem.expert).values()) == cost_ms
            scored[problem.objective] += 1
    assert scored == {"pipeline": 7}


@pytest.mark.parametrize(
    ("ops", "edges", "message"),
    [
        ([Op("x", 1), Op("y", 1)], [Edge("x", "y"), Edge("y", "x")], "cycle: x -> y -> x"),
        ([Op("x", {"cpu": 1})], [], "'x' is missing its cost .* kind 'gpu'"),
        ([Op("x", {"gpu": None})], [], "'x' can run on none"),
        ([Op("x", float("nan"))], [], "forward_ms of 'x' must be a finite"),
        ([Op("x", 1), Op("x", 1)], [], "Two ops are called 'x'"),
        ([Op("x", 1)], [Edge("x", "y")], "unknown op 'y'"),
        ([], [], "no ops"),
    ],
)
def test_a_bad_problem_is_refused_by_name(ops, edges, message):
    with pytest.raises(ValueError, match=message):
        Problem(tuple(ops), tuple(edges), pair())


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ({"x": "a", "y": "tpu"}, "Unknown device 'tpu'"),
        ({"x": "a"}, "'y' has no device"),
        ({"x": "a", "y": "a", "z": "a"}, "no op called 'z'"),
        ({"x": "a", "y": "b"}, "'x' and 'y' must share a device"),
    ],
)
def test_a_bad_placement_is_refused_by_name(devices, message):
    problem = Problem((Op("x", 1, colocate="both"), Op("y", 1, colocate="both")), (), pair())
    with pytest.raises(ValueError, match=message):
        placement.evaluate(problem, devices)
