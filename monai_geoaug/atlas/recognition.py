"""Which of a fit's scans an image shows, if any."""

import functools
from typing import Any

import numpy as np
from torch import Tensor

from monai_geoaug.atlas.cohort import FittedCohort
from monai_geoaug.geometry import Grid
from monai_geoaug.geometry.grid import transform_points
from monai_geoaug.geometry.images import Image, file_name, voxels
from monai_geoaug.geometry.probes import nearest_voxels, read_voxels
from monai_geoaug.geometry.provenance import UnknownScanError, believed_grid, grid_in
from monai_geoaug.io import Cohort
from monai_geoaug.io.fingerprints import of_id, of_path
from monai_geoaug.io.identity import contents, fingerprints_of, origin_of
from monai_geoaug.placement import readers, signature

_RIVALS = 16
# The share of a signature's lead that an image with its id must keep, and the share that leaves no doubt.
_LEAST_LEAD, _SURE_LEAD = 0.2, 0.85


def _is_another_part(image: Image, view: Grid) -> bool:
    """Whether the image is a crop of a file that lies beside the crop that was fitted."""
    if Grid.of(image).matches(view):
        return False
    grid = believed_grid(image, view.dims)
    if grid is None or grid.matches(view) or readers.may_differ(image):
        return False
    return not (nearest_voxels(grid.centre[None], view)[0].any() or nearest_voxels(view.centre[None], grid)[0].any())


def row_of(fit: FittedCohort, image: Image, scan_id: Any = None, *, sure: bool = False) -> int | None:
    """The row of the scan that an image shows.

    Its file or its voxels tell. An id may have been used twice, so it counts only if nothing speaks against it, and
    if the answer must be ``sure``, only if the signature speaks for it.
    """
    row = fit.find(fingerprints_of(image)) if fit.identities else None
    if row is not None and (fit.preprocessed or fit.scans.in_memory[row]) and _is_another_part(image, fit.view(row)):
        return None
    if row is not None or scan_id is None or (row := fit.find([of_id(scan_id)])) is None:
        return row
    view, file = fit.view(row), of_path(file_name(image))
    believed = believed_grid(image, view.dims, expected=view)
    grid = believed or view
    if grid.shape != grid_in(image, view.dims).shape or fit.scans.signatures is None:
        return row  # It cannot be placed, and ``locate`` says why.
    another_file = file and not fit.scans.in_memory[row] and file not in fit.identities[row]
    elsewhere = not getattr(image, "applied_operations", None) and not grid.matches(view)
    if (another_file or elsewhere) and not fit.preprocessed:
        return None
    # A header that no other scan has settles it, and without one the check of the orientation is still to come.
    if (
        believed
        and grid.matches(view)
        and not sure
        and (fit.scans.view_affines == fit.scans.view_affines[row]).flatten(1).all(1).sum() == 1
    ):
        return row
    least = _SURE_LEAD if sure else _LEAST_LEAD * bool(believed)
    seen, indices = nearest_voxels(transform_points(view.voxel_to_world, signature.indices(view.shape).T), grid)
    others = [n for n in range(min(len(fit.identities), _RIVALS)) if n != row]
    own, *rivals = fit.scans.signatures[[row, *others]].numpy()[:, seen]

    def is_own(values: Tensor) -> bool:
        return signature.lead(values, own, np.array(rivals)) >= least

    def check(values: Tensor) -> None:
        if not is_own(values):
            raise UnknownScanError(f"A sample has the id {scan_id!r} of another scan in the fit. Make ids unique.")

    device, read = voxels(image).device, functools.partial(read_voxels, image, grid, indices)
    if device.type == "cpu" or sure:
        return row if is_own(read()) else None
    signature.CHECKS.submit(device, read, check)
    return row


def row_in(fit: FittedCohort, cohort: Cohort, index: int) -> int | None:
    """``row_of`` for a scan of a cohort, which is read only if its file does not tell."""
    row, given = fit.find([cohort.file_fingerprint(index)]), cohort.given(index)
    row = row_of(fit, given) if row is None and given is not None else row
    return row_of(fit, cohort.image(index), cohort.ids[index]) if row is None else row


def was_fitted(fit: FittedCohort, cohort: Cohort, index: int) -> bool:
    """Whether any of a scan went into the fit, whatever its header and the order of its axes."""
    given = cohort.given(index)
    file = cohort.file_fingerprint(index) or of_path(file_name(given))
    if file and not fit.fingerprints.isdisjoint((file, origin_of(file))):
        return True
    image = cohort.image(index)
    return row_of(fit, image, cohort.ids[index]) is not None or not fit.fingerprints.isdisjoint(contents(image))
