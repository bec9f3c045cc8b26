"""Always-on profiling in fixed memory, across ranks, after IPM (Fuerlinger, Wright and Skinner, 2011).

    with monitor.Monitor() as run:
        with monitor.region("step"):
            ...
    print(run.profile.banner())

Collectors and the trace reader emit batches of `events`. One `sweep` folds them into a bounded `table` and a
few totals, which make a rank's `log`. A `profile` is the logs of all ranks, and gives `advice`.
"""

import sys

from mlsys_kit.monitor.magic import load_ipython_extension
from mlsys_kit.monitor.profile import Profile, compare, load, merge
from mlsys_kit.monitor.recorder import region
from mlsys_kit.monitor.session import Monitor

__all__ = ["Monitor", "Profile", "compare", "load", "load_ipython_extension", "merge", "region"]

if "IPython" in sys.modules and (_shell := sys.modules["IPython"].get_ipython()):
    load_ipython_extension(_shell)
