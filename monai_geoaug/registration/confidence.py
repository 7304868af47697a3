"""Tell a registration that found the anatomy from one that did not, with no cohort to compare it with."""

import numpy as np
from torch import Tensor

from monai_geoaug import kernels
from monai_geoaug.kernels import LatticeMap, Source
from monai_geoaug.registration.turns import structure
from monai_geoaug.registration.volume import RegistrationImage

LEAST_CONFIDENCE = {2: 0.55, 3: 0.5}
"""By dimensions: a registration with less is not to be believed. A picture that may be zoomed fits more by chance."""

LAG_COST = 0.2
"""What a later attempt must gain in confidence, for each unit of merit by which its start lagged."""

_SURE = 0.65
_COARSE, _FINE = 24, 48  # Voxels across the anatomy.
_LEAST_CONTRAST = (
    0.3  # Averaging to the coarse scale leaves more of any anatomy's contrast than this, but not of noise.
)
_LEAST_OVERLAP = 0.4
_MOST_SQUEEZE = 2.0  # Of one axis against another. Patients differ by less.


def _cosines(
    moving: RegistrationImage, fixed: RegistrationImage, pulls: list[LatticeMap | None], voxels: int
) -> list[float]:
    """Between the two scans' ``structure`` where both have it in view, and lower if that is little of either."""
    spacing = np.median(fixed.anatomy.extent) / voxels
    ours, theirs = structure(fixed, spacing), structure(moving, spacing)
    whole = [part.values.square().sum() * np.prod(part.grid.spacing / ours.grid.spacing) for part in (ours, theirs)]
    trusted, result = fixed.resample(ours.grid)[1] if fixed.mask else 1, []
    for pull in pulls:
        points = theirs.map_grid(ours.grid, pull)
        warped = kernels.sample(Source(theirs.values, padding=0.0), points)
        in_view = moving.resample(ours.grid, pull)[1] if moving.mask else kernels.inside(points, theirs.grid.shape)
        seen, warped = ours.values * in_view, warped * trusted
        powers = seen.square().sum(), warped.square().sum()
        shares = [float(power / total.clamp(min=1e-9)) for power, total in zip(powers, whole, strict=True)]
        # A volume may be part of another. A picture that may be zoomed always has a part that fits.
        overlap = min(shares) if fixed.grid.dims == 2 else max(shares)
        result.append(
            float((seen * warped).sum() / (powers[0] * powers[1]).sqrt().clamp(min=1e-9))
            * min(overlap / _LEAST_OVERLAP, 1)
        )
    return result


def _contrast(scan: RegistrationImage) -> float:
    def spread(values: Tensor) -> float:
        return float(values.flatten()[:: (values.numel() // 50_000) | 1].std())

    spacing = max(scan.anatomy.size / _COARSE, 4 * scan.grid.spacing.min())
    return spread(scan.image.downsample(spacing).values) / max(spread(scan.image.values), 1e-9)


def confidence(moving: RegistrationImage, fixed: RegistrationImage, pull: LatticeMap, pose: np.ndarray) -> float:
    """At most one: how far two scans in one world show the same edges and ridges, with and without ``pull``.

    ``pose`` is the affine that brought them into that world. Give a smooth ``pull``, since a supple one can make
    anything alike. It assumes one modality.
    """
    cosines = [*_cosines(moving, fixed, [None, pull], _COARSE), *_cosines(moving, fixed, [pull], _FINE)]
    result = float(np.mean(cosines)) * min(*(_contrast(scan) / _LEAST_CONTRAST for scan in (moving, fixed)), 1)
    return result * min(_MOST_SQUEEZE / float(np.linalg.cond(pose[:-1, :-1])), 1)


def is_sure(found: float, dims: int) -> bool:
    """Whether other starts are not worth trying. A picture, which may be zoomed, has more that are nearly as good."""
    return found >= (_SURE if dims == 2 else LEAST_CONFIDENCE[3])
