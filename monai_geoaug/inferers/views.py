"""The views of one scan that test-time augmentation shows to a network."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from monai_geoaug import kernels
from monai_geoaug.augment.augmenter import Augmenter
from monai_geoaug.augment.integration import Draw
from monai_geoaug.augment.path import GeodesicPath
from monai_geoaug.augment.sample import Item
from monai_geoaug.geometry import Deformation, Grid, images
from monai_geoaug.geometry.grid import flat_axis, homogeneous
from monai_geoaug.kernels import Accumulate
from monai_geoaug.models import Model
from monai_geoaug.placement.tie import Tie

_CANDIDATES = 4
_SHIFT_VOXELS = 2.0
_SHIFT_SHARE = 1 / 16  # Of a side, so that a thin slab stays in view.
_SHARPNESS = 0.05  # Only a part of the blur, since most networks have been trained on interpolated samples too.


def largest(
    model: Model, tie: Tie, rng: np.random.RandomState, t_range: Sequence[float], num_targets: int
) -> GeodesicPath:
    """Of a few draws at one t, that which enlarges the anatomy most. A network's errors are of a size in voxels."""
    first = model.draw(tie, rng, t_range, num_targets, blind=True)
    count = 0 if first.log_affine_rate is None else _CANDIDATES - 1
    others = (model.draw(tie, rng, (first.t, first.t), num_targets, blind=True) for _ in range(count))
    return max([first, *others], key=GeodesicPath.growth)


def shifted(draw: Draw, rng: np.random.RandomState) -> Draw:
    """A deformed view, moved by a voxel or two: a strided network's errors depend on where its strides fall."""
    _, path, grid, motion, _ = draw
    if path.t == 0:
        return draw
    reach = np.minimum(_SHIFT_VOXELS, _SHIFT_SHARE * np.array(grid.shape))
    shift = homogeneous(np.eye(grid.dims), grid.voxel_to_world[:-1, :-1] @ rng.uniform(-reach, reach))
    return draw._replace(motion=shift if motion is None else shift @ motion)


def sharpened(batch: Tensor) -> Tensor:
    """What to resample for a view that is less blurred. Doing so beforehand takes one pass for all views."""
    return images.sharpened(batch.flatten(0, 1), _SHARPNESS).view_as(batch)


def warped(augmenter: Augmenter, grids: Sequence[Grid], drawn: Sequence[Sequence[Deformation]], batch: Item) -> Tensor:
    """Each scan's first view, then each one's second, and so on, given a batch and each scan's deformations."""
    parts = [
        augmenter.apply({0: batch}, [augmenter.warps({0: grid}, own) for own, grid in zip(view, grids, strict=True)])[0]
        for view in zip(*drawn, strict=True)
    ]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def way_back(scores: Tensor, grid: Grid, deformation: Deformation) -> Accumulate:
    """What warps a view's (classes, *spatial) scores back, and adds them to sums of that shape."""
    shape = tuple(scores.shape[1:])
    if len(shape) > grid.dims:
        axis = flat_axis(shape) - len(shape)
        in_plane = way_back(scores.squeeze(axis), grid, deformation)
        return lambda values, total, weight: in_plane(
            values.squeeze(axis), total.squeeze(axis), None if weight is None else weight.squeeze(axis)
        )
    grid = grid if shape == grid.shape else grid.resized(shape)
    return kernels.accumulator(deformation.inverse().voxel_map(grid, grid), shape, scores.device)
