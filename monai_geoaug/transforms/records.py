"""What a transform leaves in an image's history, and how that is undone."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from monai.data import MetaTensor
from monai.transforms import InvertibleTransform
from monai.utils import TraceKeys
from torch import Tensor

from monai_geoaug.geometry import Deformation, Grid, Resampling, images
from monai_geoaug.kernels import Mode, Padding
from monai_geoaug.transforms.keys import output, ready


@dataclass(frozen=True, eq=False)
class Warp:
    """One key's resampling, from ``grid`` onto ``onto``. ``seen`` is the grid that the result's own affine gives."""

    deformation: Deformation
    grid: Grid
    onto: Grid
    seen: Grid
    padding: Padding

    def __deepcopy__(self, memo: dict[int, Any]) -> Warp:
        return self


def push(
    image: Tensor, owner: InvertibleTransform, model: str, warp: Warp | None = None, mode: Mode = "bilinear"
) -> Tensor:
    """Add one record to a fresh result's history; without ``warp``, that of a skipped call."""
    if isinstance(image, MetaTensor) and owner.tracing:
        image.applied_operations.append(
            {
                TraceKeys.CLASS_NAME: type(owner).__name__,
                TraceKeys.ID: id(owner),
                TraceKeys.TRACING: True,
                TraceKeys.DO_TRANSFORM: warp is not None,
                # Invertd looks for an entry named "mode", to turn it into "nearest".
                TraceKeys.EXTRA_INFO: {"model": model, "mode": mode, "warp": warp},
            }
        )
    return image


def last_deformation(image: Tensor) -> Deformation | None:
    for record in reversed(image.applied_operations if isinstance(image, MetaTensor) else ()):
        extra = record.get(TraceKeys.EXTRA_INFO, {})
        if "warp" in extra:
            return extra["warp"] and extra["warp"].deformation
    raise ValueError("No geodesic transform is in the image's history. Keeping one needs set_track_meta(True).")


def _recorded(image: Any, key: Hashable, owner: InvertibleTransform, model: str) -> tuple[Tensor, Warp | None, Mode]:
    """The image with what its last record holds, which must be one that ``owner`` or a copy of it pushed."""
    name = type(owner).__name__
    if not isinstance(image, MetaTensor) or not (image.applied_operations or image.pending_operations):
        raise RuntimeError(f"{name} cannot invert {key!r}, which has no history. It needs set_track_meta(True).")
    image = ready(image, key)
    record = image.applied_operations[-1]
    if record.get(TraceKeys.CLASS_NAME) != name:
        raise RuntimeError(
            f"{name} cannot invert {key!r}, whose last transform was {record.get(TraceKeys.CLASS_NAME)}. Invert "
            "transforms in the reverse of their order, as Invertd and Compose.inverse do."
        )
    if record[TraceKeys.EXTRA_INFO]["model"] != model:
        raise RuntimeError(f"{name} cannot invert {key!r}, which was last deformed with another model.")
    warp: Warp | None = record[TraceKeys.EXTRA_INFO]["warp"]
    if warp is not None:
        found = Grid.of(image)
        if found.shape != warp.seen.shape or np.abs(found.corners - warp.seen.corners).max() > found.spacing.max():
            raise RuntimeError(
                f"{name} cannot invert {key!r}: it produced the shape {warp.seen.shape} about "
                f"{warp.seen.centre.round(1)}, but was given {found.shape} about {found.centre.round(1)}. Undo what "
                "changed the grid first."
            )
    return image, warp, images.as_mode(record[TraceKeys.EXTRA_INFO]["mode"])


def undo(given: Mapping[Hashable, Any], owner: InvertibleTransform, model: str) -> dict[Hashable, Tensor]:
    """Invert the last record of each image. Those that share a deformation share the solving of its inverse."""
    found = {key: _recorded(image, key, owner, model) for key, image in given.items()}
    jobs: dict[Deformation, dict[Hashable, Resampling]] = defaultdict(dict)
    for key, (image, warp, mode) in found.items():
        if warp is not None:
            jobs[warp.deformation][key] = Resampling(images.source_of(image, mode, warp.padding), warp.onto, warp.grid)
    values: dict[Hashable, Tensor] = {}
    for deformation, own in jobs.items():
        values.update(zip(own, deformation.inverse().resample(list(own.values())), strict=True))
    results = {}
    for key, (image, warp, _) in found.items():
        undone = images.voxels(image) if warp is None else images.shaped_like(values[key], image)
        results[key] = result = output(undone, image, warp and warp.onto.indices_of(warp.grid))
        if isinstance(result, MetaTensor):
            result.applied_operations.pop()
    return results
