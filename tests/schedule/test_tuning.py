"""The space, the model, the searches and the cache. No test depends on which schedule really is fastest."""

import dataclasses
import itertools
import math
import os
import subprocess
import sys
import time

import pytest
import torch

from mlsys_kit import schedule
from mlsys_kit.experiments.schedule import pick_quality
from mlsys_kit.hardware import cache, descriptions
from mlsys_kit.schedule import Schedule, bench, lowering, ranking
from mlsys_kit.schedule.cpu import generate
from mlsys_kit.schedule.expressions import Access, Affine
from mlsys_kit.schedule.nest import footprint
from mlsys_kit.schedule.search import search

PRODUCT = schedule.einsum("mk,kn->mn")
LAPTOP = dataclasses.replace(descriptions.description(), units=4, lanes=16, vector_bytes=32, registers=16)


def meta(*shapes):
    return [torch.empty(shape, device="meta") for shape in shapes]


def product_nest(m, n, k, device):
    posed = lowering.problem(PRODUCT, *meta((m, k), (k, n)), device=device)
    return posed.nests[0], posed.device


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MLSYS_KIT_CACHE", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    "steps", [{"h": 1, "r": 1}, {"h": 100, "r": 1}, {"h": 40, "r": 40, "c": 1}, {"h": 9, "c": 200}]
)
def test_a_footprint_is_the_number_of_distinct_elements(steps):
    box = {"h": 8, "r": 3, "c": 5}
    distinct = {
        sum(steps.get(i, 0) * at for i, at in zip(box, point, strict=True))
        for point in itertools.product(*map(range, box.values()))
    }
    runs, run_bytes, _ = footprint(Access("A", torch.float32, Affine.of(steps)), box)
    assert runs * run_bytes == 4 * len(distinct)


@pytest.mark.parametrize("device", [LAPTOP, "A100"], ids=["cpu", "gpu"])
def test_the_space_stays_small_as_dimensions_are_added(device):
    for count in (1, 2, 4):
        rows, columns = "abcd"[:count], "wxyz"[:count]
        result = "".join(itertools.chain(*zip(rows, columns, strict=True)))
        op = schedule.einsum(f"{rows}k,k{columns}->{result}")
        sizes = schedule.space_sizes(op, *meta([48] * (count + 1), [48] * (count + 1)), device=device)
        assert (sizes["after"] <= sizes["before"]).all()
        assert 1 < sizes["after"].iloc[-1] < 4000
    assert sizes["before"].iloc[0] > 1e30


def test_the_three_terms_follow_from_the_schedule():
    def score(m, n, side):
        nest, device = product_nest(m, n, 1024, "A100")
        tiles = {"batch": 1, "rows": side, "columns": side, "depth": 16}
        registers = {"rows": side // 8, "columns": side // 16}
        return ranking.score(
            nest, Schedule(tiles, registers, packed=(0, 1), width=4, warps=4, stages=3), device
        )

    assert score(4096, 4096, 64).locality > score(4096, 4096, 16).locality
    assert score(64 * 108, 64, 64).balance == pytest.approx(1)  # a block for each multiprocessor
    assert score(64 * 109, 64, 64).balance == pytest.approx(109 / 216)  # and one more
    assert score(64 * 108, 48, 64).balance == pytest.approx(48 / 64)
    assert score(64 * 27, 64, 64).parallelism == pytest.approx(
        score(64 * 108, 64, 64).parallelism / 4, rel=0.1
    )


@pytest.mark.parametrize("device", [LAPTOP, "A100"], ids=["cpu", "gpu"])
def test_a_long_reduction_with_a_small_output_is_split(device):
    table = schedule.rank(schedule.einsum("k,k->"), *meta([10**7], [10**7]), device=device)
    assert table["schedule"][0].split > 1
    assert table[["locality", "balance", "parallelism"]].stack().between(0, 1 + 1e-9).all()


def test_on_real_gpu_timings_the_top_8_beat_8_random_picks(reference):
    from benchmarks.schedule_recorded import recorded

    table = recorded(seeds=1)
    assert table["8 random picks"].round(2).tolist() == pytest.approx([0.66, 0.55], abs=0.011)
    assert (table["top 8"] > table["8 random picks"]).all()


def test_the_expected_best_of_8_random_picks():
    times = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
    bests = [1 / min(picks) for picks in itertools.combinations(times, 8)]
    assert pick_quality(times)["8 random picks"] == pytest.approx(sum(bests) / len(bests))


def test_searches_share_a_space_and_the_genetic_one_learns():
    nest, device = product_nest(900, 900, 900, LAPTOP)
    space = ranking.space(nest, device).schedules

    def trial(chosen):
        return bench.Trial(chosen, ranking.score(nest, chosen, device).predicted_s, 0.0)

    for method in ("model", "random", "exhaustive"):
        assert sorted(repr(t.schedule) for t in search(nest, device, trial, method)) == sorted(
            map(repr, space)
        )
    tried = list(search(nest, device, trial, "genetic", seed=1))
    assert tried == list(search(nest, device, trial, "genetic", seed=1))
    assert len({repr(t.schedule) for t in tried}) == len(tried) > 100
    first, later = (sum(t.measured_s for t in part) / len(part) for part in (tried[:100], tried[100:]))
    assert later < first


def test_tuning_builds_only_the_top_few_and_leaves_the_inputs_alone(own_cache):
    a, b = torch.randn(70, 50), torch.randn(50, 90)
    before = a.clone(), b.clone()
    kernel = schedule.tune(PRODUCT, a, b, top_k=3)
    assert torch.equal(a, before[0]) and torch.equal(b, before[1])
    table = kernel.candidates
    assert table["schedule"].tolist() == schedule.rank(PRODUCT, a, b)["schedule"].tolist()[:3]
    assert table["measured_s"][table["chosen"]].tolist() == [table["measured_s"].min()]
    assert "define void" in kernel.source
    first = kernel(a, b)
    kernel(b.T, a.T), kernel(-a, b)
    torch.testing.assert_close(first, a @ b)


def test_top_k_of_1_times_nothing(monkeypatch):
    monkeypatch.setattr(bench.timing, "compare", None)
    a = torch.randn(20, 20)
    assert schedule.tune(PRODUCT, a, a, top_k=1).candidates["status"].tolist() == ["not timed"]


@pytest.mark.parametrize(
    "fault",
    [lambda out, old: out.mul_(1.01), lambda out, old: out[17, 5].copy_(old[17, 5])],
    ids=["inexact", "unwritten"],
)
def test_a_wrong_candidate_is_never_chosen(fault, monkeypatch):
    real, numbers = generate.Function.build, itertools.count()

    def build(function, device):
        def faulty(*tensors):
            old = tensors[-1].clone()
            run(*tensors)
            fault(tensors[-1], old)

        run = real(function, device)
        return faulty if next(numbers) == 1 else run

    monkeypatch.setattr(generate.Function, "build", build)
    a = torch.randn(60, 60)
    table = schedule.tune(PRODUCT, a, a, top_k=3, use_cache=False).candidates
    assert table["status"].tolist() == ["ok", "wrong", "ok"]
    assert not table["chosen"][1]


def test_cancellation_is_not_taken_for_a_wrong_kernel():
    x = 1000 * torch.randn(4, 50_000)
    kernel = schedule.tune(schedule.einsum("nk->n"), x - x.mean(1, keepdim=True), top_k=3)
    assert set(kernel.candidates["status"]) == {"ok"}


def test_a_time_budget_is_kept(monkeypatch):
    clock_s = [0.0]

    def one_second(self, chosen):
        clock_s[0] += 1
        return bench.Trial(chosen, 1.0, 1.0)

    monkeypatch.setattr(time, "perf_counter", lambda: clock_s[0])
    monkeypatch.setattr(bench.Bench, "trial", one_second)
    a = torch.randn(200, 200)
    assert 3 <= schedule.tune(PRODUCT, a, a, method="exhaustive", seconds=5, use_cache=False).tuning_s <= 5


def test_the_result_says_when_torch_is_faster():
    a = torch.randn(30, 30)
    kernel = schedule.tune(PRODUCT, a, a, top_k=2)
    assert 0 < kernel.torch_s < math.inf
    kernel.time_s, kernel.torch_s = 2.0, 1.0
    assert "torch is faster, by 2.00 times" in repr(kernel)
    calls = []
    schedule.tune(schedule.define("Y[i, j] = exp(X[i, j])"), a, top_k=1, against=calls.append)
    assert calls


def test_what_misses_the_cache(own_cache, monkeypatch):
    def cached(text, x):
        return schedule.tune(schedule.define(text), x, top_k=2).cached

    text, x = "Y[i] = sum(2 * X[i, k])", torch.randn(40, 40)
    assert [cached(text, x), cached(text, x + 1)] == [False, True]
    assert not any(
        [cached(text.replace("2", "3"), x), cached(text, x.double()), cached(text, x.T), cached(text, x[1:])]
    )
    for entry in (own_cache / "schedule").iterdir():
        entry.write_bytes(entry.read_bytes()[:-3])
    assert [cached(text, x), cached(text, x)] == [False, True]
    with monkeypatch.context() as patch:
        patch.setattr(lowering, "description", lambda _: LAPTOP)
        assert not cached(text, x)
    monkeypatch.setattr(cache, "_source_digest", lambda package: b"another version")
    assert not cached(text, x)


def test_two_processes_share_the_cache_and_need_no_source_file(own_cache):
    program = (
        "import torch; from mlsys_kit import schedule; torch.set_num_threads(1); a = torch.ones(33, 33);"
        "print(schedule.tune(schedule.einsum('mk,kn->mn'), a, a, top_k=2)(a, a).mean().item())"
    )
    both = [
        subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, env=os.environ)
        for _ in range(2)
    ]
    assert [process.communicate()[0].strip() for process in both] == [b"33.0"] * 2
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert schedule.tune(PRODUCT, torch.ones(33, 33), torch.ones(33, 33), top_k=2).cached
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("device", [LAPTOP, "A100"], ids=["cpu", "gpu"])
@pytest.mark.parametrize("equation", ["mk,kn->mn", "nk->n", "kmn,nk->m", "mn->nm"])
def test_every_schedule_of_the_space_passes_the_check(equation, device):
    sizes = {"m": 37, "n": 50, "k": 5003}
    shapes = [[sizes[letter] for letter in operand] for operand in equation.partition("->")[0].split(",")]
    posed = lowering.problem(schedule.einsum(equation), *meta(*shapes), device=device)
    space = ranking.space(posed.nests[0], posed.device).schedules
    assert [ranking.check(posed.nests[0], chosen, posed.device) for chosen in space] == space


OWN = Schedule({"m": 7, "n": 16, "k": 4}, {"m": 3, "n": 8}, ("n", "m"), packed=(1,), width=8, vector="n")


def test_a_schedule_of_your_own_is_built():
    a, b = torch.randn(20, 9), torch.randn(9, 30)
    kernel = schedule.build(PRODUCT, a, b, schedules=[OWN])
    torch.testing.assert_close(kernel(a, b), a @ b)
    assert str(OWN) in kernel.source


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"tiles": {"m": 21, "n": 16, "k": 4}}, "no larger than the nest"),
        ({"tiles": {"m": 7, "n": 16}}, "a size for each of m, n, k"),
        ({"tiles": {"m": 0, "n": 16, "k": 4}}, "whole numbers"),
        ({"registers": {"m": 8, "n": 8}}, "inside its block"),
        ({"registers": {"k": 2, "n": 8}}, "only as vectors"),
        ({"registers": {"k": 3}, "vector": "k"}, "whole vectors"),
        ({"order": ("m",)}, "order has each"),
        ({"vector": "j"}, "vector is an index"),
        ({"width": 6}, "power of two"),
        ({"packed": (2,)}, "can be packed"),
        ({"split": 10}, "split must be"),
    ],
)
def test_a_schedule_that_breaks_a_rule_is_refused(change, rule):
    with pytest.raises(ValueError, match=rule):
        schedule.build(
            PRODUCT, torch.ones(20, 9), torch.ones(9, 30), schedules=[dataclasses.replace(OWN, **change)]
        )
