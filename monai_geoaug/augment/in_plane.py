"""Keep thick slices in their planes, since a value between two of them shows no anatomy that was measured."""

from typing import Literal

import numpy as np

from monai_geoaug import kernels
from monai_geoaug.geometry import Grid
from monai_geoaug.geometry.grid import flat_axis, homogeneous
from monai_geoaug.kernels import LatticeMap

type InPlane = Literal["auto"] | bool

_THICK = 3 * (1 - 1e-3)  # nnU-Net's threshold, less a header's rounding.


def slice_axis(grid: Grid, in_plane: InPlane) -> int | None:
    """The axis across the slices that are to stay in their planes, if any are."""
    if grid.dims == 2 or not in_plane:
        return None
    if 1 in grid.shape:
        return flat_axis(grid.shape)
    spacing = grid.spacing.tolist()
    _, pixel, thickness = sorted(spacing)
    if in_plane == "auto" and thickness < _THICK * pixel:
        return None
    return max(axis for axis in range(3) if spacing[axis] > 0.999 * thickness)


def kept_in_plane(pull: LatticeMap, grid: Grid, axis: int) -> LatticeMap | None:
    """A world-to-world map without its motion along an axis of ``grid``; None if what is left would fold."""
    before, displacement, after, _ = pull
    to_cells, to_voxels = before @ grid.voxel_to_world, grid.world_to_voxel @ after
    affine, shifts = to_voxels @ to_cells, to_voxels[:-1, :-1].copy()
    affine[axis], shifts[axis] = np.eye(4)[axis], 0
    if np.linalg.det(affine) <= 0:
        return None
    to_voxels = affine @ np.linalg.inv(to_cells)
    kept = kernels.transform(homogeneous(np.linalg.solve(to_voxels[:-1, :-1], shifts)), displacement)
    return None if kernels.folds(kept) else LatticeMap(before, kept, grid.voxel_to_world @ to_voxels)
