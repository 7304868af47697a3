"""Choose the slice to show, and turn it the way a viewer would."""

import itertools
from typing import Literal, NamedTuple

import numpy as np

from monai_geoaug.geometry import Grid
from monai_geoaug.geometry.grid import homogeneous, transform_points
from monai_geoaug.io import Scan, files

PLANES = ("sagittal", "coronal", "axial")
"""In the order of the world axes that they cut across."""

type Layout = Literal["world", "picture", "array"]
"""What a scan's coordinates mean: RAS, or a picture's width and height as MONAI loads them, or rows and columns."""

_PIXELS = 560
_THICK = 1.5  # Slices this much thicker than their pixels are wide are best seen as they were acquired.
# For each plane: the world axis and sign of down and of right on the page, and the letters at the top and the left.
_PAGES = (((2, -1), (1, -1), "SA"), ((2, -1), (0, -1), "SR"), ((1, -1), (0, -1), "AR"))
_FLAT_PAGES = {"world": _PAGES[2][:2], "picture": ((1, 1), (0, 1)), "array": ((0, 1), (1, 1))}


class Plane(NamedTuple):
    """A grid of square pixels that run down and then right, one voxel thick in 3D, and the letters of two edges."""

    grid: Grid
    letters: str = ""


def layout_of(scan: Scan) -> Layout:
    if files.suffix(scan.name) in files.PICTURES:
        return "picture"
    return "array" if scan.grid.is_in_pixels else "world"


def plane_through(scan: Scan, layout: Layout, name: str | None = None) -> Plane:
    """The scan's own slice that is nearest to the named plane and shows most of its label, else its middle one."""
    if name not in (None, *PLANES):
        raise ValueError(f"plane must be one of {', '.join(PLANES)}, not {name!r}.")
    grid = scan.grid.squared()
    along = _nearest_axes(grid)
    if grid.dims == 2:
        return Plane(_page(grid, grid.centre, along, _FLAT_PAGES[layout]))
    if name is not None:
        across = PLANES.index(name)
    else:
        thick = grid.spacing.max() > _THICK * np.median(grid.spacing)
        across = along.index(int(grid.spacing.argmax())) if thick else 2
    down, right, letters = _PAGES[across]
    centre = (np.array(grid.shape) - 1) / 2
    centre[along[across]] = _best_slice(scan, along[across])
    page = _page(grid, transform_points(scan.grid.voxel_to_world, centre), along, (down, right))
    return Plane(page, letters if layout == "world" else "")


def _nearest_axes(grid: Grid) -> tuple[int, ...]:
    """For each world axis, the voxel axis that runs most nearly along it."""
    cosines = np.abs(grid.edges / grid.extent)
    return max(itertools.permutations(range(grid.dims)), key=lambda order: cosines[range(grid.dims), order].sum())


def _best_slice(scan: Scan, axis: int) -> int:
    count = scan.grid.shape[axis]
    if scan.label is None or scan.label_grid is None or not scan.label.any():
        return count // 2
    where = np.argwhere(scan.label.numpy())
    where = where[:: len(where) // 200_000 + 1]
    slices = np.rint(
        transform_points(scan.grid.world_to_voxel @ scan.label_grid.voxel_to_world, where)[:, axis]
    ).astype(int)
    classes = np.unique(scan.label.numpy()[tuple(where.T)], return_inverse=True)[1]
    areas = np.zeros((count, classes.max() + 1))
    np.add.at(areas, (slices.clip(0, count - 1), classes), 1)
    # Each class counts alike, or the largest organ alone would choose.
    return int(np.sqrt(areas / areas.max(0)).sum(1).argmax())


def _page(grid: Grid, centre: np.ndarray, along: tuple[int, ...], directions: tuple[tuple[int, int], ...]) -> Grid:
    sides = []
    for world, sign in directions:
        side = grid.edges[:, along[world]]
        sides.append(side if side[world] * sign > 0 else -side)
    lengths = np.linalg.norm(sides, axis=1)
    pixel = lengths.max() / _PIXELS
    shape = np.maximum(np.rint(lengths / pixel), 2).astype(int).tolist()
    units = [side / length for side, length in zip(sides, lengths, strict=True)]
    if grid.dims == 3:
        units, shape = [*units, np.cross(*units)], [*shape, 1]
    linear = np.stack(units, 1) * pixel
    return Grid(tuple(shape), homogeneous(linear, centre - linear @ (np.array(shape) - 1) / 2))
