"""The one way from an image to its place in a model."""

import functools
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Protocol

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
    kept_metadata,
    with_trusted_affine,
)
from monai_geoaug.io.files import paths_in
from monai_geoaug.io.fingerprints import salted
from monai_geoaug.io.identity import file_fingerprints
from monai_geoaug.placement import signature
from monai_geoaug.placement.cache import TieCache
from monai_geoaug.placement.sources import scan_source
from monai_geoaug.placement.tie import Tie

type OnFailure = Literal["random", "raise"]


def check_on_failure(on_failure: OnFailure) -> None:
    if on_failure not in ("random", "raise"):
        raise ValueError(f"on_failure must be 'random' or 'raise', not {on_failure!r}.")


class Registry(Protocol):
    """What ``locate`` needs of a model. ``Model`` explains each member."""

    @property
    def dims(self) -> int | None: ...
    @property
    def fingerprint(self) -> str: ...
    @property
    def preprocessed(self) -> bool: ...
    @property
    def template_grid(self) -> Grid | None: ...
    @property
    def warned(self) -> set[str]: ...
    def fault(self, tie: Tie) -> str: ...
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
        if self.tie.keys_apart and not kept_metadata(image):
            raise PlacementError(
                f"{name} has lost its metadata, and when the scan was tied its keys lay on different grids. Resample "
                "them to one with ResampleToMatchd, ahead of GeodesicAlignd."
            )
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
    others: Sequence[Image] = (),
    register: bool = False,
    cache: TieCache | None = None,
    on_failure: OnFailure = "raise",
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
        others: further images of the scan, of which the model may know one.
        register: whether it may be registered as it is.
        cache: lets it be registered too, but once in a run, and from its file if it has one.
        on_failure: whether a scan that does not register raises, or is warned of and gets a tie that is flagged.
        blind: use nothing that came from the scan's labels or class, even if the fit or the given tie did.
        device: where to register.
    """
    if tie is not None:
        found = tie if isinstance(tie, Tie) else Tie.from_tensor(tie)
        if found.model != model.fingerprint:
            raise PlacementError(
                "The scan was tied to another model. Give GeodesicAlignd the same model as this step, and clear any "
                "PersistentDataset cache made with an earlier one."
            )
    elif cache and (cached := cache.find(file_fingerprints(image))):
        found = cached
    elif known := _known(model, (image, *others), scan_id, sure=register):
        image, found = known
        if found.failed:
            report = functools.partial(reported, model, image, found, on_failure)
            found = cache.once(salted(str(found.index), "failed"), report) if cache else report()
    elif register or cache:
        how = {"group": None if blind else group, "device": device}
        found = _registered(model, image, cache, on_failure, **how)
    else:
        grid_in(image, model.dims)
        raise UnknownScanError(
            f"{file_name(image, 'The image')} is not known to the model, and labels cannot be registered. Deform them "
            "together with their image, or pass that image's tie, which GeodesicAlignd gives."
        )
    location = _location(model, image, found)
    if blind and found.labelled:
        if tie is not None or not grid_in(image, model.dims).matches(location.grid):
            image = with_trusted_affine(in_dims(voxels(image), location.grid), location.grid)
        found = reported(model, image, replace(model.register(image, device=device), index=found.index), on_failure)
        return location._replace(tie=found)
    if found.failed and on_failure == "raise":
        reported(model, image, found, on_failure)
    return location


def _known(model: Registry, images: Sequence[Image], scan_id: Any, *, sure: bool) -> tuple[Image, Tie] | None:
    return next(((image, tie) for image in images if (tie := model.look_up(image, scan_id, sure=sure))), None)


def _registered(model: Registry, image: Image, cache: TieCache | None, on_failure: OnFailure, **how: Any) -> Tie:
    if cache is None or model.template_grid is None:
        return reported(model, image, model.register(image, **how), on_failure)
    source = scan_source(image, model.template_grid, preprocessed=model.preprocessed)

    def make() -> Tie:
        tie = model.register(source.image(), **how)
        return reported(model, image, replace(tie, view=source.grid or tie.view), on_failure)

    return cache.once(source.fingerprint, make)


def reported(model: Registry, image: Any, tie: Tie, on_failure: OnFailure) -> Tie:
    """The tie, after an error or one warning if it failed."""
    if not tie.failed:
        return tie
    name = next(iter(paths_in(image)), None) or file_name(
        image, f"Scan {tie.index} of the fit" if tie.index >= 0 else "An image in memory"
    )
    message = (
        f"{name} cannot be placed in this model: {model.fault(tie)}. It may show other anatomy or another modality, "
        "or have a wrong affine."
    )
    if on_failure == "raise":
        raise UnknownScanError(f"{message} Fit a model on scans like it, or use RandomGeodesics.")
    if name not in model.warned:
        model.warned.add(name)
        warnings.warn(f"{message} It gets random geodesics instead.", stacklevel=2)
    return tie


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
