"""A deformation of the world, and everything that can be done with one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor
lazy import SimpleITK

from monai_geoaug import kernels
from monai_geoaug.geometry import images
from monai_geoaug.geometry.grid import RAS_TO_LPS, Grid
from monai_geoaug.geometry.images import Image
from monai_geoaug.kernels import LatticeMap, Source

_SLAB_VOXELS = 1 << 16


class Resampling(NamedTuple):
    """One image to warp: its values, the grid they lie on, and the grid of the result."""

    source: Source
    grid: Grid
    onto: Grid


def realigned(mapping: LatticeMap, lattice: Grid) -> LatticeMap:
    """A world-to-world map with its displacement resampled onto another lattice; its affine part stays exact."""
    new_to_old = mapping.before @ lattice.voxel_to_world
    shifts = kernels.regrid(mapping.displacement, new_to_old, lattice.shape)
    return LatticeMap(lattice.world_to_voxel, shifts, mapping.after @ new_to_old)


def _determinant(slopes: Tensor) -> Tensor:
    """Of the identity plus (dims, dims, ...) slopes, in closed form: a batched LU is ten times slower."""
    rows = [[slope + 1 if i == j else slope for j, slope in enumerate(row)] for i, row in enumerate(slopes)]
    if len(rows) == 2:
        return rows[0][0] * rows[1][1] - rows[0][1] * rows[1][0]
    a, b, c = rows
    return a[0] * (b[1] * c[2] - b[2] * c[1]) + a[1] * (b[2] * c[0] - b[0] * c[2]) + a[2] * (b[0] * c[1] - b[1] * c[0])


@dataclass(frozen=True, eq=False, repr=False)
class Deformation:
    """An immutable, invertible map of the world, as ``model.sample`` and ``register`` return it.

    Attributes:
        pull: sends a world position in the output to the position in the input that it shows.
        source: the grid of the scan that it was made for.
        target: the grid of that scan's output. Where it is ``source`` itself, every image keeps its own grid.
    """

    pull: LatticeMap
    source: Grid
    target: Grid

    @classmethod
    def affine(cls, grid: Grid, motion: np.ndarray | None = None) -> Deformation:
        """The deformation that moves the anatomy by a world affine alone, or not at all."""
        world, nothing = np.eye(grid.dims + 1), torch.zeros(grid.dims, *(1,) * grid.dims, dtype=torch.float32)
        return cls(LatticeMap(world, nothing, world if motion is None else np.linalg.inv(motion)), grid, grid)

    def __call__(self, image: Image, mode: str = "bilinear", padding_mode: str | float = "border") -> Any:
        """Warp a (channels, *spatial) image, keeping its type, dtype and device.

        Args:
            image: a MetaTensor on any grid, or a plain tensor or array on the grid that this was made for.
            mode: ``"bilinear"``, ``"nearest"``, or ``"label"`` for the class with the most interpolation weight.
            padding_mode: ``"border"``, ``"reflection"``, ``"zeros"`` or a fill value.
        """
        source = images.source_of(image, images.as_mode(mode), images.as_padding(padding_mode))
        grid = self._grid_of(image)
        onto = grid if self.target is self.source else self.target
        values = images.shaped_like(self.resample([Resampling(source, grid, onto)])[0], image)
        if isinstance(image, MetaTensor):
            return images.with_metadata(values, image, grid.indices_of(onto))
        return values if isinstance(image, Tensor) else values.numpy()

    def _grid_of(self, image: Image) -> Grid:
        grid = Grid.of(image).flattened() if self.source.dims == 2 else Grid.of(image)
        if grid.dims != self.source.dims:
            raise ValueError(
                f"A {self.source.dims}D deformation cannot warp an image of shape {tuple(image.shape)}. "
                "Images have their channels first."
            )
        if isinstance(image, MetaTensor):
            if image.pending_operations:
                raise ValueError("The image has pending lazy operations. Apply them first, with ApplyPending.")
            # Two crops of one such file are truly apart.
            return self.source if not image.applied_operations and images.belongs_on(image, grid, self.source) else grid
        if grid.shape != self.source.shape:
            raise ValueError(
                f"An image without metadata must have the spatial shape {self.source.shape} of the scan that this "
                f"deformation was made for, not {grid.shape}. Pass a MetaTensor with its affine."
            )
        return self.source

    def resample(self, jobs: Sequence[Resampling]) -> list[Tensor]:
        """Warp several images. Those that share their grids and device share one pass over the voxels."""
        results: dict[int, Tensor] = {}
        for first, (source, grid, onto) in enumerate(jobs):
            if first in results:
                continue
            group = {
                n: job.source._replace(values=images.in_dims(job.source.values, grid))
                for n, job in enumerate(jobs)
                if n not in results
                and job.source.values.device == source.values.device
                and job.grid.matches(grid)
                and job.onto.matches(onto)
            }
            if self.is_identity() and grid.matches(onto):
                results.update((n, member.values.clone()) for n, member in group.items())
                continue
            if self.is_identity() and grid.aligns_with(onto):  # A mere crop or pad must not blur.
                group = {n: member._replace(mode="nearest") for n, member in group.items()}
            mapping = self.voxel_map(grid, onto, source.values.device)
            results.update(zip(group, kernels.warp(mapping, onto.shape, list(group.values())), strict=True))
        return [results[n] for n in range(len(jobs))]

    def is_identity(self) -> bool:
        """Whether this is the map that moves nothing by construction, as at t = 0."""
        before, displacement, after, _ = self.pull
        return displacement.numel() < len(after) and np.array_equal(after @ before, np.eye(len(after)))

    def voxel_map(self, grid: Grid, onto: Grid, device: torch.device) -> LatticeMap:
        """``pull``, from the voxels of ``onto`` to those of ``grid``, on a device."""
        mapping = self.pull.between(onto.voxel_to_world, grid.world_to_voxel)
        return mapping._replace(displacement=mapping.displacement.to(device, non_blocking=device.type != "cpu"))

    def inverse(self) -> Deformation:
        """The deformation that undoes this one. It is solved point by point against this one, when it is used."""
        return Deformation(self.pull.inverse(), self.target, self.source)

    def onto(self, grid: Grid) -> Deformation:
        """The same map with another output grid."""
        return replace(self, target=grid)

    def map_points(self, points: Any) -> Any:
        """Move (N, dims) points in RAS mm with the anatomy. A tensor gives a tensor, anything else an array."""
        given = images.voxels(points if isinstance(points, Tensor) else np.asarray(points))
        if given.ndim != 2 or given.shape[1] != self.source.dims:
            raise ValueError(f"Expected points of shape (N, {self.source.dims}), not {tuple(given.shape)}.")
        result = given.double()
        if len(given):
            push = self.pull.inverse()
            result = kernels.map_points(push._replace(displacement=push.displacement.to(result)), result.T).T
        result = result.to(given.dtype) if given.is_floating_point() else result
        return result if isinstance(points, Tensor) else result.numpy()

    def jacobian_determinant(self) -> Tensor:
        """The volume of input shown per volume of output, at each output voxel: below one where anatomy grew."""
        before, displacement, after, inverted = self.pull
        cells = np.eye(len(before))
        to_lattice = before @ self.target.voxel_to_world
        # The field's slopes are needed where it is read, which for an inverse is where the solution lies.
        mapping = LatticeMap(to_lattice, displacement if inverted else displacement * 0, cells, inverted)
        planes = kernels.locate(mapping, self.target.shape).split(
            max(_SLAB_VOXELS // math.prod(self.target.shape[1:]), 1), 1
        )
        determinant = torch.cat([_determinant(kernels.slopes(displacement, points)[1]) for points in planes])
        return (1 / determinant if inverted else determinant) * float(np.linalg.det(after @ before))

    def displacement(self) -> Tensor:
        """From each output voxel to the input position that it shows: (dims, *shape), in RAS mm."""
        to_world, shape = self.target.voxel_to_world, self.target.shape
        shown = kernels.locate(self.pull.between(to_world, np.eye(len(to_world))), shape)
        return shown - kernels.transform(to_world, kernels.indices(shape, shown))

    def to_sitk(self) -> SimpleITK.DisplacementFieldTransform:
        """The transform for ``sitk.Resample``: LPS, from output to input, defined over the output grid."""
        flip = RAS_TO_LPS[: self.target.dims, : self.target.dims]
        field = SimpleITK.GetImageFromArray(self.displacement().cpu().double().numpy().T @ flip, isVector=True)
        to_lps = flip @ self.target.voxel_to_world[:-1]
        field.SetSpacing(self.target.spacing.tolist())
        field.SetOrigin(to_lps[:, -1].tolist())
        field.SetDirection((to_lps[:, :-1] / self.target.spacing).ravel().tolist())
        return SimpleITK.DisplacementFieldTransform(field)

    def __deepcopy__(self, memo: dict[int, Any]) -> Deformation:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # As an array: a tensor sent from a loader worker would hold a file descriptor for as long as it lives.
        before, displacement, *rest = self.pull
        return _unpickled, (self.source, self.target, before, displacement.numpy(force=True), *rest)

    def __repr__(self) -> str:
        return f"Deformation(from {self.source.shape} to {self.target.shape})"


def _unpickled(source: Grid, target: Grid, before: np.ndarray, displacement: np.ndarray, *rest: Any) -> Deformation:
    return Deformation(LatticeMap(before, torch.from_numpy(displacement), *rest), source, target)
