"""Lay strips out as one figure. It never touches pyplot, so the user's backend and open figures are left alone."""

import io
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure

from monai_geoaug.io import atomic_path
from monai_geoaug.report.panels import GROWTH_COLOURS, draw_anatomy, draw_deformation, outline_width
from monai_geoaug.report.slices import Strip

# Inches.
_PANEL, _GAP, _MARGIN, _HEADING, _FOOT, _LEAST_WIDTH = 1.9, 0.05, 0.18, 0.58, 0.72, 5.5
_DPI = 110
_INK, _GREY = "#1c2430", "#5b6675"
_SCALES = (1.25, 1.5, 2, 3, 4)
# A file's name is not mathematics, whatever the user's settings say.
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


class Sheet(Figure):
    """A figure that a notebook shows whether or not pyplot has been set up."""

    def _repr_png_(self) -> bytes:
        return self._encoded("png")

    def write(self, path: str | os.PathLike[str]) -> None:
        """Save atomically, in the format of the path's suffix."""
        content = self._encoded(format_of(path))
        with atomic_path(path) as temporary:
            temporary.write_bytes(content)

    def _encoded(self, kind: str) -> bytes:
        buffer = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # A name in another script still gets its picture.
            self.savefig(buffer, format=kind, dpi=_DPI, facecolor="white")
        return buffer.getvalue()


def format_of(path: str | os.PathLike[str]) -> str:
    kind = Path(path).suffix.lower()[1:]
    if kind not in ("png", "jpg", "jpeg", "pdf", "svg"):
        raise ValueError(f"Cannot write a picture to {path}. Use .png, .jpg, .pdf or .svg.")
    return kind


def draw(strips: Sequence[Strip]) -> Sheet:
    """For each strip, a row of anatomy above a row of deformations. All share one scale of volume change."""
    count = max(len(strip.slices) for strip in strips)
    side = max(_PANEL, _LEAST_WIDTH / count)
    heights = [side * min(np.divide(*strip.slices[0].label.shape), 1.25) for strip in strips]
    width = 2 * _MARGIN + count * (side + _GAP) - _GAP
    top = sum(_HEADING + 2 * height + _GAP for height in heights) + _FOOT
    sheet = Sheet((width, top), _DPI, facecolor="white")
    sheet.set_layout_engine("none")
    FigureCanvasAgg(sheet)
    scale = _scale(strips)
    for strip, height in zip(strips, heights, strict=True):
        _write(sheet, _MARGIN, top - 0.3, strip.heading, size=11, weight="bold", color=_INK)
        top, outline = top - _HEADING, outline_width(strip.slices[0])
        for n, cut in enumerate(strip.slices):
            left = _MARGIN + n * (side + _GAP)
            _write(sheet, left + side / 2, top + 0.06, cut.caption, size=9, color=_GREY, ha="center")
            draw_anatomy(_box(sheet, left, top - height, side, height), cut, outline, "" if n else strip.letters)
            draw_deformation(_box(sheet, left, top - 2 * height - _GAP, side, height), cut, scale)
        top -= 2 * height + _GAP
    _draw_key(sheet, width, scale, "volume" if strips[0].dims == 3 else "area")
    return sheet


def _scale(strips: Sequence[Strip]) -> LogNorm:
    growths = np.concatenate([cut.growth[::4, ::4].ravel() for strip in strips for cut in strip.slices])
    reach = np.quantile(np.abs(np.log(growths)), 0.99)
    most = next((scale for scale in _SCALES if np.log(scale) >= reach), _SCALES[-1])
    return LogNorm(1 / most, most)


def _draw_key(sheet: Sheet, width: float, scale: LogNorm, measure: str) -> None:
    axes = _box(sheet, width / 2 - 1.5, 0.42, 3, 0.1)
    key = ScalarMappable(scale, ListedColormap(GROWTH_COLOURS(np.linspace(0.1, 0.9, 256))))
    bar = sheet.colorbar(key, axes, orientation="horizontal")
    ticks = scale.inverse(np.array([0, 0.5, 1])).tolist()
    bar.set_ticks(ticks, labels=[f"\N{MULTIPLICATION SIGN}{round(tick, 2):g}" for tick in ticks], **_PLAIN)
    bar.minorticks_off()
    axes.tick_params(labelsize=8, length=0, colors=_GREY)
    axes.spines["outline"].set_visible(False)
    _write(sheet, width / 2 - 1.62, 0.43, "shrinks", size=9, color=_GREY, ha="right")
    _write(sheet, width / 2 + 1.62, 0.43, "grows", size=9, color=_GREY)
    _write(sheet, width / 2, 0.1, f"change in {measure} (Jacobian determinant)", size=9, color=_GREY, ha="center")


def _box(sheet: Sheet, left: float, bottom: float, width: float, height: float) -> Axes:
    across, up = sheet.get_size_inches()
    return sheet.add_axes((left / across, bottom / up, width / across, height / up))


def _write(sheet: Sheet, x: float, y: float, text: str, **style: Any) -> None:
    across, up = sheet.get_size_inches()
    # A name that is not valid UTF-8 holds surrogates, which no font takes.
    sheet.text(x / across, y / up, text.encode(errors="replace").decode(), **_PLAIN, **style)
