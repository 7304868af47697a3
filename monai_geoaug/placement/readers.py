"""Relate a pipeline's world to the fit's, where ``LoadImaged`` read a fitted file in another way than the fit did.

Readers disagree about the world of a picture and of some NIfTI headers, and several of their options reverse the axes
and leave the affine as it was. The metadata does not record which was used, so the voxels decide.
"""

import numpy as np
from monai.data import MetaTensor

from monai_geoaug.geometry import Grid
from monai_geoaug.geometry.images import Image, file_name
from monai_geoaug.geometry.probes import Probes
from monai_geoaug.geometry.provenance import PlacementError, loaded_grid
from monai_geoaug.io.identity import thumbnail

_LEAD, _CLEAR = 0.15, 0.5  # Correlations: by how much a reading must beat the others, and what it must reach.


def may_differ(image: Image) -> bool:
    """Whether the image is from a file, and not by way of the NIfTI reader that fits use."""
    return bool(file_name(image)) and "as_closest_canonical" not in getattr(image, "meta", ())


def _frames(loaded: Grid, file: Grid) -> list[np.ndarray]:
    """From the pipeline's world to the file's: if they are one, or their voxels are, in either order of axes."""
    same = np.eye(file.dims + 1)
    reversal = same[[*range(file.dims - 1, -1, -1), -1]]
    return [same, *(file.voxel_to_world @ order @ loaded.world_to_voxel for order in (same, reversal))]


def reader_frame(image: Image, grid: Grid, fitted: Grid | None, template: Probes) -> np.ndarray | None:
    """The affine from the image's world to the one in which ``read_image`` has its file; None if they are one.

    Args:
        image: a fitted scan with its metadata, on ``grid``.
        grid: where its affine puts it.
        fitted: the grid of the scan in the fit, unless that was preprocessed.
        template: the model's template, posed as this scan. Where that settles the question, the file is not read.
    """
    loaded = loaded_grid(image)
    if loaded is None or loaded.dims != grid.dims or not isinstance(image, MetaTensor):
        return None
    first = image.applied_operations[0].get("orig_size", ()) if image.applied_operations else image.shape[1:]
    if 1 in (saved := np.asarray(image.meta["spatial_shape"]).tolist()) and list(first) == saved[::-1] != saved:
        raise PlacementError(
            f"The reader has reversed the axes of the slice {file_name(image)}. Turn off reverse_indexing."
        )
    if fitted is None or np.allclose(np.sort(loaded.corners, 0), np.sort(fitted.corners, 0), atol=1e-2):
        if fitted and tuple(first) == fitted.shape != fitted.shape[::-1]:
            return None
        as_it_is, reversed_ = template.likeness(image, grid, _frames(loaded, loaded)[::2])[:, 0]
        if as_it_is > max(reversed_ + _LEAD, _CLEAR):
            return None
    return frame_of_file(image, grid)


def frame_of_file(image: Image, grid: Grid) -> np.ndarray | None:
    """``reader_frame``, judged by the file itself."""
    file, loaded = thumbnail(file_name(image)), loaded_grid(image)
    if file is None or loaded is None or not file.grid.dims == loaded.dims == grid.dims:
        return None
    frames = _frames(loaded, file.grid)
    likeness = file.probes.likeness(image, grid, frames).max(1)
    # A reversal must prove itself, but a reading that puts the image beside its own file needs no more evidence.
    best = int(likeness.argmax())
    if likeness[best] > max(likeness[0] + _LEAD / 3, _CLEAR):
        return frames[best]
    return None if loaded.overlaps(file.grid) else frames[1]
