"""Affine pre-alignment."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from monai_geoaug import kernels
from monai_geoaug.geometry import Grid
from monai_geoaug.geometry.grid import homogeneous
from monai_geoaug.kernels import Source
from monai_geoaug.registration.lbfgs import minimise
from monai_geoaug.registration.search import starts
from monai_geoaug.registration.similarity import MEASURES, Similarity
from monai_geoaug.registration.volume import RegistrationImage

MOST_STRETCH = {2: 4.0, 3: 2.5}
"""By dimensions: a pose that stretches this much is not believed."""

_LEVELS = ((12, 15), (22, 12))  # Voxels across the anatomy, and evaluations.
_WINDOW = 2.5
_STIFFNESS = 0.1  # Without it, a scan with little in view is sheared to fit.
_LEVER = 3.0  # A change of the linear part moves the average voxel about a third as far as a shift does.


def _overlaps(
    reference: RegistrationImage, scans: Sequence[RegistrationImage], poses: Sequence[np.ndarray], grid: Grid
) -> list[Tensor]:
    pairs = [scan.resample(grid.transformed(pose)) for scan, pose in zip(scans, poses, strict=True)]
    fixed_batch, weights = map(torch.stack, zip(*pairs, strict=True))
    return [fixed_batch, weights * reference.resample(grid)[1]]


def _improve(
    reference: RegistrationImage,
    scans: Sequence[RegistrationImage],
    poses: Sequence[np.ndarray],
    grid: Grid,
    evaluations: int,
    similarity: Similarity,
) -> list[np.ndarray]:
    """Hold each scan fixed under its pose, fit the reference to it, and fold that fit into the pose."""
    fixed_batch, weights = _overlaps(reference, scans, poses, grid)
    loss, dims = MEASURES[similarity](fixed_batch, weights, _WINDOW), grid.dims
    moving = reference.image.downsample(float(grid.spacing.min()))
    to_world = homogeneous(np.eye(dims) * grid.size, grid.centre)
    points = kernels.transform(np.linalg.solve(to_world, grid.voxel_to_world), kernels.indices(grid.shape, fixed_batch))
    points = torch.cat([points, torch.ones_like(points[:1])]).flatten(1)
    to_voxels, identity = (
        kernels.upload(m, fixed_batch) for m in (moving.grid.world_to_voxel @ to_world, np.eye(dims + 1))
    )
    lever = kernels.upload(np.outer([1] * dims + [0], [_LEVER] * dims + [1]), fixed_batch)
    undone = kernels.upload(np.linalg.inv(np.stack(poses)[:, :-1, :-1]), fixed_batch)

    def objective(change: Tensor) -> Tensor:
        fit = identity + lever * change
        places = ((to_voxels @ fit)[:, :-1] @ points).transpose(0, 1)
        warped = kernels.sample(Source(moving.values), places).view(fixed_batch.shape)
        linear = fit[:, :-1, :-1] @ undone
        strain = linear.mT @ linear - identity[:-1, :-1]
        return loss(warped) + _STIFFNESS / 4 * strain.square().sum((1, 2))

    start = fixed_batch.new_zeros(len(scans), dims + 1, dims + 1)
    change = minimise(objective, start, evaluations=evaluations, reach=0.4 * grid.spacing.min() / grid.size)
    fits = to_world @ (identity + lever * change).double().cpu().numpy() @ np.linalg.inv(to_world)
    return [
        pose @ np.linalg.inv(fit) if np.linalg.det(fit) > 0.05 else pose for pose, fit in zip(poses, fits, strict=True)
    ]


def align(
    reference: RegistrationImage,
    scans: Sequence[RegistrationImage],
    similarity: Similarity,
    poses: Sequence[np.ndarray] | None = None,
) -> list[np.ndarray]:
    """For each scan, the affine from the reference's world to its own. Given ``poses`` are refined, with no search."""
    box = reference.anatomy
    coarse, fine = (box.respaced(np.maximum(box.size / voxels, box.spacing), least=4) for voxels, _ in _LEVELS)
    if poses is None:
        owners, tried = zip(
            *((n, pose) for n, scan in enumerate(scans) for pose in starts(reference, scan)), strict=True
        )
        repeated = [scans[n] for n in owners]
        found = _improve(reference, repeated, tried, coarse, _LEVELS[0][1], similarity)
        fixed_batch, weights = _overlaps(reference, repeated, found, fine)
        losses = (
            MEASURES[similarity](fixed_batch, weights, _WINDOW)(reference.resample(fine)[0].expand_as(fixed_batch))
            .cpu()
            .numpy()
        )
        overlaps = weights.flatten(1).sum(1).cpu().numpy()
        poses = []
        for n in range(len(scans)):
            own = np.flatnonzero(np.equal(owners, n))
            poses.append(found[own[np.argmin(losses[own] - 0.3 * overlaps[own] / max(overlaps[own].max(), 1))]])
    return _improve(reference, scans, poses, fine, _LEVELS[1][1], similarity)
