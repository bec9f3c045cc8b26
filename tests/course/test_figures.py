"""`figures` and `record`. With no card at hand, `record` is told that the CPU is one, and says CPU."""

import datetime
import gzip
import importlib
import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from mlsys_kit.cli import app
from mlsys_kit.experiments import monitor, recordings
from mlsys_kit.hardware import devices, files
from mlsys_kit.lab.course import catalogue
from mlsys_kit.lab.course.catalogue import FIGURES, Figure
from mlsys_kit.lab.course.recorded import OnAGpu

ROOT = Path(__file__).resolve().parents[2]
SAMPLE = Path(__file__).with_name("recording_1.json")  # of NAME, measured on a CPU
NAME = "controlflow.dynamic_overhead"


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Stands in for the kit's own folder."""
    (tmp_path / "data" / "recordings").mkdir(parents=True)
    importlib.import_module("mlsys_kit.experiments.papers")  # or it would keep the stand-in for good
    monkeypatch.setattr(files, "shipped", lambda folder: tmp_path / folder)
    return tmp_path / "data"


@pytest.fixture
def card(monkeypatch):
    run, cpu = Figure.run, devices.describe()

    def on_the_cpu(figure, quick, device):
        assert (quick, device) == (False, "cuda")
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: False)
            return run(figure, True, "cpu")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "describe", lambda _device: cpu)
    monkeypatch.setattr(Figure, "run", on_the_cpu)


@pytest.mark.parametrize("figure", FIGURES, ids=lambda figure: figure.name)
def test_each_figure_is_written_with_its_origin_and_survives_being_stored(figure, data, tmp_path):
    result = command("figures", figure.name, "--quick", "--out", tmp_path / "out")

    assert result.exit_code == 0, result.output
    pdf, svg, png, csv = (tmp_path / "out" / f"{figure.name}.quick.{s}" for s in ("pdf", "svg", "png", "csv"))
    table = pd.read_csv(csv)
    assert pdf.read_bytes().startswith(b"%PDF") and Image.open(png).width > 800
    assert table["origin"].str.match("(measured|recorded|simulated|paper): ").all()
    assert all(origin in svg.read_text(encoding="utf-8") for origin in table["origin"].unique())
    if figure.gpus and table["origin"].str.startswith("measured").any():
        recordings.write(tmp_path / "kept.json", table, devices.describe(devices.default_device()))
        labels = figure.draw(recordings.read(tmp_path / "kept.json").table).findobj(
            lambda artist: artist.get_gid() == "origin"
        )
        kinds = {label.get_text().partition(":")[0] for label in labels}
        assert "recorded" in kinds and "measured" not in kinds


def test_the_catalogue_has_every_pair_and_the_docs_name_each():
    text, names = (ROOT / "docs" / "papers.md").read_text(encoding="utf-8"), {f.name for f in FIGURES}
    for technique in {figure.technique for figure in FIGURES}:
        experiments, views = (
            vars(importlib.import_module(f"mlsys_kit.{package}.{technique}"))
            for package in ("experiments", "views")
        )
        for name in experiments.keys() & views.keys():
            if "quick" in getattr(experiments[name], "__annotations__", ()):
                assert f"{technique}.{name}" in names
    assert {name for name in names if f"`{name}`" not in text} == set()


def test_names_choose_figures_and_a_wrong_one_lists_the_choices():
    assert catalogue.choose([]) == list(FIGURES)
    assert [f.name for f in catalogue.choose(["binopt", NAME, NAME])] == [NAME, "binopt.five_layers"]
    result = command("figures", "shedule")
    assert result.exit_code == 1 and "'shedule'" in result.output and "schedule.claims" in result.output


def test_each_technique_runs_in_a_process_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(Figure, "run", None)
    (tmp_path / "schedule.space_growth.quick.csv").mkdir()  # so that the first one fails

    result = command("figures", "schedule.space_growth", "monitor.three_views", "--quick", "--out", tmp_path)

    assert result.exit_code == 1 and "Failed: schedule." in result.output
    assert (tmp_path / "monitor.three_views.quick.pdf").exists()


def test_a_folder_that_cannot_be_written_is_refused_before_anything_runs(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(Figure, "run", None)
    result = command("figures", "--out", tmp_path / "file" / "below")
    assert result.exit_code == 1 and result.output.startswith("Cannot write in")


def test_record_refuses_without_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = command("record", "--out", tmp_path / "data")
    assert result.exit_code == 1 and "no GPU" in result.output and not list(tmp_path.iterdir())


def test_record_stamps_what_it_writes_and_the_labs_show_it(data, card):
    assert "no GPU recordings" in OnAGpu("controlflow")._repr_html_()

    result = command("record", NAME, "controlflow.layer_per_device", "controlflow.rank_scaling")

    assert result.exit_code == 0 and "needs 2 GPUs" in result.output, result.output
    (file,) = (data / "recordings").iterdir()
    recording = recordings.read(file)
    assert recording.hardware == devices.describe("cpu") and torch.__version__.startswith(
        recording.versions["torch"]
    )
    assert (datetime.date.today() - recording.date).days in (0, 1)
    assert set(recording.table["origin"]) == {
        f"recorded: {recording.hardware}, {recording.date}",
        "paper: Yu et al., EuroSys 2018",
    }
    assert "image/png" in OnAGpu("controlflow")._repr_html_() and not OnAGpu("schedule").recordings


def test_record_keeps_no_cpu_numbers_as_a_cards_and_loses_nothing(data, card, monkeypatch):
    kept = Path(shutil.copy(SAMPLE, recordings.path(data, "monitor.overhead")))
    monkeypatch.setattr(devices, "describe", lambda _device: "a card")
    monkeypatch.setattr(monitor, "record", lambda folder: (folder / "monitor").mkdir())

    result = command("record", "monitor.accuracy", "monitor.overhead")

    failures = re.findall(r"FAILED: .*nothing in it was measured on a card", result.output)
    assert result.exit_code == 1 and len(failures) == 2
    assert list(kept.parent.iterdir()) == [kept] and kept.read_bytes() == SAMPLE.read_bytes()
    assert (data / "monitor").is_dir()  # the job after the failures still ran


@pytest.mark.gpu
def test_record_on_a_card(tmp_path):
    assert command("record", NAME, "monitor.three_views", "--out", tmp_path).exit_code == 0
    assert recordings.read(recordings.path(tmp_path, NAME)).hardware == torch.cuda.get_device_name()
    assert len(list((tmp_path / "monitor").iterdir())) == len(monitor.PROGRAMS)


def test_figures_draws_a_recording_beside_its_own_and_outlives_a_damaged_one(data, tmp_path):
    shutil.copy(SAMPLE, recordings.path(data, NAME))
    recordings.path(data, "controlflow.executors").write_text("{")

    result = command("figures", "controlflow.executors", NAME, "--quick", "--out", tmp_path)

    assert result.exit_code == 1 and "Failed: controlflow.executors.recorded." in result.output
    here, recorded = (pd.read_csv(tmp_path / f"{NAME}.{kind}.csv") for kind in ("quick", "recorded"))
    assert here["origin"][0].startswith("measured: ") and recorded["origin"][0].startswith("recorded: ")
    stored = json.loads(SAMPLE.read_text())["columns"]["percent_slower"]
    assert recorded["percent_slower"].tolist() == pytest.approx(stored)


def test_a_recordings_text_stays_text(data):
    recordings.path(data, NAME).write_text(SAMPLE.read_text().replace("cores", "<script>"))
    assert "<script>" not in OnAGpu(NAME)._repr_html_()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recording_reads_as_an_editor_saves_it(encoding, tmp_path):
    text = json.dumps(json.loads(SAMPLE.read_text()), indent=2).replace("\n", "\r\n")
    (tmp_path / "saved.json").write_bytes(text.encode(encoding))
    assert recordings.read(tmp_path / "saved.json") == recordings.read(SAMPLE)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-20], "char"),
        (lambda text: text.replace(b'"version":1', b'"version":2'), "$.version"),
        (lambda text: text.replace(b'"origin"', b'"source"'), "origin"),
        (lambda text: text.replace(b'"batch":[', b'"batch":[1,'), "one length"),
        (
            lambda text: re.sub(rb'"batch":\[[^,]+', b'"batch":["many"', text),
            "'batch' mixes text and numbers",
        ),
        (lambda text: b"[" * 100_000, "recursion"),
        (lambda text: text + b" " * recordings.MAX_BYTES, "larger than"),
        (gzip.compress, "plain JSON"),
    ],
)
def test_a_bad_recording_is_refused_by_name_and_cause(damage, cause, tmp_path):
    (tmp_path / "bad.json").write_bytes(damage(SAMPLE.read_bytes()))
    with pytest.raises(ValueError, match=rf"bad\.json.*{re.escape(cause)}"):
        recordings.read(tmp_path / "bad.json")
