import gzip
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from mlsys_kit import placement

STORED = Path(__file__).parent / "stored"

PROFILE = """\
node2 -- Linear(in=4, out=4) -- forward_compute_time=1.5, backward_compute_time=3.0, activation_size=[10.0; 6.0], parameter_size=80.0
node1 -- Input0 -- forward_compute_time=9.0, backward_compute_time=0.0, activation_size=16.0, parameter_size=0.0
\tnode1 -- node2
"""  # noqa: E501


@pytest.mark.parametrize("name", ["saved.json", "saved.json.gz"])
def test_round_trip(random_problem, tmp_path, name):
    problem = random_problem(0)
    best = placement.search(problem, evaluations=100, progress=False)
    for value in (replace(problem, expert=best.devices), best):
        value.save(tmp_path / name)
        assert placement.load(tmp_path / name) == value


def test_a_placement_with_no_cost_comes_back(tmp_path):
    placed = placement.apply(torch.nn.Linear(2, 2), {"linear": "cpu:0"})
    placed.placement.save(tmp_path / "by hand.json")
    assert placement.load(tmp_path / "by hand.json").devices == {"linear": "cpu:0"}


def test_files_of_format_1_still_open():
    problem = placement.load(STORED / "problem_1.json", expert=STORED / "placement_1.json")
    best = placement.load(STORED / "placement_1.json")
    assert placement.evaluate(problem, problem.expert) == pytest.approx(best.cost_ms)
    assert len(set(best.devices.values())) == 2


def test_measured_costs_come_back_as_a_recording(random_problem, tmp_path):
    replace(random_problem(0), origin="measured: a laptop").save(tmp_path / "p.json")
    assert placement.load(tmp_path / "p.json").origin.startswith("recorded: a laptop, 2")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_pipedream_profile(tmp_path, encoding):
    (tmp_path / "graph.txt").write_text(PROFILE, encoding, newline="\r\n")
    problem = placement.load(tmp_path / "graph.txt")
    assert [(op.name, op.forward_ms, op.output_bytes) for op in problem.ops] == [
        ("node1", 0, 16),
        ("node2", 1.5, 16),
    ]
    assert placement.search(problem, "single").cost_ms == 4.5


@pytest.mark.parametrize(
    ("name", "cap"),
    [("vgg16", 1), ("gnmt", 1), ("resnet50", 1.11), ("inception_v3", 1.67), ("nasnetamobile", 3.62)],
)
def test_published_profiles_have_their_known_parallelism(reference, name, cap):
    problem = placement.load(reference / "placement" / "pipedream" / f"{name}.graph.txt.gz")
    single_ms = sum(op.forward_ms + op.backward_ms for op in problem.ops)
    # Ours is a little tighter: it takes the longest path of each pass, not one path for both.
    assert 0.97 * cap < single_ms / placement.lower_bounds(problem).critical_path_ms < cap + 0.005


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no ops"),
        (b"hello", "line 1"),
        (b'{"a": 1}', "not in our format"),
        (b'{"nodes": [{"id": 1}]}', "fpgaLatency"),
        (gzip.compress(PROFILE.encode())[:40], "ended before"),
        (json.dumps({"format": "mlsys_kit.placement.Problem", "version": 99}).encode(), "version 99"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, message):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(ValueError, match=f"Cannot read .*bad: .*{message}"):
        placement.load(tmp_path / "bad")
