"""Decide whether an image's geometry can be believed, once it has been through a pipeline."""

import functools
import itertools
from dataclasses import replace

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from monai_geoaug import kernels
from monai_geoaug.geometry import Grid, images
from monai_geoaug.geometry.images import Image
from monai_geoaug.io.scan import lacks_channels
from monai_geoaug.models.tie import Tie

VOUCHED = "geodesic_geometry"
"""A metadata key that marks an affine as real. MONAI invents affines for plain tensors, but never this."""

_POINTS = {2: 24, 3: 10}
# On real scans, strong noise, blur, bias and dropout leave the likeness above this; a shift by 8% takes it below.
_LEAST_LIKENESS = 0.33
_LEAST_LEAD = 0.1  # The share of its lead over each mirror image that the tied image must keep.


class PlacementError(ValueError):
    """A scan cannot be placed in a model."""


def grid_in(image: Image, dims: int | None) -> Grid:
    """The image's grid for a model of this many dimensions, or for one that takes any."""
    grid = Grid.of(image)
    if grid.dims == 2 and isinstance(image, MetaTensor) and lacks_channels(image):
        raise PlacementError(
            f"The volume of shape {tuple(image.shape)} has no channel axis yet. Add EnsureChannelFirstd after loading."
        )
    grid = grid if dims == 3 else grid.flattened()
    if dims not in (None, grid.dims):
        raise PlacementError(
            f"The model is {dims}D, but the image of shape {tuple(image.shape)} is {grid.dims}D. Fit a model on "
            f"{grid.dims}D images, or check that the channels come first (EnsureChannelFirstd)."
        )
    return grid


def vouched(values: Tensor, grid: Grid) -> MetaTensor:
    """Voxels that are known to lie on this grid, as an image whose affine is believed."""
    return MetaTensor(values, meta={"affine": torch.tensor(grid.voxel_to_world), VOUCHED: True})


def was_transposed(image: Image) -> bool:
    history = image.applied_operations if isinstance(image, MetaTensor) else ()
    return any(record.get("class") in ("Transpose", "Transposed") for record in history)


def kept_metadata(image: Image) -> bool:
    """Whether the image's affine descends from a file's, or from one that ``GeodesicAlignd`` saw."""
    return isinstance(image, MetaTensor) and ("original_affine" in image.meta or VOUCHED in image.meta)


def has_true_affine(image: Image) -> bool:
    """``kept_metadata``, or an error if the image's history shows its affine to be wrong."""
    if was_transposed(image):
        raise PlacementError(
            "The image went through Transposed, which leaves its affine wrong. Use Orientationd instead, or "
            "transpose after the geodesic transform."
        )
    return kept_metadata(image)


def has_invented_affine(image: MetaTensor) -> bool:
    """Whether MONAI's transforms have been at work on an affine that may be only the one they gave a plain tensor.

    Flips and crops keep such an affine's voxels one unit wide, which a caller's own affine seldom has them.
    """
    return bool(image.applied_operations) and np.allclose(Grid.of(image).spacing, 1)


def is_in_pixels(grid: Grid) -> bool:
    return np.array_equal(grid.voxel_to_world, np.eye(grid.dims + 1))


def may_be_in_pixels(image: Image, grid: Grid, real: Grid) -> bool:
    """Whether ``grid`` may stem from the affine that MONAI gives a plain tensor, rather than from ``real``.

    Transforms leave such a grid among the plain tensor's indices, with voxels nearer one unit wide than ``real``'s.
    """
    if is_in_pixels(grid) or not isinstance(image, MetaTensor):
        return True
    if not image.applied_operations or grid.centre.min() < 0 or grid.centre.max() > max(grid.shape + real.shape):
        return False
    width = np.log(grid.spacing).mean()
    return bool(abs(width) <= abs(width - np.log(real.spacing).mean()) + 1e-3)


@functools.lru_cache(maxsize=1024)
def _probes(shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """The indices of a lattice of voxels that is its own mirror image along each axis."""
    count = _POINTS[len(shape)]
    halves = [((np.arange(count // 2) + 0.5) * size / count).astype(int) for size in shape]
    return np.ix_(*(np.concatenate([half, size - 1 - half[::-1]]) for half, size in zip(halves, shape, strict=True)))


def signature(image: Image, grid: Grid) -> Tensor:
    """The mean of the channels at a few voxels, on the image's device: (*points)."""
    values = images.in_dims(images.voxels(image), grid).detach()
    like = torch.empty(0, dtype=torch.int64, device=values.device)
    return images.picked(values, [kernels.upload(picks, like) for picks in _probes(grid.shape)]).float().mean(0)


@functools.cache
def blank_signature(dims: int) -> Tensor:
    """The signature that any image passes."""
    return torch.zeros(_POINTS[dims] ** dims, dtype=torch.float32)


def standardised(points: Tensor) -> Tensor:
    """A signature as a tie holds it: flat, without outliers, centred and of unit length.

    Ranks would not do: the least noise shuffles those of the background, which is most of many scans.
    """
    values = np.nan_to_num(points.numpy(force=True).ravel().astype(float), posinf=0, neginf=0)
    low, high = np.sort(values)[[len(values) // 100, -1 - len(values) // 100]]
    values = values.clip(low, high) if low < high else values
    values -= values.mean()
    return torch.from_numpy((values / (np.linalg.norm(values) or 1.0)).astype(np.float32))


def signed(image: Image, grid: Grid) -> Tensor:
    """The signature that a tie holds of an image on this grid."""
    return standardised(signature(image, grid))


def seen_as(tie: Tie, image: Image, grid: Grid) -> Tie:
    """A scan's tie, with the grid and the signature that the scan has in this image of it."""
    return replace(tie, view=grid, signature=signed(image, grid))


@functools.cache
def _symmetries(alike: tuple[int, ...]) -> np.ndarray:
    """The order of a signature's points after each flip, and swap of axes that are ``alike``; the first is none."""
    dims = len(alike)
    places = np.arange(_POINTS[dims] ** dims).reshape((_POINTS[dims],) * dims)
    flips = [axes for count in range(dims + 1) for axes in itertools.combinations(range(dims), count)]
    orders = [order for order in itertools.permutations(range(dims)) if tuple(alike[n] for n in order) == alike]
    return np.stack([np.flip(places.transpose(order), axes).ravel() for order in orders for axes in flips])


def _detail(values: np.ndarray, dims: int) -> np.ndarray:
    """The Laplacian of a signature. Its product with another is the product of their gradients."""
    lattice = values.reshape((_POINTS[dims],) * dims)
    result = np.zeros_like(lattice)
    for axis in range(dims):
        source, target = lattice.swapaxes(0, axis), result.swapaxes(0, axis)
        step = source[1:] - source[:-1]
        target[1:] += step
        target[:-1] -= step
    return result.ravel()


def _changed(what: str) -> PlacementError:
    return PlacementError(
        f"The image has no metadata to go by, and {what} since it was tied, so it can no longer be placed. Move "
        "flips, crops and other spatial transforms after the geodesic transform, or put GeodesicAlignd behind them "
        "while the metadata lasts."
    )


def check_signature(tie: Tie, points: Tensor) -> None:
    """Raise unless ``points`` are the signature of the tied image, in the same orientation.

    Gradients are compared, because a head's outline is the same in a mirror and a bias field is not.
    """
    now, then, shape = standardised(points).numpy(), tie.signature.numpy(), tie.view.shape
    if not then.any():
        return
    details = _detail(then, len(shape))[_symmetries(tuple(map(shape.index, shape)))]
    own = details @ then
    likeness = details @ now / (np.sqrt(own[0] * (_detail(now, len(shape)) @ now)) or 1.0)
    if likeness.max() < _LEAST_LIKENESS:
        raise _changed("has been moved, or changed beyond recognition,")
    if (likeness[0] - likeness < _LEAST_LEAD * (1 - own / own[0]) - 1e-4).any():
        raise _changed("has been flipped or turned")


def place(image: Image, tie: Tie, *, trust_affine: bool = False) -> tuple[Grid, Tensor | None]:
    """The grid of a tied image, and its signature if ``check_signature`` has yet to confirm that grid.

    That check is left to the caller, who can then wait for a GPU once for all its questions.
    """
    grid = grid_in(image, tie.view.dims)
    if has_true_affine(image) or (trust_affine and not may_be_in_pixels(image, grid, tie.view)):
        if grid.matches(tie.view):
            return tie.view, None  # The very grid that it gets without metadata, so the results are equal too.
        if not grid.overlaps(tie.view):
            raise PlacementError(
                "The image's affine puts it outside the scan that it was tied as. Keep the affine as it was loaded, "
                "or put GeodesicAlignd after the step that changes it."
            )
        return grid, None
    if grid.shape != tie.view.shape:
        raise _changed(f"its shape has changed from {tie.view.shape} to {grid.shape}")
    return tie.view, signature(image, tie.view)
