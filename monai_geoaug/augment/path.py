"""A drawn geodesic, and its map on a scan's own axes: what all models share."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from monai_geoaug.geometry import Grid, ShapeSpace, affine
from monai_geoaug.geometry.grid import homogeneous, transform_points
from monai_geoaug.kernels import LatticeMap
from monai_geoaug.placement.tie import Tie, pose_log

_MOST_LOG_STRETCH = np.log(1.5)
_MOST_CELLS = 2**25


class GeodesicPath(NamedTuple):
    """One drawn deformation, before it is shot: the momentum ``start + t * direction``, undone by ``start``'s own map.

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

    def _unposed(self) -> np.ndarray:
        """The inverse of the deformed scan's pose, whose size and tilt change about the anatomy's centre."""
        tie, centre = self.tie, self.space.lattice.centre
        if "unposed" not in tie.derived:
            tie.derived["unposed"] = np.linalg.inv(tie.pose)
        if self.log_affine_rate is None:
            return tie.derived["unposed"]
        if "rest" not in tie.derived:  # What the logarithm leaves out of a pose that turns far.
            tie.derived["rest"] = (
                affine.exp(pose_log(tie)) @ tie.derived["unposed"][:-1, :-1],
                transform_points(tie.pose, centre),
            )
        change, (rest, anchor) = self.t * self.log_affine_rate, tie.derived["rest"]
        if np.vdot(change, change) > _MOST_LOG_STRETCH**2:
            change *= min(1, _MOST_LOG_STRETCH / (np.abs(np.linalg.eigvalsh(change + change.T)).max() / 2 + 1e-12))
        linear = affine.exp(-(pose_log(tie) + change)).dot(rest)
        return homogeneous(linear, centre - linear.dot(anchor))

    def lattice_for(self, grid: Grid) -> Grid:
        """A lattice along the tied scan's axes, where resampling is fastest. Crops and flips of the scan share it."""
        view, derived = self.tie.view, self.tie.derived
        if "lattice" not in derived:
            cell = self.space.lattice.transformed(self.tie.pose).spacing.mean()
            derived["lattice"] = view.spanned(cell)
        lattice = derived["lattice"] if grid.matches(view) else derived["lattice"].covering(grid.corners)
        if math.prod(lattice.shape) > _MOST_CELLS:
            raise ValueError(
                f"A result of {grid.extent.round().tolist()} mm is out of all proportion to the model's anatomy. Check "
                "spatial_size, and the image's affine."
            )
        return lattice

    def pull(self, grid: Grid, motion: np.ndarray | None, *, finer: int) -> LatticeMap | None:
        """The map from world to world, on a lattice along the scan's axes, or None if it folds."""
        tie, own, lattice = self.tie, self.space.lattice, self.lattice_for(grid)
        first = self._unposed() if motion is None else self._unposed().dot(np.linalg.inv(motion))
        to_own = own.world_to_voxel.dot(first).dot(lattice.voxel_to_world)
        after, maps = tie.pose.dot(own.voxel_to_world).dot(to_own), None if self.start is None else tie.maps
        shifts = self.space.shoot_onto(self.momentum(), maps, to_own, lattice.shape, finer)
        return None if shifts is None else LatticeMap(lattice.world_to_voxel, shifts, after)
