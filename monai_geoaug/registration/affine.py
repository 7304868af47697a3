"""Affine pre-alignment."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from monai_geoaug import kernels
from monai_geoaug.geometry import Grid
from monai_geoaug.geometry.grid import homogeneous, transform_points
from monai_geoaug.kernels import Source
from monai_geoaug.registration.lbfgs import minimise
from monai_geoaug.registration.search import starts
from monai_geoaug.registration.similarity import MEASURES, Similarity
from monai_geoaug.registration.turns import angle_of, focus, is_planar, normal_of, resemblance, turned_starts
from monai_geoaug.registration.volume import RegistrationImage

MOST_STRETCH = {2: 4.0, 3: 2.5}
"""By dimensions: a pose that stretches this much is not believed."""

_EVALUATIONS = 12, 10
_VOXELS = 12, 22  # Across the anatomy, at each level.
_PLANAR_VOXELS = {2: (26, 48), 3: (18, 30)}  # A picture or a stack shows much around what it is aimed at.
_HALF_TURN_COST = 0.12  # What looks alike both ways up stays as it is.
_WINDOW = 2.5
_STIFFNESS = 0.1  # Without it, a scan with little in view is sheared to fit.
_STACK_STIFFNESS = 0.3
_TILT_COST = 0.5
_RIVALS, _MOST_LAG, _LEAST_GAP = 3, 0.3, 0.15
_LEVER = 3.0  # A change of the linear part moves the average voxel about a third as far as a shift does.


def _normal(scan: RegistrationImage) -> np.ndarray:
    """The direction across the slices of a stack, and zero for any other scan."""
    return normal_of(scan.anatomy) if scan.grid.dims == 3 and is_planar(scan) else np.zeros(scan.grid.dims)


def _tilt(linear: Tensor, normals: Tensor) -> Tensor:
    """The cost of leaving the plane of the slices. Too little is seen across them to prevent it."""
    both = torch.stack([linear, linear.mT]) @ normals[:, :, None]
    return _TILT_COST * (both.square().sum((0, 2, 3)) - (both[..., 0] * normals).sum(2).square().sum(0))


def _overlaps(
    reference: RegistrationImage, scans: Sequence[RegistrationImage], poses: Sequence[np.ndarray], grid: Grid
) -> list[Tensor]:
    pairs = [scan.resample(grid.transformed(pose)) for scan, pose in zip(scans, poses, strict=True)]
    fixed_batch, weights = map(torch.stack, zip(*pairs, strict=True))
    aimed = focus(reference.anatomy, grid, fixed_batch).square()
    weights = torch.stack(
        [weight * aimed if is_planar(scan) else weight for scan, weight in zip(scans, weights, strict=True)]
    )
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
    linears = np.stack(poses)[:, :-1, :-1]
    zooms = np.sqrt(np.linalg.det(linears))[:, None, None] if dims == 2 and any(map(is_planar, scans)) else 1
    undone = kernels.upload(np.linalg.inv(linears / zooms), fixed_batch)

    normals = kernels.upload(np.stack([*map(_normal, scans)]), fixed_batch)
    stiffness = _STIFFNESS + (_STACK_STIFFNESS - _STIFFNESS) * normals.norm(dim=1)

    def objective(change: Tensor) -> Tensor:
        fit = identity + lever * change
        places = ((to_voxels @ fit)[:, :-1] @ points).transpose(0, 1)
        warped = kernels.sample(Source(moving.values), places).view(fixed_batch.shape)
        linear = fit[:, :-1, :-1] @ undone
        strain = linear.mT @ linear - identity[:-1, :-1]
        return loss(warped) + stiffness / 4 * strain.square().sum((1, 2)) + _tilt(linear, normals)

    start = fixed_batch.new_zeros(len(scans), dims + 1, dims + 1)
    change = minimise(objective, start, evaluations=evaluations, reach=0.4 * grid.spacing.min() / grid.size)
    fits = to_world @ (identity + lever * change).double().cpu().numpy() @ np.linalg.inv(to_world)
    return [
        pose @ np.linalg.inv(fit) if np.linalg.det(fit) > 0.05 else pose for pose, fit in zip(poses, fits, strict=True)
    ]


def _grids(reference: RegistrationImage, scans: Sequence[RegistrationImage]) -> list[Grid]:
    box = reference.anatomy
    counts = _PLANAR_VOXELS[box.dims] if any(map(is_planar, scans)) else _VOXELS
    return [box.respaced(np.maximum(box.size / voxels, box.spacing), least=4) for voxels in counts]


def merits(
    reference: RegistrationImage, scan: RegistrationImage, poses: Sequence[np.ndarray], similarity: Similarity
) -> np.ndarray:
    """How good each of a scan's poses is, to compare them with each other."""
    grid = _grids(reference, [scan])[-1]
    fixed_batch, weights = _overlaps(reference, [scan] * len(poses), poses, grid)
    losses = (
        MEASURES[similarity](fixed_batch, weights, _WINDOW)(reference.resample(grid)[0].expand_as(fixed_batch))
        .cpu()
        .numpy()
    )
    overlaps = weights.flatten(1).sum(1).cpu().numpy()
    result = (
        0.3 * overlaps / max(overlaps.max(), 1) - losses - _HALF_TURN_COST / np.pi * np.array([*map(angle_of, poses)])
    )
    result -= _tilt(torch.tensor(np.stack(poses)[:, :-1, :-1]), torch.tensor(_normal(scan))[None]).numpy()
    if is_planar(scan) and similarity != "mi":
        result += resemblance(reference, scan, poses, max(grid.shape) * 0.8)
    return result


def candidates(
    reference: RegistrationImage, scans: Sequence[RegistrationImage], similarity: Similarity
) -> list[list[tuple[float, np.ndarray]]]:
    """For each scan, rough affines from the reference's world to its own, each with its merit. The best is first."""
    tried = [[*starts(reference, scan), *turned_starts(reference, scan)] for scan in scans]
    repeated = [scan for scan, own in zip(scans, tried, strict=True) for _ in own]
    coarse = _grids(reference, scans)[0]
    found = iter(_improve(reference, repeated, [*itertools.chain(*tried)], coarse, _EVALUATIONS[0], similarity))
    result = []
    for scan, own in zip(scans, tried, strict=True):
        poses = list(itertools.islice(found, len(own)))
        scores = merits(reference, scan, poses, similarity).tolist() if len(poses) > 1 else [0.0]
        result.append(sorted(zip(scores, poses, strict=True), key=lambda pair: -pair[0]))
    return result


def rivals(
    reference: RegistrationImage, scan: RegistrationImage, similarity: Similarity
) -> list[tuple[float, np.ndarray]]:
    """The few distinct ``candidates`` that may be right, each with how far its merit lags behind the first's."""
    (found,), corners = candidates(reference, [scan], similarity), reference.anatomy.corners
    chosen: list[tuple[float, np.ndarray]] = []
    for merit, pose in found:
        gaps = (np.linalg.norm(transform_points(pose - other, corners), axis=1).mean() for _, other in chosen)
        if found[0][0] - merit < _MOST_LAG and all(gap > _LEAST_GAP * scan.anatomy.size for gap in gaps):
            chosen.append((found[0][0] - merit, pose))
    return chosen[:_RIVALS]


def align(
    reference: RegistrationImage,
    scans: Sequence[RegistrationImage],
    similarity: Similarity,
    poses: Sequence[np.ndarray] | None = None,
) -> list[np.ndarray]:
    """For each scan, the affine from the reference's world to its own. Given ``poses`` are refined, with no search."""
    if poses is None:
        poses = [own[0][1] for own in candidates(reference, scans, similarity)]
    return _improve(reference, scans, poses, _grids(reference, scans)[-1], _EVALUATIONS[1], similarity)
