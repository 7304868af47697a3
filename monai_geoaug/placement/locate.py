"""The one way from an image to its place in a model."""

import functools
import os
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from monai_geoaug.geometry import Grid
from monai_geoaug.geometry.images import Image, file_name, in_dims, voxels
from monai_geoaug.geometry.provenance import (
    LabelAffine,
    PlacementError,
    UnknownScanError,
    believed_grid,
    companion_grid,
    grid_in,
    with_trusted_affine,
)
from monai_geoaug.placement import signature
from monai_geoaug.placement.tie import Tie


class Registry(Protocol):
    """What ``locate`` needs of a model. ``Model`` explains each member."""

    @property
    def dims(self) -> int | None: ...
    @property
    def fingerprint(self) -> str: ...
    def look_up(self, image: Image, scan_id: Any = None, *, sure: bool = False) -> Tie | None: ...
    def register(self, image: Image, *, group: Any = None, device: Any = None) -> Tie: ...
    def was_in_memory(self, tie: Tie) -> bool: ...
    def reader_frame(self, image: Image, tie: Tie, grid: Grid) -> np.ndarray | None: ...


class Location(NamedTuple):
    """A scan's tie, and the grid of its ``image`` in the world of that tie.

    ``frame`` is the affine to that world from the image's own, where its reader has another than the fit's had.
    """

    tie: Tie
    grid: Grid
    image: Image | None = None
    frame: np.ndarray | None = None

    def grid_of(self, image: Image, key: Hashable, *, is_label: bool, label_affine: LabelAffine) -> Grid:
        """The grid of any key of the same sample."""
        if image is self.image:
            return self.grid
        grid = self.grid if self.frame is None else self.grid.transformed(np.linalg.inv(self.frame))
        name = f"{key!r} ({file_name(image, 'in memory')})"
        own = companion_grid(image, self.image, grid, name=name, is_label=is_label, label_affine=label_affine)
        return self.grid if own is grid else own if self.frame is None else own.transformed(self.frame)

    def signed_tie(self) -> Tie:
        """The tie with this grid and this image's signature, by which it is placed once its metadata is gone."""
        assert self.image is not None
        return replace(self.tie, view=self.grid, signature=signature.signature_of(self.image, self.grid))


def locate(
    model: Registry,
    image: Image,
    *,
    tie: Tie | Image | None = None,
    scan_id: Any = None,
    group: Any = None,
    register: bool = False,
    blind: bool = False,
    device: Any = None,
) -> Location:
    """Place an image by the given tie, or else as a scan that the model knows, or else by registering it.

    Args:
        model: where to place it.
        image: channel-first.
        tie: as ``Model.tie`` or ``GeodesicAlignd`` gave it.
        scan_id: its value under the fit's ``id_key``.
        group: its class, if it is to be registered.
        register: whether that is allowed.
        blind: use nothing that came from the scan's labels or class, even if the fit or the given tie did.
        device: where to register.
    """
    if tie is not None:
        found = tie if isinstance(tie, Tie) else Tie.from_tensor(tie)
    elif (known := model.look_up(image, scan_id, sure=register)) is not None:
        found = known
    elif register:
        found = model.register(image, group=None if blind else group, device=device)
    else:
        grid_in(image, model.dims)
        raise UnknownScanError(
            f"{_why_unknown(image, scan_id)}. Add GeodesicAlignd(keys, model) earlier in the pipeline, ahead of the "
            "random transforms."
        )
    if found.model != model.fingerprint:
        raise PlacementError(
            "The scan was tied to another model. Give GeodesicAlignd the same model as this step, and clear any "
            "PersistentDataset cache made with an earlier one."
        )
    location = _location(model, image, found)
    if not (blind and found.labelled):
        return location
    if tie is not None or not grid_in(image, model.dims).matches(location.grid):
        image = with_trusted_affine(in_dims(voxels(image), location.grid), location.grid)
    return location._replace(tie=replace(model.register(image, device=device), index=found.index))


def _location(model: Registry, image: Image, tie: Tie) -> Location:
    """By the image's affine if that is believed, and otherwise on the tie's grid, once shape and signature match."""
    if not tie.signature.numel():
        return Location(tie, grid_in(image, model.dims), image)
    view, own = tie.view, grid_in(image, tie.view.dims)
    grid = believed_grid(image, view.dims, expected=view if own.matches(view) or model.was_in_memory(tie) else None)
    if grid is None:
        if own.shape != view.shape:
            raise signature.changed(f"its shape has changed from {view.shape} to {own.shape}")
        check = functools.partial(signature.check_orientation, tie.signature, view.shape)
        signature.CHECKS.submit(voxels(image).device, functools.partial(signature.read, image, view), check)
        return Location(tie, view, image)
    frame = model.reader_frame(image, tie, grid)
    grid = grid if frame is None else grid.transformed(frame)
    if not grid.overlaps(view):
        raise PlacementError(
            "The image's affine puts it outside the scan that it was tied as. Keep the affine as it was loaded, or "
            "put GeodesicAlignd after the step that changes it."
        )
    # The very grid that it gets without metadata, so that the results are equal too.
    return Location(tie, view if grid.matches(view) else grid, image, frame)


def _why_unknown(image: Image, scan_id: Any) -> str:
    name = file_name(image)
    if scan_id is not None:
        return (
            f"No fitted scan with the id {scan_id!r} looks like {name or 'the image'}: the id is new or was used "
            "twice, or the image has no metadata and was flipped or cropped"
        )
    if not name:
        return (
            "The image cannot be recognised: it has no file name in its metadata (PersistentDataset and "
            "set_track_meta(False) drop it), and no known id"
        )
    if not os.path.exists(os.path.expanduser(name)):
        return f"{name} is no longer there, so the image that was loaded from it cannot be recognised"
    return f"{name} was not among the scans that this model was fitted on"
