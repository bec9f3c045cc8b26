"""The swap: each launch goes to the best variant whose guard it meets, and new variants earn their place.

    determined --> patch --> trial --> stays hot --> recompile --> trial

In a trial the program's own launches alternate between the holder and the challenger. Both compute the same
bits, so timing needs no extra launch, and nothing runs twice on the user's data.
"""

import statistics
import threading
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from mlsys_kit.binopt.profiler import Guard, Key, ValueProfiler
from mlsys_kit.binopt.targets import Reading
from mlsys_kit.binopt.variants import Builder, Method, Variant
from mlsys_kit.binopt.worker import WORKER

TRIAL_PAIRS = 7
MIN_GAIN = 1.02
STAYS_HOT_AFTER = 32  # launches of a site
MAX_SITES = 64
KEPT_FOR_PARTIAL_GUARDS = 8  # of those, so that a flood of shapes still gains from what they share
IDLE_AFTER = 20_000  # launches of the kernel without one of the site; only then may another take its place
MAX_REPORTED = 256
PROFILE_EVERY = 13  # launches, once a partial guard serves them; a prime, so that layers take turns


@dataclass(eq=False)
class Site:
    """The launches that meet one guard."""

    values: Mapping[str, int]
    best: Variant
    challengers: deque[Variant] = field(default_factory=deque)  # the first is on trial
    readings: list[tuple[Variant, Reading]] = field(default_factory=list)
    launches: int = 0
    last_launch: int = 0


class Dispatcher:
    """Runs one kernel's launches on one device."""

    def __init__(self, builder: Builder, names: list[str], adaptive: bool) -> None:
        self.builder, self.names, self.adaptive = builder, names, adaptive
        self.original = Variant(
            "original", {}, builder.original, "active", builder.original_ready_s, speedup=1.0
        )
        self.variants: deque[Variant] = deque(maxlen=MAX_REPORTED)
        self.sites: dict[Guard, Site] = {}
        self._elsewhere = Site({}, self.original, launches=STAYS_HOT_AFTER)
        self._profiler, self._lock = ValueProfiler(), threading.Lock()
        self._clock = self._next_sweep = 0

    def launch(self, key: Key, sizes: tuple[int, ...], packed: bytes) -> None:
        self._clock += 1
        site = self.sites.get(key) or (self._miss(key) if self.adaptive else self._elsewhere)
        site.last_launch = self._clock
        site.launches += 1
        if site.launches == STAYS_HOT_AFTER:
            self._request(site, "recompile")
        if site.challengers and self._try(site, sizes, packed):
            return
        variant = site.best
        variant.launches += 1
        (variant.run or self.builder.original)(sizes, packed)  # another thread may just have unloaded it

    def settle(self) -> None:
        """Judge the trials that are complete but whose last times came after their last launch."""
        with self._lock:
            for site in self.sites.values():
                self._judge(site)

    def _miss(self, key: Key) -> Site:
        profiler = self._profiler
        if self._clock % PROFILE_EVERY and (site := self.sites.get(profiler.masked(key))):
            return site
        with self._lock:
            profiler.observe(key)
            if profiler.is_determined(key) and (site := self._open(key, MAX_SITES - KEPT_FOR_PARTIAL_GUARDS)):
                return site
            if not (guard := profiler.masked(key)):
                return self._elsewhere
            site = self.sites.get(guard) or (
                self._open(guard, MAX_SITES) if profiler.is_determined(guard) else None
            )
            return site or self._elsewhere

    def _open(self, guard: Guard, limit: int) -> Site | None:
        if len(self.sites) >= limit and self._clock >= self._next_sweep:
            self._next_sweep = self._clock + IDLE_AFTER // 16
            for idle in [
                old for old, site in self.sites.items() if site.last_launch < self._clock - IDLE_AFTER
            ]:
                site = self.sites.pop(idle)
                for variant in (site.best, *site.challengers):
                    self._unload(variant, "evicted")
                site.last_launch = -1
        if len(self.sites) >= limit or guard in self.sites:
            return None
        values = {name: value for name, value in zip(self.names, guard, strict=True) if value is not None}
        site = self.sites[guard] = Site(values, self.original)
        self._request(site, "patch")
        return site

    def _request(self, site: Site, method: Method) -> None:
        variant = Variant(method, site.values)
        self.variants.append(variant)

        def build() -> None:
            try:
                if site.last_launch >= 0:
                    self.builder.build(variant, method)
            except Exception as error:  # whatever it was, the original is still right
                variant.state, variant.note = "failed", str(error) or type(error).__name__
                return
            with self._lock:
                if site.last_launch < 0:
                    self._unload(variant, "evicted")
                else:
                    variant.state = "on trial"
                    site.challengers.append(variant)

        WORKER.submit(build, urgent=method == "patch")

    def _try(self, site: Site, sizes: tuple[int, ...], packed: bytes) -> bool:
        """Make this launch as part of a trial, if one needs it."""
        target = self.builder.target
        if not target.can_time() or not self._lock.acquire(blocking=False):
            return False
        try:
            made = len(site.readings)
            needed = bool(site.challengers) and made < 2 * TRIAL_PAIRS
            if needed:  # in the order AB BA AB, so that neither always inherits the other's warm cache
                variant = site.challengers[0] if made % 4 in (0, 3) else site.best
                reading = target.timed(variant.run or self.builder.original, sizes, packed)
                site.readings.append((variant, reading))
                variant.launches += 1
            self._judge(site)
            return needed
        finally:
            self._lock.release()

    def _judge(self, site: Site) -> None:
        if len(site.readings) < 2 * TRIAL_PAIRS:
            return
        holder, challenger = site.best, site.challengers[0]
        times = [(variant, time_s) for variant, read in site.readings if (time_s := read()) is not None]
        if len(times) < len(site.readings):
            return
        old, new = (
            [max(time_s, 1e-9) for who, time_s in times if who is side] for side in (holder, challenger)
        )
        gain = statistics.median(before / after for before, after in zip(old, new, strict=True))
        holder.time_s, challenger.time_s = statistics.median(old), statistics.median(new)
        challenger.speedup = gain * (holder.speedup or 1.0)
        site.challengers.popleft()
        site.readings.clear()
        if gain >= MIN_GAIN:
            site.best, challenger.state = challenger, "active"
            self._unload(holder, "replaced")
        else:
            self._unload(challenger, "dropped")

    def _unload(self, variant: Variant, state: str) -> None:
        if variant is not self.original:
            code, variant.run, variant.state = [variant.run], None, state
            WORKER.submit(code.clear)  # unloading waits for the compiler or the GPU, and a launch must not
