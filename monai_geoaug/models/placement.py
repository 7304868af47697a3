"""Decide whether an image's geometry can be believed, once it has been through a pipeline."""

from __future__ import annotations

import functools
import itertools

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from monai_geoaug import kernels
from monai_geoaug.geometry import Grid, images
from monai_geoaug.geometry.images import Image
from monai_geoaug.models.tie import Tie

VOUCHED = "geodesic_geometry"
"""A metadata key that marks an affine as real. MONAI invents affines for plain tensors, but never this."""

_POINTS = {2: 24, 3: 10}
_LEAST_LIKENESS = 0.6


class PlacementError(ValueError):
    """A scan cannot be placed in a model."""


def grid_in(image: Image, dims: int | None) -> Grid:
    """The image's grid for a model of this many dimensions, or for one that takes any."""
    grid = Grid.of(image) if dims == 3 else Grid.of(image).flattened()
    if dims not in (None, grid.dims):
        raise PlacementError(
            f"The model is {dims}D, but the image of shape {tuple(image.shape)} is {grid.dims}D. Fit a model on "
            f"{grid.dims}D images, or check that the channels come first (EnsureChannelFirstd)."
        )
    return grid


def was_transposed(image: Image) -> bool:
    history = image.applied_operations if isinstance(image, MetaTensor) else ()
    return any(record.get("class") in ("Transpose", "Transposed") for record in history)


def has_true_affine(image: Image) -> bool:
    """Whether the image's affine descends from a file's, or from one that ``GeodesicAlignd`` saw."""
    if was_transposed(image):
        raise PlacementError(
            "The image went through Transposed, which leaves its affine wrong. Use Orientationd instead, or "
            "transpose after the geodesic transform."
        )
    return isinstance(image, MetaTensor) and ("original_affine" in image.meta or VOUCHED in image.meta)


def has_invented_affine(image: MetaTensor) -> bool:
    """Whether MONAI's transforms have been at work on an affine that may be only the one they gave a plain tensor.

    Flips and crops keep such an affine's voxels one unit wide, which a caller's own affine seldom has them.
    """
    return bool(image.applied_operations) and np.allclose(Grid.of(image).spacing, 1)


def is_in_pixels(grid: Grid) -> bool:
    return np.array_equal(grid.voxel_to_world, np.eye(grid.dims + 1))


@functools.lru_cache(maxsize=256)
def _probes(size: int, count: int) -> np.ndarray:
    """Indices along an axis that are their own mirror image."""
    half = ((np.arange(count // 2) + 0.5) * size / count).astype(int)
    return np.concatenate([half, size - 1 - half[::-1]])


def signature(image: Image, grid: Grid) -> Tensor:
    """The mean of the channels at a few voxels, on the image's device: (*points)."""
    values = images.in_dims(images.voxels(image), grid)
    like = torch.empty(0, dtype=torch.int64, device=values.device)
    picks = [kernels.upload(_probes(size, _POINTS[grid.dims]), like) for size in grid.shape]
    return values.detach()[(slice(None), *torch.meshgrid(*picks, indexing="ij"))].float().mean(0)


@functools.cache
def _symmetries(dims: int) -> np.ndarray:
    """The order of a signature's points after each flip and swap of axes; the first changes nothing."""
    places = np.arange(_POINTS[dims] ** dims).reshape((_POINTS[dims],) * dims)
    flips = [axes for count in range(dims + 1) for axes in itertools.combinations(range(dims), count)]
    return np.stack(
        [
            np.flip(places.transpose(order), axes).ravel()
            for order in itertools.permutations(range(dims))
            for axes in flips
        ]
    )


def ranked(points: Tensor) -> Tensor:
    """A signature as centred ranks of unit length, which no rising change of intensities alters."""
    _, inverse, counts = np.unique(points.cpu().numpy().ravel(), return_inverse=True, return_counts=True)
    ranks = (np.cumsum(counts) - counts / 2 - len(inverse) / 2)[inverse]
    return torch.from_numpy(ranks / (np.linalg.norm(ranks) or 1.0)).float()


def _changed(what: str) -> PlacementError:
    return PlacementError(
        f"The image has lost its metadata, and {what} since it was tied, so it can no longer be placed. Move flips, "
        "crops and other spatial transforms after the geodesic transform, or before GeodesicAlignd."
    )


def check_signature(tie: Tie, points: Tensor) -> None:
    """Raise unless ``points`` are the signature of the tied image, in the same orientation."""
    now, then = ranked(points).numpy(), tie.signature.float().numpy()
    likeness = now[_symmetries(tie.view.dims)] @ then
    if likeness.max() > likeness[0] + 0.1 * (1 - likeness[0]) + 1e-4 and likeness.max() > _LEAST_LIKENESS:
        raise _changed("has been flipped or turned")
    if likeness[0] < _LEAST_LIKENESS and now.any() and then.any():
        raise _changed("has been moved or is another scan")


def place(image: Image, tie: Tie, *, trust_affine: bool = False) -> tuple[Grid, Tensor | None]:
    """The grid of a tied image, and its signature if ``check_signature`` has yet to confirm that grid.

    That check is left to the caller, who can then wait for a GPU once for all its questions.
    """
    grid = grid_in(image, tie.view.dims)
    if has_true_affine(image) or (trust_affine and isinstance(image, MetaTensor) and not is_in_pixels(grid)):
        if not grid.overlaps(tie.view):
            raise PlacementError(
                "The image's affine puts it outside the scan that it was tied as. Keep the affine as it was loaded, "
                "or put GeodesicAlignd after the step that changes it."
            )
        return grid, None
    if grid.shape != tie.view.shape:
        raise _changed(f"its shape has changed from {tie.view.shape} to {grid.shape}")
    return tie.view, signature(image, tie.view)
