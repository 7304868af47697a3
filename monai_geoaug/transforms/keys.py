"""What each key of a dictionary is, and where it lies."""

import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from monai.data import MetaTensor, get_track_meta
from monai.transforms.lazy.functional import apply_pending_transforms
from monai.utils import issequenceiterable
from torch import Tensor
from torch.utils.data import get_worker_info

from monai_geoaug.geometry import Grid, images
from monai_geoaug.geometry.images import Image
from monai_geoaug.kernels import Mode, Padding
from monai_geoaug.models import placement
from monai_geoaug.models.base import Placed

TIE_KEY = "geodesic_tie"
IMAGE_KEYS, LABEL_KEYS = ("image", "img"), ("label", "seg", "mask")

type Modes = str | Sequence[str | None] | Mapping[Hashable, str] | None
type Paddings = str | float | Sequence[str | float] | Mapping[Hashable, str | float]


class Reading(NamedTuple):
    """How one key is resampled."""

    mode: Mode
    padding: Padding


def _per_key(name: str, given: Any, keys: Sequence[Hashable], default: Any) -> list[Any]:
    if isinstance(given, Mapping):
        if unknown := [key for key in given if key not in keys]:
            raise ValueError(f"{name} names {unknown}, which are not among the keys {list(keys)}.")
        return [given.get(key, default) for key in keys]
    values = list(given) if issequenceiterable(given) else [given] * len(keys)
    if len(values) != len(keys):
        raise ValueError(f"{name} needs one value, or one for each of the keys {list(keys)}, not {given!r}.")
    return values


def readings(keys: Sequence[Hashable], mode: Modes, padding_mode: Paddings) -> dict[Hashable, Reading]:
    result = {}
    modes, paddings = _per_key("mode", mode, keys, None), _per_key("padding_mode", padding_mode, keys, "border")
    for key, given, padding in zip(keys, modes, paddings, strict=True):
        if given is None and key not in IMAGE_KEYS + LABEL_KEYS:
            raise ValueError(
                f"It is unclear whether {key!r} holds intensities or labels. Pass mode=, with 'bilinear' or 'label' "
                "for each key."
            )
        name = ("bilinear" if key in IMAGE_KEYS else "label") if given is None else given
        result[key] = Reading(images.as_mode(name), images.as_padding(padding))
    return result


def as_device(device: str | torch.device | None) -> torch.device | None:
    return None if device is None else torch.device(device)


def check_usable(device: torch.device | None) -> None:
    if device is not None and device.type == "cuda" and get_worker_info() is not None and torch.cuda._is_in_bad_fork():
        raise RuntimeError(
            "CUDA cannot be used in a forked loader worker. Leave device= out and put RandGeodesicBatchd after the "
            "loader, or use ThreadDataLoader(num_workers=0) or multiprocessing_context='spawn'."
        )


def ready(image: Any, key: Hashable, device: torch.device | None = None) -> Tensor:
    """The image as a tensor on ``device``, with lazy operations applied. Whether it has metadata is unchanged."""
    if not isinstance(image, Image):
        raise TypeError(
            f"{key!r} holds a {type(image).__name__}, not an image. Put LoadImaged ahead of this transform."
        )
    if not isinstance(image, MetaTensor):
        image = images.voxels(image)
    elif image.pending_operations:
        image = apply_pending_transforms(images.with_metadata(image.as_tensor(), image, pending=True), None)
    if device is None:
        return image
    check_usable(device)
    moved = images.voxels(image).to(device, non_blocking=device.type != "cpu")
    return images.with_metadata(moved, image) if isinstance(image, MetaTensor) else moved


@functools.cache
def _blank(axes: int) -> MetaTensor:
    """The metadata that MONAI gives a plain tensor."""
    return MetaTensor(torch.empty((0,) * axes, device="cpu"))


def output(values: Tensor, like: Tensor, regrid: Any = None) -> Tensor:
    """``values`` as a MONAI transform returns them: a new MetaTensor, unless metadata is switched off."""
    if not get_track_meta():
        return values
    return images.with_metadata(values, like if isinstance(like, MetaTensor) else _blank(like.ndim), regrid)


def grid_beside(image: Tensor, key: Hashable, reference: Tensor, placed: Placed) -> Grid:
    """The grid of another key of the sample whose ``reference`` image has been placed."""
    own = placement.grid_in(image, placed.grid.dims)
    if own.matches(placed.grid):
        return placed.grid
    if not (placement.kept_metadata(image) and placement.has_true_affine(image)):
        # Where the reference is known by its signature alone, this key's affine went the same way.
        given = isinstance(image, MetaTensor) and isinstance(reference, MetaTensor) and not placed.checks
        if own.shape == placed.grid.shape:
            if not given or placement.kept_metadata(reference) or placement.may_be_in_pixels(image, own, placed.grid):
                return placed.grid
        elif not given or (placement.is_in_pixels(own) and placement.kept_metadata(reference)):
            raise placement.PlacementError(
                f"{key!r} has the spatial shape {own.shape} and the image {placed.grid.shape}, and there are no "
                "affines to relate them. Resample both to one grid while they still have their metadata."
            )
    elif isinstance(image, MetaTensor) and images.belongs_on(image, own, placed.grid):
        return replace(placed.grid)  # A copy, since it is not where the image's own affine puts it.
    if not own.overlaps(placed.grid):
        name = images.file_name(image, "in memory")
        raise placement.PlacementError(
            f"{key!r} ({name}) and the image do not overlap in the world. Check their pairing and affines."
        )
    return own


def edge_key(keys: Collection[Hashable], readings: Mapping[Hashable, Reading]) -> Hashable:
    """The key whose edges ``detail`` follows."""
    for key in keys:
        if readings[key].mode == "bilinear":
            return key
    raise ValueError(
        f"detail follows an image's edges, but none of {list(keys)} has the mode 'bilinear'. Deform the image and its "
        "labels with one transform."
    )
