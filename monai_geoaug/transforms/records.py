"""What a transform leaves in an image's history, and how that is undone."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from monai.data import MetaTensor
from monai.transforms import InvertibleTransform
from monai.utils import TraceKeys
from torch import Tensor

from monai_geoaug.geometry import Deformation, Grid, images
from monai_geoaug.geometry.resampling import Warp, resample
from monai_geoaug.kernels import Mode, Padding
from monai_geoaug.metatensor import as_output, prepare_image


@dataclass(frozen=True, eq=False)
class Record:
    """One key's resampling, from ``grid`` onto ``onto``.

    ``seen`` is the grid that the result's own affine gives, and ``frame`` that of the sample's ``Location``.
    """

    deformation: Deformation
    grid: Grid
    onto: Grid
    seen: Grid
    padding: Padding
    frame: np.ndarray | None

    def __deepcopy__(self, memo: dict[int, Any]) -> Record:
        return self


def push(
    image: Tensor, owner: InvertibleTransform, model: str, record: Record | None = None, mode: Mode = "bilinear"
) -> Tensor:
    """Add one entry to a fresh result's history; without ``record``, that of a skipped call."""
    if isinstance(image, MetaTensor) and owner.tracing:
        image.applied_operations.append(
            {
                TraceKeys.CLASS_NAME: type(owner).__name__,
                TraceKeys.ID: id(owner),
                TraceKeys.TRACING: True,
                TraceKeys.DO_TRANSFORM: record is not None,
                # Invertd looks for an entry named "mode", to turn it into "nearest".
                TraceKeys.EXTRA_INFO: {"model": model, "mode": mode, "warp": record},
            }
        )
    return image


def last_deformation(history: Any) -> Deformation | None:
    entries: list[dict[str, Any]] = history if isinstance(history, list) else []
    for entry in reversed(entries):
        if "warp" in (extra := entry.get(TraceKeys.EXTRA_INFO, {})):
            return (record := extra["warp"]) and record.deformation.seen_from(record.frame)
    raise ValueError("No geodesic transform is in the image's history. Keeping one needs set_track_meta(True).")


def _recorded(image: Any, key: Hashable, owner: InvertibleTransform, model: str) -> tuple[Tensor, Record | None, Mode]:
    """The image with what its last entry holds, which must be one that ``owner`` or a copy of it pushed."""
    name = type(owner).__name__
    if not isinstance(image, MetaTensor) or not (image.applied_operations or image.pending_operations):
        raise RuntimeError(f"{name} cannot invert {key!r}, which has no history. It needs set_track_meta(True).")
    image = prepare_image(image, key)
    entry = image.applied_operations[-1]
    if entry.get(TraceKeys.CLASS_NAME) != name:
        raise RuntimeError(
            f"{name} cannot invert {key!r}, whose last transform was {entry.get(TraceKeys.CLASS_NAME)}. Invert "
            "transforms in the reverse of their order, as Invertd and Compose.inverse do."
        )
    if entry[TraceKeys.EXTRA_INFO]["model"] != model:
        raise RuntimeError(f"{name} cannot invert {key!r}, which was last deformed with another model.")
    record: Record | None = entry[TraceKeys.EXTRA_INFO]["warp"]
    if record is not None:
        found, seen = Grid.of(image), record.seen
        if found.shape != seen.shape or np.abs(found.corners - seen.corners).max() > found.spacing.max():
            raise RuntimeError(
                f"{name} cannot invert {key!r}: it produced the shape {seen.shape} about {seen.centre.round(1)}, but "
                f"was given {found.shape} about {found.centre.round(1)}. Undo what changed the grid first."
            )
    return image, record, images.as_mode(entry[TraceKeys.EXTRA_INFO]["mode"])


def undo(
    items: Sequence[Mapping[Hashable, Any]], batch: Mapping[Hashable, Tensor], owner: InvertibleTransform, model: str
) -> tuple[list[dict[Hashable, Tensor]], dict[Hashable, Tensor]]:
    """Invert the last entry of each item's images. Keys that share a deformation share the solving of its inverse.

    ``batch`` holds the voxels of all items, if there are several. The results are returned in both forms too.
    """
    found = {key: [_recorded(item[key], key, owner, model) for item in items] for key in items[0]}
    values = {key: batch[key] if batch else images.voxels(own[0][0])[None] for key, own in found.items()}
    inverse, sources, warps = functools.cache(lambda deformation: deformation.pull.inverse()), {}, []
    for key, own in found.items():
        if made := next(((record, mode) for _, record, mode in own if record), None):
            record, mode = made
            sources[key], still = images.source_of(values[key], mode, record.padding), Deformation.affine(record.grid)
            skipped = Warp(still.pull, record.grid, record.grid)
            warps.append([Warp(inverse(r.deformation), r.onto, r.grid) if r else skipped for _, r, _ in own])
    for key, warped in zip(sources, resample(list(sources.values()), warps), strict=True):
        values[key] = images.shaped_like(warped, values[key])
    results: list[dict[Hashable, Tensor]] = [{} for _ in items]
    for key, own in found.items():
        for result, part, (image, undone, _) in zip(results, values[key], own, strict=True):
            result[key] = image = as_output(part, image, undone and undone.onto.indices_of(undone.grid))
            if isinstance(image, MetaTensor):
                image.applied_operations.pop()
    return results, values
