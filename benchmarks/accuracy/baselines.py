"""Affine, elastic and B-spline augmentation, through the same single resampling and label vote as our own."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from monai.networks.layers import gaussian_1d
from torch import Tensor

from benchmarks.accuracy.network import Augment
from monai_geoaug import Deformation, kernels
from monai_geoaug.augment.affine_ranges import AffineRanges
from monai_geoaug.geometry import Grid, images
from monai_geoaug.kernels import LatticeMap

Field = Callable[[Grid, np.random.RandomState], Tensor]
"""Draws a (3, *shape) displacement in voxels."""

_MESHES = (10, 3.0), (10, 4.0), (20, 2.0)  # Shen et al.: control points an axis, and their deviation in mm.
_PAPER_EXTENT = 196.0  # The field of view, in mm, that those deviations were chosen for.


@functools.cache
def _blur(size: int, sigma: float) -> Tensor:
    kernel = gaussian_1d(torch.tensor(sigma), truncated=3.0)
    return torch.conv1d(torch.eye(size)[:, None], kernel[None, None], padding=len(kernel) // 2)[:, 0]


def elastic(sigma: tuple[float, float], magnitude: tuple[float, float]) -> Field:
    """The field of ``Rand3DElasticd``. Its blur is three matrix products here, since MONAI's outlasts a step."""

    def draw(grid: Grid, rng: np.random.RandomState) -> Tensor:
        noise = torch.from_numpy(rng.uniform(-1, 1, (3, *grid.shape)).astype(np.float32))
        scale, width = rng.uniform(*magnitude), round(rng.uniform(*sigma), 1)
        return kernels.along_axes(noise, [_blur(size, width) for size in grid.shape]) * scale

    return draw


@functools.cache
def _cubic(size: int, points: int) -> Tensor:
    distance = (torch.linspace(1, points - 2, size)[:, None] - torch.arange(points)).abs()
    return ((2 - distance).clamp(min=0) ** 3 - 4 * (1 - distance).clamp(min=0) ** 3) / 6


def bspline(strength: float) -> Field:
    """One of the paper's three random B-splines, scaled to the field of view and then by ``strength``."""

    def draw(grid: Grid, rng: np.random.RandomState) -> Tensor:
        points, deviation = _MESHES[rng.randint(len(_MESHES))]
        voxels = strength * deviation * max(grid.shape) / _PAPER_EXTENT
        controls = torch.from_numpy(rng.normal(0, voxels, (3, points, points, points)).astype(np.float32))
        return kernels.along_axes(controls, [_cubic(size, points) for size in grid.shape])

    return draw


def warp(field: Field | None, ranges: Mapping[str, Any], prob: float, sharpen: bool, seed: int) -> Augment:
    """A random affine, with a random field if one is given, on this share of the samples."""
    motion, rng = AffineRanges(**ranges), np.random.RandomState(seed)

    def augment(sample: Mapping[str, Any]) -> Mapping[str, Any]:
        if rng.random_sample() >= prob:
            return sample
        grid = Grid.of(sample["image"])
        deformation = Deformation.affine(grid, motion.draw(rng, grid))
        if field is not None:
            before = grid.world_to_voxel @ deformation.pull.after
            deformation = Deformation(LatticeMap(before, field(grid, rng), grid.voxel_to_world), grid, grid)
        image = deformation(sample["image"]).as_tensor()
        return {"image": images.sharpened(image) if sharpen else image, "label": deformation(sample["label"], "label")}

    return augment
