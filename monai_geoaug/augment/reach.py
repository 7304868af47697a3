"""How far a cohort's geodesics can be followed. Where registrations are loose, their far ends distort the anatomy."""

import math
from collections.abc import Sequence

import numpy as np

from monai_geoaug.augment.in_plane import slice_axis
from monai_geoaug.augment.integration import Draw, integrate
from monai_geoaug.augment.path import GeodesicPath
from monai_geoaug.augment.sample import Sample
from monai_geoaug.placement.locate import Location

UNBOUNDED = 1e6
_SHORTENED = 0.025  # The share of draws that may still come near to folding.
_MOST_LOG_ZOOM = math.log(1.25)  # Any more takes the anatomy out of view, or fills the view with padding.


def reach_of(paths: Sequence[GeodesicPath]) -> float:
    """The greatest length of geodesic up to which hardly any of these paths, each to the end of its range, folds."""
    views = [path.tie.view for path in paths]
    outcomes = integrate(
        [
            Draw(Sample({}, {}, Location(path.tie, view)), path, view, None, slice_axis(view, "auto"))
            for path, view in zip(paths, views, strict=True)
        ]
    )
    speeds = np.array([float(path.direction.norm()) for path in paths]) + 1e-12
    wanted, reached = speeds * [path.t for path in paths], speeds * [outcome.t for outcome in outcomes]
    usual = reached >= np.median(reached) / 3  # A scan whose own map nearly folds must not hold back the rest.
    wanted, reached = wanted[usual], reached[usual]
    for reach in [UNBOUNDED, *np.linspace(wanted.max(), reached.min(), 32)]:
        if np.maximum(1 - reached / np.minimum(wanted, reach), 0).mean() <= _SHORTENED:
            break
    return float(reach)


def within(path: GeodesicPath, reach: float, most_t: float) -> GeodesicPath:
    """A path whose range of t, which ended at ``most_t``, is scaled down to keep within reach and in view."""
    direction = path.direction.numpy().ravel()
    excess, rate = math.sqrt(direction.dot(direction)) * most_t / reach, path.log_affine_rate
    if rate is not None:
        strain, scale = rate + rate.T, most_t / 2 / _MOST_LOG_ZOOM
        if math.sqrt(np.vdot(strain, strain)) * scale > max(excess, 1):  # That bounds the slower eigenvalues.
            excess = max(excess, np.abs(np.linalg.eigvalsh(strain)).max() * scale)
    return path._replace(t=path.t / float(excess)) if excess > 1 else path
