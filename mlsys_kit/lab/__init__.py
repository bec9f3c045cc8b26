"""Explorers and exercises: the only package that knows ipywidgets.

A lab's own explorers and exercises live in a subpackage named after its technique.
"""

import os

QUICK = os.environ.get("MLSYS_KIT_QUICK") == "1"
"""Whether labs should use their smallest sizes, as they do in the tests."""
