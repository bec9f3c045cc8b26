"""Devices and the links between them, as plain data. A cluster need not exist."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Roofline:
    """A datasheet's view of a device: a kernel is limited by arithmetic or by memory, and pays to start."""

    tflops: float
    memory_gb_per_s: float
    launch_ms: float

    def time_ms(self, flops: float, size_bytes: float) -> float:
        return self.launch_ms + max(flops / self.tflops / 1e9, size_bytes / self.memory_gb_per_s / 1e6)


@dataclass(frozen=True)
class Device:
    name: str
    kind: str = "gpu"  # an op has one cost for each kind
    memory_bytes: float | None = None  # None: unlimited
    roofline: Roofline | None = None  # lets `capture` cost ops on a device that is not here


@dataclass(frozen=True)
class Link:
    """One direction between two devices. Transfers queue for it, unless it is not `contended`."""

    gb_per_s: float | None = None  # None: shared memory, where size does not matter
    latency_ms: float = 0.0
    overhead_ms: float = 0.0  # for how long a transfer occupies the sender, and again the receiver
    contended: bool = True


@dataclass(frozen=True)
class Cluster:
    devices: tuple[Device, ...]
    link: Link = Link()
    links: dict[str, dict[str, Link]] = field(default_factory=dict)  # [source][target], where not `link`

    def __post_init__(self) -> None:
        if not self.devices or len(set(self.names)) < len(self.names):
            raise ValueError(f"A cluster needs devices with distinct names, not {list(self.names)}.")
        for source, targets in self.links.items():
            for name in (source, *targets):
                self.index(name)
        for link in (self.link, *(link for targets in self.links.values() for link in targets.values())):
            if not (link.gb_per_s is None or link.gb_per_s > 0) or min(link.latency_ms, link.overhead_ms) < 0:
                raise ValueError(f"{link} needs a positive bandwidth and times that are not negative.")

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(device.name for device in self.devices)

    def index(self, name: str) -> int:
        if name not in self.names:
            raise ValueError(f"Unknown device {name!r}. The devices are {', '.join(self.names)}.")
        return self.names.index(name)

    def between(self, source: str, target: str) -> Link:
        return self.links.get(source, {}).get(target, self.link)


V100 = Roofline(tflops=14, memory_gb_per_s=900, launch_ms=0.005)
"""NVIDIA's float32 figures for the PCIe card, a GPU of the paper's day. The launch time is assumed."""


def gpus(count: int, *, memory_gb: float = 16, link_gb_per_s: float = 12, card: Roofline = V100) -> Cluster:
    """A described machine with equal GPUs. The default link is what PCIe 3.0 x16 delivers."""
    devices = tuple(Device(f"gpu:{index}", "gpu", memory_gb * 1e9, card) for index in range(count))
    return Cluster(devices, Link(link_gb_per_s, latency_ms=0.01))
