"""`python start.py` opens the labs; `python start.py test` runs the tests. Both set up .venv first."""

import os
import subprocess
import sys
import venv
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036 - this script is what an older Python meets first
    sys.exit("mlsys_kit needs Python 3.11 or newer.")

os.chdir(Path(__file__).resolve().parent)
python = Path(".venv", "Scripts" if os.name == "nt" else "bin", "python").absolute()
installed, wanted = Path(".venv/installed.toml"), Path("pyproject.toml").read_bytes()

if not installed.exists() or installed.read_bytes() != wanted:
    venv.create(".venv", with_pip=True, symlinks=os.name != "nt")
    if subprocess.call([python, "-m", "pip", "install", "-e", ".[lab,mpi,dev]"]):
        sys.exit("The install failed; pip's message above says why.")
    installed.write_bytes(wanted)

arguments = sys.argv[1:]
tests = ["pytest", "-n2", "--dist=worksteal", *arguments[1:]]
command = tests if arguments[:1] == ["test"] else ["mlsys_kit", "lab", *arguments]
child = subprocess.Popen([python, "-m", *command])
while True:
    try:
        sys.exit(child.wait())
    except KeyboardInterrupt:  # the child got it too, and decides when to stop
        continue
