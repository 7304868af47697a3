"""Let labels guide a registration, but only those that correspond."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from monai_geoaug import kernels
from monai_geoaug.geometry import Grid
from monai_geoaug.geometry.filters import gaussian_windows
from monai_geoaug.kernels import LatticeMap, Source
from monai_geoaug.registration.volume import Volume

_CHANNELS = 5
_LEAST_DICE = 0.15


def dice(left: Tensor, right: Tensor, classes: Tensor) -> Tensor:
    """The overlap of two label maps for each of the sorted ``classes``; zero for one that neither has."""

    def count(labels: Tensor) -> Tensor:
        place = torch.searchsorted(classes, labels.flatten().contiguous()).clamp(max=len(classes) - 1)
        return torch.bincount(place[classes[place] == labels.flatten()], minlength=len(classes))

    return 2 * count(left[left == right]) / (count(left) + count(right)).clamp(min=1)


def _codes(count: int) -> np.ndarray:
    """A unit vector for each class, so that any number of them takes a few channels."""
    if count <= _CHANNELS:
        return np.eye(count)
    codes = np.random.default_rng(0).normal(size=(count, _CHANNELS))
    return codes / np.linalg.norm(codes, axis=1, keepdims=True)


def label_loss(
    moving: Volume, fixed_batch: Sequence[Volume | None], pulls: Sequence[LatticeMap], grid: Grid
) -> Callable[[Tensor], Tensor]:
    """From (dims, batch, *shape) positions on ``grid`` to the (batch,) mismatch of the labels, about 1 - Dice.

    A class counts only if it overlaps under ``pulls``. Voxels of any other, such as a tumour, are left out.
    """
    source, _ = moving.resample(grid, mode="label")
    classes = source.unique()
    classes = classes[classes > 0]
    like = pulls[0].displacement
    if not len(classes):
        return lambda points: like.new_zeros(len(fixed_batch))
    codes = kernels.upload(_codes(len(classes)), like)
    blur = [gaussian_windows(n, n, 0.7, like) for n in grid.shape]

    def encoded(labels: Tensor) -> Tensor:
        place = torch.searchsorted(classes, labels.contiguous()).clamp(max=len(classes) - 1)
        return kernels.along_axes(codes.T[:, place] * (classes[place] == labels), blur)

    moving_codes, targets, weights = Source(encoded(source[0])), [], []
    for fixed, pull in zip(fixed_batch, pulls, strict=True):
        (seen,), in_view = (fixed or moving).resample(grid, mode="label")
        (warped,), also_in_view = moving.resample(grid, pull, "label")
        valid = in_view & also_in_view & (fixed is not None)
        shared = classes[dice(seen[valid], warped[valid], classes) >= _LEAST_DICE]
        known = torch.cat([shared, shared.new_zeros(1)])
        valid &= torch.isin(seen, known) & torch.isin(warped, known)
        weight = kernels.along_axes(valid.to(like.dtype), blur).sub_(0.8).mul_(5).clamp_(min=0)
        targets.append(encoded(seen))
        weights.append(weight / (2 * (weight * (seen != 0)).sum()).clamp(min=1) * (len(shared) > 0))
    target, weight = torch.stack(targets, 1), torch.stack(weights)
    return lambda points: ((kernels.sample(moving_codes, points) - target).square().sum(0) * weight).flatten(1).sum(1)
