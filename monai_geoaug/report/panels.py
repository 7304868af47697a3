"""Draw one slice: its anatomy with label outlines, and its deformation."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, to_rgb

from monai_geoaug.report.slices import Slice

GROWTH_COLOURS = colormaps["RdBu_r"]

# Bright enough to stand out on any grey. Their number is prime, so that regularly spaced label values differ too.
_CLASS_COLOURS = "#ffd23f #2ee6d6 #ff5d8f #7ddf3a #5aa9ff #ff8c2e #c792ff #00c48c #ff4d4d #d4f06b #f9a8e0"
_PALETTE = np.array([to_rgb(colour) for colour in _CLASS_COLOURS.split()])
_BOLD, _FINE = 4, 1  # Pixels of the slice.
_CROWDED = 0.1  # The share of a slice that bold outlines may hide.
_CELLS = 16  # Along the longer side.


def outline_width(cut: Slice) -> int:
    return _FINE if _outlines(cut.label, _BOLD).mean() > _CROWDED else _BOLD


def draw_anatomy(axes: Axes, cut: Slice, outline: int, letters: str = "") -> None:
    picture = np.broadcast_to(cut.image, (*cut.label.shape, 3)).copy()
    edge = _outlines(cut.label, outline)
    picture[edge] = _PALETTE[(cut.label[edge].astype(np.int64) - 1) % len(_PALETTE)]
    _show(axes, picture)
    for letter, edge_at, inward in zip(letters, ((0.5, 1), (0, 0.5)), ((0, -8), (7, 0)), strict=False):
        box = {"boxstyle": "round,pad=0.15", "facecolor": "black", "linewidth": 0, "alpha": 0.6}
        axes.annotate(
            letter,
            edge_at,
            inward,
            "axes fraction",
            "offset points",
            color="white",
            size=8,
            ha="center",
            va="center",
            bbox=box,
        )


def draw_deformation(axes: Axes, cut: Slice, scale: LogNorm) -> None:
    """A square grid as it was carried along, over the change in volume, with the anatomy faintly behind."""
    colours = GROWTH_COLOURS(0.1 + 0.8 * scale(cut.growth).clip(0, 1))[..., :3]
    _show(axes, colours * (1 - 0.16 * cut.image.mean(-1, keepdims=True)))
    cell, limits = max(cut.label.shape) / _CELLS, axes.axis()
    for origins, size in zip(np.moveaxis(cut.origins[::4, ::4], -1, 0), cut.label.shape, strict=True):
        if min(origins.shape) < 2:
            continue
        cells = (origins - (size - 1) / 2) / cell
        levels = np.arange(np.ceil(cells.min() - 0.5), np.floor(cells.max() - 0.5) + 1) + 0.5
        columns, rows = (np.arange(count) * 4 for count in cells.shape[::-1])
        if len(levels):
            axes.contour(columns, rows, cells, levels, colors="#26303b", linewidths=0.5, linestyles="solid")
    axes.axis(limits)


def _show(axes: Axes, picture: np.ndarray) -> None:
    axes.imshow((picture * 255).round().astype(np.uint8), origin="upper", aspect="equal", interpolation="antialiased")
    axes.set_axis_off()


def _outlines(label: np.ndarray, width: int) -> np.ndarray:
    """The pixels just inside each class's border, so that two classes that touch both keep their colour."""
    edge, padded = np.zeros(label.shape, bool), np.pad(label, width, "edge")
    for angle in np.arange(8) * np.pi / 4:
        row, column = (round(width * (1 + f(angle))) for f in (np.cos, np.sin))
        edge |= padded[row : row + label.shape[0], column : column + label.shape[1]] != label
    return edge & (label != 0)
