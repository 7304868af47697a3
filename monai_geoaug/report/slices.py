"""What a picture shows of scans and their deformations, as plain arrays."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from monai_geoaug import kernels
from monai_geoaug.geometry import Deformation, Grid
from monai_geoaug.geometry.filters import gaussian_windows
from monai_geoaug.io import Scan
from monai_geoaug.registration.volume import Volume
from monai_geoaug.report.planes import Plane

_TAIL = 0.005


class Shown(NamedTuple):
    """A scan as it is after a deformation, and its caption."""

    caption: str
    scan: Scan
    deformation: Deformation


@dataclass(frozen=True, eq=False)
class Slice:
    """One column of a picture. Every array is (rows, columns, ...) on the page.

    Attributes:
        caption: what is written above it.
        image: one or three channels, on [0, 1].
        label: integer classes, all zero for an unlabelled scan.
        origins: the row and the column at which each pixel lay before the deformation.
        growth: the volume of anatomy at each pixel, over the volume that it had.
    """

    caption: str
    image: np.ndarray
    label: np.ndarray
    origins: np.ndarray
    growth: np.ndarray


class Strip(NamedTuple):
    """One scan's row of a picture. ``letters`` name the anatomical directions at the top and at the left."""

    heading: str
    dims: int
    letters: str
    slices: list[Slice]


def original(scan: Scan) -> Shown:
    return Shown("original", scan, Deformation.affine(scan.grid))


def strip(
    heading: str,
    scan: Scan,
    shown: Iterable[Shown],
    plane: Plane,
    channel: int | None = None,
    window: Sequence[float] | None = None,
) -> Strip:
    """Cut versions of a scan in one plane, with one window of intensities. Only one is in memory at a time."""
    page, letters = plane
    low, high = _window(_intensities(scan, page, channel)) if window is None else window
    slices = [
        Slice(
            caption,
            ((_intensities(version, page, channel) - low) / (high - low)).clip(0, 1),
            _classes(version, page),
            _origins(deformation, page),
            _growth(deformation, page),
        )
        for caption, version, deformation in shown
    ]
    return Strip(heading, scan.grid.dims, letters, slices)


def _on_page(values: torch.Tensor, page: Grid) -> np.ndarray:
    return values.reshape(-1, *page.shape[:2]).movedim(0, -1).numpy()


def _intensities(scan: Scan, page: Grid, channel: int | None) -> np.ndarray:
    values = scan.image[:3] if channel is None and scan.is_colour else scan.channel(channel)[None]
    return _on_page(Volume(values, scan.grid).resample(page)[0], page)


def _window(values: np.ndarray) -> tuple[float, float]:
    low, high = np.quantile(values, [_TAIL, 1 - _TAIL])
    return (low, high) if high > low else (values.min(), max(values.max(), values.min() + 1))


def _classes(scan: Scan, page: Grid) -> np.ndarray:
    if scan.label is None or scan.label_grid is None:
        return np.zeros(page.shape[:2], np.int32)
    values, in_view = Volume(scan.label[None], scan.label_grid).resample(page, mode="label")
    return _on_page(values * in_view, page)[..., 0]


def _origins(deformation: Deformation, page: Grid) -> np.ndarray:
    return _on_page(kernels.map_grid(deformation.voxel_map(page, page), page.shape)[:2], page)


def _growth(deformation: Deformation, page: Grid) -> np.ndarray:
    """Averaged over about one cell of the deformation's lattice, at whose faces the determinant jumps."""
    determinant = deformation.onto(page).jacobian_determinant().reshape(1, *page.shape[:2])
    cell = 1 / np.linalg.norm((deformation.pull.before @ page.voxel_to_world)[:-1, :2], axis=0).mean()
    windows = [gaussian_windows(size, size, round(0.35 * cell), determinant) for size in page.shape[:2]]
    return 1 / kernels.along_axes(determinant, windows)[0].numpy()
