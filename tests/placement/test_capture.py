import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from mlsys_kit import placement
from mlsys_kit.placement import Cluster, Device, DoesNotFit, Link, Problem, Roofline, gpus
from mlsys_kit.placement.calibration import calibrated
from mlsys_kit.workloads.translation import NMT, Transformer
from mlsys_kit.workloads.vision import Inception, ResNet

CORES = ["cpu:0", "cpu:1"]


def test_capture_and_search_leave_the_model_the_inputs_and_the_seed_alone():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())
    x = torch.randn(5, 8)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    problem = placement.capture(model, (x,), devices=CORES)
    best = placement.search(problem, evaluations=50, progress=False)
    learned = placement.search(problem, "rl", evaluations=8, reward="measured", progress=False)
    assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert model.training and all(p.grad is None for p in model.parameters())
    assert problem.is_real and problem.origin.startswith("measured")
    product = next(op for op in problem.ops if op.name == "1.linear")
    assert product.forward_ms["cpu"] > 0 and product.backward_ms["cpu"] > 0
    assert best.measured_ms > 0 and learned.measured_ms > 0
    assert placement.apply(model, best)(x).shape == (5, 8)


def test_described_costs_follow_flops_bytes_and_launch_time():
    with torch.device("meta"):
        model, x = nn.Linear(1000, 2000, bias=False), torch.empty(500, 1000)
    flops, moved_bytes = 2 * 500 * 1000 * 2000, 4 * (500 * 1000 + 1000 * 2000 + 500 * 2000)
    for card, forward_ms in [
        (Roofline(1, 1e9, 0.25), 0.25 + flops / 1e9),
        (Roofline(1e9, 1, 0), moved_bytes / 1e6),
    ]:
        problem = placement.capture(model, (x,), devices=gpus(2, card=card), training=False)
        assert placement.search(problem, "single").cost_ms == pytest.approx(forward_ms)
        assert problem.origin.startswith("simulated") and not problem.is_real
    problem = placement.capture(model, (x.requires_grad_(),), devices=gpus(1, card=Roofline(1, 1e9, 0)))
    assert placement.search(problem, "single").cost_ms == pytest.approx(3 * flops / 1e9)


def test_tied_weights_count_once_and_buffers_and_activations_count():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Tanh(), nn.Linear(8, 8, bias=False))
    model[2].weight = model[0].weight
    model.append(nn.BatchNorm1d(8, affine=False))
    x = torch.randn(1000, 8)
    inference, training = (placement.capture(model, (x,), devices=gpus(1), training=t) for t in (False, True))
    buffer_bytes = 2 * 8 * 4 + 8
    assert sum(op.resident_bytes for op in inference.ops) == 256 + buffer_bytes
    assert sum(op.resident_bytes for op in training.ops) == 2 * 256 + buffer_bytes

    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.setdefault(t.data_ptr(), t), lambda t: t):
        model(x)
    activation_bytes = sum(t.nbytes for t in saved.values() if t.nbytes == x.nbytes)
    assert sum(op.saved_bytes for op in training.ops) == pytest.approx(activation_bytes, rel=0.01)
    with pytest.raises(DoesNotFit, match="short"):
        placement.search(placement.capture(model, (x,), devices=gpus(1), memory_bytes={"gpu:0": 9000}))


def test_tied_weights_are_placed_as_one_under_every_name():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    problem = placement.capture(model, (torch.randn(2, 8),), devices=gpus(2))
    assert len([op for op in problem.ops if op.name.endswith("weight")]) == 1


@pytest.mark.parametrize(
    ("make", "millions"), [(Inception, 23.8), (ResNet, 25.6), (NMT, 134.0), (Transformer, 77.1)]
)
def test_workloads_have_their_usual_sizes(make, millions):
    with torch.device("meta"):
        assert sum(p.numel() for p in make().parameters()) / 1e6 == pytest.approx(millions, abs=0.06)


def test_the_experts_nmt_split_gives_each_layer_a_device():
    model, cluster = NMT(4, 8, 11), gpus(4)
    problem = placement.capture(
        model, model.example(2, 3), devices=cluster, expert=model.expert(cluster.names)
    )
    cells = {name: device for name, device in problem.expert.items() if "lstm_cell" in name}
    assert len(cells) == 2 * 4 * 3
    assert all(device == f"gpu:{name.split('.')[1]}" for name, device in cells.items())


def test_bad_arguments():
    model, x = nn.Linear(2, 2), torch.ones(2)
    with pytest.raises(TypeError, match="tuple of its inputs"):
        placement.capture(model, x)
    with pytest.raises(ValueError, match="Unknown device 'tpu:0'"):
        placement.capture(model, (x,), devices=["cpu:0", "tpu:0"])
    with pytest.raises(ValueError, match="distinct"):
        placement.capture(model, (x,), devices=["cpu", "cpu:0"])
    with pytest.raises(ValueError, match="module 'decoder'"):
        placement.capture(model, (x,), devices=gpus(1), expert={"": "gpu:0", "decoder": "gpu:0"})


def test_calibration_recovers_the_machines_speed_and_the_links_overhead(random_problem):
    def machine(slowdown, overhead_ms):
        devices = tuple(Device(name, "fast") for name in "ab")
        wire = Link(10.0, overhead_ms=overhead_ms)
        problem = random_problem(0, ops=30, training=False)
        ops = (replace(op, forward_ms={"fast": slowdown * op.forward_ms["fast"]}) for op in problem.ops)
        cluster = Cluster(devices, links={"a": {"b": wire}, "b": {"a": wire}})
        return Problem(tuple(replace(op, backward_ms={"fast": 0}) for op in ops), problem.edges, cluster)

    truth = machine(slowdown=1.5, overhead_ms=0.06)
    clock = SimpleNamespace(times_ms=lambda rivals: [placement.evaluate(truth, p.devices) for p in rivals])
    fitted = calibrated(replace(machine(slowdown=1, overhead_ms=0.01), stopwatch=clock))
    assert fitted.ops[5].forward_ms == pytest.approx(truth.ops[5].forward_ms)
    assert fitted.cluster.between("b", "a").overhead_ms == pytest.approx(0.06, abs=0.0011)
