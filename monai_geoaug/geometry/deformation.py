"""A deformation of the world, and everything that can be done with one."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor
lazy import SimpleITK

from monai_geoaug import kernels
from monai_geoaug.geometry import images
from monai_geoaug.geometry.grid import RAS_TO_LPS, Grid
from monai_geoaug.geometry.images import Image
from monai_geoaug.geometry.provenance import LabelAffine, check_label_affine, companion_grid
from monai_geoaug.geometry.resampling import Warp, resample
from monai_geoaug.kernels import LatticeMap

_SLAB_VOXELS = 1 << 16


def resample_field(mapping: LatticeMap, lattice: Grid) -> LatticeMap:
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

    Example::

        deformation = model.sample(image, np.random.RandomState(0))
        warped, label = deformation(image), deformation(label, mode="label")
    """

    pull: LatticeMap
    source: Grid
    target: Grid

    @classmethod
    def affine(cls, grid: Grid, motion: np.ndarray | None = None) -> Deformation:
        """The deformation that moves the anatomy by a world affine alone, or not at all."""
        world, nothing = np.eye(grid.dims + 1), torch.zeros(grid.dims, *(1,) * grid.dims, dtype=torch.float32)
        return cls(LatticeMap(world, nothing, world if motion is None else np.linalg.inv(motion)), grid, grid)

    def __call__(
        self,
        image: Image,
        mode: str = "bilinear",
        padding_mode: str | float = "border",
        *,
        label_affine: LabelAffine = None,
    ) -> Any:
        """Warp a (channels, *spatial) image, keeping its type, dtype and device.

        Args:
            image: a MetaTensor on any grid, or a plain tensor or array on the grid that this was made for.
            mode: ``"bilinear"``, ``"nearest"``, or ``"label"`` for smooth outlines between classes.
            padding_mode: ``"border"``, ``"reflection"``, ``"zeros"`` or a fill value.
            label_affine: for a label with the scan's shape and another header: ``"image"`` if it lies on the scan
                voxel for voxel, or ``"own"`` if its header is right.

        Returns:
            The warped image: on its own grid, or for a registration on the fixed scan's.

        Raises:
            PlacementError: the image does not overlap the scan, or it is unclear where it lies.

        Example::

            dose = deformation(dose, padding_mode="zeros")
        """
        check_label_affine(label_affine)
        if isinstance(image, MetaTensor) and image.pending_operations:
            raise ValueError("The image has pending lazy operations. Apply them first, with ApplyPending.")
        source = images.source_of(images.voxels(image)[None], images.as_mode(mode), images.as_padding(padding_mode))
        name, is_label = images.file_name(image, "The image to warp"), source.mode != "bilinear" or bool(label_affine)
        grid = companion_grid(image, None, self.source, name=name, is_label=is_label, label_affine=label_affine)
        onto = grid if self.target is self.source else self.target
        values = images.shaped_like(resample([source], [[Warp(self.pull, grid, onto)]])[0][0], image)
        if isinstance(image, MetaTensor):
            return images.with_metadata(values, image, grid.indices_of(onto))
        return values if isinstance(image, Tensor) else values.numpy()

    def voxel_map(self, grid: Grid, onto: Grid) -> LatticeMap:
        """``pull``, from the voxels of ``onto`` to those of ``grid``."""
        return Warp(self.pull, grid, onto).voxel_map()

    def seen_from(self, frame: np.ndarray | None) -> Deformation:
        """The same deformation, in the world that the affine ``frame`` carries to this one's."""
        if frame is None:
            return self
        back = np.linalg.inv(frame)
        return Deformation(self.pull.between(frame, back), *[self.source.transformed(back)] * 2)

    def inverse(self) -> Deformation:
        """The deformation that undoes this one. It is solved point by point against this one, when it is used.

        Returns:
            A ``Deformation`` that returns a point to within 0.02 voxel on average.

        Example::

            restored = deformation.inverse()(prediction, mode="label")
        """
        return Deformation(self.pull.inverse(), self.target, self.source)

    def onto(self, grid: Grid) -> Deformation:
        """The same map with another output grid."""
        return replace(self, target=grid)

    def map_points(self, points: Any) -> Any:
        """Move points with the anatomy.

        Args:
            points: (N, dims) positions in the input, in RAS mm.

        Returns:
            Their positions in the output. A tensor gives a tensor, and anything else an array.

        Raises:
            ValueError: the points have another shape.

        Example::

            moved = deformation.map_points([[10.0, -4.0, 2.5]])
        """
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
        """The volume of input shown per volume of output, at each output voxel: below one where anatomy grew.

        Returns:
            (*shape) positive ratios, on the output's grid.

        Example::

            assert deformation.jacobian_determinant().min() > 0
        """
        before, displacement, after, inverted = self.pull
        cells = np.eye(len(before))
        to_lattice = before @ self.target.voxel_to_world
        # The field's slopes are needed where it is read, which for an inverse is where the solution lies.
        mapping = LatticeMap(to_lattice, displacement if inverted else displacement * 0, cells, inverted)
        planes = kernels.map_grid(mapping, self.target.shape).split(
            max(_SLAB_VOXELS // math.prod(self.target.shape[1:]), 1), 1
        )
        determinant = torch.cat([_determinant(kernels.slopes(displacement, points)[1]) for points in planes])
        return (1 / determinant if inverted else determinant) * float(np.linalg.det(after @ before))

    def displacement(self) -> Tensor:
        """The vector from each output voxel to the input position that it shows.

        Returns:
            (dims, *shape), in RAS mm.

        Example::

            largest_mm = deformation.displacement().norm(dim=0).max()
        """
        to_world, shape = self.target.voxel_to_world, self.target.shape
        shown = kernels.map_grid(self.pull.between(to_world, np.eye(len(to_world))), shape)
        return shown - kernels.transform(to_world, kernels.indices(shape, shown))

    def to_sitk(self) -> SimpleITK.DisplacementFieldTransform:
        """The transform for ``sitk.Resample``: LPS, from output to input, defined over the output grid.

        Returns:
            A ``SimpleITK.DisplacementFieldTransform``, in mm.

        Example::

            warped = sitk.Resample(moving, fixed, deformation.to_sitk())
        """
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
