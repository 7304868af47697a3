"""The reference for warping an image and adding it to a running sum, as the inferer does with each view."""

from collections.abc import Callable

from torch import Tensor

from monai_geoaug.kernels import plain
from monai_geoaug.kernels.types import Source

type Accumulate = Callable[[Tensor, Tensor, Tensor | None], None]
"""Takes ``values``, ``total`` and ``weight``."""


def at_points(
    sample: Callable[[Source, Tensor], Tensor], points: Tensor, values: Tensor, total: Tensor, weight: Tensor | None
) -> None:
    """Wherever ``points`` lie in the view of ``values``, add those to ``total``, and one to ``weight``.

    Args:
        sample: ``plain.sample`` or its equal.
        points: (dims, *shape) voxel coordinates in ``values``.
        values: (channels, *spatial), float32.
        total: (channels, *shape), float32 and contiguous.
        weight: (*shape), likewise, or None.
    """
    total += sample(Source(values, padding=0.0), points)
    if weight is not None:
        weight += plain.inside(points, values.shape[1:])
