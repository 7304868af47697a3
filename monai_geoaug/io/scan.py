"""One scan in memory, checked and ready to register."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms.lazy.functional import apply_pending_transforms
from torch import Tensor

from monai_geoaug.geometry.grid import Grid, moved
from monai_geoaug.geometry.images import Image, belongs_on, in_dims, voxels
from monai_geoaug.io import files
from monai_geoaug.io.fingerprints import identify, identify_source
from monai_geoaug.io.labels import class_map
from monai_geoaug.io.reading import read_image


@dataclass(frozen=True, eq=False)
class Scan:
    """An image and, where it has one, its segmentation. A volume of one slice is 2D.

    Attributes:
        name: what messages call it.
        image: (channels, *grid.shape), finite float32 on the CPU. It may share memory with the tensor it came from.
        grid: where the image's voxels lie.
        label: (*label_grid.shape) int32 classes, with background 0.
        label_grid: where the label's voxels lie.
        identities: the fingerprints under which it should be recognised later.
        group: its class, as ``group_name`` writes it.
        has_geometry: false for an array or a plain tensor, whose world coordinates are its voxel indices.
    """

    name: str
    image: Tensor
    grid: Grid
    label: Tensor | None = None
    label_grid: Grid | None = None
    identities: tuple[str, ...] = ()
    group: str | None = None
    has_geometry: bool = True

    @property
    def is_colour(self) -> bool:
        """Whether it is taken for an RGB or RGBA picture."""
        return self.grid.dims == 2 and len(self.image) in (3, 4)

    def channel(self, channel: int | None = None) -> Tensor:
        """The (*spatial) intensities to register. ``None`` is a colour picture's brightness, or else channel 0."""
        count = len(self.image)
        if channel is None and self.is_colour:
            return self.image[:3].mean(0)
        if not 0 <= (channel or 0) < count:
            raise ValueError(f"{self.name} has {count} channel(s), so channel={channel} must be from 0 to {count - 1}.")
        values = self.image[channel or 0]
        if count > 1 and values.min() == values.max():
            raise ValueError(f"Channel {channel or 0} of {self.name} is constant. Pick another with channel=.")
        return values


def as_scan(image: Any, name: str = "the image") -> Scan:
    """A path, a list of paths (one a channel), or a channel-first tensor or array, as a ``Scan``.

    ``name`` is what errors call an image in memory; a file goes by its path.
    """
    if paths := files.paths_in(image):
        return replace(scan_of(read_image(paths), paths[0]), identities=tuple(identify_source(paths[0])))
    image = realised(image, name)
    return replace(scan_of(image, name), identities=tuple(identify(image)))


def realised(image: Any, name: str) -> Image:
    """An image in memory, on the CPU and with its lazy operations applied."""
    if files.paths_in(image):
        return read_image(image)
    if not isinstance(image, Image):
        raise TypeError(f"Expected {name} to be a path, a tensor or an array, not {type(image).__name__}.")
    if isinstance(image, MetaTensor) and image.pending_operations:
        image = apply_pending_transforms(copy.deepcopy(image), None)  # It empties the queue of the image it is given.
    if isinstance(image, np.ndarray) or image.device.type == "cpu":
        return image
    values = voxels(image).cpu()
    return MetaTensor(values, meta=image.meta) if isinstance(image, MetaTensor) else values


def lacks_channels(image: MetaTensor) -> bool:
    """Whether this is a volume just as it was loaded, which would pass for a picture with many channels."""
    axis, loaded = image.meta.get("original_channel_dim", 0), image.meta.get("spatial_shape", ())
    return (axis != axis or axis == "no_channel") and len(loaded) == 3 and tuple(loaded) == image.as_tensor().shape


def scan_of(image: Image, name: str) -> Scan:
    if isinstance(image, MetaTensor) and lacks_channels(image):
        raise ValueError(
            f"{name}, a volume of shape {tuple(image.shape)}, has no channel axis yet. "
            "Add EnsureChannelFirstd after loading."
        )
    grid = _grid_of(image, name).flattened()
    values = in_dims(voxels(image).detach(), grid).float().contiguous()
    # NaN propagates to both extremes, so one pass finds both faults.
    ranges = [tuple(map(float, torch.aminmax(channel))) for channel in values]
    if not all(math.isfinite(low) and math.isfinite(high) for low, high in ranges):
        raise _not_finite(name, int((~values.isfinite()).sum()))
    if all(low == high for low, high in ranges):
        raise ValueError(f"{name} is constant, so it shows no anatomy. Check the file and its preprocessing.")
    return Scan(name, values, grid, has_geometry=isinstance(image, MetaTensor))


def labelled(scan: Scan, label: Image, name: str) -> Scan:
    """``scan`` with a segmentation, which may lie on another grid if both have an affine."""
    array, grid = label_beside(scan, label, name)
    return replace(scan, label=voxels(class_map(array)), label_grid=grid)


def label_beside(scan: Scan, label: Image, name: str) -> tuple[np.ndarray, Grid]:
    """A segmentation's (channels, *spatial) values, and the grid on which they lie in the scan's world."""
    values = voxels(label).detach()
    if isinstance(label, MetaTensor) and scan.has_geometry:
        grid = _grid_of(label, name)
        grid = grid.flattened() if scan.grid.dims == 2 else grid
        if belongs_on(label, grid, scan.grid):
            grid = scan.grid
        elif grid.dims != scan.grid.dims:
            raise ValueError(f"{scan.name} is {scan.grid.dims}D, but {name} is {grid.dims}D. Check their pairing.")
        elif grid.shape != scan.grid.shape and files.suffix(name) in (*files.PICTURES, ".npy"):
            raise _unlike(scan, values, name)
        elif not (_reaches(grid, scan.grid) and _reaches(scan.grid, grid)):
            raise ValueError(
                f"{scan.name} and {name} do not overlap in the world: their centres are "
                f"{np.linalg.norm(grid.centre - scan.grid.centre):.0f} mm apart. Check their pairing and affines."
            )
    else:
        grid, values = scan.grid, values[None] if values.shape == scan.grid.shape else values
        if [n for n in values.shape[1:] if n > 1] != [n for n in grid.shape if n > 1]:
            raise _unlike(scan, values, name)
    array = (values.float() if values.dtype == torch.bfloat16 else values).numpy().reshape(-1, *grid.shape)
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise _not_finite(name, np.count_nonzero(~np.isfinite(array)))
    return array, grid


def _unlike(scan: Scan, label: Tensor, name: str) -> ValueError:
    return ValueError(
        f"{scan.name} has the spatial shape {scan.grid.shape}, but {name} has the shape {tuple(label.shape)}. "
        "Without an affine on both, they must have one spatial shape, with their channels first."
    )


def _grid_of(image: Image, name: str) -> Grid:
    try:
        return Grid.of(image)
    except ValueError as error:
        raise ValueError(f"Cannot use {name}. {error}") from None


def _not_finite(name: str, count: int | np.integer) -> ValueError:
    return ValueError(f"{name} has {count:,} NaN or infinite voxel(s). Replace them, as SignalFillEmptyd does.")


def _reaches(grid: Grid, other: Grid) -> bool:
    """Whether no face of ``other`` has all of ``grid`` beyond it."""
    corners = moved(other.world_to_voxel, grid.corners)
    return bool((corners.max(0) > -0.5).all() and (corners.min(0) < np.array(other.shape) - 0.5).all())
