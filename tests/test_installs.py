"""Each way to install gives all that the labs need."""

import os
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def test_the_wheel_carries_every_file_and_finds_them_outside_the_checkout(tmp_path):
    builders = pytest.importorskip("hatchling.builders.wheel")
    (wheel,) = builders.WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")

    def files(folder):
        found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
        return {path for path in found if not any(p.startswith((".", "__pycache__")) for p in path.parts)}

    carried = {Path(folder, path) for folder in ("data", "notebooks") for path in files(ROOT / folder)}
    assert files(site / "mlsys_kit") == files(ROOT / "mlsys_kit") | carried

    program = (
        "import pathlib; from mlsys_kit.lab import launch; from mlsys_kit.hardware.files import shipped;"
        "launch.copy_labs(pathlib.Path('labs')); print(shipped('data'))"
    )
    environment = os.environ | {"PYTHONPATH": str(site)}
    data = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment, text=True)
    assert Path(data.strip()).samefile(site / "mlsys_kit" / "data")
    assert files(tmp_path / "labs") == {Path(path.name) for path in ROOT.glob("notebooks/*.ipynb")}


def test_the_conda_environment_has_the_same_requirements_from_conda_forge_alone():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    everywhere = [
        r for r in project["dependencies"] + project["optional-dependencies"]["lab"] if ";" not in r
    ]
    wanted = {re.sub("^torch", "pytorch", r).replace("matplotlib", "matplotlib-base") for r in everywhere}
    channels, _, dependencies = (ROOT / "environment.yml").read_text().partition("dependencies:")
    assert re.findall(r"- (\S+)", channels) == ["conda-forge", "nodefaults"]
    assert wanted | {f"python{project['requires-python']}"} <= set(re.findall(r"- (\S+)", dependencies))
