"""Time every interface, and rank the gaps: `python -m benchmarks.interfaces [PART ...] [--only WORD]`.

Each case runs at a small size, a large one, and ten times the large one. Its gap is the worst of: its time
over its target; the speed-up that it should have over its peer, over the one that it has; and its growth in
time or memory over the growth of its input. A gap above 1 is a miss.
"""

import argparse
import contextlib
import ctypes
import gc
import math
import os
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import pandas as pd

from benchmarks import interfaces_calls, interfaces_tools  # noqa: F401  (they fill CASES)
from benchmarks.interfaces_cases import CASES, Case
from mlsys_kit.hardware import timing

SLOW_S = 0.3  # a longer call is timed once
GROWTH_ALLOWED = 2  # beyond proportional: a larger input sorts for longer, and leaves the caches
LEAST_MB = 20  # less than this is the allocator's noise


def peak_mb() -> float:
    status = Path("/proc/self/status")
    return int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0]) / 1024 if status.exists() else math.nan


def once(call: Callable[[], object]) -> tuple[float, float, float]:
    """One call's wall time, processor time, and growth in peak memory (on Linux)."""
    if sys.platform == "linux":
        gc.collect(1)
        ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse what earlier ones freed
        Path("/proc/self/clear_refs").write_text("5")
    before_mb, start_s, start_cpu_s = peak_mb(), time.perf_counter(), time.process_time()
    call()
    return time.perf_counter() - start_s, time.process_time() - start_cpu_s, peak_mb() - before_mb


def measure(case: Case) -> Iterator[dict]:
    for size in case.sizes:
        made = case.make(size)
        if isinstance(made, list):  # rows that another process measured
            yield from ({"size": size, **row} for row in made)
            continue
        ours, *peer = made if isinstance(made, tuple) else [made]
        if case.warm or size == case.sizes[0]:
            ours()
        time_s, cpu_s, grown_mb = once(ours)
        peer_s = math.nan
        if time_s < SLOW_S or peer:
            calls, repeats = dict(enumerate([ours, *peer])), 5 if time_s < SLOW_S / 10 else 2
            times = timing.compare(calls, repeats=repeats, warmup=time_s < SLOW_S)
            time_s, peer_s = times[0].median_s, times[1].median_s if peer else math.nan
        yield {"size": size, "time_s": time_s, "cpu_s": cpu_s, "peak_mb": grown_mb, "peer_s": peer_s}


def rows(case: Case) -> pd.DataFrame:
    table = pd.DataFrame(measure(case)).reindex(
        columns=["detail", "size", "time_s", "cpu_s", "peak_mb", "peer_s"]
    )
    larger = table["size"] / table["size"].shift()
    # Load on the machine can inflate either clock, so growth counts only if both show it.
    growth = (table[["time_s", "cpu_s"]] / table[["time_s", "cpu_s"]].shift()).min(axis=1)
    held_mb = table.peak_mb.clip(lower=LEAST_MB)
    gaps = pd.DataFrame(
        {
            "target": table.time_s / case.target_s,
            "peer": case.faster * table.time_s / table.peer_s,
            "time grows": (growth / larger / GROWTH_ALLOWED).where(larger > 1),
            "memory grows": (held_mb / held_mb.shift() / larger / GROWTH_ALLOWED).where(larger > 1),
        }
    ).fillna(0)
    return pd.DataFrame(
        {
            "part": case.part,
            "interface": (case.name + " " + table.detail.astype("string").fillna("")).str.strip(),
            "size": table["size"].map(lambda size: f"{size:,} {case.unit}" if case.unit else ""),
            "time_ms": table.time_s * 1e3,
            "peer": case.peer,
            "peer_ms": table.peer_s * 1e3,
            "peak_mb": table.peak_mb,
            "gap": gaps.max(axis=1),
            "because": gaps.idxmax(axis=1).where(gaps.max(axis=1) > 1, ""),
        }
    )


def main() -> None:
    parts = list(dict.fromkeys(case.part for case in CASES))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all, if none")
    parser.add_argument("--only", default="", help="a regular expression for the interfaces' names")
    parser.add_argument("--csv", type=Path, help="also write the rows here, after each case")
    options = parser.parse_args()
    chosen = [c for c in CASES if c.part in (options.parts or parts) and re.search(options.only, c.name)]
    if not chosen or set(options.parts) - set(parts):
        parser.error(f"nothing to run; the parts are {', '.join(parts)}")
    csv, tables, failed = options.csv and options.csv.absolute(), [], []
    # An empty cache, so that a first call is one.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["MLSYS_KIT_CACHE"] = str(Path(folder, "cache"))
        for case in chosen:
            print(case.part, case.name, file=sys.stderr, flush=True)
            try:
                tables.append(rows(case))
            except Exception:  # the other cases are still worth having
                traceback.print_exc()
                failed.append(case.name)
                continue
            if csv:
                pd.concat(tables).to_csv(csv, index=False)
    if tables:
        ranked = pd.concat(tables).sort_values("gap", ascending=False)
        print(ranked.to_string(index=False, na_rep="", float_format=lambda x: f"{x:,.{3 if x < 1 else 1}f}"))
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
