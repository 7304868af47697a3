"""Whether an image's affine is believed, and which grid a label lies on. Every entry point asks here."""

import os
from typing import Literal

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from monai_geoaug.geometry.grid import Grid
from monai_geoaug.geometry.images import Image, file_name

type LabelAffine = Literal["image", "own"] | None

TRUSTED = "geodesic_geometry"
"""A metadata key that marks an affine as real. MONAI invents affines for plain tensors, but never this."""


class PlacementError(ValueError):
    """A scan cannot be placed in a model, or a label on its image. The message names the cause and the remedy.

    Example::

        try:
            tie = model.tie(image)
        except PlacementError as error:
            print(error)
    """


class UnknownScanError(PlacementError):
    """The model does not know a scan, or cannot register it. Any other ``PlacementError`` is the pipeline's mistake."""


def check_label_affine(label_affine: LabelAffine) -> None:
    if label_affine not in ("image", "own", None):
        raise ValueError(f"label_affine must be 'image', 'own' or None, not {label_affine!r}.")


def lacks_channels(image: MetaTensor) -> bool:
    """Whether this is a volume just as it was loaded, which would pass for a picture with many channels."""
    axis, loaded = image.meta.get("original_channel_dim", 0), image.meta.get("spatial_shape", ())
    return (axis != axis or axis == "no_channel") and len(loaded) == 3 and tuple(loaded) == image.as_tensor().shape


def grid_in(image: Image, dims: int | None) -> Grid:
    """The grid that the image's own affine gives, for a model of this many dimensions or for one that takes any."""
    grid = Grid.of(image)
    if grid.dims == 2 and isinstance(image, MetaTensor) and lacks_channels(image):
        raise PlacementError(
            f"The volume of shape {tuple(image.shape)} has no channel axis yet. Add EnsureChannelFirstd after loading."
        )
    grid = grid if dims == 3 else grid.flattened()
    if dims not in (None, grid.dims):
        raise PlacementError(
            f"The model is {dims}D, but the image of shape {tuple(image.shape)} is {grid.dims}D. Use a model of "
            f"{grid.dims}D images, or check that the channels come first (EnsureChannelFirstd)."
        )
    return grid


def with_trusted_affine(values: Tensor, grid: Grid) -> MetaTensor:
    """Voxels that are known to lie on this grid, as an image whose affine is believed."""
    return MetaTensor(values, meta={"affine": torch.tensor(grid.voxel_to_world), TRUSTED: True})


def went_through(image: Image, transform: str) -> bool:
    history = image.applied_operations if isinstance(image, MetaTensor) else ()
    return any(record.get("class") in (transform, f"{transform}d") for record in history)


def kept_metadata(image: Image | None) -> bool:
    """Whether the image's affine descends from a reader's, or from one that ``GeodesicAlignd`` saw."""
    meta = image.meta if isinstance(image, MetaTensor) else ()
    return "spatial_shape" in meta or "original_affine" in meta or TRUSTED in meta


def loaded_grid(image: Image | None) -> Grid | None:
    """The grid that a reader gave the image, if its metadata tells. A picture's is its pixels."""
    if not isinstance(image, MetaTensor) or np.ndim(shape := image.meta.get("spatial_shape", 0)) != 1:
        return None
    shape = np.asarray(shape).tolist()
    if len(shape) not in (2, 3):
        return None
    affine = image.meta.get("original_affine", np.eye(4))
    return Grid.from_affine(shape, affine, image.meta.get("space", "RAS")).flattened()


def is_unplaced(image: MetaTensor) -> bool:
    """Whether it was saved with an identity affine, in RAS or LPS, or as a TIFF, whose dpi place nothing."""
    default = np.eye(4) if "spatial_shape" in image.meta else image.affine
    saved = np.abs(torch.as_tensor(image.meta.get("original_affine", default)).numpy(force=True))
    return np.array_equal(saved, np.eye(len(saved))) or file_name(image).lower().endswith((".tif", ".tiff"))


def believed_grid(image: Image, dims: int | None, *, expected: Grid | None = None) -> Grid | None:
    """The image's grid, or None if its affine may be only the one that MONAI invents for a plain tensor.

    An affine is believed if it descends from a file's or ``GeodesicAlignd`` saw it. A caller's own is believed if an
    ``expected`` grid vouches for it, unless it looks like voxel indices: transforms leave an invented affine among
    those, with voxels nearer one unit wide than the expected ones.
    """
    grid = grid_in(image, dims)
    if went_through(image, "Transpose"):
        raise PlacementError(
            "The image went through Transposed, which leaves its affine wrong. Use Orientationd instead, or "
            "transpose after the geodesic transform."
        )
    if kept_metadata(image):
        return grid
    if expected is None or not isinstance(image, MetaTensor) or grid.is_in_pixels:
        return None
    if not image.applied_operations or grid.centre.min() < 0 or grid.centre.max() > max(grid.shape + expected.shape):
        return grid
    width = np.log(grid.spacing).mean()
    return None if abs(width) <= abs(width - np.log(expected.spacing).mean()) + 1e-3 else grid


def companion_grid(
    image: Image, reference: Image | None, grid: Grid, *, name: str, is_label: bool, label_affine: LabelAffine = None
) -> Grid:
    """Where a label, or any other image, lies in the world of the ``reference`` image on ``grid``.

    One with no affine of its own lies on ``grid``, and one that was saved with another shape where its affine says.
    A label that was saved with the reference's shape and another affine may be meant either way, and needs
    ``label_affine``. Only an identity affine, which is no header at all, settles that by itself.
    """
    own = grid_in(image, grid.dims)
    if own.matches(grid):
        return grid
    # A caller's own affine counts only beside an image that is itself where its affine says.
    related = reference is None or (isinstance(reference, MetaTensor) and grid_in(reference, grid.dims).matches(grid))
    history = getattr(image, "applied_operations", ())
    if reference is not None and own.shape == grid.shape and history:
        # Transforms leave the affine that MONAI invented among the indices of the plain tensor.
        side = max(history[0].get("orig_size") or [0])
        indices = (own.centre >= 0) & (own.centre <= side) & ((own.spacing < 1.001) | (own.extent < 1.5 * side))
        related &= not (
            kept_metadata(reference)
            or (indices.all() and len(history) <= len(getattr(reference, "applied_operations", ())))
        )
    if isinstance(image, MetaTensor) and (
        (reference is None and history) or believed_grid(image, own.dims, expected=grid if related else None)
    ):
        # The slices of a DICOM series have no order in which a label could have been saved.
        if not is_label or (os.path.isdir(file_name(reference)) and not label_affine):
            label_affine = "image" if is_unplaced(image) else "own"
        own = _as_meant(image, own, reference, grid, name, label_affine)
    elif own.shape == grid.shape:
        return grid
    elif not (related and isinstance(image, MetaTensor)) or kept_metadata(reference):
        raise _unrelated(name, own, grid)
    if not (own.overlaps(grid) and grid.overlaps(own)):
        raise PlacementError(
            f"{name} and its image do not overlap in the world: their centres are "
            f"{np.linalg.norm(own.centre - grid.centre):.0f} mm apart. Check their pairing and affines."
        )
    return own


def _as_meant(
    image: MetaTensor, own: Grid, reference: Image | None, grid: Grid, name: str, label_affine: LabelAffine
) -> Grid:
    """Headers are compared as they were saved, since a later step may have resampled each image by its own."""
    saved, header = loaded_grid(image), loaded_grid(reference)
    if reference is None and saved and image.applied_operations and saved.dims == own.dims:
        # All that is known of the scan is its grid, which may be the one that it was saved with.
        if saved.shape == grid.shape and not saved.canonical.matches(grid.canonical):
            header = grid
        elif own.shape == grid.shape and (
            label_affine == "image"
            or (not label_affine and is_unplaced(image) and not saved.aligns_with(grid) and not saved.overlaps(grid))
        ):
            return grid
    if saved is None or header is None or saved.dims != own.dims or header.dims != own.dims:
        if len(image.applied_operations) > len(getattr(reference, "applied_operations", ())):
            return own
        saved, header = own, grid
    if saved.shape != header.shape:
        if "original_affine" in image.meta or "spatial_shape" not in image.meta:
            return own
        if own.shape != grid.shape:  # A picture or a bare array, whose pixels say nothing of its extent.
            raise _unrelated(name, own, grid)
        return grid
    if saved.matches(header) or label_affine == "own":
        return own
    apart = np.abs((saved.corners - header.corners) @ header.world_to_voxel[:-1, :-1].T).max()
    if label_affine is None and apart >= 0.5 and not is_unplaced(image):
        mine, its = (each.voxel_to_world[:-1].round(3).tolist() for each in (saved, header))
        raise PlacementError(
            f"{name} has the shape of its image but another header, so it is unclear where it lies: its affine is "
            f"{mine}, and the image's is {its}. Pass label_affine='image' if it lies on the image voxel for voxel, or "
            "label_affine='own' if its header is right. On the command line that is --label-affine."
        )
    meant = own.transformed(header.voxel_to_world @ saved.world_to_voxel)
    return grid if meant.matches(grid) else meant


def _unrelated(name: str, own: Grid, grid: Grid) -> PlacementError:
    return PlacementError(
        f"{name} has the spatial shape {own.shape} and its image {grid.shape}, and there are no affines to relate "
        "them. Without an affine on both, they must have one spatial shape, with their channels first."
    )
