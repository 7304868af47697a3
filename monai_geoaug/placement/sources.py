"""What to register of an unseen scan that a random transform meets, perhaps as a flipped patch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from monai_geoaug.geometry import Grid
from monai_geoaug.geometry.images import Image, file_name, in_dims, voxels
from monai_geoaug.geometry.provenance import believed_grid, with_trusted_affine
from monai_geoaug.io import read_image
from monai_geoaug.io.fingerprints import of_voxels
from monai_geoaug.io.identity import fingerprints_from_file, frame_shown, thumbnail
from monai_geoaug.placement import readers

_MOST_OF_IT = 0.5  # Of the file's field of view.
_LEAST_LIKENESS = 0.3
_FAR_LARGER = 2.5  # A file this many times the anatomy's size, such as a head for a hippocampus, is cropped to it.


class ScanSource(NamedTuple):
    """The fingerprint to keep a tie under, what gives the image to register, and the whole scan's grid if known."""

    fingerprint: str
    image: Callable[[], Image]
    grid: Grid | None = None


def scan_source(image: Image, template: Grid, *, preprocessed: bool) -> ScanSource:
    """The image's file if it has one, since that has all the anatomy, whatever the pipeline has cut away.

    The image itself stands in where the model was fitted on ``preprocessed`` scans and it shows most of the file.
    """
    grid, path = believed_grid(image, template.dims), file_name(image)
    file = thumbnail(path) if grid else None
    if grid and file and file.grid.dims == grid.dims:
        frame = readers.frame_of_file(image, grid) if readers.may_differ(image) else None
        frame = np.eye(grid.dims + 1) if frame is None else frame
        whole = file.grid.transformed(np.linalg.inv(frame))
        shows_most = (grid.size / whole.size) ** grid.dims > _MOST_OF_IT
        # A pipeline may have repaired the file's header.
        repaired = shows_most and np.abs(file.probes.likeness(image, grid, [frame])).max() < _LEAST_LIKENESS
        cropped = not shows_most and (
            whole.size > _FAR_LARGER * template.size or (preprocessed and _is_nearer(grid, whole, template))
        )

        def loaded() -> Image:
            values = in_dims(voxels(read_image(path)), whole)
            return with_trusted_affine(
                values[frame_shown(image, file), None] if len(image) < file.frames else values, whole
            )

        if grid.overlaps(whole) and not (repaired or cropped):
            return ScanSource(
                fingerprints_from_file(path, image)[0],
                (lambda: image) if preprocessed and shows_most else loaded,
                whole,
            )
    return ScanSource(of_voxels(image if isinstance(image, np.ndarray) else image.cpu()), lambda: image)


def _is_nearer(grid: Grid, other: Grid, template: Grid) -> bool:
    return abs(np.log(grid.size / template.size)) < abs(np.log(other.size / template.size))
