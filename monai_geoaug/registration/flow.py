"""The detail that a geodesic is too smooth for: many small steps, composed onto its map."""

import torch
from torch import Tensor

from monai_geoaug import kernels
from monai_geoaug.geometry import Grid
from monai_geoaug.geometry.filters import gaussian_windows, linear_windows
from monai_geoaug.geometry.grid import homogeneous
from monai_geoaug.kernels import LatticeMap, Source
from monai_geoaug.registration.folds import without_folds
from monai_geoaug.registration.lddmm import RegistrationSettings
from monai_geoaug.registration.similarity import MEASURES
from monai_geoaug.registration.volume import RegistrationImage

_WINDOW = 0.6  # Of the geodesic's.
# The rest are in cells. A step follows the force at two widths, and a little of what has been added diffuses.
_STEP = 0.6
_NARROW, _BROAD, _BROAD_WEIGHT = 0.7, 2.5, 3.0
_DIFFUSION = 0.03
_INERTIA = 0.5
_FAINT = 2.0  # Where the force is weaker than this many times its mean square, the step is shorter in proportion.


def flow(
    moving: RegistrationImage,
    fixed: RegistrationImage,
    pull: LatticeMap,
    grid: Grid,
    lattice: Grid,
    steps: int,
    settings: RegistrationSettings,
) -> LatticeMap:
    """``pull`` on ``lattice``, improved by comparing the scans on ``grid`` over the same box. It has no fold.

    Both scans are in one world already. Lengths are in mm, so thick slices are matched nearly one by one.
    """
    voxel = grid.spacing.min()
    (image, weight), source = fixed.resample(grid), moving.image.downsample(voxel)
    weight = weight * moving.resample(grid, pull)[1]
    loss = MEASURES[settings.similarity](image[None], weight[None], _WINDOW * settings.window * voxel / grid.spacing)
    upsample = [linear_windows(*sizes, image) for sizes in zip(lattice.shape, grid.shape, strict=True)]
    to_voxels = homogeneous((source.grid.world_to_voxel @ lattice.voxel_to_world)[:-1, :-1])
    unmoved, thin = source.map_grid(grid), lattice.spacing.min() / lattice.spacing
    narrow, broad, unit = (
        [gaussian_windows(n, n, sigma * share, image) for n, share in zip(lattice.shape, thin, strict=True)]
        for sigma in (_NARROW, _BROAD, 1.0)
    )
    per_cell = kernels.upload(thin.reshape(-1, *[1] * grid.dims), image)

    def force_on(field: Tensor) -> Tensor:
        with torch.enable_grad():
            field = field.detach().requires_grad_()
            points = kernels.along_axes(kernels.transform(to_voxels, field), upsample) + unmoved
            (gradient,) = torch.autograd.grad(loss(kernels.sample(Source(source.values), points)).sum(), field)
        force = kernels.along_axes(gradient * -per_cell, narrow)
        return force.add_(kernels.along_axes(force, broad), alpha=_BROAD_WEIGHT)

    field = start = kernels.map_grid(pull.between(lattice.voxel_to_world, lattice.world_to_voxel), lattice.shape)
    start -= kernels.indices(lattice.shape, image)
    speed, power = torch.zeros_like(start), torch.zeros_like(start[0])
    for n in range(steps):
        force = force_on(field)
        speed.lerp_(force, 1 - _INERTIA if n else 1)
        power.lerp_(force.square().sum(0), 0.1 if n else 1)
        scale = (kernels.along_axes(power, narrow) + _FAINT * power.mean() + 1e-20).rsqrt()
        field = kernels.compose(field, speed * scale * per_cell * (_STEP * min(2 * (steps - n) / steps, 1)))
        field += _DIFFUSION * (kernels.along_axes(field - start, unit) - (field - start))
    return LatticeMap(lattice.world_to_voxel, without_folds(field), lattice.voxel_to_world)
