"""What to register of an unseen scan that a random transform meets, perhaps as a flipped patch."""

import numpy as np

from monai_geoaug.geometry import Grid
from monai_geoaug.geometry.images import Image, file_name, in_dims, voxels
from monai_geoaug.geometry.provenance import believed_grid, with_trusted_affine
from monai_geoaug.io import read_image
from monai_geoaug.io.identity import frame_shown, thumbnail
from monai_geoaug.placement import readers

_MOST_OF_IT = 0.5  # Of the file's field of view.
_LEAST_LIKENESS = 0.3


def _volume(grid: Grid) -> float:
    return grid.size**grid.dims


def sources_of(image: Image, dims: int | None, *, preprocessed: bool) -> tuple[list[Image], Grid | None]:
    """The images of the scan to try in turn, and the grid of the whole scan if its file tells.

    The file has all the anatomy, whatever the pipeline has cut away. The image itself comes first only for a model
    that was fitted on ``preprocessed`` scans, and only if it shows most of the file.
    """
    grid, path = believed_grid(image, dims), file_name(image)
    file = thumbnail(path) if grid else None
    if grid is None or file is None or file.grid.dims != grid.dims:
        return [image], None
    frame = readers.frame_of_file(image, grid) if readers.may_differ(image) else None
    frame = np.eye(grid.dims + 1) if frame is None else frame
    whole, shows_most = file.grid.transformed(np.linalg.inv(frame)), _volume(grid) > _MOST_OF_IT * _volume(file.grid)
    # A pipeline may have repaired the file's header.
    if not grid.overlaps(whole) or (
        shows_most and np.abs(file.probes.likeness(image, grid, [frame])).max() < _LEAST_LIKENESS
    ):
        return [image], None
    values = in_dims(voxels(read_image(path)), whole)
    if len(image) < file.frames:
        values = values[frame_shown(image, file), None]
    loaded = with_trusted_affine(values, whole)
    return ([image, loaded] if preprocessed and shows_most else [loaded, image]), whole
