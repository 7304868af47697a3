"""A few voxels of a scan, against which another image of it is checked."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.geometry import images
from monai_geoaug.geometry.grid import Grid, transform_points
from monai_geoaug.geometry.images import Image

_LEAST_PROBES = 12


def correlations(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Pearson's, of (n,) values with each of (rows, n); zero where there is too little to tell."""
    if len(values) < _LEAST_PROBES:
        return np.zeros(len(rows))
    values, rows = (np.nan_to_num(each.astype(float), posinf=0, neginf=0) for each in (values, rows))
    values, rows = values - values.mean(), rows - rows.mean(1, keepdims=True)
    return rows @ values / (np.sqrt(np.einsum("ij,ij->i", rows, rows) * (values @ values)) + 1e-30)


def nearest_voxels(points: np.ndarray, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Which of (n, dims) world points are in view, and the (dims, those) indices of their voxels."""
    indices = np.rint(transform_points(grid.world_to_voxel, points)).astype(np.int64)
    seen = ((indices >= 0) & (indices < grid.shape)).all(1)
    return seen, indices[seen].T


def read_voxels(image: Image, grid: Grid, indices: np.ndarray) -> Tensor:
    """The (channels, ...) values at (dims, ...) indices, on the image's device."""
    values = images.in_dims(images.voxels(image), grid).detach()
    return images.picked(values, torch.from_numpy(indices).to(values.device, non_blocking=not values.is_cpu).unbind())


class Probes(NamedTuple):
    """(n, dims) world points, and a scan's (channels, n) values there."""

    points: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, values: Tensor, grid: Grid, count: int) -> Self:
        """About ``count`` of the voxels of a (channels, *spatial) image, evenly spread."""
        step = max((math.prod(grid.shape) / count) ** (1 / grid.dims), 1)
        axes = [np.arange(min(step, size) / 2, size, step).astype(np.int64) for size in grid.shape]
        indices = np.stack(np.meshgrid(*axes, indexing="ij")).reshape(grid.dims, -1)
        return cls(
            transform_points(grid.voxel_to_world, indices.T), read_voxels(values, grid, indices).float().cpu().numpy()
        )

    def likeness(self, image: Image, grid: Grid, frames: Sequence[np.ndarray]) -> np.ndarray:
        """(frames, channels): how like each channel the image's first is, if a frame carries ``grid`` to our world.

        It is their correlation, lessened where a frame has fewer probes in view than another.
        """
        found, counts = [], []
        for frame in frames:
            seen, indices = nearest_voxels(self.points, grid.transformed(frame))
            found.append(correlations(read_voxels(image, grid, indices)[0].float().cpu().numpy(), self.values[:, seen]))
            counts.append(seen.sum())
        return np.array(found) * np.array(counts)[:, None] / max(*counts, 1)
