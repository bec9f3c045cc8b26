"""The sweep against definitions that look at every nanosecond, or at every event, in plain Python."""

import random
from collections import defaultdict

import numpy as np
import pytest

from mlsys_kit.monitor.events import OVERFLOW, Kind, Names, blank, book
from mlsys_kit.monitor.sweep import HANDOVER_NS, QUEUED_GAP_NS, Sweep

seeds = pytest.mark.parametrize("seed", range(12))


def random_events(seed, names, count=200, unit=1):
    rng, events = np.random.default_rng(seed), blank(count)
    events["kind"] = rng.choice([kind for kind in Kind if kind != Kind.IDLE], count)
    events["name"] = rng.choice([names[name] for name in ("a", "b", "Pageable")], count)
    events["thread"], events["size_bytes"] = rng.integers(2, size=count), rng.integers(9, size=count)
    events["start_ns"] = rng.permutation(np.arange(1, 900))[:count] * unit
    events["end_ns"] = events["start_ns"] + rng.choice([0, 1, 3, 20], count) * unit
    return events


def swept(names, events, rows=10_000):
    sweep = Sweep(names, rows)
    sweep.add(events)
    return sweep


@seeds
def test_totals_are_the_sizes_of_sets_of_instants(seed):
    names = Names(100)
    events = random_events(seed, names)

    def instants(*kinds):
        return {t for e in events if e["kind"] in kinds for t in range(e["start_ns"], e["end_ns"])}

    totals = swept(names, events).totals(0)
    compute, comm, copies = instants(Kind.KERNEL), instants(Kind.NCCL), instants(Kind.COPY)
    work = events[events["kind"] >= Kind.KERNEL]
    assert totals.gpu_busy_ns == len(compute | comm | copies | instants(Kind.MEMSET))
    assert totals.gpu_span_ns == work["end_ns"].max() - work["start_ns"].min()
    assert (totals.gpu_compute_ns, totals.gpu_comm_ns) == (len(compute), len(comm))
    assert (totals.comm_overlap_ns, totals.copy_overlap_ns) == (len(compute & comm), len(compute & copies))
    assert totals.input_wait_ns == len(instants(Kind.INPUT))
    assert totals.host_comm_ns == len(instants(Kind.COMM, Kind.SEND))


@seeds
def test_the_table_is_a_group_by(seed):
    names, groups = Names(100), defaultdict(list)
    events = random_events(seed, names)
    for e in events:
        bucket = 2 ** int(e["size_bytes"]).bit_length() // 2
        key = Kind(e["kind"]).name.lower(), names.texts[e["name"]], e["thread"], bucket
        groups[key].append((e["end_ns"] - e["start_ns"], e["size_bytes"]))
    expected = {
        key: (len(times), sum(sizes), sum(times), min(times), max(times))
        for key, (times, sizes) in ((key, zip(*pairs, strict=True)) for key, pairs in groups.items())
    }
    assert expected == {
        (r.kind, r.name, r.thread, r.bucket_bytes): (r.count, r.size_bytes, r.total_ns, r.min_ns, r.max_ns)
        for r in swept(names, events).table.rows()
    }


@seeds
def test_a_full_table_loses_no_event_and_no_time(seed):
    names = Names(100)
    events = random_events(seed, names)
    rows = swept(names, events, rows=5).table.rows()
    assert sum(row.name != OVERFLOW for row in rows) == 5
    assert len(rows) <= 5 + len(Kind)
    assert sum(row.count for row in rows) == len(events)
    assert sum(row.total_ns for row in rows) == (events["end_ns"] - events["start_ns"]).sum()


@seeds
def test_batches_out_of_order_within_the_window_give_what_one_batch_gives(seed):
    names, rng = Names(100), random.Random(seed)
    events = np.sort(random_events(seed, names, unit=1500), order="start_ns")
    whole, streamed = swept(names, events), Sweep(names, 10_000, window=12)
    arrivals = events[sorted(range(len(events)), key=lambda index: index + rng.uniform(0, 10))]
    for batch in np.array_split(arrivals, rng.randint(5, 60)):
        streamed.add(batch)
        streamed.finished(blank())  # a checkpoint changes nothing
        assert len(streamed.waiting) <= 24
    streamed = streamed.finished(blank())
    assert streamed.totals(0) == whole.totals(0)
    assert sorted(map(repr, streamed.table.rows())) == sorted(map(repr, whole.table.rows()))


def test_a_record_that_comes_after_its_window_is_counted_as_late():
    sweep, events = Sweep(Names(10), 10), blank(2)
    events[["kind", "start_ns", "end_ns"]] = [(Kind.KERNEL, 50, 60), (Kind.KERNEL, 10, 20)]
    sweep.add(events[:1])
    sweep.add(events[1:])
    assert sweep.totals(0).late == 1
    assert sweep.table.rows()[0].total_ns == 20


def run_program(steps, skipping):
    """A host and one stream. Returns the events, and the time at which both are done."""
    now = free = 1
    events = []
    for action, time_ns in [("launch", 1), *steps, ("launch", 1)]:
        if action == "launch":
            start = max(now, free)
            free = start + time_ns
            events.append((Kind.KERNEL, start, free))
        elif action == "work":
            now += time_ns
        elif action != skipping:
            end = max(now, free) if action == "sync" else now + time_ns
            events.append((Kind.SYNC if action == "sync" else Kind.INPUT, now, end))
            now = end
        elif action == "input":
            now += min(time_ns, HANDOVER_NS)
    return events, free


@pytest.mark.parametrize("seed", range(60))
def test_a_predicted_saving_is_what_the_program_gains_without_those_waits(seed):
    rng = random.Random(seed)
    actions = rng.choices(["launch", "work", "sync", "input"], [4, 2, 1, 2], k=30)
    steps = [(action, rng.randint(1_000_000, 9_000_000)) for action in actions]
    listed, end_ns = run_program(steps, None)
    events = blank(len(listed))
    events[["kind", "start_ns", "end_ns"]] = listed
    totals = swept(Names(10), events).totals(end_ns)
    for predicted_ns, action in ((totals.missed_overlap_ns, "sync"), (totals.slow_input_ns, "input")):
        saved_ns = end_ns - run_program(steps, action)[1]
        assert predicted_ns == pytest.approx(saved_ns, abs=len(steps) * QUEUED_GAP_NS)


def test_each_thread_has_its_own_regions_and_ops_and_else_the_main_threads_region():
    regions, ops, calls = blank(3), blank(1), blank(5)
    regions[["thread", "link", "start_ns", "end_ns"]] = [(9, 2, 20, 30), (5, 1, 10, 90), (3, 3, 20, 40)]
    ops[["thread", "site", "start_ns", "end_ns"]] = [(3, 7, 20, 30)]
    calls["kind"] = Kind.API
    calls[["thread", "start_ns"]] = [(9, 25), (3, 25), (9, 35), (4, 25), (5, 95)]
    book(calls, regions, ops)
    assert calls[["region", "site"]].tolist() == [(2, 0), (3, 7), (1, 0), (1, 0), (0, 0)]


def test_a_call_takes_the_innermost_region_and_the_outermost_op():
    regions, ops, calls = blank(2), blank(2), blank(5)
    regions[["region", "link", "start_ns", "end_ns"]] = [(0, 1, 10, 50), (1, 2, 10, 30)]
    ops[["site", "start_ns", "end_ns"]] = [(8, 12, 14), (7, 11, 20)]
    calls["kind"], calls["start_ns"] = Kind.API, [5, 10, 13, 30, 50]
    book(calls, regions, ops)
    assert calls["region"].tolist() == [0, 2, 2, 1, 0]
    assert calls["site"].tolist() == [0, 0, 7, 0, 0]
