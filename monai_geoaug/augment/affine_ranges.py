"""The random affine that a user adds to a deformation."""

from collections.abc import Sequence

import numpy as np
from monai.utils import ensure_tuple, issequenceiterable

from monai_geoaug.geometry import affine
from monai_geoaug.geometry.grid import Grid, about, nearest_orthogonal

type Range = Sequence[tuple[float, float] | Sequence[float] | float | None] | float | None


def _bounds(name: str, given: Range) -> np.ndarray:
    """(3, 2) lows and highs. As in MONAI, a number ``f`` is ``(-f, f)``, and axes that are not named stay still."""
    entries = [entry if issequenceiterable(entry) else (-(entry or 0), entry or 0) for entry in ensure_tuple(given)]
    if len(entries) > 3 or any(len(entry) != 2 or not np.isfinite(entry).all() for entry in entries):
        raise ValueError(f"{name} takes, for each of up to three axes, a number or a (low, high) pair, not {given!r}.")
    return np.array([*entries, *[(0, 0)] * (3 - len(entries))], dtype=float)


class AffineRanges:
    """Turns in radians about the world's axes, scale factors less one, and shifts in mm, all of the anatomy."""

    def __init__(self, rotate_range: Range, scale_range: Range, translate_range: Range) -> None:
        ranges = {"rotate_range": rotate_range, "scale_range": scale_range, "translate_range": translate_range}
        self._bounds = np.stack([_bounds(name, given) for name, given in ranges.items()])
        self._names_every_axis = np.array([[len(ensure_tuple(given)) == 3] for given in ranges.values()])
        self._still = not self._bounds.any()
        if self._bounds[1].min() <= -1:
            raise ValueError(f"scale_range is added to 1, so it must stay above -1, not {scale_range!r}.")

    def draw(
        self, rng: np.random.RandomState, grid: Grid, normal: int | None = None, slice_axis: int | None = None
    ) -> np.ndarray | None:
        """A world affine about the centre of ``grid``; None if there are no ranges.

        A 2D slice across the world axis ``normal``, or a stack of slices along its own ``slice_axis``, moves in its
        plane. It takes that plane's entries of a range that names all three axes, and the first ones of any other.
        """
        if self._still:
            return None
        drawn, axes = rng.uniform(self._bounds[..., 0], self._bounds[..., 1]), np.eye(grid.dims)
        if slice_axis is not None:
            normal = int(np.abs(nearest_orthogonal(grid.edges / grid.extent)[:, slice_axis]).argmax())
            axes = nearest_orthogonal(grid.canonical.edges / grid.canonical.extent)[:, np.delete(range(3), normal)]
        if normal is not None:
            in_plane = drawn[:, [*np.delete(range(3), normal), normal]]
            in_plane[0, 0] = drawn[0, normal] * (-1) ** normal
            drawn = np.where(self._names_every_axis, in_plane, drawn)
        angles, growth, shift = drawn[:, : (dims := axes.shape[1])]
        change = affine.rotation(angles, dims) * (1 + growth) - np.eye(dims)
        matrix = about(np.eye(grid.dims) + axes @ change @ axes.T, grid.centre)
        matrix[:-1, -1] += axes @ shift
        return matrix
