"""Find where a scan roughly lies, by trying every shift at once."""

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.geometry import Grid
from monai_geoaug.geometry.affine import rotation
from monai_geoaug.geometry.grid import about, homogeneous, transform_points
from monai_geoaug.registration.volume import RegistrationImage

_VOXELS = 14
_LEAST_OVERLAP = 0.5
_TURN = np.radians(30)


def _best_shifts(fixed: Tensor, fixed_weight: Tensor, images: Tensor, weights: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """For each of a batch of images, its highest score against ``fixed`` and the shift in voxels that gives it.

    The score is the correlation over the overlap alone, with a mild preference for more overlap.
    """
    axes = tuple(range(-fixed.ndim, 0))
    shape = [-(-(n + m) // 4) * 4 for n, m in zip(fixed.shape, images.shape[1:], strict=True)]
    a0, a1, a2 = (torch.fft.rfftn(fixed_weight * fixed**power, shape, axes).conj() for power in range(3))
    b0, b1, b2 = (torch.fft.rfftn(weights * images**power, shape, axes) for power in range(3))
    count, left, left2, right, right2, mixed = (
        torch.fft.irfftn(a * b, shape, axes).flatten(1)
        for a, b in ((a0, b0), (a1, b0), (a2, b0), (a0, b1), (a0, b2), (a1, b1))
    )
    overlap, count = count / count.amax(1, keepdim=True), count.clamp(min=1)
    spread = (left2 - left**2 / count + 1e-3 * count) * (right2 - right**2 / count + 1e-3 * count)
    score = (mixed - left * right / count) * spread.clamp(min=1e-9).rsqrt() + 0.15 * overlap
    best = score.masked_fill_(overlap < _LEAST_OVERLAP, -2).max(1)
    shifts = np.array(np.unravel_index(best.indices.cpu().numpy(), shape)).T
    return best.values.cpu().numpy(), np.where(shifts < images.shape[1:], shifts, shifts - shape)


def starts(reference: RegistrationImage, scan: RegistrationImage) -> list[np.ndarray]:
    """A few rigid maps from the reference's world to the scan's, of which one should be near the truth."""
    box, dims = reference.anatomy, reference.grid.dims
    centred = homogeneous(np.eye(dims), scan.anatomy.centre - box.centre)
    coarse = box.respaced(
        max(min(box.size, scan.anatomy.size), max(box.size, scan.anatomy.size) / 4) / _VOXELS, least=4
    )
    seen = transform_points(coarse.world_to_voxel @ np.linalg.inv(centred), scan.anatomy.corners)
    low, high = np.floor(seen.min(0)), np.ceil(seen.max(0))
    field = coarse.window(low, high - low + 1)
    turns = [np.zeros(3), *(sign * _TURN * axis for axis in np.eye(3)[: 1 if dims == 2 else 3] for sign in (1, -1))]
    poses = [centred @ about(rotation(turn, dims), box.centre) for turn in turns]
    images, weights = map(torch.stack, zip(*(scan.resample(field.transformed(pose)) for pose in poses), strict=True))
    scores, shifts = _best_shifts(*reference.resample(coarse), images, weights)
    found = [centred]
    for n in sorted({0, int(scores.argmax())}):
        if n or np.abs(shifts[n] + low).max() > 1:
            found.append(poses[n] @ _shift(coarse, shifts[n] + low))
    return found


def _shift(grid: Grid, voxels: np.ndarray) -> np.ndarray:
    return homogeneous(np.eye(grid.dims), grid.voxel_to_world[:-1, :-1] @ voxels)
