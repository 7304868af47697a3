"""Deform training samples as the transforms do, and tell how the result depends on the drawn shape."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from monai_geoaug import kernels
from monai_geoaug.augment.integration import Draw
from monai_geoaug.geometry import Deformation
from monai_geoaug.geometry.grid import homogeneous, transform_points
from monai_geoaug.models.mgaug.model import shape_of
from monai_geoaug.models.mgaug.shapes import cells_of, read, transformed, unpacked


def shown_voxels(draws: Sequence[Draw], targets: Tensor) -> Tensor:
    """For paths through one template, the input voxel that each output voxel shows: (batch, dims, *spatial).

    It is differentiable in the paths' (batch, length) ``targets``, and lacks the guards against folds and extreme
    stretches that ``integrate`` has.
    """
    space, ties = draws[0].path.space, [draw.path.tie for draw in draws]
    own = torch.cat([shape_of(tie) for tie in ties])
    t = kernels.upload(np.array([[draw.path.t] for draw in draws]), own)
    momenta, logs = unpacked(space, own + t * (targets - own))
    to_offsets, to_voxels = [], []
    for (_, _, grid, motion, _), tie in zip(draws, ties, strict=True):
        from_centre = homogeneous(np.eye(grid.dims), -transform_points(tie.pose, space.lattice.centre))
        unmoved = grid.voxel_to_world if motion is None else np.linalg.solve(motion, grid.voxel_to_world)
        to_offsets.append((from_centre @ unmoved)[:-1])
        to_voxels.append((grid.world_to_voxel @ tie.pose @ space.lattice.voxel_to_world)[:-1])
    offsets = transformed(kernels.upload(np.stack(to_offsets), own), kernels.indices(draws[0].grid.shape, own)[None])
    forward, miss = torch.stack([tie.maps for tie in ties]).unbind(1)
    inverse = space.shoot(momenta).inverse
    displacement = inverse + read(forward, kernels.indices(space.lattice.shape, own) + inverse) - miss
    cells = cells_of(space, logs, offsets)
    return transformed(kernels.upload(np.stack(to_voxels), own), cells + read(displacement, cells))


def applied_voxels(deformations: Sequence[Deformation]) -> Tensor:
    """The same for deformations as they are applied, with no gradient."""
    return torch.stack([kernels.map_grid(d.voxel_map(d.source, d.target), d.target.shape) for d in deformations])
