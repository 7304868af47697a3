"""Warp the keys of a batch, in as few passes over the voxels as their grids allow."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from monai_geoaug import kernels
from monai_geoaug.geometry.grid import Grid
from monai_geoaug.kernels import LatticeMap, Source


class Warp(NamedTuple):
    """The world-to-world map ``pull``, applied to an image on ``grid`` for a result on ``onto``."""

    pull: LatticeMap
    grid: Grid
    onto: Grid

    def voxel_map(self) -> LatticeMap:
        """From the voxels of ``onto`` to those of ``grid``."""
        return self.pull.between(self.onto.voxel_to_world, self.grid.world_to_voxel)

    def is_copy(self) -> bool:
        """Whether it at most crops or pads, by construction, as at t = 0. That must not blur."""
        before, displacement, after, _ = self.pull
        still = displacement.numel() < len(after) and np.array_equal(after @ before, np.eye(len(after)))
        return still and (self.grid.matches(self.onto) or self.grid.aligns_with(self.onto))

    def matches(self, other: Warp) -> bool:
        return self.pull is other.pull and self.grid.matches(other.grid) and self.onto.matches(other.onto)


def resample(sources: Sequence[Source], warps: Sequence[Sequence[Warp]]) -> list[Tensor]:
    """Warp (batch, channels, *spatial) sources, each with a warp for each item. The results are new tensors.

    A volume of one slice may lie on a 2D grid, and then gives a 2D result.
    """
    results: dict[int, Tensor] = {}
    for first, (lead, own) in enumerate(zip(sources, warps, strict=True)):
        if first in results:
            continue
        group = {
            n: source._replace(values=_on_grid(source.values, own[0].grid))
            for n, source in enumerate(sources)
            if n == first
            or (
                n not in results
                and source.values.device == lead.values.device
                and all(map(Warp.matches, warps[n], own, strict=True))
            )
        }
        results.update(zip(group, _resample_together(list(group.values()), own), strict=True))
    return [results[n] for n in range(len(sources))]


def _on_grid(values: Tensor, grid: Grid) -> Tensor:
    return values if values.ndim == grid.dims + 2 else values.reshape(*values.shape[:2], *grid.shape)


def _resample_together(sources: Sequence[Source], warps: Sequence[Warp]) -> list[Tensor]:
    copied = [warp.is_copy() for warp in warps]
    if all(copy and warp.grid.matches(warp.onto) for copy, warp in zip(copied, warps, strict=True)):
        return [source.values.clone() for source in sources]
    return kernels.warp_batch([warp.voxel_map() for warp in warps], warps[0].onto.shape, sources, copied)
