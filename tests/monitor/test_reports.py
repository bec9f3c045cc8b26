"""The ways out: the log, the banner, HTML, CSV, Perfetto, a comparison, and `mlsys-kit report`."""

import csv
import json
from html.parser import HTMLParser
from pathlib import Path

import msgspec
import pytest
from typer.testing import CliRunner

from mlsys_kit import monitor
from mlsys_kit.cli import app
from mlsys_kit.monitor.log import RankLog
from mlsys_kit.monitor.sweep import Totals
from mlsys_kit.monitor.table import Row
from mlsys_kit.workloads.faults import Loop, SimulatedGpu

SAMPLE = Path(__file__).with_name("log_version_1.json")
NAMES = ['<script>alert("x")</script>', "=1+1", "a[0] {b} (c), d", "\x1b[2J"]


@pytest.fixture(scope="module")
def awkward():
    with monitor.Monitor(timeline=True, program=NAMES[0]) as run:
        for name in NAMES:
            with monitor.region(name):
                pass
    return run.profile


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, text):
        self.texts.append(text.strip())


def ring(size, rank):
    row = Row("send", "isend", "", "", 1, -1, -1, (rank + 1) % size, 1024, 2, 2048, 30, 10, 20)
    totals = Totals(wall_ns=100, host_comm_ns=30)
    return RankLog(rank=rank, world_size=size, origin="simulated: a ring", totals=totals, table=[row])


def report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)])


def test_a_version_1_log_opens():
    profile = monitor.load(SAMPLE)
    assert profile.origin.startswith("recorded: ")
    assert profile.matrix.values.tolist() == [[0, 400], [0, 0]]
    assert sorted(profile.timeline.name) == ["recv", "send", "step", "step"]


def test_a_later_version_and_a_damaged_log_are_refused(tmp_path):
    log = json.loads(SAMPLE.read_text())
    first = log["ranks"][0]
    damaged = {
        "version 2 log": {**log, "version": 2},
        "timeline is damaged": {**log, "ranks": [{**first, "texts": []}]},
        r"table\[0\]": {**log, "ranks": [{**first, "table": [[1]]}]},
    }
    for message, content in damaged.items():
        (tmp_path / "log.json").write_text(json.dumps(content))
        with pytest.raises(ValueError, match=message):
            monitor.load(tmp_path)


@pytest.mark.parametrize("name", ["run.json", "run.json.gz", "RUN.JSON.GZ"])
def test_a_saved_log_loads_as_it_was(awkward, tmp_path, name):
    awkward.save(tmp_path / name)
    again = monitor.load(tmp_path)
    for table in ("ranks", "calls", "timeline"):
        assert getattr(again, table).equals(getattr(awkward, table))


def test_names_stay_text_in_the_page_the_csv_and_the_terminal(awkward, tmp_path):
    page = Page(awkward.html(against=awkward))
    assert set(NAMES) <= set(page.texts)
    assert not page.tags & {"script", "link", "img"} and not page.attributes & {"src", "href"}
    awkward.save(tmp_path / "calls.csv")
    with (tmp_path / "calls.csv").open(newline="", encoding="utf-8-sig") as file:
        assert [row["name"] for row in csv.DictReader(file)] == [NAMES[0], "'=1+1", *NAMES[2:]]
    assert NAMES[2] in awkward.banner() and "\x1b" not in awkward.banner()


def test_perfetto_gets_each_event_on_its_track_and_the_file_is_not_taken_for_a_trace(tmp_path):
    profile = SimulatedGpu().profile(Loop(steps=2))
    profile.save(tmp_path)
    profile.save_timeline(tmp_path / "timeline.json")
    records = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    tracks = {each["tid"]: each["args"]["name"] for each in records if each["name"] == "thread_name"}
    kernels = [(tracks[each["tid"]], each["dur"]) for each in records if each.get("cat") == "kernel"]
    assert kernels == [("GPU 0 stream 7", 3000)] * 6
    assert len(monitor.load(tmp_path).logs) == 1


@pytest.mark.parametrize(("saved", "renamed"), [("a.json", "b.json.gz"), ("a.json.gz", "b.json")])
def test_a_file_is_unpacked_by_its_content_and_not_its_name(awkward, tmp_path, saved, renamed):
    awkward.save(tmp_path / saved)
    assert monitor.load((tmp_path / saved).rename(tmp_path / renamed)).calls.equals(awkward.calls)


def test_an_empty_run_renders(tmp_path):
    with monitor.Monitor() as run:
        pass
    assert "No fault found." in run.profile.banner()
    assert "No fault found." in Page(run.profile.html(against=run.profile)).texts
    run.profile.save(tmp_path / "calls.csv")
    assert (tmp_path / "calls.csv").read_text(encoding="utf-8-sig").startswith("rank,region,name,count")
    with pytest.raises(ValueError, match="kept no timeline"):
        run.profile.save_timeline(tmp_path / "timeline.json")


def test_a_thousand_ranks_merge_and_the_missing_ones_are_named(tmp_path):
    for rank in set(range(1024)) - {5, 6, 7, 900}:
        monitor.Profile([ring(1024, rank)]).save(tmp_path / f"rank-{rank}.json")
    profile = monitor.load(tmp_path)
    assert profile.notes == ["Ranks 5-7, 900. Missing: no log."]
    assert profile.summary[["count", "size_bytes"]].values.tolist() == [[2 * 1020, 2048 * 1020]]
    assert (profile.matrix.loc[1023, 0], profile.matrix.values.sum()) == (2048, 2048 * 1020)
    assert len(profile.html()) < 500_000


def test_blocks_of_the_matrix_are_its_sums():
    profile = monitor.Profile(ring(10, rank) for rank in range(10))
    whole = profile.matrix.to_numpy()
    sums = [[whole[row : row + 4, column : column + 4].sum() for column in (0, 4, 8)] for row in (0, 4, 8)]
    assert whole.any()
    assert profile.matrix_of_blocks(4).values.tolist() == sums


def test_ranks_keep_their_own_names_on_one_timeline():
    logs = []
    for rank, names in enumerate((["a", "b"], ["c"])):
        with monitor.Monitor(timeline=True) as run:
            for name in names:
                with monitor.region(name):
                    pass
        logs.append(msgspec.structs.replace(run.profile.logs[0], rank=rank))
    timeline = monitor.Profile(logs).timeline
    assert timeline[["rank", "name"]].values.tolist() == [[0, "a"], [0, "b"], [1, "c"]]
    assert timeline.start_s[0] == 0
    assert timeline.start_s.is_monotonic_increasing


def test_imbalance_is_the_most_work_over_the_mean():
    idle = msgspec.structs.replace(ring(2, 1), totals=Totals(wall_ns=100, host_comm_ns=70))
    assert monitor.Profile([ring(2, 0), idle]).imbalance == pytest.approx(70 / 50 - 1)


def test_report_compares_two_runs_and_writes_every_file(tmp_path):
    runs = [SimulatedGpu().profile(Loop("tiny kernels", fixed, steps=2)) for fixed in (False, True)]
    for name, profile in zip(("before.json", "after.json"), runs, strict=True):
        profile.save(tmp_path / name)
    kernel = monitor.compare(*runs).set_index("name").loc["add_one"]
    assert [kernel.before_s, kernel.after_s] == pytest.approx([2000 * 2e-6, 2 * 2e-6])
    files = {option: tmp_path / f"out.{option}" for option in ("html", "csv", "perfetto")}
    options = [f"--{option}={path}" for option, path in files.items()]
    result = report(tmp_path / "after.json", "--against", tmp_path / "before.json", *options)
    assert result.exit_code == 0
    assert "No fault found." in result.output and "-4.0 ms" in result.output
    assert all("add_one" in path.read_text(encoding="utf-8") for path in files.values())


def test_report_says_what_is_wrong_and_never_writes_over_what_it_reads(tmp_path):
    log = tmp_path / "rank-0.json"
    log.write_bytes(SAMPLE.read_bytes())
    (tmp_path / "empty").mkdir()
    mistakes = {
        "No such file": [tmp_path / "absent"],
        "holds no monitor log": [tmp_path / "empty"],
        "is being read": [log, "--perfetto", log],
        "rank-0.json is being read": [tmp_path, "--perfetto", log],
        "report.html": [log, "--html", tmp_path / "absent" / "report.html"],
    }
    for message, arguments in mistakes.items():
        result = report(*arguments)
        assert (result.exit_code, message in result.output) == (1, True), result.output
    assert log.read_bytes() == SAMPLE.read_bytes()
