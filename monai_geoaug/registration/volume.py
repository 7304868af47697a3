"""Scans as registration sees them: normalised, and at any coarseness."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_geoaug import kernels
from monai_geoaug.geometry import Grid
from monai_geoaug.geometry.filters import gaussian_windows
from monai_geoaug.geometry.grid import transform_points
from monai_geoaug.kernels import LatticeMap, Mode, Source
from monai_geoaug.registration.padding import Box, box_around

_BLANK_SLICE = 0.12  # A slice that varies less than this share of the most varied one holds no anatomy.
# Anatomy whose end slices vary this much has flat faces. Without a margin of some voxels, its box would show no edge.
_FLAT_FACE = 0.7
_FACE_MARGIN = 2


@dataclass(frozen=True, eq=False)
class Volume:
    """(channels, *spatial) values on a grid."""

    values: Tensor
    grid: Grid
    _downsampled: dict[tuple[int, ...], Tensor] = field(default_factory=dict, repr=False)

    def to(self, device: Any) -> Volume:
        return Volume(self.values.to(device), self.grid)

    def transformed(self, matrix: np.ndarray) -> Volume:
        return replace(self, grid=self.grid.transformed(matrix))

    def cropped(self, box: Box) -> Volume:
        values = self.values[:, *box].contiguous()
        return Volume(values, self.grid.window([span.start for span in box], values.shape[1:]))

    def downsample(self, spacing: float) -> Volume:
        """Averaged down to voxels of about ``spacing`` mm, along the axes that are finer than that."""
        old = self.grid.shape
        new = tuple(min(n, m) for n, m in zip(old, self.grid.respaced(spacing, least=4).shape, strict=True))
        new = tuple(n if m > 0.85 * n else m for n, m in zip(old, new, strict=True))
        if new == old:
            return self
        if new not in self._downsampled:
            sigmas = 0.45 * np.sqrt(np.square(np.divide(old, new)) - 1)
            matrices = [gaussian_windows(*axis, self.values) for axis in zip(old, new, sigmas, strict=True)]
            self._downsampled[new] = kernels.along_axes(self.values, matrices)
        return Volume(self._downsampled[new], self.grid.resized(new))

    def map_grid(self, grid: Grid, pull: LatticeMap | None = None) -> Tensor:
        """This volume's voxel coordinates of each voxel of ``grid``, through a world-to-world map if one is given."""
        if pull is not None:
            return kernels.map_grid(pull.between(grid.voxel_to_world, self.grid.world_to_voxel), grid.shape)
        like = torch.empty(0, dtype=torch.float32, device=self.values.device)
        return kernels.transform(self.grid.world_to_voxel @ grid.voxel_to_world, kernels.indices(grid.shape, like))

    def resample(self, grid: Grid, pull: LatticeMap | None = None, mode: Mode = "bilinear") -> tuple[Tensor, Tensor]:
        """The values on another grid, and which of its voxels are in view."""
        points = self.map_grid(grid, pull)
        return kernels.sample(Source(self.values, mode), points), kernels.inside(points, self.grid.shape)


@dataclass(frozen=True, eq=False)
class RegistrationImage:
    """What is registered of one scan, or of a template.

    Attributes:
        image: one channel, on [0, 1].
        mask: from 0 to 1, where the image may be compared; everywhere in view if it is missing.
        label: one channel of integer classes, to guide the registration.
        foreground_mask: like ``mask``, but also without a constant background, which may be where tissue was removed.
    """

    image: Volume
    mask: Volume | None = None
    label: Volume | None = None
    foreground_mask: Volume | None = None

    @property
    def grid(self) -> Grid:
        return self.image.grid

    def transformed(self, matrix: np.ndarray) -> RegistrationImage:
        parts = (part and part.transformed(matrix) for part in (self.mask, self.label, self.foreground_mask))
        return RegistrationImage(self.image.transformed(matrix), *parts)

    def trimmed(self) -> RegistrationImage:
        """Cut down to the box that is trusted, so that a border of padding leaves no trace."""
        return self._trimmed or self

    @functools.cached_property
    def _trimmed(self) -> RegistrationImage | None:
        if self.mask is None or not (trusted := self.mask.values[0].cpu().numpy() > 0).any():
            return None
        if trusted[box := box_around(trusted)].shape == trusted.shape:
            return None
        mask, foreground_mask = self.mask.cropped(box), self.foreground_mask and self.foreground_mask.cropped(box)
        return RegistrationImage(
            self.image.cropped(box), None if mask.values.min() == 1 else mask, self.label, foreground_mask
        )

    def stripped(self) -> RegistrationImage:
        """This scan, taken to have had tissue removed: its background is no evidence of anything."""
        return replace(self, mask=self.foreground_mask)

    def resample(self, grid: Grid, pull: LatticeMap | None = None) -> tuple[Tensor, Tensor]:
        """The image at the coarseness of ``grid`` and on it, and the weight of each voxel in a comparison."""
        spacing = float(grid.spacing.min())
        values, in_view = self.image.downsample(spacing).resample(grid, pull)
        if self.mask is None:
            return values[0], in_view.to(values.dtype)
        return values[0], in_view * self.mask.downsample(spacing).resample(grid, pull)[0][0]

    @functools.cached_property
    def anatomy(self) -> Grid:
        """The part of the grid that is trusted and not blank, with a margin."""
        seen = self.trimmed().image
        coarse = seen.downsample(seen.grid.size / 48)
        low, high = [], []
        for axis, size in enumerate(coarse.grid.shape):
            spread = coarse.values[0].movedim(axis, 0).flatten(1).std(1).cpu().numpy()
            first, last = np.flatnonzero(spread >= _BLANK_SLICE * spread.max())[[0, -1]]
            abrupt = spread[[first, last]].min() >= _FLAT_FACE * spread.max()
            margin = 0.5 + max(0.04 * (last - first + 1), _FACE_MARGIN * abrupt)
            low.append(max(first - margin, -0.5))
            high.append(min(last + margin, size - 0.5))
        ends = transform_points(self.grid.world_to_voxel @ coarse.grid.voxel_to_world, np.array([low, high]))
        start, stop = np.rint(ends + 0.5).astype(int)
        return self.grid.window(start, np.maximum(stop - start, 1))
