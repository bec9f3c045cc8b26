"""The command line as a whole, and `doctor`."""

import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from mlsys_kit.cli import app
from mlsys_kit.hardware import cuda, doctor

COMMANDS = ["lab", "figures", "monitor", "report", "notebooks", "grade", "record", "doctor"]


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(name):
    result = CliRunner().invoke(app, [name, "--help"])
    assert result.exit_code == 0 and "Usage" in result.output


@pytest.mark.parametrize("arguments", [["--help"], ["figures", "--list"]])
def test_help_and_the_list_of_figures_import_nothing_heavy(arguments):
    program = [sys.executable, "-X", "importtime", "-m", "mlsys_kit", *arguments]
    run = subprocess.run(program, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "numpy", "pandas", "matplotlib"}
    assert "monitor" in run.stdout


def unavailable():
    return {(row.part, row.name) for row in doctor.capabilities() if row.missing}


def test_doctor_covers_every_technique_and_names_each_remedy_once(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = CliRunner().invoke(app, ["doctor"])
    rows = {tuple(line.split()[:2]) for line in result.output.splitlines()}
    for technique in ("controlflow", "placement", "schedule", "monitor", "binopt"):
        assert {("yes", technique), ("no", technique)} <= rows
    assert result.exit_code == 0 and result.output.count("an NVIDIA GPU") == 1


def test_doctor_says_what_goes_without_nvrtc_and_without_a_compiler(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(doctor, "_installed", lambda _module: True)
    monkeypatch.setattr(doctor.shutil, "which", lambda name: name)
    monkeypatch.setattr(cuda, "nvrtc_version", lambda: (13, 0))
    with_both = unavailable()
    monkeypatch.setattr(cuda, "nvrtc_version", lambda: None)
    without_nvrtc = unavailable()
    monkeypatch.setattr(doctor.shutil, "which", lambda _name: None)

    assert without_nvrtc - with_both == {
        ("controlflow", "loops as CUDA graphs"),
        ("binopt", "your own CUDA C"),
    }
    assert unavailable() - without_nvrtc == {
        ("controlflow", "their bodies fused by Inductor"),
        ("schedule", "kernels for the GPU"),
    }
