"""Lennard-Jones molecular dynamics in a periodic box, cut along x into one slab for each rank.

Units are the usual reduced ones: an atom's mass and diameter, and the depth of the well, are all 1.
"""

import itertools

import torch
import torch.distributed as dist

from mlsys_kit.monitor import region
from mlsys_kit.workloads.shares import rank_and_count, shares

CUTOFF = 2.5
SPACING = 1.08  # of the starting lattice: a liquid's density
SIDE = 8  # atoms along y and along z
WIDTH = SIDE * SPACING
TIME_STEP = 0.004
BLOCK = 128  # atoms whose neighbours are sought together
# Messages have one size, twice what a halo holds on average, so that no count has to be sent first.
CAPACITY = int(2 * SIDE**2 * CUTOFF / SPACING)


def _lennard_jones(distance: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    sixth = distance**-6
    return 4 * sixth * (sixth - 1), 24 * sixth * (2 * sixth - 1) / distance


_ENERGY_AT_CUTOFF, _FORCE_AT_CUTOFF = map(float, _lennard_jones(torch.tensor(CUTOFF, dtype=torch.float64)))


class Liquid:
    """`planes` * 64 atoms. With `skew`, the first rank's slab is that much wider than an even one."""

    def __init__(self, planes: int = 64, skew: float = 0.0, device: str = "cpu", seed: int = 0) -> None:
        self.rank, self.ranks = rank_and_count()
        self.length = planes * SPACING
        widths = [self.length * share for share in shares(self.ranks, skew)]
        if min(widths) < CUTOFF + SPACING:
            raise ValueError(
                f"A slab is too thin to hide its neighbours from each other; use more than {planes} planes"
            )
        self.low, self.high = [0.0, *itertools.accumulate(widths[:-1]), self.length][
            self.rank : self.rank + 2
        ]

        lattice = torch.cartesian_prod(
            *(torch.arange(n, dtype=torch.float64) + 0.5 for n in (planes, SIDE, SIDE))
        )
        velocities = torch.randn(
            lattice.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)
        )
        atoms = torch.cat([lattice * SPACING, velocities - velocities.mean(0)], 1).to(device)
        self.atoms = atoms[self._owns(atoms)]  # [atoms, 6]: position and velocity
        self.scratch = atoms.new_empty(0)
        self._find_forces(self._exchange())

    def run(self, steps: int) -> None:
        """Velocity Verlet."""
        for _ in range(steps):
            with region("move"):
                self.atoms[:, 3:] += TIME_STEP / 2 * self.forces
                self.atoms[:, :3] += TIME_STEP * self.atoms[:, 3:]
            with region("exchange"):
                nearby = self._exchange()
            with region("forces"):
                self._find_forces(nearby)
                self.atoms[:, 3:] += TIME_STEP / 2 * self.forces

    def energy(self) -> float:
        """Kinetic plus potential, over all ranks."""
        total = self.atoms[:, 3:].square().sum() / 2 + self.potential
        if self.ranks > 1:
            dist.all_reduce(total)
        return float(total)

    def _owns(self, atoms: torch.Tensor) -> torch.Tensor:
        return (self.low <= atoms[:, 0]) & (atoms[:, 0] < self.high)

    def _exchange(self) -> torch.Tensor:
        """Send each neighbour the atoms near or past its border, and adopt those that have entered this slab.

        Returns the positions of all atoms in reach, in order of x.
        """
        x = self.atoms[:, 0]
        leftward, rightward = self.atoms[x < self.low + CUTOFF], self.atoms[x >= self.high - CUTOFF]
        leftward[:, 0] += self.length * (self.rank == 0)
        rightward[:, 0] -= self.length * (self.rank == self.ranks - 1)
        arrived = [leftward, rightward] if self.ranks == 1 else self._swap(leftward, rightward)
        nearby = torch.cat([self.atoms, *arrived])
        nearby = nearby[nearby[:, 0].argsort()]
        self.atoms = nearby[self._owns(nearby)]
        return nearby[:, :3].contiguous()

    def _swap(self, leftward: torch.Tensor, rightward: torch.Tensor) -> list[torch.Tensor]:
        if max(len(leftward), len(rightward)) > CAPACITY:
            raise RuntimeError(f"More than {CAPACITY} atoms have gathered at a border")
        wire = leftward.device if dist.get_backend() == "nccl" else "cpu"
        outgoing, incoming = torch.full((2, 2, CAPACITY, 6), torch.nan, dtype=torch.float64, device=wire)
        requests = []
        for tag, (atoms, step) in enumerate(((leftward, -1), (rightward, 1))):
            outgoing[tag, : len(atoms)] = atoms
            requests.append(dist.P2POp(dist.isend, outgoing[tag], (self.rank + step) % self.ranks, tag=tag))
            requests.append(dist.P2POp(dist.irecv, incoming[tag], (self.rank - step) % self.ranks, tag=tag))
        for request in dist.batch_isend_irecv(requests):
            request.wait()
        return [incoming[~incoming[..., 0].isnan()].to(leftward.device)]

    def _find_forces(self, nearby: torch.Tensor) -> None:
        """Force and energy are shifted to reach zero at the cutoff, so that crossing it conserves energy."""
        own = self.atoms[:, :3]
        self.forces, self.potential = torch.zeros_like(own), own.new_zeros(())
        firsts = torch.arange(0, len(own), BLOCK, device=own.device)
        lasts = (firsts + BLOCK - 1).clamp(max=len(own) - 1)
        reach = torch.stack([own[firsts, 0] - CUTOFF, own[lasts, 0] + CUTOFF], 1)
        windows = torch.searchsorted(nearby[:, 0].contiguous(), reach).tolist()
        blocks = zip(own.split(BLOCK), self.forces.split(BLOCK), windows, strict=False)
        for block, forces, (begin, end) in blocks:
            atom, other = self._pairs(block, nearby[begin:end])
            apart = block[atom] - nearby[begin + other]  # [pairs, 3]
            apart[:, 1:] -= WIDTH * (apart[:, 1:] / WIDTH).round()  # the nearest image in y and z
            distance = apart.norm(dim=1)
            energy, force = _lennard_jones(distance)
            forces.index_add_(0, atom, apart * ((force - _FORCE_AT_CUTOFF) / distance)[:, None])
            # Each pair is met from both sides.
            self.potential += (energy - _ENERGY_AT_CUTOFF + (distance - CUTOFF) * _FORCE_AT_CUTOFF).sum() / 2

    def _pairs(self, block: torch.Tensor, window: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Who in `block` is within the cutoff of whom in `window`.

        It works in place: fresh arrays of this size cost page faults, and more on one rank than on another.
        """
        squared, part = self.scratch.resize_(2, len(block), len(window))
        torch.sub(block[:, 0, None], window[:, 0].contiguous(), out=squared).square_()
        for axis in (1, 2):
            torch.sub(block[:, axis, None] % WIDTH, window[:, axis] % WIDTH, out=part)
            part.abs_().sub_(WIDTH / 2).abs_().sub_(WIDTH / 2)  # to the nearest image, up to sign
            squared.addcmul_(part, part)
        return ((squared < CUTOFF**2) & (squared > 0)).nonzero(as_tuple=True)
