"""From a drawn geodesic to a fold-free deformation on a scan's own axes: the one path that all models share."""

import math
import threading
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from monai_geoaug.geometry import Deformation, Grid, ShapeSpace, affine
from monai_geoaug.geometry.grid import homogeneous, transform_points
from monai_geoaug.kernels import LatticeMap
from monai_geoaug.kernels.cpu import threads
from monai_geoaug.placement.tie import Tie, pose_log

_MOST_LOG_STRETCH = np.log(1.5)
_MOST_CELLS = 2**25
_SHORTER = 0.8
_TRIES = 80


class GeodesicPath(NamedTuple):
    """One drawn deformation, before it is shot: the momentum ``start + t * heading``, undone by ``start``'s own map.

    ``start`` is None for a geodesic from the scan itself. ``log_affine_rate`` is the change, per unit of ``t``, of the
    logarithm of the scan's pose. The momenta are on the host.
    """

    tie: Tie
    space: ShapeSpace
    start: Tensor | None
    direction: Tensor
    log_affine_rate: np.ndarray | None
    t: float

    def momentum(self) -> Tensor:
        return self.direction * self.t if self.start is None else self.start.add(self.direction, alpha=self.t)

    def growth(self) -> float:
        """The logarithm of the factor by which the change of pose multiplies volumes."""
        return 0.0 if self.log_affine_rate is None else self.t * float(np.trace(self.log_affine_rate))


class Draw(NamedTuple):
    """A path for the image on ``grid``, followed by the world affine ``motion`` if there is one."""

    path: GeodesicPath
    grid: Grid
    motion: np.ndarray | None = None


@dataclass
class FoldCount:
    """How many of a model's draws, in this process, would have folded as first shot, or with their detail."""

    draws: int = 0
    refined: int = 0
    shortened: int = 0
    weakened: int = 0
    warned: set[str] = field(default_factory=set)

    def add(self, draws: int, refined: int, shortened: int, weakened: int = 0) -> None:
        with _COUNT_LOCK:
            self.draws, self.refined = self.draws + draws, self.refined + refined
            self.shortened, self.weakened = self.shortened + shortened, self.weakened + weakened
            warn = "shortened" not in self.warned and self.shortened >= 10 and self.shortened > 0.2 * self.draws
            weak = "weakened" not in self.warned and self.weakened >= 20 and self.weakened > 0.5 * self.draws
            if warn or weak:
                self.warned.update(["shortened"] * warn + ["weakened"] * weak)
        if weak:
            warnings.warn("The detail of most deformations was weakened so as not to fold. Lower detail.", stacklevel=2)
        if warn:
            warnings.warn(
                f"{self.shortened} of {self.draws} deformations were shortened so as not to fold. Narrow t_range, "
                "or weaken the model.",
                stacklevel=2,
            )


_COUNT_LOCK = threading.Lock()


def _unposed(path: GeodesicPath) -> np.ndarray:
    """The inverse of the deformed scan's pose: changed in size and tilt about the anatomy's centre, within bounds."""
    tie, centre = path.tie, path.space.lattice.centre
    if "unposed" not in tie.derived:
        tie.derived["unposed"] = np.linalg.inv(tie.pose)
    if path.log_affine_rate is None:
        return tie.derived["unposed"]
    if "rest" not in tie.derived:  # What the logarithm leaves out of a pose that turns by half a circle.
        tie.derived["rest"] = (
            tie.derived["unposed"][:-1, :-1] @ affine.exp(pose_log(tie)),
            transform_points(tie.pose, centre),
        )
    change, (rest, anchor) = path.t * path.log_affine_rate, tie.derived["rest"]
    if np.vdot(change, change) > _MOST_LOG_STRETCH**2:
        change *= min(1, _MOST_LOG_STRETCH / (np.abs(np.linalg.eigvalsh(change + change.T)).max() / 2 + 1e-12))
    linear = rest.dot(affine.exp(-(pose_log(tie) + change)))
    return homogeneous(linear, centre - linear.dot(anchor))


def lattice_for(path: GeodesicPath, grid: Grid) -> Grid:
    """A lattice along the tied scan's axes, where resampling is fastest. Crops and flips of the scan share it."""
    view, derived = path.tie.view, path.tie.derived
    if "lattice" not in derived:
        cell = path.space.lattice.transformed(path.tie.pose).spacing.mean()
        derived["lattice"] = view.spanned(cell)
    lattice = derived["lattice"] if grid.matches(view) else derived["lattice"].covering(grid.corners)
    if math.prod(lattice.shape) > _MOST_CELLS:
        raise ValueError(
            f"A result of {grid.extent.round().tolist()} mm is out of all proportion to the model's anatomy. Check "
            "spatial_size, and the image's affine."
        )
    return lattice


def _pull(draw: Draw, finer: int) -> LatticeMap | None:
    """The request's map from world to world, on a lattice along the scan's axes, or None if it folds."""
    path, grid, motion = draw
    tie, own, lattice = path.tie, path.space.lattice, lattice_for(path, grid)
    first = _unposed(path) if motion is None else _unposed(path).dot(np.linalg.inv(motion))
    to_own = own.world_to_voxel.dot(first).dot(lattice.voxel_to_world)
    after, maps = tie.pose.dot(own.voxel_to_world).dot(to_own), None if path.start is None else tie.maps
    shifts = path.space.shoot_onto(path.momentum(), maps, to_own, lattice.shape, finer)
    return None if shifts is None else LatticeMap(lattice.world_to_voxel, shifts, after)


def _fold_free(draw: Draw) -> tuple[Deformation, int]:
    """A request's deformation, and how many attempts folded before it."""
    path, grid, motion = draw
    if path.t == 0:
        return Deformation.affine(grid, motion), 0
    for attempt in range(_TRIES):
        pull = _pull(Draw(path, grid, motion), 2 if attempt == 1 else 1)
        if pull is not None:
            return Deformation(pull, grid, grid), attempt
        if attempt:
            path = path._replace(t=path.t * _SHORTER)
    raise RuntimeError("The deformation folds however short it is made: the scan's tie is damaged. Tie the scan again.")


def realise(draws: Sequence[Draw], count: FoldCount) -> list[Deformation]:
    """Shoot paths, on the host. One that would fold is integrated more finely, and then shortened until it does not.

    They are spread over threads, and none depends on the others.
    """
    results: dict[int, tuple[Deformation, int]] = {}

    def work(numbers: Iterator[int]) -> None:
        for n in numbers:
            results[n] = _fold_free(draws[n])

    threads.share(work, range(len(draws)), least_each=1)
    failures = [failed for _, failed in results.values()]
    count.add(len(draws), sum(failed > 0 for failed in failures), sum(failed > 1 for failed in failures))
    return [results[n][0] for n in range(len(draws))]
