"""PyTorch profiler traces: other people's, with known answers, and small ones with one trap each."""

import gzip
import json

import numpy as np
import pytest
import torch

from mlsys_kit import monitor
from mlsys_kit.monitor import reading
from mlsys_kit.monitor.events import EVENT

COLUMNS = {
    "span_ns": "gpu_span_s",
    "busy_ns": "gpu_busy_s",
    "idle_ns": "gpu_idle_s",
    "compute_ns": "gpu_compute_s",
    "comm_ns": "gpu_comm_s",
    "comm_compute_overlap_ns": "comm_overlap_s",
    "sync_api_ns": "sync_wait_s",
    "d2h_wait_ns": "host_idle_s",
}
COUNTS = {
    "gpu_events": ["kernel", "nccl", "copy", "memset"],
    "sync_api_calls": ["sync"],
    "d2h_calls": ["idle"],
}


def record(name="k", ts=100, dur=10, cat="kernel", **arguments):
    return {"ph": "X", "cat": cat, "name": name, "pid": 0, "tid": 1, "ts": ts, "dur": dur, "args": arguments}


def write(path, records, **fields):
    path.write_text(json.dumps({**fields, "traceEvents": records}))
    return path


def test_every_known_answer_is_matched_to_the_nanosecond(reference):
    expected = json.loads((reference / "traces" / "expected.json").read_text())
    for name, answers in expected.items():
        profile = monitor.load(reference / "traces" / name, timeline=0)
        assert sorted(map(str, profile.ranks.index)) == sorted(answers["ranks"])
        for rank, row in profile.ranks.iterrows():
            calls = profile.calls[profile.calls["rank"] == rank]
            ours = {key: round(row[column] * 1e9) for key, column in COLUMNS.items()}
            ours |= {key: calls["count"][calls.kind.isin(kinds)].sum() for key, kinds in COUNTS.items()}
            ours["events"] = row.records
            theirs = {key: value for key, value in answers["ranks"][str(rank)].items() if key != "file"}
            assert {key: ours[key] for key in theirs} == theirs, (name, rank)


def test_real_slow_input_is_found_and_is_gone_with_workers(reference):
    before, after = (monitor.load(reference / "traces" / f"kineto2021_resnet50_workers{n}") for n in (0, 4))
    assert before.advice().fault.tolist() == ["slow input"]
    assert "slow input" not in after.advice().fault.tolist()


def test_a_trace_that_this_torch_writes_gives_the_profilers_own_times(tmp_path):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as peer:
        for batch in torch.utils.data.DataLoader(torch.ones(6, 64, 64), batch_size=2):
            with torch.profiler.record_function("step"):
                torch.bmm(batch, batch)
    peer.export_chrome_trace(str(tmp_path / "trace.json"))
    calls = monitor.load(tmp_path).calls.set_index("name")
    assert calls.loc["aten::bmm", ["region", "count"]].tolist() == ["step", 3]
    (theirs,) = (row for row in peer.key_averages() if row.key == "aten::bmm")
    assert calls.total_s["aten::bmm"] == pytest.approx(theirs.cpu_time_total / 1e6, abs=1e-7)
    assert calls.kind["DataLoader"] == "input"


def test_fractions_of_a_microsecond_since_1970_are_exact(tmp_path):
    text = json.dumps([record(ts="A", dur=0.1), record(ts="B", dur=0.1)])
    path = tmp_path / "bare-list.json"
    path.write_text(text.replace('"A"', "1700000000000000.001").replace('"B"', "1700000000000000.052"))
    assert monitor.load(path).logs[0].totals.gpu_busy_ns == 151


@pytest.mark.parametrize("base_us", [100, 2**43 - 9000, 2**43 - 500, 1_700_000_000_000_000])
def test_every_nanosecond_of_a_long_trace_is_exact_whatever_its_base(tmp_path, monkeypatch, base_us):
    monkeypatch.setattr(reading, "PIECE_BYTES", 8192)
    times = [f'{{"ph": "X", "cat": "kernel", "dur": 1, "ts": {base_us + n}.{n:03}}}' for n in range(1000)]
    (tmp_path / "t.json").write_text(f"[{', '.join(times)}]")
    starts_ns = np.frombuffer(monitor.load(tmp_path).logs[0].timeline, EVENT)["start_ns"]
    assert starts_ns.tolist() == [1000 * base_us + 1001 * n for n in range(1000)]


def test_both_spellings_of_nccl_are_communication_and_numbers_may_be_strings(tmp_path):
    records = [
        record("ncclKernel_AllReduce", 100),
        record("ncclDevKernel_SendRecv", 200),
        record("gemm", 205),
        record("Memcpy HtoD", "300", "4", "gpu_memcpy", bytes="4096", stream="7"),
    ]
    profile = monitor.load(write(tmp_path / "t.json", records))
    assert (profile.logs[0].totals.gpu_comm_ns, profile.logs[0].totals.comm_overlap_ns) == (20_000, 5_000)
    assert profile.calls.query("kind == 'copy'")[["size_bytes", "stream"]].values.tolist() == [[4096, 7]]


def test_files_without_a_rank_are_numbered_and_the_report_says_so(tmp_path):
    write(tmp_path / "worker10.json", [record(dur=10)])
    write(tmp_path / "worker9.json", [record(dur=9)])
    for name, other in (("config", '{"lr": 1}'), ("losses", "[1, 2]"), ("done", "true")):
        (tmp_path / f"{name}.json").write_text(other)
    profile = monitor.load(tmp_path)
    assert profile.ranks.gpu_busy_s.to_dict() == {0: 9e-6, 1: 10e-6}
    assert "states no rank" in profile.banner()


def test_ranks_with_different_base_times_share_one_clock(tmp_path):
    for rank, (base_ns, ts) in enumerate([(10**18, 5_000), (10**18 + 4_000_000, 1_500)]):
        job = {"rank": rank, "world_size": 2}
        write(tmp_path / f"{rank}.json", [record(ts=ts)], distributedInfo=job, baseTimeNanoseconds=base_ns)
    assert monitor.load(tmp_path).timeline.start_s.tolist() == [0, 0.0005]


def test_two_runs_in_one_folder_are_refused(tmp_path):
    write(tmp_path / "a.json", [record()], distributedInfo={"rank": 0, "world_size": 2})
    write(tmp_path / "b.json", [record()], distributedInfo={"rank": 0, "world_size": 2})
    with pytest.raises(ValueError, match=r"a\.json and b\.json both hold rank 0"):
        monitor.load(tmp_path)
    write(tmp_path / "b.json", [record()], distributedInfo={"rank": 3, "world_size": 4})
    with pytest.raises(ValueError, match=r"a\.json is from a run of 2 and b\.json is from a run of 4"):
        monitor.load(tmp_path)


def test_a_stray_byte_a_bom_and_a_zero_timestamp_do_no_harm(tmp_path):
    path = write(tmp_path / "t.json", [record("a?b"), record(ts=0)])
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"?", b"\xff"))
    profile = monitor.load(path)
    assert profile.calls.name.tolist() == ["a\ufffdb"]
    assert profile.ranks.loc[0, ["untimed", "wall_s"]].tolist() == [1, 10e-6]


@pytest.fixture
def long_trace(monkeypatch):
    """Many pieces, with arguments and a last key that look like the joint between two records."""
    monkeypatch.setattr(reading, "PIECE_BYTES", 8192)
    decoys = [{"a": 1}, {"b": 2}]
    records = [record('é}, {"' * (n % 3), 100 + 20 * n, decoys=decoys * (n % 7 == 0)) for n in range(2000)]
    return json.dumps({"traceEvents": records, "samples": [record()] * 400}, ensure_ascii=False).encode()


def test_a_trace_read_in_pieces_loses_nothing_and_is_never_held_whole(tmp_path, long_trace, monkeypatch):
    monkeypatch.setattr(reading, "MAX_HELD_BYTES", len(long_trace) // 2)
    (tmp_path / "t.json").write_bytes(long_trace)
    profile = monitor.load(tmp_path)
    assert sorted(profile.calls["count"]) == [666, 667, 667]
    assert profile.ranks.gpu_busy_s[0] == 2000 * 10e-6


def test_damage_is_refused_with_its_position(tmp_path, long_trace):
    at = long_trace.index(b'"ts": 30100')
    damaged = {
        f"cut off at byte {at:,}": long_trace[:at],
        rf"\(byte {at}\)": long_trace[:at] + b"?" + long_trace[at:],
        r"traceEvents\[1500\].ts": long_trace.replace(b'"ts": 30100', b'"ts": []'),
    }
    for message, content in damaged.items():
        (tmp_path / "t.json").write_bytes(content)
        with pytest.raises(ValueError, match=f"t.json: .*{message}"):
            monitor.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.json", b"", "cut off at byte 0"),
        ("t.json", b"name,time\n", "not JSON"),
        ("t.json", b'{"traceEvents": [{"args": {"blocks per SM": inf}}]}', "byte 44.*per SM.: inf"),
        ("t.json", b'{"lr": 1}', "neither a monitor log nor"),
        ("t.json", "{}".encode("utf-16"), "UTF-16"),
        ("t.json.gz", b"\x1f\x8b" + b"no gzip header", "gzip data"),
        ("t.json.gz", gzip.compress(b"[" + b"1" * 999)[:-9], "cut off or damaged"),
        ("t.json", json.dumps([record(ts=1e30)]).encode(), "Cannot read"),
        ("t.json", json.dumps([record(dur=1e30)]).encode(), "duration"),
        ("t.json", b'{"traceEvents": [], "distributedInfo": {"rank": -1}}', "rank -1"),
        ("t.json", b"{" + b" " * 9999, "more than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_get_a_message_that_names_the_cause(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(reading, "MAX_HELD_BYTES", 5000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        monitor.load(tmp_path / name)
